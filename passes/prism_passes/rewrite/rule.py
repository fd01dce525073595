"""Decomposition rules and their registry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from prism_passes.dialect import operators
from prism_passes.dialect.operators import Operator
from prism_passes.rewrite.binding import OLDEST_OPSET, Binding
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.trace import Tensor, Trace, widened

F = TypeVar("F", bound=Callable[..., Any])


class Decomposition(Protocol):
    def trace(self, call: Call) -> Trace:
        """What replaces the call. Raises `Refusal` if this does not apply to it."""


@dataclass(frozen=True)
class Rule:
    kind: str
    binding: Binding
    widen: bool
    loss_form: str | None

    def trace(self, call: Call) -> Trace:
        result_types = call.result_types()
        trace = Trace(call.operator.opset, call.operands)
        inputs = self.binding.inputs(call, trace.inputs, trace.constant)
        returned = self.binding.function(*(widened(inputs) if self.widen else inputs), **self.binding.keywords(call))
        trace.finish([returned] if isinstance(returned, Tensor) else returned, result_types, call.wanted)
        return trace

    def __str__(self) -> str:
        return f"{self.kind}.{self.binding.function.__name__}"


_RULES: dict[str, list[Rule]] = {}


def decomposition(
    kind: str,
    *,
    since: int = OLDEST_OPSET,
    until: int = operators.NEWEST_OPSET,
    widen: bool = False,
    loss_form: str | None = None,
) -> Callable[[F], F]:
    """Register a function as one way to compute an operator from others.

    With `widen`, half-precision inputs arrive as float32. Results are cast to the types that the operator returns.
    """

    def register(function: F) -> F:
        _RULES.setdefault(kind, []).append(Rule(kind, Binding(function, kind, since, until), widen, loss_form))
        return function

    return register


def rules_for(operator: Operator) -> Sequence[Rule]:
    rules = _RULES.get(operator.kind, []) if operator.domain == "" and operator.schema else []
    return [rule for rule in rules if operator.opset in rule.binding.opsets]


def all_rules() -> list[Rule]:
    return [rule for rules in _RULES.values() for rule in rules]
