"""For targets that broadcast only in some ways."""

from typing import Any

from prism_passes.dialect import operators
from prism_passes.rewrite import Tensor, decomposition, only_if, op

_BROADCASTING = (
    *(
        "Add",
        "And",
        "Div",
        "Equal",
        "Greater",
        "GreaterOrEqual",
        "Less",
        "LessOrEqual",
        "Max",
        "Min",
        "Mod",
        "Mul",
        "Or",
    ),
    *("Pow", "Sub", "Where"),
)


def _register(kind: str) -> None:
    @decomposition(kind, since=max(operators.history(kind)[0].since_version, 8))
    def of_expanded_operands(*operands: Tensor, **attributes: Any) -> Tensor:
        only_if(all(x.type.is_static for x in operands), "its sizes are not all static")
        only_if(len({x.type.shape for x in operands}) > 1, "its operands have one shape already")
        compute = getattr(op, kind)
        sizes = compute(*operands, **attributes).shape
        result: Tensor = compute(*(x.expand(sizes) for x in operands), **attributes)
        return result


for _kind in _BROADCASTING:
    _register(_kind)
