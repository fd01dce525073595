"""What the kernels for images do to a total on its way to memory, which spares a pass over the result."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prism_passes.analysis import Constraints, Shaped
from prism_passes.backend.codegen.expressions import Expr
from prism_passes.backend.codegen.workgroup import Buffer
from prism_passes.backend.selection import Kernel
from prism_passes.dialect.operators import KERNELS
from prism_passes.rewrite import pattern, require
from prism_passes.rewrite.fusion import Fused, fusion
from prism_passes.rewrite.pattern import Capture, Found, either


@dataclass(frozen=True, kw_only=True)
class ImageKernel(Kernel):
    """It stores clip(total + bias + addend, low, high). The bias and the addend are its last inputs."""

    layout: str = "channels_last"
    epilogue: tuple[str, ...] = ()
    """Of "bias", "add" and "clip"."""
    low: float | None = None
    high: float | None = None

    def finished(self, c: Constraints, total: Shaped, operands: Sequence[Shaped]) -> Shaped:
        for step, x in zip(self.epilogue, operands, strict=False):
            c.require_shape(x.shape, total.shape[-1:] if step == "bias" else total.shape, _MISFITS[step])
        return total


_MISFITS = {"bias": "it needs one bias for each output channel", "add": "what it adds has another shape"}
_addend, _low, _high = map(Capture, ("addend", "low", "high"))
_total = either(pattern.op["prism.convolution"](...), pattern.op["prism.pool"](...)).named("total")


@fusion("epilogue", pattern.op.Add(_total, _addend), domain=KERNELS, literal=True)
def residual(found: Found) -> Fused:
    require(found.reader.have_same_shape(found["total"], found[_addend]), "the sum may broadcast")
    return _extended(found, "add", [_addend], {})


_clipped = either(pattern.op.Relu(_total), pattern.op.Clip(_total, _low.optional(), _high.optional()))


@fusion("epilogue", _clipped, domain=KERNELS, literal=True)
def clip(found: Found) -> Fused:
    bounds = {"low": 0.0} if found.nodes[0].is_a("Relu") else {}
    for name in found.values.keys() & {"low", "high"}:
        bound = found.reader.constant(found[name])
        is_exact = bound is not None and bound.size == 1 and bound.astype(np.float32) == bound
        require(is_exact, "an attribute cannot hold its bound")
        bounds[name] = float(np.asarray(bound).item())
    return _extended(found, "clip", [], bounds)


def _extended(found: Found, step: str, inputs: Sequence[Capture], attributes: dict[str, float]) -> Fused:
    node = found.node("total")
    steps = node.attribute("epilogue") or []
    require(node.only_user and step not in steps and "clip" not in steps, "its kernel cannot take a further step")
    kept = {name: node.attribute(name) for name in node.attributes} | {"epilogue": [*steps, step]}
    return Fused(node.operator.kind, [*node.operands, *inputs], kept | attributes, named_after=node)


class Output:
    def __init__(self, kernel: ImageKernel, operands: Sequence[Buffer], result: Buffer) -> None:
        steps = dict(zip(kernel.epilogue, operands, strict=False))
        self._epilogue, self._bias, self._addend, self._result = kernel, steps.get("bias"), steps.get("add"), result

    def store(self, total: Expr, at: Expr, channel: Expr, count: Expr) -> None:
        """The first `count` lanes, which are neighbouring channels."""
        for buffer, place in (self._bias, channel), (self._addend, at):
            if buffer is not None:
                total += buffer.load_first(place, count, total.lanes or 1)
        if self._epilogue.low is not None:
            total = total.maximum(self._epilogue.low)
        if self._epilogue.high is not None:
            total = total.minimum(self._epilogue.high)
        self._result.store_first(total, at, count)

    def prefetch(self, at: Expr, lanes: int) -> None:
        for buffer in filter(None, (self._addend, self._result)):
            buffer.prefetch(at, lanes)
