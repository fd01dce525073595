"""The gradient of LayerNormalization."""

from collections.abc import Sequence

from prism_passes.rewrite.gradient import Gradients, gradient, unbroadcast
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.idioms.axes import axes_from


def through_standardization(dz: Tensor, z: Tensor, inverse_deviation: Tensor, axes: Sequence[int]) -> Tensor:
    """For z = (x - mean) * inverse_deviation."""
    return inverse_deviation * (dz - dz.mean(axes) - z * (dz * z).mean(axes))


@gradient("LayerNormalization", widen=True)
def of_standardized_axes(
    dy: Tensor, y: Tensor, x: Tensor, scale: Tensor, bias: Tensor | None, *, axis: int, epsilon: float, stash_type: int
) -> Gradients:
    axes = axes_from(x, axis)
    centered = x - x.mean(axes)
    inverse_deviation = 1 / op.Sqrt((centered * centered).mean(axes) + epsilon)
    z = centered * inverse_deviation
    dx = through_standardization(dy * scale, z, inverse_deviation, axes)
    return dx, unbroadcast(dy * z, scale, y), None if bias is None else unbroadcast(dy, bias, y)
