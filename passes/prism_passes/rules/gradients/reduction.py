"""Gradients of reductions, and of what normalises by one."""

from collections.abc import Sequence

from prism_passes.errors import Refusal
from prism_passes.rewrite.gradient import Gradients, gradient, unbroadcast
from prism_passes.rewrite.rule import MICROSOFT, decomposition
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.softmax_gradient import log_softmax_gradient, softmax_gradient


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


def _softmax_axes(y: Tensor, axis: int, opset: int) -> Sequence[int]:
    return [axis] if opset >= 13 else range(axis % y.rank, y.rank)


@gradient("Softmax", widen=True)
def from_probabilities(dy: Tensor, y: Tensor, x: Tensor, *, axis: int, opset: int) -> Tensor:
    return softmax_gradient(dy, y, _softmax_axes(y, axis, opset))


@gradient("LogSoftmax", widen=True)
def from_log_probabilities(dy: Tensor, y: Tensor, x: Tensor, *, axis: int, opset: int) -> Tensor:
    return log_softmax_gradient(dy, y, _softmax_axes(y, axis, opset))


def _trailing(x: Tensor, axis: int) -> range:
    return range(axis % x.rank, x.rank)


def _through_standardization(dz: Tensor, z: Tensor, inverse_deviation: Tensor, axes: Sequence[int]) -> Tensor:
    """For z = (x - mean) * inverse_deviation."""
    return inverse_deviation * (dz - dz.mean(axes) - z * (dz * z).mean(axes))


@gradient("LayerNormalization", widen=True)
def of_standardized_axes(
    dy: Tensor, y: Tensor, x: Tensor, scale: Tensor, bias: Tensor | None, *, axis: int, epsilon: float, stash_type: int
) -> Gradients:
    axes = _trailing(x, axis)
    centered = x - x.mean(axes)
    inverse_deviation = 1 / op.Sqrt((centered * centered).mean(axes) + epsilon)
    z = centered * inverse_deviation
    dx = _through_standardization(dy * scale, z, inverse_deviation, axes)
    return dx, unbroadcast(dy * z, scale, y), None if bias is None else unbroadcast(dy, bias, y)


def _layer_gradients(dy: Tensor, z: Tensor, scale: Tensor, inverse_deviation: Tensor, axis: int) -> Gradients:
    axes = _trailing(z, axis)
    dx = _through_standardization(dy * scale, z, inverse_deviation, axes)
    return dx, *(term.sum(range(axes[0]), keepdims=False).reshape_like(scale) for term in (dy * z, dy))


def _per_row(statistic: Tensor, x: Tensor, axis: int) -> Tensor:
    first = axis % x.rank
    return statistic.cast(x.dtype).reshape([*x.shape[:first], *[1] * (x.rank - first)])


@decomposition("LayerNormalizationGrad", domain=MICROSOFT, widen=True)
def from_saved_statistics(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Gradients:
    inverse = _per_row(inverse_deviation, x, axis)
    return _layer_gradients(dy, (x - _per_row(mean, x, axis)) * inverse, scale, inverse, axis)


@decomposition("InvertibleLayerNormalizationGrad", domain=MICROSOFT, widen=True)
def from_the_result(
    dy: Tensor,
    y: Tensor,
    scale: Tensor,
    bias: Tensor,
    inverse_deviation: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Gradients:
    return _layer_gradients(dy, (y - bias) / scale, scale, _per_row(inverse_deviation, y, axis), axis)


@decomposition("SimplifiedLayerNormalizationGrad", domain=MICROSOFT, widen=True)
def from_saved_root_mean_square(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    inverse_root: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Gradients:
    inverse, axes = _per_row(inverse_root, x, axis), _trailing(x, axis)
    z, dz = x * inverse, dy * scale
    return inverse * (dz - z * (dz * z).mean(axes)), (dy * z).sum(range(axes[0]), keepdims=False).reshape_like(scale)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.cast(x.dtype).unsqueeze(range(1, x.rank - 1))


@decomposition("BatchNormalizationGrad", domain=MICROSOFT, widen=True)
def from_saved_batch_statistics(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 1,
) -> Gradients:
    """The schema calls the last input a variance, but BatchNormInternal saves one over the standard deviation."""
    axes, inverse = [0, *range(2, x.rank)], _per_channel(inverse_deviation, x)
    z = (x - _per_channel(mean, x)) * inverse
    dx = _through_standardization(dy * _per_channel(scale, x), z, inverse, axes)
    return dx, (dy * z).sum(axes, keepdims=False), dy.sum(axes, keepdims=False)


@decomposition("BatchNormInternal", domain=MICROSOFT, widen=True)
def with_batch_statistics_saved(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 1,
) -> Gradients:
    if not training_mode:
        raise Refusal("it is defined only in training mode")
    axes = [0, *range(2, x.rank)]
    mean = x.mean(axes, keepdims=False)
    centered = x - _per_channel(mean, x)
    variance = (centered * centered).mean(axes, keepdims=False)
    inverse = 1 / op.Sqrt(variance + epsilon)
    y = centered * _per_channel(inverse * scale, x) + _per_channel(bias, x)
    running = (
        old * momentum + new * (1 - momentum) for old, new in ((running_mean, mean), (running_variance, variance))
    )
    return y, *running, mean, inverse
