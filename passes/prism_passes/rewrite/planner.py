"""The planner: the cheapest route from a call to operators that a target takes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from prism_passes import limits
from prism_passes.dialect import operators
from prism_passes.dialect.caching import Memo
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.types import FLOAT32, FLOAT64, INT32, INT64, TensorType
from prism_passes.errors import Inapplicable, NoRule, Refusal
from prism_passes.rewrite.binding import OLDEST_OPSET
from prism_passes.rewrite.call import Call, Operand, is_misread, result_types_or_problem
from prism_passes.rewrite.facts import TraceFacts
from prism_passes.rewrite.fallbacks import (
    Restatement,
    StandardBody,
    WithDefaults,
    has_standard_body,
    narrowings,
    retypings,
)
from prism_passes.rewrite.plan import Plan, PlannedLoop
from prism_passes.rewrite.rule import HIGH_RANK, Decomposition, Rule, rules_for, try_rule
from prism_passes.rewrite.target import EVERYTHING, Target
from prism_passes.rewrite.tensor import Step
from prism_passes.rewrite.trace import LoopStep, Trace

MISREAD = "has sizes that ONNX's shape inference gets wrong"
_ASSUMED_DYNAMIC_SIZE = 64
_ELEMENTS_WORTH_ONE_OPERATOR = 4096
_MOST_CALLS_OF_ONE_OPERATOR_IN_A_CHAIN = 5
_COST_OF_A_PROVISIONAL_STEP = 4
_CONVERTIBLE = [{INT32, np.dtype(wide)} for wide in ("int64", "uint32", "uint64")] + [{FLOAT32, FLOAT64}]
_SHAPE_OF_A_ROW = TensorType(INT64, (2,)), np.array([1, 2], INT64)


def can_decompose(operator: Operator) -> bool:
    newest = operators.operator(operator.kind, operator.domain, operators.NEWEST_OPSET)
    return any(rules_for(version) or has_standard_body(version) for version in (operator, newest))


def spelled(call: Call, target: Target, opset: int) -> Iterator[tuple[Rule, Trace]]:
    rules = {str(rule): rule for rule in rules_for(call.operator)} if target.spellings(call.operator.kind) else {}
    for rule in filter(None, map(rules.get, target.spellings(call.operator.kind))):
        with suppress(Refusal):
            yield rule, try_rule(rule, call, opset)


def not_in_opset(wanted: Operator) -> str:
    return f"is {'different' if wanted.schema else 'not'} in opset {wanted.opset}"


class _Indirect(Refusal):
    """A route fails at one of the operators that it needs."""


class _Circular(_Indirect):
    """A route that fails only because it leads back to a call that is still being planned."""


class _Unspellable(Refusal):
    """The opset cannot say the same with the same operator. Why its rules fail says more."""


class _Inexact(Refusal):
    """A narrower type would do."""


class Planner:
    def __init__(
        self,
        target: Target,
        opset: int,
        loss_form: str | None = None,
        *,
        approximate: bool = False,
        narrows: bool = False,
        may_defer: bool = False,
    ) -> None:
        """With `may_defer` a plan may be provisional, and the caller has to look at the result again."""
        self.narrows, self._may_defer = narrows, may_defer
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
        if moved := self._in_opset(call):
            return self._objection_in_opset(moved)
        wanted = operators.operator(call.operator.kind, "", self.opset)
        if wanted.schema is not None and not self.target.lists(wanted):
            return self._objection_in_opset(replace(call, operator=wanted))
        return not_in_opset(wanted)

    def _in_opset(self, call: Call) -> Call | None:
        """None if the operator is not the same there."""
        operator = call.operator
        if operator.domain or operator.schema is None or operator.opset == self.opset:
            return call
        wanted = operators.operator(operator.kind, "", self.opset)
        return replace(call, operator=wanted) if wanted.schema is operator.schema else None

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

    def follow(self, rule: Decomposition, trace: Trace, bound: float = math.inf, call: Call | None = None) -> Plan:
        """Route each step of a trace that cannot stay. Gives up once the cost passes `bound`."""
        steps, subplans, cost, inner = trace.live_steps(), dict[Step, Plan](), 0.0, []
        facts = TraceFacts(trace, call) if self.narrows else None
        for index, step in enumerate(steps):
            if isinstance(step, LoopStep):
                steps[index] = loop = self._follow_loop(rule, step, step.body)
                inner.append(loop.plan)
                cost += _ASSUMED_DYNAMIC_SIZE * loop.plan.cost
            elif step.call.operator.kind != "Constant":
                known = facts.call_of(step) if facts else step.call
                if facts and self._in_opset(step.call) and facts.folds(step):
                    continue
                if objection := self.objection(replace(known, bounds=()) if known.bounds else known):
                    inner.append(subplans.setdefault(step, self._plan_step(rule, known, objection)))
            cost += subplans[step].cost if step in subplans else self._cost(step)
            if cost > bound:
                raise Refusal("it costs too much")
        caveats = dict.fromkeys([*filter(None, [_caveat(rule)]), *(each for plan in inner for each in plan.caveats)])
        fallbacks = tuple(each for plan in inner for each in plan.fallbacks)
        is_provisional = any(plan.is_provisional for plan in inner)
        return Plan(rule, trace, steps, subplans, cost, tuple(caveats), fallbacks, is_provisional)

    def _plan_step(self, rule: Decomposition, call: Call, objection: str) -> Plan:
        try:
            return self.plan(call)
        except Refusal as refusal:
            if isinstance(rule, Restatement):
                raise
            reason = f"it needs {call.operator}, which {objection}, and {refusal.reason}"
            raise (_Circular if isinstance(refusal, _Circular) else _Indirect)(reason, refusal.remedy) from None

    def _follow_loop(self, rule: Decomposition, step: Step, body: Trace) -> PlannedLoop:
        if self.objection(step.call):
            if step.inputs[0] is not None and step.inputs[0].constant is not None:
                most = f"{limits.MOST_UNROLLED_TURNS:,} steps"
                raise Refusal(f"its sequence passes the limit of {most}, for lack of a Loop", "run it in pieces")
            raise Refusal("the length of its sequence must be static, for lack of a Loop", "fix it with --input-shape")
        return PlannedLoop(step.call, step.inputs, step.outputs, plan=self.follow(rule, body))

    def _search(self, call: Call) -> Plan | Refusal:
        for spelling, trace in spelled(call, self.target, self.opset):
            return Planner(EVERYTHING, self.opset).follow(spelling, trace)
        traces, refusals, best = [], [], self._staying(call)
        for rule in self._candidates(call):
            try:
                trace = self._trace(rule, call)
            except Refusal as refusal:
                if not isinstance(rule, Restatement) or isinstance(refusal, _Inexact):
                    refusals.append(refusal)
                elif not rule.retyping:
                    refusals.append(_Unspellable(*refusal.args))
                continue
            traces.append((rule, trace))
            # A change of opset alone is no reason to trade an operator for others, however cheap they look.
            if rule == Restatement(self.opset) and self._is_taken_whole(trace):
                return self.follow(rule, trace, call=call)
        # The route that looks cheapest goes first, so that it bounds the others.
        for rule, trace in sorted(traces, key=lambda pair: sum(map(_usual_cost, pair[1].live_steps()))):
            try:
                plan = self.follow(rule, trace, math.inf if best is None or best.caveats else best.cost, call)
            except Refusal as refusal:
                refusals.insert(0, refusal)
                continue
            if best is None or _is_better(plan, best):
                best = plan
        return best or _most_telling(refusals)

    def _staying(self, call: Call) -> Plan | None:
        """At a price, a call may stay that leaves the chip, or that only converts a value for its neighbours."""
        if (moved := self._in_opset(call)) is None or is_misread(moved):
            return None
        moved, factor = replace(moved, bounds=()), self.target.fallback_cost(moved)
        is_provisional = self._may_defer and self._is_conversion(moved)
        if not (factor or is_provisional) or not moved.operator.schema:
            return None
        with Trace(self.opset, call.operands).active() as trace:
            trace.outputs = list(trace.record(moved, tuple(trace.inputs)))
        (step,) = steps = trace.live_steps()
        cost = _usual_cost(step) * (factor if factor and not is_provisional else _COST_OF_A_PROVISIONAL_STEP)
        return Plan(
            Restatement(self.opset), trace, steps, {}, cost, (), (moved,) * (not is_provisional), is_provisional
        )

    def _is_conversion(self, call: Call) -> bool:
        """Between a type or a rank that the target has, and one that it lacks."""
        kind, first = str(call.operator), next(iter(call.operands), None)
        if kind not in ("Cast", "Reshape") or first is None or not self.target.lists(call.operator):
            return False
        (result,) = call.result_types()
        assert result is not None
        if kind == "Cast":
            return {first.type.dtype, result.dtype} in _CONVERTIBLE and not self.target.fallback_cost(call)
        if not (first.type.is_static and result.is_static) or max(first.type.rank or 0, result.rank or 0) < HIGH_RANK:
            return False
        vector = Operand(TensorType(first.type.dtype, (2,)))
        return not self.objection(Call.of(call.operator, [], [vector, Operand.of(*_SHAPE_OF_A_ROW)], [True]))

    def _is_taken_whole(self, trace: Trace) -> bool:
        steps = [step for step in trace.live_steps() if step.call.operator.kind != "Constant"]
        return not any(self.objection(step.call) for step in steps)

    def _candidates(self, call: Call) -> Iterator[Decomposition]:
        operator = call.operator
        allowed = [rule for rule in rules_for(operator) if str(rule) not in self.target.avoided]
        own = [rule for rule in allowed if not rule.is_spelling]
        form = self._loss_form
        yield from (rule for rule in allowed if (rule.loss_form == form if form and rule.loss_form else rule in own))
        if operator.schema is None or operator.domain:
            return
        newest = operators.operator(operator.kind, "", operators.NEWEST_OPSET)
        wanted = operators.operator(operator.kind, "", self.opset)
        if wanted.schema not in (None, operator.schema):
            yield Restatement(self.opset)
        # An operator has rules of its own when the standard's body is unstable, so that is never a second choice.
        if set(rules_for(newest)) - set(rules_for(operator)):
            yield Restatement(operators.NEWEST_OPSET)
        elif not own and has_standard_body(operator):
            yield StandardBody()
        elif not own and has_standard_body(newest):
            yield Restatement(operators.NEWEST_OPSET)
        yield from (Restatement(self.opset, retyping) for retyping in retypings(call))
        if self.narrows and not isinstance(result_types_or_problem(call), str):
            yield from narrowings(call, self.opset, self.target.precision)
            yield from [WithDefaults()] if operator.opset == self.opset else []

    def _trace(self, rule: Decomposition, call: Call) -> Trace:
        trace = try_rule(rule, call, self.opset)
        if isinstance(rule, Rule) and rule.error and not self._approximate:
            raise Refusal(
                f"it has only an approximation, with an error of {rule.error}", "allow that with --approximate"
            )
        if isinstance(rule, WithDefaults) and self.objection(trace.live_steps()[0].call):
            raise Inapplicable("its defaults do not help")
        if isinstance(rule, Restatement) and rule.retyping:
            if all(self.objection(x.call) for x in trace.live_steps() if x.call.operator.kind == call.operator.kind):
                raise Refusal("another type does not help")
            if rule.error and not self._approximate:
                raise _Inexact(f"it has only a route that {rule.error}", "allow that with --approximate")
        return trace

    def _cost(self, step: Step) -> float:
        return _usual_cost(step) * self.target.cost(step.call) if step.inputs else 0


def _caveat(rule: Decomposition) -> str | None:
    if isinstance(rule, Rule) and rule.error:
        return f"approximates {rule.kind}, with an error of {rule.error}"
    return rule.error if isinstance(rule, Restatement) else None


def _is_better(plan: Plan, other: Plan) -> bool:
    """An exact route wins at any cost, unless it leaves the chip."""
    if bool(plan.fallbacks) != bool(other.fallbacks):
        return plan.cost < other.cost
    return (len(plan.caveats), plan.cost) < (len(other.caveats), other.cost)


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
