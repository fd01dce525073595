"""A route, which is a rule's trace with a route for each step that the target does not take, and writing it out."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from prism_passes.dialect import types
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Value
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.fallbacks import Restatement
from prism_passes.rewrite.rule import Decomposition
from prism_passes.rewrite.tensor import Step, Tensor
from prism_passes.rewrite.trace import Trace


@dataclass(frozen=True, eq=False)
class Plan:
    rule: Decomposition
    trace: Trace
    steps: Sequence[Step]
    subplans: Mapping[Step, "Plan"]
    """For each step that the target does not take."""
    cost: float
    caveats: tuple[str, ...]
    """Where the route approximates."""
    fallbacks: tuple[Call, ...] = ()
    """What it leaves to the CPU."""
    is_provisional: bool = False
    """It has a Reshape or a Cast that the target does not take, which a neighbour's route may cancel."""

    @property
    def is_ideal(self) -> bool:
        return not self.caveats and not self.fallbacks

    def _numbered(
        self, inputs: Sequence[int | None], note: Callable[[Step, list[int | None]], list[int]]
    ) -> list[int | None]:
        values: dict[Tensor | None, int | None] = dict(zip(self.trace.inputs, inputs, strict=True))
        for step in self.steps:
            operands = [None if tensor is None else values[tensor] for tensor in step.inputs]
            results = self.subplans[step]._numbered(operands, note) if step in self.subplans else note(step, operands)
            values.update(zip(step.outputs, results, strict=False))
        return [None if tensor is None else values[tensor] for tensor in self.trace.outputs]

    @cached_property
    def schedule(self) -> tuple[list[tuple[Step, list[int | None]]], list[int | None]]:
        """The operators at the end of the route with their operands, none twice, and the results.

        Values are numbered: first the inputs, then the outputs of each operator.
        """
        steps: list[tuple[Step, list[int | None]]] = []
        numbers, written = itertools.count(), dict[Hashable, list[int]]()

        def note(step: Step, operands: list[int | None]) -> list[int]:
            key = step if isinstance(step, PlannedLoop) else step.call, *operands
            if key not in written:
                written[key] = [next(numbers) for _ in step.outputs]
                steps.append((step, operands))
            return written[key]

        return steps, self._numbered([next(numbers) for _ in self.trace.inputs], note)

    def final_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield from self.subplans[step].final_steps() if step in self.subplans else [step]
            if isinstance(step, PlannedLoop):
                yield from step.plan.final_steps()

    @cached_property
    def size(self) -> int:
        """How many operators it writes, at most."""
        return len(self.steps) - len(self.subplans) + sum(plan.size for plan in self._inner_plans())

    @cached_property
    def rule_names(self) -> list[str]:
        """Of the rules that it applies, in order of first use. A restatement is named only if it is all there is."""
        return list(dict.fromkeys(map(str, self._rules()))) or [str(self.rule)]

    def _rules(self) -> Iterator[Decomposition]:
        if not isinstance(self.rule, Restatement):
            yield self.rule
        for plan in dict.fromkeys(self._inner_plans()):
            yield from plan._rules()

    def _inner_plans(self) -> list["Plan"]:
        return [*self.subplans.values(), *(step.plan for step in self.steps if isinstance(step, PlannedLoop))]


@dataclass(frozen=True, eq=False, kw_only=True)
class PlannedLoop(Step):
    plan: Plan
    """The route of its body."""


Written = dict[tuple[Call, tuple[frozenset[Value | None], ...]], Sequence[Value]]


def emit_plan(
    plan: Plan,
    inputs: Sequence[Value | None],
    builder: Builder,
    prefix: str,
    kept: str = "",
    shared: Written | None = None,
) -> list[Value | None]:
    """Write the route's operators, named `prefix/Operator`; one of the kind `kept` is named `prefix` itself.

    Routes that are written one after another reuse each other's operators if they are given one `shared`.
    """

    def emit(step: Step, operands: list[Value | None]) -> Sequence[Value]:
        call, kind = step.call, step.call.operator.kind
        result_types = [types.NONE if output is None else str(output.type) for output in step.outputs]
        name = "" if not prefix or not step.inputs else prefix if kind == kept else f"{prefix}/{kind}"
        return builder.add(call.operator, operands, result_types, call.attributes.values(), name=name).results

    values, (steps, outputs) = list(inputs), plan.schedule
    for step, numbers in steps:
        operands = [None if number is None else values[number] for number in numbers]
        if isinstance(step, PlannedLoop):
            results = _emit_loop(step, operands, builder, prefix and f"{prefix}/Loop")
        elif shared is None:
            results = emit(step, operands)
        else:
            key = step.call, tuple(frozenset([value]) for value in operands)  # comparing a value with None raises
            results = shared[key] = shared.get(key) or emit(step, operands)
        values += results[: len(step.outputs)]
    return [None if number is None else values[number] for number in outputs]


def _emit_loop(step: PlannedLoop, operands: Sequence[Value | None], builder: Builder, name: str) -> Sequence[Value]:
    count = len(step.call.operands)
    arguments, results = (
        [str(x.type) for x in each if x is not None] for each in (step.plan.trace.inputs, step.outputs)
    )
    loop = builder.add(step.call.operator, operands[:count], results, name=name, regions={"body": arguments[:count]})
    body = loop.regions["body"]
    inner = Builder(body)
    yielded = emit_plan(step.plan, [*body.arguments, *operands[count:]], inner, name)
    inner.terminate("onnx.Yield", [value for value in yielded if value is not None])
    return loop.results
