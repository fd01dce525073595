"""The Reduce operators."""

import math

import numpy as np

from prism_passes.dialect.types import BOOL, INT32, INT64
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, concat, constant, op
from prism_passes.rules.idioms.axes import is_among
from prism_passes.rules.idioms.element_types import as_float, common, is_integral, mirrored
from prism_passes.rules.idioms.refusals import only_if
from prism_passes.rules.idioms.sizes import larger, size_as
from prism_passes.rules.reductions.axes import Reduction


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
