"""A target as its file describes it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from prism_passes.dialect.operators import Operator
from prism_passes.dialect.types import FLOAT32, DType
from prism_passes.rewrite.call import Call
from prism_passes.targets.conditions import Condition, ElementTypes, Opsets, Span

ANY = "*"

_RULES_THAT_NEED_FLOAT32 = (
    "ConvInteger.convolution_in_float32",
    "IsInf.beyond_the_largest",
    "MatMulInteger.product_in_float32",
)


@dataclass(frozen=True)
class Accept:
    conditions: Sequence[Condition] = ()
    cost: float = 1.0

    def miss(self, call: Call) -> tuple[int, str] | None:
        """How many conditions the call meets before one fails, and the objection of that one."""
        for count, condition in enumerate(self.conditions):
            for finding in condition.findings(call):
                if not finding.fits:
                    return count, finding.otherwise
        return None


@dataclass(frozen=True)
class Veto:
    """A `[[refuse]]`, `[[wrong]]` or `[[fallback]]` entry, which overrides whatever accepts the call."""

    conditions: Sequence[Condition]
    objection: str
    is_silent: bool = False
    """Whether the target takes the call, and computes it wrongly."""
    fallback_cost: float | None = None
    """If the call may stay, on the CPU."""

    def may_apply(self, call: Call, *, is_typed: bool = True) -> bool:
        conditions = (each for each in self.conditions if is_typed or not isinstance(each, ElementTypes))
        return all(any(f.fits is not False for f in condition.findings(call)) for condition in conditions)


@dataclass(frozen=True, eq=False)
class TargetFile:
    name: str
    description: str
    source: str
    checked: str
    """How the list was checked: "run" or "read"."""
    opsets: range
    static_shapes: bool
    local_functions: bool
    accepted: Mapping[str, Sequence[Accept]]
    """By operator, spelled as `str(operator)`. Those of ANY hold for each that has none."""
    vetoes: Mapping[str, Sequence[Veto]]
    files: tuple[Path, ...] = ()
    """Its own, and those that it extends."""
    precision: DType = FLOAT32
    avoid: Sequence[str] = ()
    value_info: bool = True
    constant_outputs: bool = True
    spelled: Sequence[str] = ()
    """Names of rules."""

    @property
    def avoided(self) -> Sequence[str]:
        return self.avoid if self.precision == FLOAT32 else [*self.avoid, *_RULES_THAT_NEED_FLOAT32]

    def spellings(self, kind: str) -> Sequence[str]:
        return [name for name in self.spelled if name.startswith(f"{kind}.")]

    def lists(self, operator: Operator, *, on_chip: bool = False) -> bool:
        """Whether the operator is taken under at least some conditions."""
        vetoes = [each for each in self.vetoes.get(str(operator), ()) if on_chip or not each.fallback_cost]
        return bool(self._accepting(operator)) and all(entry.conditions for entry in vetoes)

    def may_object(self, operator: Operator) -> bool:
        return str(operator) in self.vetoes or all(entry.conditions for entry in self._accepting(operator))

    def objection(self, call: Call) -> str | None:
        """Why the call is not taken, as a phrase that reads after "it" or "which"; None if it is taken."""
        veto = _veto(self, call) if self.may_object(call.operator) else None
        return veto.objection if veto else None

    def fallback_cost(self, call: Call) -> float | None:
        veto = _veto(self, call)
        return veto.fallback_cost if veto else None

    def possible_fault(self, call: Call) -> str | None:
        """How the call may be computed wrongly, whatever its element types."""
        silent = (veto for veto in self.vetoes.get(str(call.operator), ()) if veto.is_silent)
        return next((veto.objection for veto in silent if veto.may_apply(call, is_typed=False)), None)

    def opsets_before_faults(self, operator: Operator) -> list[int]:
        """The last opset before each range in which the operator is refused or wrong."""
        conditions = [each for veto in self.vetoes.get(str(operator), ()) for each in veto.conditions]
        ranges = [choice for each in conditions if isinstance(each, Opsets) for choice in each.allowed.choices]
        firsts = [choice.low if isinstance(choice, Span) else choice for choice in ranges]
        return [int(first) - 1 for first in firsts if first - 1 in self.opsets]

    def cost(self, call: Call) -> float:
        """A factor on the cost of a call that is taken: that of the cheapest entry that fits."""
        entries = self._accepting(call.operator)
        if all(entry.cost == 1 for entry in entries):
            return 1.0
        return min((entry.cost for entry in entries if entry.miss(call) is None), default=1.0)

    def _accepting(self, operator: Operator) -> Sequence[Accept]:
        return self.accepted.get(str(operator), self.accepted.get(ANY, ()))


@functools.lru_cache(maxsize=16384)
def _veto(target: TargetFile, call: Call) -> Veto | None:
    misses = [entry.miss(call) for entry in target._accepting(call.operator)]
    if None not in misses:
        return Veto((), max(filter(None, misses), key=lambda miss: miss[0], default=(0, "is not supported"))[1])
    vetoes = sorted(target.vetoes.get(str(call.operator), ()), key=lambda veto: bool(veto.fallback_cost))
    return next((veto for veto in vetoes if veto.may_apply(call)), None)
