"""The Reduce operators and their gradients."""

import math
from collections.abc import Callable

import numpy as np

from prism_passes.dialect.types import BOOL, INT32, INT64
from prism_passes.rewrite import Size, Tensor, concat, constant, decomposition, gradient, only_if, op
from prism_passes.rules.idioms import as_float, common, given, is_among, is_integral, larger, mirrored, product, size_as


class Reduction:
    """The axes may be absent, constant, or known only at run time."""

    def __init__(self, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int) -> None:
        self.axes = given(axes)
        self.keepdims = keepdims
        self._noop_with_empty_axes = noop_with_empty_axes

    @property
    def is_noop(self) -> bool:
        return self.axes is None and bool(self._noop_with_empty_axes)

    def listed_axes(self, x: Tensor) -> list[int]:
        """In order, from the front, and none twice."""
        if self.axes is None:
            return [] if self.is_noop else list(range(x.rank))
        return sorted({axis % x.rank for axis in np.ravel(self.axes.known("its axes")).tolist()})

    def apply(self, kind: str, x: Tensor) -> Tensor:
        """Another Reduce operator, over the same axes."""
        return self._emit(kind, x, self.keepdims)

    def apply_keeping_axes(self, kind: str, x: Tensor) -> Tensor:
        return self._emit(kind, x, 1)

    def with_axes_back(self, result: Tensor) -> Tensor:
        """A result, or its gradient, in a shape that broadcasts against the input."""
        return result if self.keepdims or self.axes is None else op.Unsqueeze(result, self.axes)

    def count(self, x: Tensor, result: Tensor) -> Size:
        """How many elements of x go into each of the result."""
        if x.type.rank is not None and (self.axes is None or self.axes.constant is not None):
            return product(x.shape[axis] for axis in self.listed_axes(x))
        return op.Size(x) // op.Max(op.Size(result), 1)

    def _emit(self, kind: str, x: Tensor, keepdims: int) -> Tensor:
        emit: Callable[..., Tensor] = getattr(op, kind)
        if self.is_noop:
            return x
        if self.axes is None or self.axes.constant is None or x.type.rank is None:
            return emit(x, self.axes, keepdims=keepdims, noop_with_empty_axes=self._noop_with_empty_axes)
        # onnxruntime leaves an empty tensor unreduced along a negative axis.
        return emit(x, self.listed_axes(x), keepdims=keepdims)


def _register_for_any_axes(kind: str) -> None:
    @decomposition(kind)
    def over_constant_axes(x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
        """Each axis becomes two, one to keep and one to reduce, and the run-time axes say which has its length."""
        reduction = Reduction(axes, **options)
        if reduction.axes is None:
            only_if(axes is not None or reduction.is_noop, "it has no axes to settle")
            return reduction.apply(kind, x)
        only_if(not reduction.axes.is_constant, "its axes are constant already")
        only_if(x.dtype != BOOL, "bools are reduced as integers")
        reduction.axes.static_size(0, "the number of axes")
        is_reduced = is_among(reduction.axes, x.rank)
        shape = op.Shape(x)
        pairs = concat([op.Where(is_reduced, 1, shape).unsqueeze(1), op.Where(is_reduced, shape, 1).unsqueeze(1)], 1)
        doubled = op.Reshape(x, pairs.reshape([2 * x.rank]), allowzero=1).sized([-1] * 2 * x.rank)
        every_second = Reduction(constant(range(1, 2 * x.rank, 2)), keepdims=0, noop_with_empty_axes=0)
        reduced = every_second.apply(kind, doubled)
        return reduced if reduction.keepdims else op.Squeeze(reduced, axes)


for _kind in "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd":
    _register_for_any_axes(_kind)


@decomposition("ReduceMean", widen=True)
def sum_over_count(x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
    """The sum of 32-bit integers may overflow where their mean does not."""
    reduction = Reduction(axes, **options)
    total = reduction.apply("ReduceSum", x.cast(INT64) if x.dtype in (INT32, np.uint32) else x)
    count = reduction.count(x, total)
    return total / size_as(larger(count, 1) if is_integral(x) else count, total.dtype)


@decomposition("ReduceMin")
def mirrored_max(x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
    return mirrored(Reduction(axes, **options).apply("ReduceMax", mirrored(x)))


@decomposition("ReduceMax")
def in_wider_integers(x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
    """For bools and small integers. The maximum of nothing is the lowest value of the narrow type."""
    only_if(common(x).dtype != x.dtype, "its type is a common one already")
    largest = Reduction(axes, **options).apply("ReduceMax", common(x))
    return largest > 0 if x.dtype == BOOL else op.Max(largest, np.iinfo(x.dtype).min)


@decomposition("ReduceProd", widen=True)
def product_of_halves(x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
    reduction = Reduction(axes, **options)
    listed = reduction.listed_axes(x)
    for axis in listed:
        size = x.static_size(axis, "the reduced axis")
        if size == 0:
            x = x.sum(axis) + 1
        while size > 1:
            half, unpaired = divmod(size, 2)
            paired = x.slice(axis, 0, half) * x.slice(axis, half, 2 * half)
            x = concat([paired, x.slice(axis, 2 * half)], axis) if unpaired else paired
            size = half + unpaired
    return x if reduction.keepdims else x.squeeze(listed)


@decomposition("ReduceL1", widen=True)
def sum_of_magnitudes(x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
    return Reduction(axes, **options).apply("ReduceSum", op.Abs(x))


@decomposition("ReduceSumSquare", widen=True)
def sum_of_squares(x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
    return Reduction(axes, **options).apply("ReduceSum", x * x)


@decomposition("ReduceL2", widen=True)
def root_of_sum_of_squares(x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
    return op.Sqrt(sum_of_squares(as_float(x), axes, **options))


@decomposition("ReduceLogSum", widen=True)
def log_of_sum(x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
    return op.Log(Reduction(axes, **options).apply("ReduceSum", as_float(x)))


@decomposition("ReduceLogSumExp", widen=True)
def log_of_shifted_sum(x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
    """Shifting by the maximum keeps exp finite. An infinite maximum is the answer already, and shifts nothing."""
    x, reduction = as_float(x), Reduction(axes, **options)
    exps = op.Exp(x - _finite_or_zero(reduction.apply_keeping_axes("ReduceMax", x)))
    return op.Log(reduction.apply("ReduceSum", exps)) + _finite_or_zero(reduction.apply("ReduceMax", x))


def _finite_or_zero(x: Tensor) -> Tensor:
    return op.Where(op.Abs(x) < math.inf, x, 0)


@gradient("ReduceSum")
def to_every_term(dy: Tensor, y: Tensor, x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
    return Reduction(axes, **options).with_axes_back(dy).expand_like(x)


@gradient("ReduceMean", widen=True)
def spread_evenly(dy: Tensor, y: Tensor, x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
    share = 1 / size_as(Reduction(axes, **options).count(x, y), dy.dtype)
    return to_every_term(dy * share, y, x, axes, **options)


@gradient("ReduceMax", "ReduceMin", widen=True)
def shared_by_the_extremes(dy: Tensor, y: Tensor, x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
    reduction = Reduction(axes, **options)
    is_extreme = op.Equal(x, reduction.with_axes_back(y))
    ties = reduction.apply_keeping_axes("ReduceSum", is_extreme.cast(dy.dtype))
    return op.Where(is_extreme, reduction.with_axes_back(dy) / ties, 0)


@gradient("ReduceProd", widen=True)
def times_the_other_factors(dy: Tensor, y: Tensor, x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
    """Dividing the product by a factor of 0 would give NaN, so zeros are counted instead."""
    reduction = Reduction(axes, **options)
    is_zero = op.Equal(x, 0)
    nonzero = op.Where(is_zero, 1, x)
    zeros = is_zero.cast(dy.dtype)
    others = reduction.apply_keeping_axes("ReduceProd", nonzero) / nonzero
    return op.Where(reduction.apply_keeping_axes("ReduceSum", zeros) > zeros, 0, reduction.with_axes_back(dy) * others)


@gradient("ReduceL2", widen=True)
def along_the_direction(dy: Tensor, y: Tensor, x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
    return x * Reduction(axes, **options).with_axes_back(op.Where(y > 0, dy / y, 0))


@gradient("ReduceLogSumExp", widen=True)
def by_softmax(dy: Tensor, y: Tensor, x: Tensor, axes: Tensor | None, **options: int) -> Tensor:
    reduction = Reduction(axes, **options)
    exps = op.Exp(x - reduction.apply_keeping_axes("ReduceMax", x))
    return exps * (reduction.with_axes_back(dy) / reduction.apply_keeping_axes("ReduceSum", exps))


@gradient("CumSum", widen=True)
def summed_the_other_way(dy: Tensor, y: Tensor, x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return op.CumSum(dy, axis, exclusive=exclusive, reverse=1 - reverse)
