"""What a kernel does to a total on its way to memory, which spares a pass over the result for each step."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from prism_passes.analysis import Constraints, Shaped
from prism_passes.analysis.shapes.layout import reshape
from prism_passes.backend.codegen.expressions import F32, Expr
from prism_passes.backend.codegen.workgroup import Workgroup
from prism_passes.backend.emit.function import TensorValue
from prism_passes.backend.kernels.activation import Step, applied, step_of
from prism_passes.backend.selection import Kernel
from prism_passes.dialect import types
from prism_passes.dialect.operators import KERNELS
from prism_passes.dialect.program import Node, Value
from prism_passes.errors import Refusal
from prism_passes.rewrite import require
from prism_passes.rewrite.algebra import Reader
from prism_passes.rewrite.fusion import Fused, fusion
from prism_passes.rewrite.pattern import Found, Pattern

T = TypeVar("T")

EPILOGUE = "epilogue"
_OF_COLUMNS = {"bias": operator.add, "scale": operator.mul}
_OF_ELEMENTS = {"add": operator.add, "mul": operator.mul}
_WITH_OPERANDS = {*_OF_COLUMNS, *_OF_ELEMENTS, "reshape"}
_MOST_STEPS = 8
_FINISHING: set[str] = set()


@dataclass(frozen=True, kw_only=True)
class Finishing(Kernel):
    """A kernel with an epilogue, whose operands are its last inputs."""

    epilogue: tuple[str, ...] = ()
    """Activations; "bias" and "scale" for each column; "add" and "mul" for each element; "float"; and "reshape"."""
    numbers: tuple[float, ...] = ()
    """Those of the activations, in order."""

    def __init_subclass__(cls, *, name: str = "") -> None:
        super().__init_subclass__(name=name)
        _FINISHING.add(f"{KERNELS}.{name}")

    def _operands(self, inputs: Sequence[T]) -> Iterator[tuple[str, T | None]]:
        rest = list(inputs[len(inputs) - sum(step in _WITH_OPERANDS for step in self.epilogue) :])
        return ((step, rest.pop(0) if step in _WITH_OPERANDS and rest else None) for step in self.epilogue)

    def finished(self, c: Constraints, total: Shaped, inputs: Sequence[Shaped]) -> Shaped:
        """The shape function of the epilogue."""
        columns = total.shape[-1]
        for step, x in self._operands(inputs):
            if step == "float":
                total = Shaped(types.FLOAT32, total.shape)
            elif step in _WITH_OPERANDS and x is None:
                raise Refusal(f"its step '{step}' lacks an operand")
            elif x is not None and step == "reshape":
                total = reshape(c, total, x, allowzero=0)
            elif x is not None and step in _OF_COLUMNS:
                c.require_equal(x.count, columns, f"it needs one {step} for each output channel")
            elif x is not None:
                c.require_shape(x.shape, total.shape, "what it adds or multiplies by has another shape")
        return total

    def buffers(self, inputs: Sequence[TensorValue]) -> list[TensorValue]:
        """The inputs that the body reads."""
        operands = [(step, x) for step, x in self._operands(inputs) if x is not None]
        return [*inputs[: len(inputs) - len(operands)], *(x for step, x in operands if step != "reshape")]


class Output:
    """A workgroup's first result."""

    def __init__(self, kernel: Finishing, workgroup: Workgroup) -> None:
        self._steps, self._numbers = [step for step in kernel.epilogue if step != "reshape"], kernel.numbers
        count = sum(step in _WITH_OPERANDS for step in self._steps)
        self._operands, self.buffer = workgroup.inputs[len(workgroup.inputs) - count :], workgroup.results[0]

    def store(self, total: Expr, at: Expr, column: Expr, count: Expr | None = None) -> None:
        """Neighbouring columns: all lanes, or the first `count`."""
        operands, numbers, lanes = iter(self._operands), [*self._numbers], total.lanes or 1
        count = column.like(lanes) if count is None else count
        for step in self._steps:
            if combine := (_OF_COLUMNS | _OF_ELEMENTS).get(step):
                total = combine(total, next(operands).load_first(column if step in _OF_COLUMNS else at, count, lanes))
            else:
                total = total.to(F32) if step == "float" else applied(step, total, numbers)
        self.buffer.store_first(total, at, count)

    def prefetch(self, at: Expr, lanes: int) -> None:
        self.buffer.prefetch(at, lanes, use="write")
        for step, buffer in zip((step for step in self._steps if step in _WITH_OPERANDS), self._operands, strict=True):
            if step in _OF_ELEMENTS:
                buffer.prefetch(at, lanes)


class _OfAKernel(Pattern):
    """Any node that alone reads the result of a kernel with an epilogue."""

    def match(self, value: Value, found: Found) -> Iterator[Found]:
        program = found.reader.program
        if node := program.producer(value):
            for kernel in filter(None, map(program.producer, node.operands[::-1])):
                if kernel.dialect_name in _FINISHING and kernel.only_user is node:
                    yield found.including(node, kernel)


@fusion(EPILOGUE, _OfAKernel(), domain=KERNELS, literal=True)
def further_step(found: Found) -> Fused:
    node, kernel = found.nodes
    steps, numbers = kernel.attribute("epilogue") or [], kernel.attribute("numbers") or []
    require(len(steps) < _MOST_STEPS, "its kernel cannot take a further step")
    step, operands = _step(node, kernel, found.reader)
    kept = {name: kernel.attribute(name) for name in kernel.attributes}
    extended = {"epilogue": [*steps, step.function], "numbers": [*numbers, *step.numbers] or None}
    return Fused(kernel.operator.kind, [*kernel.operands, *operands], kept | extended, named_after=kernel)


def _step(node: Node, kernel: Node, reader: Reader) -> tuple[Step, list[Value]]:
    (total,), others = kernel.results, [x for x in node.operands if x not in kernel.results]
    shape, dtype = reader.shape(total) or (None,), reader.float_type(total)
    if node.is_a("Cast") and dtype is None and reader.float_type(node.results[0]) == types.FLOAT32:
        return Step("float"), []
    if node.is_a("Reshape") and node.operands[0] == total and not node.attribute("allowzero"):
        require(shape[-1] and (reader.shape(node.results[0]) or ())[-1:] == shape[-1:], "it changes the columns")
        require("layout" not in kernel.attributes, "its kernel needs the image's shape")
        require(
            all(x.is_a("Add", "Mul", "Relu", "prism.activation") for x in node.program.users(node.results[0])),
            "nothing follows",
        )
        return Step("reshape"), others
    require(dtype in (types.FLOAT32, types.FLOAT64), "each step would have to round")
    if step := step_of(node, total, reader):
        return step, []
    require(node.is_a("Add", "Mul") and reader.have_same_shape(total, node.results[0]), "it is not a step")
    whole, of_columns = ("add", "bias") if node.is_a("Add") else ("mul", "scale")
    *ones, last = reader.shape(others[0]) or (None,)
    if set(ones) <= {1} and last is not None and last == shape[-1]:
        return Step(of_columns), others
    require(reader.have_same_shape(total, others[0]), "its other operand may broadcast")
    return Step(whole), others
