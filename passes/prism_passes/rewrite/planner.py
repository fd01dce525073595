"""The planner: the cheapest route from a call to operators that a target takes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from prism_passes.dialect.operators import Operator
from prism_passes.errors import Refusal
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.rule import Decomposition, rules_for
from prism_passes.rewrite.standard_body import StandardBody, has_standard_body
from prism_passes.rewrite.trace import Step, Tensor, Trace

T = TypeVar("T")

_ASSUMED_DYNAMIC_SIZE = 64
_ELEMENTS_WORTH_ONE_OPERATOR = 4096


class Target(Protocol):
    def may_object(self, operator: Operator) -> bool:
        """False if every call of the operator is taken, which spares its nodes the need for known types."""

    def objection(self, call: Call) -> str | None:
        """Why the call is not taken, or None if it is."""


@dataclass(frozen=True)
class Plan:
    trace: Trace
    steps: Sequence[Step]
    subplans: Mapping[Step, "Plan"]
    """For each step that the target does not take."""
    cost: float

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


def can_decompose(operator: Operator) -> bool:
    return bool(rules_for(operator)) or has_standard_body(operator)


class Planner:
    def __init__(self, target: Target, loss_form: str | None = None) -> None:
        self._target = target
        self._loss_form = loss_form
        self._solved: dict[Call, Plan | Refusal] = {}
        self._unfinished: set[Call] = set()
        self._cycles_cut = 0

    def plan(self, call: Call) -> Plan:
        """Raises `Refusal` with what blocks each rule."""
        if call in self._unfinished:
            self._cycles_cut += 1
            raise Refusal("its rules lead back to it")
        outcome = self._solved.get(call)
        if outcome is None:
            cycles_before = self._cycles_cut
            self._unfinished.add(call)
            outcome = self._search(call)
            self._unfinished.remove(call)
            # An answer that a cycle cut short holds only under the calls that were unfinished then.
            if self._cycles_cut == cycles_before or not self._unfinished:
                self._solved[call] = outcome
        if isinstance(outcome, Refusal):
            raise Refusal(*outcome.args)
        return outcome

    def _search(self, call: Call) -> Plan | Refusal:
        own = rules_for(call.operator)
        rules: list[Decomposition] = [r for r in own if not self._loss_form or r.loss_form in (None, self._loss_form)]
        # An operator has rules of its own when the standard's body is unstable, so that is never a second choice.
        if not own and has_standard_body(call.operator):
            rules.append(StandardBody())
        plans, reasons = [], []
        for rule in rules:
            try:
                plans.append(self._follow(rule, call))
            except Refusal as refusal:
                reasons.append(str(refusal))
        if plans:
            return min(plans, key=lambda plan: plan.cost)
        return Refusal("; or ".join(dict.fromkeys(reasons)) or "there is no rule for it")

    def _follow(self, rule: Decomposition, call: Call) -> Plan:
        trace = rule.trace(call)
        steps, subplans, cost = trace.live_steps(), {}, 0.0
        for step in steps:
            if objection := self._target.objection(step.call):
                try:
                    subplans[step] = self.plan(step.call)
                except Refusal as refusal:
                    raise Refusal(f"it needs {step.call.operator}, which {objection}, and {refusal}") from None
            cost += subplans[step].cost if step in subplans else _cost(step)
        return Plan(trace, steps, subplans, cost)


def _cost(step: Step) -> float:
    """One for the operator, and more for each element it writes."""
    if not step.inputs:
        return 0
    shapes = [(None, None) if out.type.shape is None else out.type.shape for out in step.outputs if out is not None]
    elements = sum(math.prod(_ASSUMED_DYNAMIC_SIZE if size is None else size for size in shape) for shape in shapes)
    return 1 + elements / _ELEMENTS_WORTH_ONE_OPERATOR
