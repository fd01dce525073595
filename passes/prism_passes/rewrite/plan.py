"""A route: a rule's trace, and a route for each of its steps that the target does not take."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from prism_passes.rewrite.restatement import Restatement
from prism_passes.rewrite.rule import Decomposition
from prism_passes.rewrite.tensor import Tensor
from prism_passes.rewrite.trace import Step, Trace

T = TypeVar("T")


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

    def run(
        self, inputs: Sequence[T | None], emit: Callable[[Step, list[T | None]], Sequence[T | None]]
    ) -> list[T | None]:
        """Hand `emit` each operator at the end of the route, in order, and return the results."""
        values: dict[Tensor | None, T | None] = dict(zip(self.trace.inputs, inputs, strict=True))
        for step in self.steps:
            operands = [None if tensor is None else values[tensor] for tensor in step.inputs]
            results = self.subplans[step].run(operands, emit) if step in self.subplans else emit(step, operands)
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

        return steps, self.run([next(numbers) for _ in self.trace.inputs], note)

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
