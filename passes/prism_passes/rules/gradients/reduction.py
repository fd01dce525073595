"""Gradients of reductions."""

from prism_passes.rewrite.gradient import gradient
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.idioms.sizes import size_as
from prism_passes.rules.reductions.axes import Reduction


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
