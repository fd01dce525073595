"""Normalisations. Variance comes from centred values, since E[x^2] - E[x]^2 cancels when the mean is large."""

import math
from collections.abc import Sequence

from prism_passes.dialect import types
from prism_passes.errors import Refusal
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Size, Tensor, constant, op


def _standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The standardised values, the mean, and one over the standard deviation."""
    mean = x.mean(axes)
    centered = x - mean
    inverse_deviation = 1 / op.Sqrt((centered * centered).mean(axes) + epsilon)
    return centered * inverse_deviation, mean, inverse_deviation


def _trailing_axes(x: Tensor, axis: int) -> list[int]:
    return list(range(axis if axis < 0 else axis - x.rank, 0))


def _at_least(x: Tensor, stash_type: int) -> Tensor:
    """Statistics are taken in the stash type, or in the input's own if that is more precise."""
    return x.cast(types.FLOAT64) if types.dtype_of(stash_type) == types.FLOAT64 else x


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return op.Reshape(values, [-1] + [1] * (x.rank - 2)) if x.rank > 2 else values


@decomposition("LayerNormalization", widen=True)
def standardized_trailing_axes(
    x: Tensor, scale: Tensor, bias: Tensor | None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Tensor, Tensor, Tensor]:
    standardized, mean, inverse_deviation = _standardize(_at_least(x, stash_type), _trailing_axes(x, axis), epsilon)
    scaled = standardized.cast(x.dtype) * scale
    return scaled if bias is None else scaled + bias, mean, inverse_deviation


@decomposition("LayerNormalization", widen=True)
def with_statistics_apart(
    x: Tensor, scale: Tensor, bias: Tensor | None, *, axis: int, epsilon: float, stash_type: int, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """For targets whose operator has only the first output."""
    if len(wanted) == 1:
        raise Refusal("it has one output already")
    _, mean, inverse_deviation = _standardize(_at_least(x, stash_type), _trailing_axes(x, axis), epsilon)
    return op.LayerNormalization(x, scale, bias, axis=axis, epsilon=epsilon), mean, inverse_deviation


def root_mean_square(x: Tensor, axis: int, epsilon: float) -> Tensor:
    return op.Sqrt((x * x).mean(_trailing_axes(x, axis)) + epsilon)


@decomposition("RMSNormalization", widen=True)
def divided_by_root_mean_square(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    wide = _at_least(x, stash_type)
    return (wide / root_mean_square(wide, axis, epsilon)).cast(scale.dtype) * scale


@decomposition("InstanceNormalization", widen=True)
def standardized_channels(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    standardized, _, _ = _standardize(x, range(2, x.rank), epsilon)
    return standardized * _per_channel(scale, x) + _per_channel(bias, x)


def _reshaped_samples(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    is_static = all(isinstance(size, int) and size for size in sizes)
    return x.resized([None, *sizes]) if is_static else x.reshape([x.shape[0], *sizes])


@decomposition("GroupNormalization", since=18, widen=True)
def groups_as_instances(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int, opset: int
) -> Tensor:
    """Each group becomes one long channel."""
    groups = _reshaped_samples(_at_least(x, stash_type), [num_groups, math.prod(x.shape[1:]) // num_groups])
    is_per_group = opset < 21  # scale and bias have been per channel since
    affine = (scale, bias) if is_per_group else (constant([1] * num_groups), constant([0] * num_groups))
    # onnxruntime has no InstanceNormalization in float64.
    normalize = standardized_channels if groups.dtype == types.FLOAT64 else op.InstanceNormalization
    normalized = normalize(groups, *(each.cast(groups.dtype) for each in affine), epsilon=epsilon)
    result = _reshaped_samples(normalized, x.shape[1:]).cast(x.dtype)
    return result if is_per_group else result * _per_channel(scale, x) + _per_channel(bias, x)


@decomposition("MeanVarianceNormalization", since=9, widen=True)
def standardized_axes(x: Tensor, *, axes: list[int], epsilon: float) -> Tensor:
    centered = x - x.mean(axes or None)
    return centered / (op.Sqrt((centered * centered).mean(axes or None)) + epsilon)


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
    scale, bias = (_per_channel(values.cast(x.dtype), x) for values in (scale, bias))
    if not (training_mode if opset >= 14 else any(wanted[1:])):
        mean, variance = (_per_channel(values.cast(x.dtype), x) for values in (mean, variance))
        return [(x - mean) * (scale / op.Sqrt(variance + epsilon)) + bias]
    axes = [0, *range(2, x.rank)]
    standardized, own_mean, inverse_deviation = _standardize(x, axes, epsilon)
    centered = x - own_mean
    statistics = [op.Reshape(each, [-1]) for each in (own_mean, (centered * centered).mean(axes), inverse_deviation)]
    running = [
        old * momentum + new.cast(old.dtype) * (1 - momentum)
        for old, new in zip((mean, variance), statistics, strict=False)
    ]
    # The last two outputs existed until opset 13. What it calls the saved variance is as in onnxruntime.
    return [standardized * scale + bias, *running, statistics[0], statistics[2]]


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
    if spatial:
        raise Refusal("it is spatial")
    return (x - mean) * (scale / op.Sqrt(variance + epsilon)) + bias


@decomposition("LpNormalization", widen=True)
def divided_by_norm(x: Tensor, *, axis: int, p: int) -> Tensor:
    """Zeros stay zeros. Dividing by the largest magnitude first keeps the powers in range."""
    if p not in (1, 2):
        raise Refusal(f"p is {p}, and the standard allows only 1 and 2")
    largest = op.Abs(x).max(axis)
    is_zero = op.Equal(largest, 0)
    scaled = x / op.Where(is_zero, 1, op.Where(largest < math.inf, largest, 1))
    total = op.Where(is_zero, 1, (op.Abs(scaled) if p == 1 else scaled * scaled).sum(axis))
    return scaled / (total if p == 1 else op.Sqrt(total))
