"""Reductions that are a sum with something before or after it."""

import math
from collections.abc import Callable

from prism_passes.dialect import types
from prism_passes.errors import Refusal
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, op


def _reducer(kind: str, axes: Tensor | None, noop_with_empty_axes: int) -> Callable[[Tensor, int], Tensor]:
    emit = getattr(op, kind)
    return lambda x, keepdims: emit(x, axes, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes)


def _as_float(x: Tensor) -> Tensor:
    return x if x.dtype in types.FLOATS else x.cast(types.FLOAT64)


@decomposition("ReduceL1", widen=True)
def sum_of_magnitudes(x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int) -> Tensor:
    return _reducer("ReduceSum", axes, noop_with_empty_axes)(op.Abs(x), keepdims)


@decomposition("ReduceSumSquare", widen=True)
def sum_of_squares(x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int) -> Tensor:
    return _reducer("ReduceSum", axes, noop_with_empty_axes)(x * x, keepdims)


@decomposition("ReduceL2", widen=True)
def root_of_sum_of_squares(x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int) -> Tensor:
    return op.Sqrt(sum_of_squares(_as_float(x), axes, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes))


@decomposition("ReduceLogSum", widen=True)
def log_of_sum(x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int) -> Tensor:
    return op.Log(_reducer("ReduceSum", axes, noop_with_empty_axes)(_as_float(x), keepdims))


@decomposition("ReduceLogSumExp", widen=True)
def log_of_shifted_sum(x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int) -> Tensor:
    """Shifting by the maximum keeps exp finite. An infinite maximum is the answer already, and shifts nothing."""
    x = _as_float(x)
    total, largest = (_reducer(kind, axes, noop_with_empty_axes) for kind in ("ReduceSum", "ReduceMax"))

    def shift(keep: int) -> Tensor:
        return op.Where(op.Abs(largest(x, keep)) < math.inf, largest(x, keep), 0)

    return op.Log(total(op.Exp(x - shift(1)), keepdims)) + shift(keepdims)


@decomposition("GlobalAveragePool")
def mean_of_each_channel(x: Tensor) -> Tensor:
    return x.mean(_spatial_axes(x))


@decomposition("GlobalMaxPool")
def max_of_each_channel(x: Tensor) -> Tensor:
    return x.max(_spatial_axes(x))


def _spatial_axes(x: Tensor) -> list[int]:
    if x.rank < 3:
        raise Refusal("its input has no spatial axis")
    return list(range(2, x.rank))
