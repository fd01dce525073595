"""ArgMax and ArgMin."""

from prism_passes.dialect import types
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.idioms.axes import flipped, positions
from prism_passes.rules.idioms.element_types import common, is_integral, mirrored
from prism_passes.rules.idioms.refusals import only_if


@decomposition("ArgMax", widen=True)
def first_position_of_maximum(x: Tensor, *, axis: int, keepdims: int, select_last_index: int) -> Tensor:
    """NaN counts as the largest value, as in NumPy."""
    x, axis = common(x), axis % x.rank
    is_best = op.Equal(x, x.max(axis))
    if not is_integral(x):
        has_nan = op.IsNaN(x).cast(types.INT32).max(axis) > 0
        is_best = (is_best & ~has_nan) | op.IsNaN(x)
    if select_last_index:
        return op.Where(is_best, positions(x, axis), 0).max(axis, keepdims=bool(keepdims))
    return x.size(axis) - op.Where(is_best, x.size(axis) - positions(x, axis), 0).max(axis, keepdims=bool(keepdims))


@decomposition("ArgMin", widen=True)
def arg_max_of_mirrored(x: Tensor, *, axis: int, keepdims: int, select_last_index: int) -> Tensor:
    return op.ArgMax(mirrored(common(x)), axis=axis, keepdims=keepdims, select_last_index=select_last_index)


def _register_last_index(kind: str) -> None:
    @decomposition(kind, since=12)
    def first_of_flipped(x: Tensor, *, axis: int, keepdims: int, select_last_index: int) -> Tensor:
        only_if(select_last_index, "it selects the first index already")
        from_the_end: Tensor = getattr(op, kind)(flipped(x, axis), axis=axis, keepdims=keepdims)
        return x.size(axis) - 1 - from_the_end


for _kind in "ArgMax", "ArgMin":
    _register_last_index(_kind)
