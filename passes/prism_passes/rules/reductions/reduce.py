"""The Reduce operators."""

import math
from collections.abc import Callable

import numpy as np

from prism_passes.dialect import types
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Size, Tensor, concat, constant, op
from prism_passes.rules.idioms.axes import is_among
from prism_passes.rules.idioms.element_types import common, is_integral, mirrored
from prism_passes.rules.idioms.refusals import only_if
from prism_passes.rules.idioms.sizes import product


def _reducer(kind: str, axes: Tensor | None, noop_with_empty_axes: int) -> Callable[[Tensor, int], Tensor]:
    emit: Callable[..., Tensor] = getattr(op, kind)
    if axes is not None and axes.type.shape == (0,):
        axes = None
    if axes is None and noop_with_empty_axes:
        return lambda x, keepdims: x

    def reduce(x: Tensor, keepdims: int) -> Tensor:
        if axes is None or axes.constant is None or x.type.rank is None:
            return emit(x, axes, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes)
        # onnxruntime leaves an empty tensor unreduced along a negative axis.
        return emit(x, _listed_axes(x, axes, noop_with_empty_axes), keepdims=keepdims)

    return reduce


def _listed_axes(x: Tensor, axes: Tensor | None, noop_with_empty_axes: int) -> list[int]:
    given = [] if axes is None or axes.type.shape == (0,) else np.ravel(axes.known("its axes")).tolist()
    return sorted({axis % x.rank for axis in given}) or ([] if noop_with_empty_axes else list(range(x.rank)))


def _as_float(x: Tensor) -> Tensor:
    return x if x.dtype in types.FLOATS else x.cast(types.FLOAT64)


def _register_for_any_axes(kind: str) -> None:
    @decomposition(kind)
    def over_constant_axes(x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int) -> Tensor:
        """Each axis becomes two, one to keep and one to reduce, and the run-time axes say which has its length."""
        if axes is None or axes.type.shape == (0,):
            only_if(axes is not None or noop_with_empty_axes, "it has no axes to settle")
            return _reducer(kind, axes, noop_with_empty_axes)(x, keepdims)
        only_if(not axes.is_constant, "its axes are constant already")
        only_if(x.dtype != types.BOOL, "bools are reduced as integers")
        axes.static_size(0, "the number of axes")
        is_reduced, shape = is_among(axes, x.rank), op.Shape(x)
        pairs = concat([op.Where(is_reduced, 1, shape).unsqueeze(1), op.Where(is_reduced, shape, 1).unsqueeze(1)], 1)
        doubled = op.Reshape(x, pairs.reshape([2 * x.rank]), allowzero=1).sized([-1] * 2 * x.rank)
        reduced = _reducer(kind, constant(range(1, 2 * x.rank, 2)), 0)(doubled, 0)
        return reduced if keepdims else op.Squeeze(reduced, axes)


for _kind in "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd":
    _register_for_any_axes(_kind)


@decomposition("ReduceMean", widen=True)
def sum_over_count(x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int) -> Tensor:
    total = _reducer("ReduceSum", axes, noop_with_empty_axes)(
        x.cast(types.INT64) if x.dtype == types.INT32 else x, keepdims
    )
    count: Size
    if x.type.rank is not None and (axes is None or axes.is_constant):
        count = product(x.shape[axis] for axis in _listed_axes(x, axes, noop_with_empty_axes))
    else:
        count = op.Size(x) // op.Max(op.Size(total), 1)
    divisor = count if isinstance(count, Tensor) else constant(count, types.INT64)
    return total / (op.Max(divisor, 1) if is_integral(x) else divisor).cast(total.dtype)


@decomposition("ReduceMin")
def mirrored_max(x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int) -> Tensor:
    return mirrored(_reducer("ReduceMax", axes, noop_with_empty_axes)(mirrored(x), keepdims))


@decomposition("ReduceMax")
def in_wider_integers(x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int) -> Tensor:
    """For bools and small integers. The maximum of nothing is the lowest value of the narrow type."""
    only_if(common(x).dtype != x.dtype, "its type is a common one already")
    largest = _reducer("ReduceMax", axes, noop_with_empty_axes)(common(x), keepdims)
    return largest > 0 if x.dtype == types.BOOL else op.Max(largest, np.iinfo(x.dtype).min)


@decomposition("ReduceProd", widen=True)
def product_of_halves(x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int) -> Tensor:
    listed = _listed_axes(x, axes, noop_with_empty_axes)
    for axis in listed:
        size = x.static_size(axis, "the reduced axis")
        if size == 0:
            x = x.sum(axis) + 1
        while size > 1:
            half, rest = divmod(size, 2)
            paired = x.slice(axis, 0, half) * x.slice(axis, half, 2 * half)
            x, size = concat([paired, *[x.slice(axis, 2 * half)] * rest], axis), half + rest
    return x if keepdims else x.squeeze(listed)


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
