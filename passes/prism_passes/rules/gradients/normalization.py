"""The gradient of LayerNormalization."""

from collections.abc import Sequence

from prism_passes.rewrite.gradient import Gradients, gradient
from prism_passes.rewrite.tensor import Tensor
from prism_passes.rules.gradients.broadcasting import unbroadcast
from prism_passes.rules.idioms.axes import axes_from
from prism_passes.rules.layers.normalization import standardize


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
