"""The gradient operators of normalisations, which read the statistics that the forward pass saved."""

from prism_passes.rewrite.gradient import Gradients
from prism_passes.rewrite.rule import MICROSOFT, decomposition
from prism_passes.rewrite.tensor import Tensor
from prism_passes.rules.gradients.normalization import through_standardization
from prism_passes.rules.idioms.axes import axes_from
from prism_passes.rules.idioms.refusals import require
from prism_passes.rules.layers.normalization import by_batch_statistics, per_channel


def _over_rows(terms: Tensor, parameter: Tensor, axis: int) -> Tensor:
    return terms.sum(range(axis % terms.rank), keepdims=False).reshape_like(parameter)


def _layer_gradients(dy: Tensor, z: Tensor, scale: Tensor, inverse_deviation: Tensor, axis: int) -> Gradients:
    dx = through_standardization(dy * scale, z, inverse_deviation, axes_from(z, axis))
    return dx, _over_rows(dy * z, scale, axis), _over_rows(dy, scale, axis)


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
    inverse = _per_row(inverse_root, x, axis)
    axes = axes_from(x, axis)
    z, dz = x * inverse, dy * scale
    return inverse * (dz - z * (dz * z).mean(axes)), _over_rows(dy * z, scale, axis)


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
    axes = [0, *range(2, x.rank)]
    inverse = per_channel(inverse_deviation, x)
    z = (x - per_channel(mean, x)) * inverse
    dx = through_standardization(dy * per_channel(scale, x), z, inverse, axes)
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
    require(training_mode, "it is defined only in training mode")
    return by_batch_statistics(x, scale, bias, running_mean, running_variance, epsilon, momentum)
