"""Gradients of pools."""

from typing import Any

from prism_passes.rewrite.gradient import Gradients, gradient
from prism_passes.rewrite.tensor import Size, Tensor, full
from prism_passes.rules.gradients.layout import added_at
from prism_passes.rules.idioms.axes import flat
from prism_passes.rules.idioms.sizes import is_exactly, product
from prism_passes.rules.spatial.pooling import divisor, pool_windows, window_sums
from prism_passes.rules.spatial.windows import mirrored_windows, repeated, spread_by_strides, without_margins


def to_the_maxima(dy: Tensor, indices: Tensor, sizes: list[Size], storage_order: int) -> Tensor:
    order = [0, 1, *reversed(range(2, len(sizes)))] if storage_order else range(len(sizes))
    total = added_at(full([product(sizes)], 0, dy.dtype), flat(indices), flat(dy), 0)
    return total.reshape([sizes[axis] for axis in order]).transpose(order)


@gradient("MaxPool", since=8, widen=True, outputs=2)
def to_each_first_maximum(dy: Gradients, y: list[Tensor], x: Tensor, *, storage_order: int, **geometry: Any) -> Tensor:
    assert dy[0] is not None
    return to_the_maxima(dy[0], y[1], x.shape, storage_order)


def shared_out(dy: Tensor, sizes: list[Size], count_include_pad: int, geometry: dict[str, Any]) -> Tensor:
    windows = [window.tight() for window in pool_windows(sizes[2:], **geometry)]
    shares = dy / divisor(sizes[2:], dy.dtype, count_include_pad, geometry)
    if all(is_exactly(window.kernel, window.stride) and window.dilation == 1 for window in windows):
        return without_margins(repeated(shares, [window.stride for window in windows]), windows)
    return window_sums(spread_by_strides(shares, windows), mirrored_windows(windows)).sized(sizes)


@gradient("AveragePool", widen=True)
def shared_by_each_window(dy: Tensor, y: Tensor, x: Tensor, *, count_include_pad: int, **geometry: Any) -> Tensor:
    return shared_out(dy, x.shape, count_include_pad, geometry)
