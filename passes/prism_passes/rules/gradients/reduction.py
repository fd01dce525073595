"""Gradients of reductions."""

from prism_passes.rewrite.gradient import gradient
from prism_passes.rewrite.tensor import Tensor, op


class _Reduction:
    def __init__(self, axes: Tensor | None, keepdims: int, noop_with_empty_axes: int) -> None:
        self._axes = None if axes is None or axes.type.shape == (0,) else axes
        self._is_noop = self._axes is None and bool(noop_with_empty_axes)
        self._keepdims = keepdims

    def kept(self, reduced: Tensor) -> Tensor:
        """A result, or its gradient, in a shape that broadcasts against the input."""
        return reduced if self._keepdims or self._axes is None else op.Unsqueeze(reduced, self._axes)

    def again(self, kind: str, x: Tensor) -> Tensor:
        return x if self._is_noop else getattr(op, kind)(x, self._axes, keepdims=1)


@gradient("ReduceSum")
def spread(
    dy: Tensor, y: Tensor, x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int
) -> Tensor:
    return _Reduction(axes, keepdims, noop_with_empty_axes).kept(dy).expand_like(x)


@gradient("ReduceMean", widen=True)
def spread_evenly(
    dy: Tensor, y: Tensor, x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int
) -> Tensor:
    share = op.Size(y).cast(dy.dtype) / op.Size(x).cast(dy.dtype)
    if axes is not None and axes.constant is not None and None not in (sizes := [*map(x.type.size, axes.known(""))]):
        share = 1 / op.ReduceProd(sizes, keepdims=0).cast(dy.dtype) if sizes else share
    return spread(dy * share, y, x, axes, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes)


@gradient("ReduceMax", "ReduceMin", widen=True)
def shared_by_the_extremes(
    dy: Tensor, y: Tensor, x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int
) -> Tensor:
    reduction = _Reduction(axes, keepdims, noop_with_empty_axes)
    is_extreme = op.Equal(x, reduction.kept(y))
    return op.Where(is_extreme, reduction.kept(dy) / reduction.again("ReduceSum", is_extreme.cast(dy.dtype)), 0)


@gradient("ReduceProd", widen=True)
def times_the_other_factors(
    dy: Tensor, y: Tensor, x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int
) -> Tensor:
    """Dividing the product by a factor of 0 would give NaN, so zeros are counted instead."""
    reduction, is_zero = _Reduction(axes, keepdims, noop_with_empty_axes), op.Equal(x, 0)
    nonzero, zeros = op.Where(is_zero, 1, x), is_zero.cast(dy.dtype)
    others = reduction.again("ReduceProd", nonzero) / nonzero
    return op.Where(reduction.again("ReduceSum", zeros) > zeros, 0, reduction.kept(dy) * others)


@gradient("ReduceL2", widen=True)
def along_the_direction(
    dy: Tensor, y: Tensor, x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int
) -> Tensor:
    return x * _Reduction(axes, keepdims, noop_with_empty_axes).kept(op.Where(y > 0, dy / y, 0))


@gradient("ReduceLogSumExp", widen=True)
def by_softmax(
    dy: Tensor, y: Tensor, x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int
) -> Tensor:
    reduction = _Reduction(axes, keepdims, noop_with_empty_axes)
    exps = op.Exp(x - reduction.again("ReduceMax", x))
    return exps * (reduction.kept(dy) / reduction.again("ReduceSum", exps))


@gradient("CumSum", widen=True)
def summed_the_other_way(dy: Tensor, y: Tensor, x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return op.CumSum(dy, axis, exclusive=exclusive, reverse=1 - reverse)
