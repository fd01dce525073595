"""Normalisations. Variance comes from centred values, since E[x^2] - E[x]^2 cancels when the mean is large."""

from collections.abc import Sequence

from prism_passes.dialect import types
from prism_passes.errors import Refusal
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, op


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
    return op.Reshape(values, [-1] + [1] * max(x.rank - 2, 0))


@decomposition("LayerNormalization", widen=True)
def standardized_trailing_axes(
    x: Tensor, scale: Tensor, bias: Tensor | None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Tensor, Tensor, Tensor]:
    standardized, mean, inverse_deviation = _standardize(_at_least(x, stash_type), _trailing_axes(x, axis), epsilon)
    scaled = standardized.cast(x.dtype) * scale
    return scaled if bias is None else scaled + bias, mean, inverse_deviation


@decomposition("RMSNormalization", widen=True)
def divided_by_root_mean_square(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    wide = _at_least(x, stash_type)
    return (wide / op.Sqrt((wide * wide).mean(_trailing_axes(x, axis)) + epsilon)).cast(scale.dtype) * scale


@decomposition("InstanceNormalization", widen=True)
def standardized_channels(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    standardized, _, _ = _standardize(x, range(2, x.rank), epsilon)
    return standardized * _per_channel(scale, x) + _per_channel(bias, x)


@decomposition("GroupNormalization", since=18, widen=True)
def standardized_groups(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int, opset: int
) -> Tensor:
    shape = op.Shape(x)
    per_group = op.ReduceProd(op.Slice(shape, [1], [x.rank])) / num_groups
    groups = op.Reshape(x, op.Concat(op.Slice(shape, [0], [1]), [num_groups], per_group, axis=0), allowzero=1)
    standardized = _standardize(_at_least(groups, stash_type), [2], epsilon)[0].cast(x.dtype)
    if opset < 21:  # scale and bias were per group
        return op.Reshape(standardized * _per_channel(scale, groups) + _per_channel(bias, groups), shape, allowzero=1)
    return op.Reshape(standardized, shape, allowzero=1) * _per_channel(scale, x) + _per_channel(bias, x)


@decomposition("MeanVarianceNormalization", since=9, widen=True)
def standardized_axes(x: Tensor, *, axes: list[int], epsilon: float) -> Tensor:
    centered = x - x.mean(axes or None)
    return centered / (op.Sqrt((centered * centered).mean(axes or None)) + epsilon)


@decomposition("BatchNormalization", since=9, widen=True)
def with_running_statistics(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> Tensor:
    if training_mode:
        raise Refusal("only inference mode has a rule; export the model in eval mode")
    scale, bias, mean, variance = (_per_channel(values.cast(x.dtype), x) for values in (scale, bias, mean, variance))
    return (x - mean) * (scale / op.Sqrt(variance + epsilon)) + bias
