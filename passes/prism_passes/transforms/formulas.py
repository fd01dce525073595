"""Writing a formula in the rules' language straight into a program, for passes that look at more than one node."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Node, Value
from prism_passes.errors import Refusal
from prism_passes.rewrite import Tensor
from prism_passes.rewrite.plan import emit_plan
from prism_passes.rewrite.planner import Planner
from prism_passes.rewrite.target import EVERYTHING
from prism_passes.rewrite.trace import Trace


class Formula:
    def __init__(self, place: Node, trace: Trace, *, folds: bool) -> None:
        self._place, self._trace, self._folds = place, trace, folds
        self._tensors: dict[Value, Tensor] = {}

    def __call__(self, value: Value) -> Tensor:
        """The program's value, as an input."""
        if value not in self._tensors:
            program = self._place.program
            if (tensor := program.tensor_type(value)) is None:
                raise Refusal("it works on something that is not known to be a tensor")
            self._tensors[value] = Tensor(tensor, program.constant(value) if self._folds else None)
        return self._tensors[value]

    def write(self, results: Sequence[Tensor]) -> list[Value]:
        """Once, in front of the node and under its name."""
        self._trace.inputs, self._trace.outputs = [*self._tensors.values()], [*results]
        plan = Planner(EVERYTHING, self._trace.opset).route(self._trace)
        values = emit_plan(plan, list(self._tensors), Builder(self._place), self._place.name)
        return [value for value in values if value is not None]


@contextmanager
def formula_at(place: Node, *, folds: bool = True) -> Iterator[Formula]:
    """Unless it `folds`, constants stay the values that they are, as a weight must."""
    with Trace(place.program.opsets[""], ()).active() as trace:
        yield Formula(place, trace, folds=folds)
