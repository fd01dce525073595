"""Conv, as the weights times a matrix of the input's windows. With one channel to a group, it sums the taps."""

from collections.abc import Sequence

from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.errors import Misfit, Refusal
from prism_passes.lowering import dims, views
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.function import Function, Strided
from prism_passes.lowering.operators.contraction import matmul
from prism_passes.lowering.registry import lowers
from prism_passes.lowering.tensor import Tensor
from prism_passes.rules.windows import Window, windows_of


@lowers("Conv")
def conv(
    f: Function,
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: list[int] | None,
    pads: list[int] | None,
    strides: list[int] | None,
    dilations: list[int] | None,
) -> Tensor:
    if "SAME" in auto_pad:
        raise Refusal("its pads are not explicit")
    if x.rank != w.rank or x.rank < 3 or group < 1 or len(kernel_shape or w.shape[2:]) != x.rank - 2:
        raise Misfit("it needs an input [N, C, ...], weights [M, C / group, ...] and a positive group")
    windows = windows_of(x.shape[2:], w.shape[2:], auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations)
    (batch, channels, *_), (maps, depth, *kernel) = x.shape, w.shape
    maps_each = dims.quotient(maps, group)
    f.host.require_equal(channels, depth * group, "its input's channels do not fit its weights")
    f.host.require_equal(maps, maps_each * group, "its output channels do not divide into its groups")
    for size, stated in zip(kernel, kernel_shape or (), strict=False):
        f.host.require_equal(size, stated, "its kernel_shape is not that of its weights")
    counts = [_count(f, window) for window in windows]

    image = views.reshape(f, _padded(f, x, windows), [batch, group, depth, *(each.padded_size for each in windows)])
    weights = views.reshape(f, w, [group, maps_each, depth, *kernel])
    sums = (_tap_by_tap if depth == 1 and group > 1 else _by_product)(f, image, weights, windows, counts)
    y = views.reshape(f, sums, [batch, maps, *counts])
    if b is None:
        return f.cast(y, x.dtype)
    f.host.require(dims.equal(b.count, maps) * (b.rank == 1), "it needs one bias for each output channel")
    reads = [(y, range(y.rank)), (views.reshape(f, b, [maps]), [1])]
    return f.compute(x.dtype, y.shape, lambda total, bias: total + bias.to(total.element), reads)


def _count(f: Function, window: Window) -> Dim:
    f.host.require(dims.less(0, window.kernel), "its kernel is empty")
    count = dims.quotient(window.padded_size - window.extent + window.stride, window.stride)
    f.host.require(dims.at_most(window.extent, window.padded_size), "its kernel is larger than its padded input")
    return dims.maximum(count, 0)


def _padded(f: Function, x: Tensor, windows: Sequence[Window]) -> Tensor:
    if not any(window.is_padded for window in windows):
        return x
    zeros = f.full(x.dtype, [*x.shape[:2], *(window.padded_size for window in windows)], 0)
    return views.inserted(f, zeros, [0, 0, *(window.before for window in windows)], x)


def _sliding(windows: Sequence[Window], first_place: int, first_tap: int) -> list[Strided]:
    return [{first_place + n: each.stride, first_tap + n: each.dilation} for n, each in enumerate(windows)]


def _by_product(f: Function, image: Tensor, w: Tensor, windows: Sequence[Window], counts: Sequence[Dim]) -> Tensor:
    """The whole batch makes one product, so that small images fill the tiles too."""
    batch, (group, maps, *taps), rank = image.shape[0], w.shape, len(windows)
    read = image, [2 + rank, 0, 1, *_sliding(windows, 3 + rank, 2)]
    columns = f.compute(image.dtype, [group, *taps, batch, *counts], lambda value: value, [read])
    columns = views.reshape(f, columns, [group, dims.product(taps), batch * dims.product(counts)])
    product = matmul(f, views.reshape(f, w, [group, maps, dims.product(taps)]), columns)
    return views.transpose(f, views.reshape(f, product, [group * maps, batch, dims.product(counts)]), [1, 0, 2])


def _tap_by_tap(f: Function, image: Tensor, w: Tensor, windows: Sequence[Window], counts: Sequence[Dim]) -> Tensor:
    (batch, group, _, *sizes), (_, maps, _, *kernel), rank = image.shape, w.shape, len(windows)
    pixels = views.reshape(f, image, [batch, group, *sizes]), [0, 1, *_sliding(windows, 3, 3 + rank)]
    taps = views.reshape(f, w, [group, maps, *kernel]), [1, 2, *range(3 + rank, 3 + 2 * rank)]

    def add(total: Scalar, pixel: Scalar, tap: Scalar) -> Scalar:
        return total + pixel.to(total.element) * tap.to(total.element)

    return f.accumulate(f.full(types.widened(w.dtype), [batch, group, maps, *counts], 0), add, [pixels, taps])
