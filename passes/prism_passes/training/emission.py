"""Writing formulas into the main graph."""

from collections.abc import Callable, Sequence

from prism_passes.dialect.bindings import Value
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.errors import ModelError, Refusal, printable
from prism_passes.rewrite.call import Operand
from prism_passes.rewrite.emission import Written, emit_plan
from prism_passes.rewrite.planner import Plan, Planner
from prism_passes.rewrite.restatement import Restatement
from prism_passes.rewrite.target import EVERYTHING
from prism_passes.rewrite.tensor import Tensor
from prism_passes.rewrite.trace import Trace
from prism_passes.targets.files import load_target


class Emitter:
    """Writes in the model's opset, in front of a node or else at the end, and where it can what `target` takes."""

    def __init__(self, program: Program, before: Node | None = None, *, target: str | None = "onnxruntime") -> None:
        self.program = program
        self.opset = program.opsets.setdefault("", 18)
        self.caveats: dict[str, None] = {}
        self._before = before
        self._planners = [
            Planner(each, self.opset) for each in (load_target(target) if target else EVERYTHING, EVERYTHING)
        ]
        self._written: Written = {}

    def plan(self, trace: Trace) -> Plan:
        preferred, any_route = self._planners
        try:
            return preferred.follow(Restatement(self.opset), trace)
        except Refusal:
            return any_route.follow(Restatement(self.opset), trace)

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
            with Trace(self.opset, list(map(self._operand, inputs))).active() as trace:
                returned = formula(*trace.inputs)
                results = [returned] if isinstance(returned, Tensor) else list(returned)
                trace.finish(results, [None] * len(results), [True] * len(results))
            return [value for value in self.write(self.plan(trace), inputs, name) if value is not None]
        except Refusal as refusal:
            raise ModelError.about(self.program.file, printable(f"cannot add '{name}': {refusal}")) from None

    def _operand(self, value: Value) -> Operand:
        if (tensor := self.program.tensor_type(value)) is None:
            raise Refusal(f"'{self.program.names.get(value)}' is not known to be a tensor; declare it in value_info")
        return Operand(tensor)
