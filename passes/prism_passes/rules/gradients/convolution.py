"""Gradients of Conv and ConvTranspose. Each is the other's transpose, so they share their formulas."""

from collections.abc import Sequence
from typing import Any

from prism_passes.rewrite.gradient import Gradients, gradient
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.idioms.sizes import product
from prism_passes.rules.spatial.convolution import conv_windows, convolved
from prism_passes.rules.spatial.transposed_convolution import convolved_back, transposed, transposed_windows
from prism_passes.rules.spatial.windows import Window, patches


def _of_image(dy: Tensor, w: Tensor, windows: Sequence[Window], group: int) -> Tensor:
    if all(window.stride == 1 for window in windows):  # runtimes have the faster kernels for Conv
        return convolved_back(dy, w, None, windows, group)
    return transposed(dy, w, [window.tight() for window in windows], group)


def _of_weights(image: Tensor, maps: Tensor, w: Tensor, windows: Sequence[Window], group: int) -> Tensor:
    """The maps times the image's patches. The batch counts as a spatial axis, so one product sums over it too."""
    batch, depth = image.shape[0], product(w.shape[1:])
    columns = patches(image.swap(0, 1).unsqueeze(0), [Window(batch, 1), *windows])
    places = product([batch, *maps.shape[2:]])
    if group == 1:
        rows = maps.swap(0, 1).reshape([w.shape[0], places])
        return op.Gemm(rows, columns.reshape([depth, places]), transB=1).reshape_like(w)
    rows = maps.swap(0, 1).reshape([group, w.shape[0] // group, places])
    return (columns.reshape([group, depth, places]) @ rows.swap(1, 2)).swap(1, 2).reshape_like(w)


def _of_bias(dy: Tensor) -> Tensor:
    return dy.sum(range(2, dy.rank), keepdims=False).sum(0, keepdims=False)


@gradient("Conv", widen=True)
def through_conv(
    dy: Tensor, y: Tensor, x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any
) -> Gradients:
    return through_conv_windows(dy, x, w, group, conv_windows(x, w, **geometry))


def through_conv_windows(dy: Tensor, x: Tensor, w: Tensor, group: int, windows: Sequence[Window]) -> Gradients:
    return _of_image(dy, w, windows, group).sized(x.shape), _of_weights(x, dy, w, windows, group), _of_bias(dy)


@gradient("ConvTranspose", widen=True)
def through_its_transpose(
    dy: Tensor, y: Tensor, x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any
) -> Gradients:
    return through_transposed_windows(dy, x, w, group, transposed_windows(x, w, **geometry))


def through_transposed_windows(dy: Tensor, x: Tensor, w: Tensor, group: int, windows: Sequence[Window]) -> Gradients:
    return convolved(dy, w, None, windows, group).sized(x.shape), _of_weights(dy, x, w, windows, group), _of_bias(dy)
