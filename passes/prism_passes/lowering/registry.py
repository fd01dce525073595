"""The operators that have a lowering. Together they are the target that the planner aims at when compiling."""

from collections.abc import Callable
from typing import Any, TypeVar

from prism_passes.dialect import operators
from prism_passes.dialect.operators import Operator
from prism_passes.rewrite.binding import OLDEST_OPSET, Binding
from prism_passes.rewrite.call import Call

F = TypeVar("F", bound=Callable[..., Any])

_LOWERINGS: dict[str, Binding] = {}


def lowers(*kinds: str, since: int = OLDEST_OPSET) -> Callable[[F], F]:
    """Register `function(f, *inputs, **attributes)`, which returns a tensor for each output."""

    def register(function: F) -> F:
        for kind in kinds:
            if kind in _LOWERINGS:
                raise TypeError(f"{kind} has two lowerings")
            _LOWERINGS[kind] = Binding(function, kind, since, operators.NEWEST_OPSET)
        return function

    return register


def lowering_for(operator: Operator) -> Binding | None:
    binding = _LOWERINGS.get(operator.kind) if operator.domain == "" and operator.schema else None
    return binding if binding and operator.opset in binding.opsets else None


def lowered_kinds() -> list[str]:
    return sorted(_LOWERINGS)


class Lowerable:
    def lists(self, operator: Operator) -> bool:
        return lowering_for(operator) is not None

    def cost(self, call: Call) -> float:
        return 1

    def may_object(self, operator: Operator) -> bool:
        return lowering_for(operator) is None

    def objection(self, call: Call) -> str | None:
        return "has no lowering" if self.may_object(call.operator) else None
