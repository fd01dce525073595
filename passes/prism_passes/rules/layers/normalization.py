"""Normalisations. Variance comes from centred values, since E[x^2] - E[x]^2 cancels when the mean is large."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.program import Node
from prism_passes.dialect.types import Array
from prism_passes.errors import Refusal
from prism_passes.rewrite import Gradients, decomposition, gradient, only_if, require
from prism_passes.rewrite.algebra import Reader
from prism_passes.rewrite.fusion import Fused, fusion
from prism_passes.rewrite.pattern import Capture, Found, Setting, either, sqrt
from prism_passes.rewrite.tensor import Axes, Size, Tensor, constant, op
from prism_passes.rules.idioms import axes_from, flat, plus, product, unbroadcast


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


def through_standardization(dz: Tensor, z: Tensor, inverse_deviation: Tensor, axes: Sequence[int]) -> Tensor:
    """For z = (x - mean) * inverse_deviation."""
    return inverse_deviation * (dz - dz.mean(axes) - z * (dz * z).mean(axes))


@gradient("LayerNormalization", widen=True)
def of_standardized_axes(
    dy: Tensor, y: Tensor, x: Tensor, scale: Tensor, bias: Tensor | None, *, axis: int, epsilon: float, stash_type: int
) -> Gradients:
    axes = axes_from(x, axis)
    z, _, inverse_deviation = standardize(x, axes, epsilon)
    dx = through_standardization(dy * scale, z, inverse_deviation, axes)
    return dx, unbroadcast(dy * z, scale, y), None if bias is None else unbroadcast(dy, bias, y)


x, scale, bias, epsilon = Capture("x"), Capture("the scale"), Capture("the bias"), Setting("epsilon")

_centered = x - x.mean()
_variance = either((_centered * _centered).mean(), (x * x).mean() - x.mean() * x.mean())
# PyTorch's default exporter takes a tiny epsilon for zero, and drops it.
_standardized = _centered / sqrt(either(_variance + epsilon, _variance))
_normalized = x / sqrt(either((x * x).mean() + epsilon, (x * x).mean()))


@fusion("LayerNormalization", either(_standardized * scale + bias, _standardized * scale, _standardized))
def layer_normalization(found: Found) -> Fused:
    attributes = _attributes(found)
    biases = [_fitting(bias, found)] if bias.name in found.values else []
    return Fused("LayerNormalization", [x, _scale(found), *biases], attributes)


@fusion("RMSNormalization", either(_normalized * scale, _normalized))
def root_mean_square_normalization(found: Found) -> Fused:
    if any((Capture("a") - Capture("b").mean()).match(found[x], Found(found.reader))):
        raise Refusal("its input is centred, as inside a LayerNormalization")
    attributes = _attributes(found)
    return Fused("RMSNormalization", [x, _scale(found)], attributes)


def _attributes(found: Found) -> dict[str, Any]:
    axes, small = found.axes or (), found.settings.get(epsilon.name, 0.0)
    if not axes or axes != tuple(range(-len(axes), 0)):
        raise Refusal(f"it normalises the axes {list(axes)}, which are not known to be the last ones")
    if not (small == 0 or np.finfo(np.float32).tiny <= small <= float(np.finfo(np.float32).max)):
        raise Refusal(f"epsilon is {small:g}")
    # The TorchScript exporter takes the statistics of half precision in float64, without meaning to.
    is_double = any(found.reader.float_type(node.results[0]) == types.FLOAT64 for node in found.nodes)
    is_meant = is_double and found.reader.float_type(found[x]) not in types.HALVES
    return {"axis": axes[0], "epsilon": small} | ({"stash_type": types.code_of(types.FLOAT64)} if is_meant else {})


def _normalized_sizes(found: Found) -> tuple[int | None, ...]:
    count = len(found.axes or ())
    return (found.shape(x) or (None,) * count)[-count:]


def _scale(found: Found) -> Capture | Array:
    if scale.name in found.values:
        return _fitting(scale, found)
    if _is_only_multiplied(found.nodes[0], found.reader):
        raise Refusal("what multiplies it is not a scale of the normalised axes")
    sizes = [size or 0 for size in _normalized_sizes(found)]
    if not math.prod(sizes):
        raise Refusal("it has no scale, and the sizes for a scale of ones are not static")
    return np.ones(sizes)


def _is_only_multiplied(node: Node, reader: Reader) -> bool:
    user = node.only_user
    return user is not None and (_is_only_multiplied(user, reader) if reader.is_conversion(user) else user.is_a("Mul"))


def _fitting(operand: Capture, found: Found) -> Capture:
    """It has one element for each position in the normalised axes."""
    shape, sizes = found.shape(operand), _normalized_sizes(found)
    if shape is None:
        raise Refusal(f"the shape of {operand.name} is unknown")
    padded = (1,) * (len(shape) - len(sizes)) + sizes
    has_room = len(sizes) <= len(shape) <= len(found.shape(x) or sizes)
    if not has_room or [n == 1 for n in shape] != [n == 1 for n in padded]:
        written = ", ".join("?" if size is None else str(size) for size in shape)
        raise Refusal(f"{operand.name} has the shape [{written}], which is not that of the normalised axes")
    return operand
