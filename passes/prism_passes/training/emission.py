"""Writing formulas into the main graph."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from prism_passes.dialect.bindings import Value
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.node import Node
from prism_passes.dialect.operators import ROOMY_OPSET
from prism_passes.dialect.program import Program
from prism_passes.errors import ModelError, Refusal
from prism_passes.rewrite.call import Operand
from prism_passes.rewrite.emission import Written, emit_plan
from prism_passes.rewrite.plan import Plan
from prism_passes.rewrite.planner import Planner
from prism_passes.rewrite.target import EVERYTHING
from prism_passes.rewrite.tensor import Tensor
from prism_passes.rewrite.trace import Trace
from prism_passes.targets.files import load_target


class Emitter:
    """Writes in the model's opset, in front of a node or else at the end, and where it can what `target` takes."""

    def __init__(self, program: Program, before: Node | None = None, *, target: str | None = "onnxruntime") -> None:
        self.program = program
        self.opset = program.opsets.setdefault("", ROOMY_OPSET)
        self.caveats: dict[str, None] = {}
        self._before = before
        self._preferred = Planner(load_target(target), self.opset) if target else None
        self._any_route = Planner(EVERYTHING, self.opset)
        self._written: Written = {}

    def plan(self, trace: Trace) -> Plan:
        if self._preferred:
            with suppress(Refusal):
                return self._preferred.route(trace)
        return self._any_route.route(trace)

    def write(self, plan: Plan, inputs: Sequence[Value | None], name: str) -> list[Value | None]:
        self.caveats.update(dict.fromkeys(plan.caveats))
        place = self._before or self.program.main.body.terminator
        assert place is not None
        return emit_plan(plan, inputs, Builder(place), name, shared=self._written)

    def apply(
        self, formula: Callable[..., Tensor | Sequence[Tensor]], inputs: Sequence[Value], name: str
    ) -> list[Value]:
        """The formula's results, for these inputs. Its nodes are named `name/Operator`."""
        try:
            trace = Trace.of_formula(formula, list(map(self._operand, inputs)), self.opset)
            return [value for value in self.write(self.plan(trace), inputs, name) if value is not None]
        except Refusal as refusal:
            raise ModelError.about(self.program.file, f"cannot add '{name}': {refusal}") from None

    def _operand(self, value: Value) -> Operand:
        if (tensor := self.program.tensor_type(value)) is None:
            raise Refusal(f"'{self.program.names.get(value)}' is not known to be a tensor; declare it in value_info")
        return Operand(tensor)
