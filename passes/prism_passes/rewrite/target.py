"""What the planner asks of a target."""

from collections.abc import Collection, Sequence
from typing import Protocol

from prism_passes.dialect.caching import Memo
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.types import FLOAT32, DType
from prism_passes.rewrite.call import Call

TO_BE_REMOVED = "is to be removed"


class Target(Protocol):
    def lists(self, operator: Operator) -> bool:
        """Whether it takes at least some calls of the operator."""

    def may_object(self, operator: Operator) -> bool:
        """False if every call of the operator is taken, which spares its nodes the need for known types."""

    def objection(self, call: Call) -> str | None:
        """Why the call is not taken, or None if it is."""

    def cost(self, call: Call) -> float:
        """A factor on the usual cost of a call that is taken."""

    def fallback_cost(self, call: Call) -> float | None:
        """The factor for a call whose only objection is that it leaves the chip."""
        return None

    def spellings(self, kind: str) -> Sequence[str]:
        """The rules whose result it takes as a whole, whatever it says of the parts."""
        return ()

    @property
    def precision(self) -> DType:
        """What it computes float32 in."""
        return FLOAT32

    @property
    def avoided(self) -> Collection[str]:
        """The rules that go wrong on it."""
        return ()


class Without:
    """The target that takes what another takes, or else everything, except for some operators."""

    def __init__(self, names: Collection[str], base: Target | None = None) -> None:
        self._names = names
        self._base = base
        self._suspects = Memo(self._is_suspect)

    def _removes(self, operator: Operator) -> bool:
        return str(operator) in self._names or (operator.is_standard and operator.kind in self._names)

    def lists(self, operator: Operator) -> bool:
        return not self._removes(operator) and (self._base is None or self._base.lists(operator))

    def may_object(self, operator: Operator) -> bool:
        return self._suspects[operator]

    def _is_suspect(self, operator: Operator) -> bool:
        return self._removes(operator) or (self._base is not None and self._base.may_object(operator))

    def objection(self, call: Call) -> str | None:
        if self._removes(call.operator):
            return TO_BE_REMOVED
        return self._base.objection(call) if self._base else None

    def cost(self, call: Call) -> float:
        return self._base.cost(call) if self._base else 1

    def fallback_cost(self, call: Call) -> float | None:
        return self._base.fallback_cost(call) if self._base and not self._removes(call.operator) else None

    def spellings(self, kind: str) -> Sequence[str]:
        return self._base.spellings(kind) if self._base and not self._names else ()

    @property
    def precision(self) -> DType:
        return self._base.precision if self._base else FLOAT32

    @property
    def avoided(self) -> Collection[str]:
        return self._base.avoided if self._base else ()


EVERYTHING: Target = Without(())
