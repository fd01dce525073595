"""The gradient operators of normalisations, convolutions, pools and Resize."""

from collections.abc import Sequence
from typing import Any

from prism_passes.dialect.types import TensorType
from prism_passes.rewrite import MICROSOFT, Gradients, Size, Tensor, decomposition, require, vector
from prism_passes.rules.idioms import axes_from, given
from prism_passes.rules.layers.normalization import by_batch_statistics, per_channel, through_standardization
from prism_passes.rules.spatial.convolution import conv_windows
from prism_passes.rules.spatial.resize import back_along_each_axis
from prism_passes.rules.spatial.transposed_convolution import (
    shared_out,
    through_conv_windows,
    through_transposed_windows,
    to_the_maxima,
    transposed_windows,
)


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


Ints = list[int] | None

Declared = Sequence[TensorType | None]


@decomposition("ConvGrad", domain=MICROSOFT, widen=True)
def conv_gradients(
    dy: Tensor,
    x: Tensor,
    w: Tensor,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    auto_pad: str = "NOTSET",
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Gradients:
    """A ConvTranspose for the input, and a matrix product for the weights."""
    windows = conv_windows(
        x, w, kernel_shape=kernel_shape, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations
    )
    return through_conv_windows(dy, x, w, group, windows)


@decomposition("ConvTransposeGrad", domain=MICROSOFT, widen=True)
def conv_transpose_gradients(
    dy: Tensor,
    x: Tensor,
    w: Tensor,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    auto_pad: str = "NOTSET",
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Gradients:
    """A Conv for the input, and a matrix product for the weights."""
    steps: dict[str, Any] = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations}
    windows = transposed_windows(
        x, w, auto_pad=auto_pad, pads=pads, output_padding=output_padding, output_shape=output_shape, **steps
    )
    return through_transposed_windows(dy, x, w, group, windows)


def _declared_sizes(dy: Tensor, declared: Declared) -> list[Size]:
    """No input tells the size of the image, so onnxruntime reads it from the graph too."""
    shape = declared[0].shape if declared and declared[0] else None
    sizes = [size for size in (shape or ())[2:] if size is not None]
    is_stated = len(sizes) == dy.rank - 2
    require(is_stated, "the spatial sizes of its result are not stated", "declare them in the graph's value_info")
    return [*dy.shape[:2], *sizes]


@decomposition("MaxPoolGrad", domain="", widen=True)
def max_pool_gradient(
    dy: Tensor,
    indices: Tensor,
    *,
    declared: Declared,
    storage_order: int = 0,
    kernel_shape: Ints = None,
    ceil_mode: int = 0,
    auto_pad: str = "NOTSET",
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Tensor:
    """A scatter that adds. The indices say all that the window's attributes do."""
    return to_the_maxima(dy, indices, _declared_sizes(dy, declared), storage_order)


@decomposition("AveragePoolGrad", domain="", widen=True)
def average_pool_gradient(
    dy: Tensor,
    *,
    declared: Declared,
    kernel_shape: list[int],
    count_include_pad: int = 0,
    ceil_mode: int = 0,
    auto_pad: str = "NOTSET",
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Tensor:
    """Each element sums the shares of the windows that it is in."""
    steps = {"auto_pad": auto_pad, "pads": pads, "strides": strides, "dilations": dilations}
    geometry = {"kernel_shape": kernel_shape, "ceil_mode": ceil_mode, **steps}
    return shared_out(dy, _declared_sizes(dy, declared), count_include_pad, geometry)


@decomposition("ResizeGrad", domain=MICROSOFT, widen=True)
def resize_gradient(
    dy: Tensor,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    *,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    axes: list[int] | None = None,
) -> Tensor:
    """Along each axis, a product with the matrix of the interpolation's weights."""
    has_scale = given(scales) is not None or keep_aspect_ratio_policy == "stretch"
    require(has_scale, "it keeps the aspect ratio, and is not told at which scale")
    sizes = None if given(scales) is not None else vector([dy.shape[axis] for axis in axes or range(x.rank)])
    return back_along_each_axis(
        dy,
        y=dy,  # only its shape is read
        x=x,
        roi=roi,
        scales=scales,
        sizes=sizes,
        axes=axes,
        keep_aspect_ratio_policy="stretch",
        coordinate_transformation_mode=coordinate_transformation_mode,
        extrapolation_value=extrapolation_value,
        mode=mode,
        nearest_mode=nearest_mode,
        cubic_coeff_a=cubic_coeff_a,
        antialias=antialias,
        exclude_outside=exclude_outside,
    )
