"""The planner: the cheapest route from a call to operators that a target takes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from prism_passes import limits
from prism_passes.dialect import operators
from prism_passes.dialect.caching import Memo
from prism_passes.dialect.operators import Operator
from prism_passes.errors import Inapplicable, NoRule, Refusal
from prism_passes.rewrite.binding import OLDEST_OPSET
from prism_passes.rewrite.call import Call, is_misread
from prism_passes.rewrite.fallbacks import Restatement, StandardBody, has_standard_body, retypings
from prism_passes.rewrite.plan import Plan, PlannedLoop
from prism_passes.rewrite.rule import Decomposition, Rule, rules_for, try_rule
from prism_passes.rewrite.target import Target
from prism_passes.rewrite.tensor import Step
from prism_passes.rewrite.trace import LoopStep, Trace

MISREAD = "has sizes that ONNX's shape inference gets wrong"
_ASSUMED_DYNAMIC_SIZE = 64
_ELEMENTS_WORTH_ONE_OPERATOR = 4096
_MOST_CALLS_OF_ONE_OPERATOR_IN_A_CHAIN = 5


def can_decompose(operator: Operator) -> bool:
    newest = operators.operator(operator.kind, operator.domain, operators.NEWEST_OPSET)
    return any(rules_for(version) or has_standard_body(version) for version in (operator, newest))


def not_in_opset(wanted: Operator) -> str:
    return f"is {'different' if wanted.schema else 'not'} in opset {wanted.opset}"


class _Indirect(Refusal):
    """A route fails at one of the operators that it needs."""


class _Circular(_Indirect):
    """A route that fails only because it leads back to a call that is still being planned."""


class _Unspellable(Refusal):
    """The opset cannot say the same with the same operator. Why its rules fail says more."""


class Planner:
    def __init__(self, target: Target, opset: int, loss_form: str | None = None, *, approximate: bool = False) -> None:
        self.target = target
        self.opset = opset
        self._loss_form = loss_form
        self._approximate = approximate
        self._solved: dict[Call, Plan] = {}
        self._failed: dict[Call, Refusal] = {}
        self._unfinished: list[Call] = []
        self.objection: Callable[[Call], str | None] = Memo(self._objection).__getitem__

    def _objection(self, call: Call) -> str | None:
        """Why the call cannot stay: the opset lacks it, or the target does not take it."""
        operator = call.operator
        if operator.domain or operator.schema is None or operator.opset == self.opset:
            return self._objection_in_opset(call)
        wanted = operators.operator(operator.kind, "", self.opset)
        if wanted.schema is operator.schema or (wanted.schema is not None and not self.target.lists(wanted)):
            return self._objection_in_opset(replace(call, operator=wanted))
        return not_in_opset(wanted)

    def _objection_in_opset(self, call: Call) -> str | None:
        return self.target.objection(call) or (MISREAD if is_misread(call) else None)

    def plan(self, call: Call) -> Plan:
        """Raises `Refusal` with what blocks the rules."""
        if self.opset < OLDEST_OPSET:
            raise Refusal(f"opset {self.opset} is too old to write its replacement in", "add --opset 13")
        if solved := self._solved.get(call):
            return solved
        if call in self._failed:
            raise type(self._failed[call])(*self._failed[call].args)
        same_operator = [other for other in self._unfinished if other.operator.kind == call.operator.kind]
        if call in same_operator or len(same_operator) >= _MOST_CALLS_OF_ONE_OPERATOR_IN_A_CHAIN:
            raise _Circular("its rules lead back to it")
        failed_before = len(self._failed)
        self._unfinished.append(call)
        try:
            outcome = self._search(call)
        finally:
            self._unfinished.pop()
        if isinstance(outcome, Plan) or not self._unfinished:
            # What failed while this call was unfinished may have failed only for that.
            while len(self._failed) > failed_before:
                self._failed.popitem()
        if isinstance(outcome, Plan):
            self._solved[call] = outcome
            return outcome
        self._failed[call] = outcome
        raise type(outcome)(*outcome.args)

    def route(self, formula: Trace) -> Plan:
        """For a trace that stands for no one operator."""
        return self.follow(Restatement(self.opset), formula)

    def follow(self, rule: Decomposition, trace: Trace, bound: float = math.inf) -> Plan:
        """Route each step of a trace that cannot stay. Gives up once the cost passes `bound`."""
        steps, subplans, cost, caveats = trace.live_steps(), {}, 0.0, []
        if isinstance(rule, Rule) and rule.error:
            caveats.append(f"approximates {rule.kind}, with an error of {rule.error}")
        for index, step in enumerate(steps):
            if isinstance(step, LoopStep):
                steps[index] = loop = self._follow_loop(rule, step, step.body)
                caveats += loop.plan.caveats
                cost += _ASSUMED_DYNAMIC_SIZE * loop.plan.cost
            elif step.call.operator.kind != "Constant" and (objection := self.objection(step.call)):
                try:
                    subplans[step] = self.plan(step.call)
                except Refusal as refusal:
                    if isinstance(rule, Restatement):
                        raise
                    reason = f"it needs {step.call.operator}, which {objection}, and {refusal.reason}"
                    raise (_Circular if isinstance(refusal, _Circular) else _Indirect)(reason, refusal.remedy) from None
                caveats += subplans[step].caveats
            cost += subplans[step].cost if step in subplans else self._cost(step)
            if cost > bound:
                raise Refusal("it costs too much")
        return Plan(rule, trace, steps, subplans, cost, tuple(dict.fromkeys(caveats)))

    def _follow_loop(self, rule: Decomposition, step: Step, body: Trace) -> PlannedLoop:
        if self.objection(step.call):
            if step.inputs[0] is not None and step.inputs[0].constant is not None:
                most = f"{limits.MOST_UNROLLED_TURNS:,} steps"
                raise Refusal(f"its sequence passes the limit of {most}, for lack of a Loop", "run it in pieces")
            raise Refusal("the length of its sequence must be static, for lack of a Loop", "fix it with --input-shape")
        return PlannedLoop(step.call, step.inputs, step.outputs, plan=self.follow(rule, body))

    def _search(self, call: Call) -> Plan | Refusal:
        traces, refusals, best = [], [], None
        for rule in self._candidates(call):
            try:
                trace = self._trace(rule, call)
            except Refusal as refusal:
                if not isinstance(rule, Restatement):
                    refusals.append(refusal)
                elif not rule.retyping:
                    refusals.append(_Unspellable(*refusal.args))
                continue
            traces.append((rule, trace))
            # A change of opset alone is no reason to trade an operator for others, however cheap they look.
            if rule == Restatement(self.opset) and self._is_taken_whole(trace):
                return self.follow(rule, trace)
        # The route that looks cheapest goes first, so that it bounds the others.
        for rule, trace in sorted(traces, key=lambda pair: sum(map(_usual_cost, pair[1].live_steps()))):
            try:
                plan = self.follow(rule, trace, math.inf if best is None or best.caveats else best.cost)
            except Refusal as refusal:
                refusals.insert(0, refusal)
                continue
            if best is None or (len(plan.caveats), plan.cost) < (len(best.caveats), best.cost):
                best = plan
        return best or _most_telling(refusals)

    def _is_taken_whole(self, trace: Trace) -> bool:
        steps = [step for step in trace.live_steps() if step.call.operator.kind != "Constant"]
        return not any(self.objection(step.call) for step in steps)

    def _candidates(self, call: Call) -> Iterator[Decomposition]:
        operator, own = call.operator, rules_for(call.operator)
        yield from (rule for rule in own if not self._loss_form or rule.loss_form in (None, self._loss_form))
        if operator.schema is None or operator.domain:
            return
        newest = operators.operator(operator.kind, "", operators.NEWEST_OPSET)
        wanted = operators.operator(operator.kind, "", self.opset)
        if wanted.schema not in (None, operator.schema):
            yield Restatement(self.opset)
        # An operator has rules of its own when the standard's body is unstable, so that is never a second choice.
        if set(rules_for(newest)) - set(own):
            yield Restatement(operators.NEWEST_OPSET)
        elif not own and has_standard_body(operator):
            yield StandardBody()
        elif not own and has_standard_body(newest):
            yield Restatement(operators.NEWEST_OPSET)
        yield from (Restatement(self.opset, retyping) for retyping in retypings(call))

    def _trace(self, rule: Decomposition, call: Call) -> Trace:
        trace = try_rule(rule, call, self.opset)
        if isinstance(rule, Rule) and rule.error and not self._approximate:
            raise Refusal(
                f"it has only an approximation, with an error of {rule.error}", "allow that with --approximate"
            )
        if isinstance(rule, Restatement) and rule.retyping:
            (retyped,) = (step.call for step in trace.live_steps() if step.call.operator.kind == call.operator.kind)
            if self.objection(retyped):
                raise Refusal("a wider type does not help")
        return trace

    def _cost(self, step: Step) -> float:
        return _usual_cost(step) * self.target.cost(step.call) if step.inputs else 0


def _usual_cost(step: Step) -> float:
    """One for the operator, and more for each element it writes."""
    if not step.inputs:
        return 0
    shapes = [(None, None) if out.type.shape is None else out.type.shape for out in step.outputs if out is not None]
    elements = sum(math.prod(_ASSUMED_DYNAMIC_SIZE if size is None else size for size in shape) for shape in shapes)
    return 1 + elements / _ELEMENTS_WORTH_ONE_OPERATOR


def _most_telling(refusals: Sequence[Refusal]) -> Refusal:
    """A remedy says more than a dead end, and a dead end more than a circle."""
    refusals = [refusal for refusal in refusals if not isinstance(refusal, Inapplicable)]
    if not refusals:
        return NoRule("there is no rule for it")
    dead_ends = [refusal for refusal in refusals if not isinstance(refusal, _Circular)]
    dead_ends = [each for each in dead_ends if not isinstance(each, _Unspellable)] or dead_ends
    distinct = {str(refusal): refusal for refusal in dead_ends or refusals}.values()
    first, *others = sorted(distinct, key=lambda refusal: (not refusal.remedy, len(str(refusal))))
    if not others or isinstance(others[0], _Indirect):
        return (Refusal if dead_ends else _Circular)(*first.args)
    return (Refusal if dead_ends else _Circular)(f"{first}; or {others[0].reason}", others[0].remedy)
