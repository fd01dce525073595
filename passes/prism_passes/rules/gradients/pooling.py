"""Gradients of pools."""

from collections.abc import Sequence
from typing import Any

from prism_passes.dialect.types import TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite.gradient import Gradients, gradient
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Size, Tensor, full
from prism_passes.rules.gradients.layout import added_at
from prism_passes.rules.idioms import flat, is_exactly, product
from prism_passes.rules.pooling import divisor, pool_windows, window_sums
from prism_passes.rules.windows import mirrored, repeated, spread, without_margins

Ints = list[int] | None
Declared = Sequence[TensorType | None]


def _to_the_maxima(dy: Tensor, indices: Tensor, sizes: list[Size], storage_order: int) -> Tensor:
    order = [0, 1, *reversed(range(2, len(sizes)))] if storage_order else range(len(sizes))
    total = added_at(full([product(sizes)], 0, dy.dtype), flat(indices), flat(dy), 0)
    return total.reshape([sizes[axis] for axis in order]).transpose(order)


@gradient("MaxPool", since=8, widen=True, outputs=2)
def to_each_first_maximum(dy: Gradients, y: list[Tensor], x: Tensor, *, storage_order: int, **geometry: Any) -> Tensor:
    assert dy[0] is not None
    return _to_the_maxima(dy[0], y[1], x.shape, storage_order)


def _shared_out(dy: Tensor, sizes: list[Size], count_include_pad: int, geometry: dict[str, Any]) -> Tensor:
    windows = [window.tight() for window in pool_windows(sizes[2:], **geometry)]
    shares = dy / divisor(sizes[2:], dy.dtype, count_include_pad, geometry)
    if all(is_exactly(window.kernel, window.stride) and window.dilation == 1 for window in windows):
        return without_margins(repeated(shares, [window.stride for window in windows]), windows)
    return window_sums(spread(shares, windows), mirrored(windows)).sized(sizes)


@gradient("AveragePool", widen=True)
def shared_by_each_window(dy: Tensor, y: Tensor, x: Tensor, *, count_include_pad: int, **geometry: Any) -> Tensor:
    return _shared_out(dy, x.shape, count_include_pad, geometry)


def _declared_sizes(dy: Tensor, declared: Declared) -> list[Size]:
    """No input tells the size of the image, so onnxruntime reads it from the graph too."""
    shape = declared[0].shape if declared and declared[0] else None
    sizes = [size for size in (shape or ())[2:] if size is not None]
    if len(sizes) != dy.rank - 2:
        raise Refusal("the spatial sizes of its result are not stated; declare them in the graph's value_info")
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
    return _to_the_maxima(dy, indices, _declared_sizes(dy, declared), storage_order)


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
    return _shared_out(dy, _declared_sizes(dy, declared), count_include_pad, geometry)
