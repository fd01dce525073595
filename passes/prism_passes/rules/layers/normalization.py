"""Normalisations. Variance comes from centred values, since E[x^2] - E[x]^2 cancels when the mean is large."""

import math
from collections.abc import Sequence

from prism_passes.dialect import types
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Axes, Size, Tensor, constant, op
from prism_passes.rules.idioms.axes import axes_from, flat
from prism_passes.rules.idioms.optional import plus
from prism_passes.rules.idioms.refusals import only_if, require
from prism_passes.rules.idioms.sizes import product


def variance_of(centered: Tensor, axes: Axes) -> Tensor:
    return (centered * centered).mean(axes)


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The standardised values, the mean, and one over the standard deviation."""
    mean = x.mean(axes)
    inverse_deviation = 1 / op.Sqrt(variance_of(x - mean, axes) + epsilon)
    return (x - mean) * inverse_deviation, mean, inverse_deviation


def _in_stash_type(x: Tensor, stash_type: int) -> Tensor:
    """Statistics are taken in the stash type, or in the input's own if that is more precise."""
    return x.cast(types.FLOAT64) if types.dtype_of(stash_type) == types.FLOAT64 else x


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """A vector, in the type of x and shaped to broadcast along its channels."""
    values = values.cast(x.dtype)
    return op.Reshape(values, [-1] + [1] * (x.rank - 2)) if x.rank > 2 else values


@decomposition("LayerNormalization", widen=True)
def standardized_trailing_axes(
    x: Tensor, scale: Tensor, bias: Tensor | None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Tensor, Tensor, Tensor]:
    standardized, mean, inverse_deviation = standardize(_in_stash_type(x, stash_type), axes_from(x, axis), epsilon)
    scaled = standardized.cast(x.dtype) * scale
    return plus(scaled, bias), mean, inverse_deviation


@decomposition("LayerNormalization", widen=True)
def with_statistics_apart(
    x: Tensor, scale: Tensor, bias: Tensor | None, *, axis: int, epsilon: float, stash_type: int, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """For targets whose operator has only the first output."""
    only_if(len(wanted) > 1, "it has one output already")
    _, mean, inverse_deviation = standardize(_in_stash_type(x, stash_type), axes_from(x, axis), epsilon)
    return op.LayerNormalization(x, scale, bias, axis=axis, epsilon=epsilon), mean, inverse_deviation


def root_mean_square(x: Tensor, axis: int, epsilon: float) -> Tensor:
    return op.Sqrt((x * x).mean(axes_from(x, axis)) + epsilon)


@decomposition("RMSNormalization", widen=True)
def divided_by_root_mean_square(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    wide = _in_stash_type(x, stash_type)
    return (wide / root_mean_square(wide, axis, epsilon)).cast(scale.dtype) * scale


@decomposition("InstanceNormalization", widen=True)
def standardized_channels(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    standardized, _, _ = standardize(x, range(2, x.rank), epsilon)
    return standardized * per_channel(scale, x) + per_channel(bias, x)


def _reshaped_samples(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    is_static = all(isinstance(size, int) and size for size in sizes)
    return x.resized([None, *sizes]) if is_static else x.reshape([x.shape[0], *sizes])


@decomposition("GroupNormalization", since=18, widen=True)
def groups_as_instances(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int, opset: int
) -> Tensor:
    """Each group becomes one long channel."""
    groups = _reshaped_samples(_in_stash_type(x, stash_type), [num_groups, product(x.shape[1:]) // num_groups])
    is_per_group = opset < 21  # scale and bias have been per channel since
    affine = (scale, bias) if is_per_group else (constant([1] * num_groups), constant([0] * num_groups))
    # onnxruntime has no InstanceNormalization in float64.
    normalize = standardized_channels if groups.dtype == types.FLOAT64 else op.InstanceNormalization
    normalized = normalize(groups, *(each.cast(groups.dtype) for each in affine), epsilon=epsilon)
    result = _reshaped_samples(normalized, x.shape[1:]).cast(x.dtype)
    return result if is_per_group else result * per_channel(scale, x) + per_channel(bias, x)


@decomposition("MeanVarianceNormalization", since=9, widen=True)
def standardized_axes(x: Tensor, *, axes: list[int], epsilon: float) -> Tensor:
    centered = x - x.mean(axes or None)
    return centered / (op.Sqrt(variance_of(centered, axes or None)) + epsilon)


def _by_running_statistics(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    return (x - mean) * (scale / op.Sqrt(variance + epsilon)) + bias


def by_batch_statistics(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    epsilon: float,
    momentum: float,
) -> list[Tensor]:
    """The result, the updated running statistics, and the batch's mean and inverse deviation.

    The standard had the last two until opset 13. What it calls the saved variance is as in onnxruntime.
    """

    def updated(old: Tensor, new: Tensor) -> Tensor:
        return old * momentum + flat(new).cast(old.dtype) * (1 - momentum)

    axes = [0, *range(2, x.rank)]
    standardized, mean, inverse_deviation = standardize(x, axes, epsilon)
    result = standardized * per_channel(scale, x) + per_channel(bias, x)
    running = updated(running_mean, mean), updated(running_variance, variance_of(x - mean, axes))
    return [result, *running, flat(mean), flat(inverse_deviation)]


@decomposition("BatchNormalization", since=9, widen=True)
def standardized_over_the_batch(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
    opset: int,
    wanted: Sequence[bool],
) -> Sequence[Tensor]:
    """By the running statistics, or in training by the batch's own, which then update them."""
    is_training = training_mode if opset >= 14 else any(wanted[1:])
    if is_training:
        return by_batch_statistics(x, scale, bias, mean, variance, epsilon, momentum)
    scale, bias, mean, variance = (per_channel(values, x) for values in (scale, bias, mean, variance))
    return [_by_running_statistics(x, scale, bias, mean, variance, epsilon)]


@decomposition("BatchNormalization", until=8, widen=True)
def standardized_by_position(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    spatial: int,
) -> Tensor:
    """Without `spatial`, every position of a sample has statistics of its own."""
    only_if(not spatial, "it is spatial")
    return _by_running_statistics(x, scale, bias, mean, variance, epsilon)


@decomposition("LpNormalization", widen=True)
def divided_by_norm(x: Tensor, *, axis: int, p: int) -> Tensor:
    """Zeros stay zeros. Dividing by the largest magnitude first keeps the powers in range."""
    require(p in (1, 2), f"p is {p}, and the standard allows only 1 and 2")
    largest = op.Abs(x).max(axis)
    is_zero = op.Equal(largest, 0)
    scaled = x / op.Where(is_zero, 1, op.Where(largest < math.inf, largest, 1))
    total = op.Where(is_zero, 1, (op.Abs(scaled) if p == 1 else scaled * scaled).sum(axis))
    return scaled / (total if p == 1 else op.Sqrt(total))
