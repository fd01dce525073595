"""The gradient operators of normalisations, which read the statistics that the forward pass saved."""

from prism_passes.errors import Refusal
from prism_passes.rewrite.gradient import Gradients
from prism_passes.rewrite.rule import MICROSOFT, decomposition
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.gradients.normalization import through_standardization
from prism_passes.rules.idioms.axes import axes_from


def _layer_gradients(dy: Tensor, z: Tensor, scale: Tensor, inverse_deviation: Tensor, axis: int) -> Gradients:
    axes = axes_from(z, axis)
    dx = through_standardization(dy * scale, z, inverse_deviation, axes)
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
    inverse, axes = _per_row(inverse_root, x, axis), axes_from(x, axis)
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
    dx = through_standardization(dy * _per_channel(scale, x), z, inverse, axes)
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
