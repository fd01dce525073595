"""A value halfway between two steps of a quantiser may round either way, and that one step spreads to every output.

So a quantised model is judged with the original taking the other model's steps, each of which is checked by itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from onnx_prism.model import Model
from onnx_prism.verification.comparison import Tolerance
from onnx_prism.verification.counterparts import Counterparts
from onnx_prism.verification.divergence import Evaluate, values_of
from onnx_prism.verification.oracles.evaluators import Feeds, Outputs
from prism_passes.dialect.types import TensorType


@dataclass(frozen=True)
class _Rounding:
    """The names of a node's values."""

    exact: str
    scale: str | None
    rounded: str

    @property
    def operands(self) -> list[str]:
        return [self.exact, self.scale] if self.scale else [self.exact]

    @property
    def own(self) -> str:
        return f"{self.rounded}/as the original rounds it"


@dataclass(frozen=True)
class Settled:
    outputs: Outputs
    """The original's."""
    ties: int


def settle_ties(pair: Counterparts, feeds: Feeds, tolerance: Tolerance, runtimes: Sequence[Evaluate]) -> Settled | None:
    """None unless the two models round some value differently, and only where it is a tie."""
    roundings = [each for each in map(_rounding, pair.before.nodes) if each and each.rounded in pair.names]
    if not roundings:
        return None
    shared = [name for each in roundings for name in (*each.operands, each.rounded) if name in pair.names]
    probed = values_of(pair.after.model, [pair.names[name] for name in shared], feeds, runtimes[1])
    theirs = {name: probed[pair.names[name]] for name in shared}
    steps = {each.rounded: theirs[each.rounded] for each in roundings}
    wanted = [name for each in roundings for name in (*each.operands, each.own)]
    ours = values_of(_taking(pair.before.model, roundings, steps), wanted, {**feeds, **steps}, runtimes[0])
    if not all(_parts_only_at_ties(each, ours, theirs, tolerance) for each in roundings):
        return None
    ties = sum(np.count_nonzero(ours[each.own] != steps[each.rounded]) for each in roundings)
    outputs = {info.name: ours[info.name] for info in pair.before.model.proto.graph.output}
    return Settled(outputs, int(ties)) if ties else None


def _rounding(node: NodeProto) -> _Rounding | None:
    match node.op_type, node.input, node.output:
        case "Round", [exact], [rounded]:
            return _Rounding(exact, None, rounded)
        case "QuantizeLinear", [exact, scale, *_], [rounded]:
            return _Rounding(exact, scale, rounded)
        case "DynamicQuantizeLinear", [exact], [rounded, scale, _]:
            return _Rounding(exact, scale, rounded)
    return None


def _taking(model: Model, roundings: Sequence[_Rounding], steps: Feeds) -> Model:
    """The model with each rounded value as an input."""
    cut, own_names = model.copy(), {each.rounded: each.own for each in roundings}
    for node in cut.proto.graph.node:
        node.output[:] = [own_names.get(name, name) for name in node.output]
    for name, array in steps.items():
        cut.proto.graph.input.add(name=name, type=TensorType.of_array(array).to_proto())
    return cut


def _parts_only_at_ties(rounding: _Rounding, ours: Outputs, theirs: Outputs, tolerance: Tolerance) -> bool:
    own, given = ours[rounding.own], theirs[rounding.rounded]
    if np.array_equal(own, given):
        return True
    exact, scale = np.asarray(ours[rounding.exact]), np.ravel(ours[rounding.scale] if rounding.scale else 1)
    # From the very same operands, another result is another way of rounding.
    has_moved = any(not np.array_equal(ours[name], theirs[name]) for name in rounding.operands if name in theirs)
    if not has_moved or own.shape != given.shape or scale.size != 1:
        return False
    in_steps = exact.astype(np.float64) / float(scale[0])
    is_tie = abs(in_steps % 1 - 0.5) <= tolerance.of(rounding.exact).allowed(exact) / abs(float(scale[0]))
    other_way = own + np.where(np.rint(exact / scale[0].astype(exact.dtype)) < in_steps, 1.0, -1.0)
    return bool(((given == own) | (is_tie & (given == other_way))).all())
