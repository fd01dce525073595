"""The gradient operators of convolutions, pools and Resize."""

from collections.abc import Sequence
from typing import Any

from prism_passes.dialect.types import TensorType
from prism_passes.rewrite.gradient import Gradients
from prism_passes.rewrite.rule import MICROSOFT, decomposition
from prism_passes.rewrite.tensor import Size, Tensor, vector
from prism_passes.rules.gradients.convolution import through_conv_windows, through_transposed_windows
from prism_passes.rules.gradients.pooling import shared_out, to_the_maxima
from prism_passes.rules.gradients.resize import back_along_each_axis
from prism_passes.rules.idioms.optional import given
from prism_passes.rules.idioms.refusals import require
from prism_passes.rules.spatial.convolution import conv_windows
from prism_passes.rules.spatial.transposed_convolution import transposed_windows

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
    require(is_stated, "the spatial sizes of its result are not stated; declare them in the graph's value_info")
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
