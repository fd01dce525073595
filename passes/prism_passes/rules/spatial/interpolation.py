"""Interpolation along one axis: which elements a position reads, and with what weights."""

from collections.abc import Callable, Sequence

from prism_passes.dialect import types
from prism_passes.errors import Refusal
from prism_passes.rewrite import Size, Tensor, op, require
from prism_passes.rules.idioms import size_as

Taps = Sequence[tuple[Tensor, Tensor | None]]
"""Indices along one axis, each with its weight, or with None for a weight of 1."""

RADIUS = {"linear": 1, "cubic": 2}


def clamped(position: Tensor, size: Size) -> Tensor:
    """The nearest position within an axis."""
    return op.Min(op.Max(position, 0), size_as(size - 1, position.dtype))


def index_of(position: Tensor, size: Size) -> Tensor:
    """Valid whatever the position: NaN becomes 0."""
    return op.Min(op.Where(position > 0, position, 0), size_as(size - 1, position.dtype)).cast(types.INT64)


def rounded(position: Tensor, mode: str) -> Tensor:
    match mode:
        case "floor":
            return op.Floor(position)
        case "ceil":
            return op.Ceil(position)
        case "round_prefer_floor":
            return op.Ceil(position - 0.5)
        case "round_prefer_ceil":
            return op.Floor(position + 0.5)
    raise Refusal(f"'{mode}' is not a way to round")


def _near_cubic(distance: Tensor, a: float) -> Tensor:
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _far_cubic(excess: Tensor, a: float) -> Tensor:
    """At a distance of 1 + `excess`."""
    return a * excess * (1 - excess) * (1 - excess)


def _tap_weights(fraction: Tensor, mode: str, a: float) -> dict[int, Tensor]:
    """By offset from the element at or before the position, which lies `fraction` beyond it."""
    rest = 1 - fraction
    if mode == "linear":
        return {0: rest, 1: fraction}
    return {-1: _far_cubic(fraction, a), 0: _near_cubic(fraction, a), 1: _near_cubic(rest, a), 2: _far_cubic(rest, a)}


def taps_around(position: Tensor, mode: str, index: Callable[[Tensor], Tensor], a: float = -0.75) -> Taps:
    """`index` turns a whole position, which may lie outside the axis, into an index. Ties go to the even one."""
    if mode == "nearest":
        return [(index(op.Round(position)), None)]
    require(mode in RADIUS, f"'{mode}' is not a mode of interpolation")
    base = op.Floor(position)
    weights = _tap_weights(position - base, mode, a)
    return [(index(base + offset if offset else base), weight) for offset, weight in weights.items()]


def weight_at(distance: Tensor, mode: str, a: float) -> Tensor:
    if mode == "linear":
        return op.Max(1 - distance, 0)
    return op.Where(distance < 1, _near_cubic(distance, a), _far_cubic(op.Min(distance, 2) - 1, a))
