"""The operators that have a lowering. Together they are the target that the planner aims at when compiling."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from prism_passes.dialect import operators
from prism_passes.dialect.operators import Operator
from prism_passes.rewrite.binding import OLDEST_OPSET, Binding, PrivateBinding
from prism_passes.rewrite.call import Call

F = TypeVar("F", bound=Callable[..., Any])

FUSED_DOMAIN = "onnx_prism.fused"

_LOWERINGS: dict[str, Binding] = {}
_FUSED: dict[str, PrivateBinding] = {}


def lowers(*kinds: str, since: int = OLDEST_OPSET) -> Callable[[F], F]:
    """Register `function(f, *inputs, **attributes)`, which returns a tensor for each output.

    If it raises `Refusal`, other than `Misfit`, the planner looks for another route. A subgraph arrives as a function
    from its inputs to its outputs.
    """

    def register(function: F) -> F:
        for kind in kinds:
            if kind in _LOWERINGS:
                raise TypeError(f"{kind} has two lowerings")
            _LOWERINGS[kind] = Binding(function, kind, since, operators.NEWEST_OPSET)
        return function

    return register


def lowers_fused(kind: str) -> Callable[[F], F]:
    """The same for an operator that exists only between our fusions and the lowering."""

    def register(function: F) -> F:
        _FUSED[kind] = PrivateBinding(function, skipped=1)
        return function

    return register


def lowering_for(operator: Operator) -> Binding | PrivateBinding | None:
    if operator.domain == FUSED_DOMAIN:
        return _FUSED.get(operator.kind)
    binding = _LOWERINGS.get(operator.kind) if operator.domain == "" and operator.schema else None
    return binding if binding and operator.opset in binding.opsets else None


def lowered_kinds() -> list[str]:
    return sorted(_LOWERINGS)


class Lowerable:
    """Takes every call that has a lowering, until that lowering has declined it."""

    def __init__(self) -> None:
        self._declined: dict[Call, str] = {}

    def decline(self, call: Call, reason: str) -> None:
        self._declined[_in_any_opset(call)] = reason

    def reason_declined(self, call: Call) -> str | None:
        return self._declined.get(_in_any_opset(call)) if self._declined else None

    def lists(self, operator: Operator) -> bool:
        return lowering_for(operator) is not None

    def cost(self, call: Call) -> float:
        return 1

    def may_object(self, operator: Operator) -> bool:
        return True

    def objection(self, call: Call) -> str | None:
        if not self.lists(call.operator):
            return "has no lowering"
        reason = self.reason_declined(call)
        return None if reason is None else f"is not compiled here ({reason})"


def _in_any_opset(call: Call) -> Call:
    return replace(call, operator=operators.operator(call.operator.kind, call.operator.domain, operators.NEWEST_OPSET))
