"""Operators that slide a window. Padding that depends on the input's size is left to the rules, which make it a Pad."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from prism_passes.codegen.elements import I64
from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import INT64
from prism_passes.errors import Misfit, Refusal
from prism_passes.lowering import dims, images, views
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.folds import limits
from prism_passes.lowering.function import Function, Read, Strided
from prism_passes.lowering.operators.contraction import matmul
from prism_passes.lowering.registry import lowers
from prism_passes.lowering.tensor import Tensor
from prism_passes.lowering.updates import inserted, own_copy
from prism_passes.rules.spatial.transposed_convolution import transposed_windows
from prism_passes.rules.spatial.windows import Window, windows_of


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
    """Where no kernel applies, it is a product with a matrix of the input's windows, or a sum over the taps."""
    _require_explicit_pads(auto_pad)
    if x.rank != w.rank or x.rank < 3 or group < 1:
        raise Misfit("it needs an input [N, C, ...], weights [M, C / group, ...] and a positive group")
    windows = windows_of(x.shape[2:], w.shape[2:], auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations)
    batch, (maps, depth, *kernel) = x.shape[0], w.shape
    maps_each = dims.quotient(maps, group)
    x = _with_channels(f, x, depth * group)
    f.host.require_equal(maps, maps_each * group, "its output channels do not divide into its groups")
    _check_kernel_and_bias(f, w, b, kernel_shape, maps)
    counts = [_count(f, window) for window in windows]

    weights = views.reshape(f, w, [group, maps_each, depth, *kernel])
    if images.have_kernels(f, x, windows, depth) and dims.is_static(maps) and w.count != 0:
        run = partial(images.convolved, f, weights, windows, counts)
        return _finished_by_kernel(f, x, [batch, maps, *counts], b, run)
    image = _padded(f, x, windows)
    image = views.reshape(f, image, [batch, group, depth, *image.shape[2:]])
    sums = (_tap_by_tap if depth == 1 and group > 1 else _by_product)(f, image, weights, windows, counts)
    y = views.reshape(f, sums, [batch, maps, *counts])
    if b is None:
        return f.cast(y, x.dtype)
    reads = [(y, range(y.rank)), (views.reshape(f, b, [maps]), [1])]
    return f.compute(x.dtype, y.shape, lambda total, bias: total + bias.to(total.element), reads)


@lowers("ConvTranspose")
def conv_transpose(f: Function, x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    """Each pixel times every tap, and then the sums of what overlaps. The rules would multiply zeros between pixels."""
    _require_explicit_pads(geometry["auto_pad"])
    if geometry["output_shape"] or group != 1 or x.rank != w.rank or not dims.are_static(w.shape) or w.count == 0:
        raise Refusal("its kernel needs pads, one group, and weights of a static shape")
    windows = transposed_windows(x, w, **geometry)  # type: ignore[arg-type]
    x = _with_channels(f, x, w.shape[0])
    is_strided = max(window.stride for window in windows) > 1 and all(window.dilation == 1 for window in windows)
    if not (is_strided and x.dtype == types.widened(x.dtype) and images.have_kernels(f, x, [], x.shape[1])):
        raise Refusal("its kernel is for strides without dilations, in float32 or float64 on a CPU")
    _check_kernel_and_bias(f, w, b, geometry["kernel_shape"], w.shape[1])
    counts = [f.host.as_size(window.size, "its pads are larger than its result") for window in windows]
    shape = [x.shape[0], w.shape[1], *counts]
    return _finished_by_kernel(f, x, shape, b, partial(images.convolved_back, f, w, windows, counts))


def _with_channels(f: Function, x: Tensor, channels: Dim) -> Tensor:
    """The weights may fix a number of channels that the input leaves open."""
    channels = f.host.require_equal(x.shape[1], channels, "its input's channels do not fit its weights")
    return views.reshape(f, x, [x.shape[0], channels, *x.shape[2:]])


def _check_kernel_and_bias(f: Function, w: Tensor, b: Tensor | None, kernel_shape: list[int] | None, maps: Dim) -> None:
    if kernel_shape:
        f.host.require_shape(w.shape[2:], kernel_shape, "its kernel_shape is not that of its weights")
    if b is not None:
        f.host.require_shape(b.shape, [maps], "it needs one bias for each output channel")


def _finished_by_kernel(
    f: Function, x: Tensor, shape: Sequence[Dim], b: Tensor | None, run: Callable[[Tensor, images.Finish], Tensor]
) -> Tensor:
    """The kernel is not called until it is known whether an Add or a Clip can join it."""
    image = views.channels_last(f, x).emitted()  # or a deep network would be one deep recursion

    def finished(addend: Tensor | None, low: float | None, high: float | None) -> Tensor:
        finish = images.Finish(b, addend and views.channels_last(f, addend).emitted(), low, high)
        return views.channels_first(f, f.deferred(x.dtype, views.with_second_last(shape), lambda: run(image, finish)))

    y = finished(None, None, None)
    y.added_and_clipped = finished
    return y


@lowers("MaxPool")
def max_pool(
    f: Function,
    x: Tensor,
    *,
    auto_pad: str,
    ceil_mode: int,
    storage_order: int,
    kernel_shape: list[int],
    wanted: Sequence[bool],
    **steps: Any,
) -> list[Tensor]:
    """Indices name the first maximum of each window."""
    _require_explicit_pads(auto_pad, ceil_mode)
    windows = windows_of(x.shape[2:], kernel_shape, auto_pad=auto_pad, **steps)
    shape, rank = [*x.shape[:2], *(_count(f, window) for window in windows)], x.rank
    if images.have_kernels(f, x, windows) and not any(wanted[1:]):
        return [views.channels_first(f, images.pooled(f, "maximum", views.channels_last(f, x), windows, shape[2:]))]
    if f.processor is None and 1 in shape[2:]:
        raise Refusal("IREE can get a single window wrong on a GPU")
    lowest = limits(x.dtype)[0]
    reads: list[Read] = [
        (_padded(f, x, windows, lowest), [0, 1, *_sliding(windows, 2, rank)]),
        (f.empty(x.dtype, kernel_shape), range(rank, 2 * rank - 2)),  # gives the taps' loops their lengths
    ]
    largest = f.accumulate(f.full(x.dtype, shape, lowest), lambda so_far, value, _: so_far.maximum(value), reads)
    if not any(wanted[1:]):
        return [largest]
    if storage_order:
        raise Refusal("its Indices are column-major")
    nowhere = limits(INT64)[1]

    def first_hit(best: Scalar, value: Scalar, _: Scalar, top: Scalar) -> Scalar:
        is_hit, index = ~(value < top), f.position(0) * f.host.scalar(x.shape[1]) + f.position(1)
        for n, window in enumerate(windows):
            at = f.position(2 + n) * window.stride + f.position(rank + n) * window.dilation
            at, size = at - f.host.scalar(window.before), f.host.scalar(window.size)
            is_hit, index = is_hit & (at >= 0) & (at < size), index * size + at
        return best.minimum(is_hit.select(index.to(I64), nowhere))

    return [largest, f.accumulate(f.full(INT64, shape, nowhere), first_hit, [*reads, (largest, range(rank))])]


def _require_explicit_pads(auto_pad: str, ceil_mode: int = 0) -> None:
    if "SAME" in auto_pad or ceil_mode:
        raise Refusal("its pads are not explicit")


def _count(f: Function, window: Window) -> Dim:
    f.host.require(dims.less(0, window.kernel), "its kernel is empty")
    count = dims.quotient(window.padded_size - window.extent + window.stride, window.stride)
    f.host.require(dims.at_most(window.extent, window.padded_size), "its kernel is larger than its padded input")
    return dims.maximum(count, 0)


def _padded(f: Function, x: Tensor, windows: Sequence[Window], value: float = 0) -> Tensor:
    if any(window.is_padded for window in windows):
        frame = own_copy(f, f.full(x.dtype, [*x.shape[:2], *(each.padded_size for each in windows)], value))
        x = inserted(f, frame, [0, 0, *(window.before for window in windows)], x)
    # IREE drops a loop of one turn, and then expects the axis to be as long as the window.
    sizes = [window.extent if _count(f, window) == 1 else window.padded_size for window in windows]
    return views.window(f, x, [0] * x.rank, [*x.shape[:2], *sizes])


def _sliding(windows: Sequence[Window], first_place: int, first_tap: int) -> list[Strided]:
    return [{first_place + n: each.stride, first_tap + n: each.dilation} for n, each in enumerate(windows)]


def _by_product(f: Function, image: Tensor, w: Tensor, windows: Sequence[Window], counts: Sequence[Dim]) -> Tensor:
    """The whole batch makes one product, so that small images fill the tiles too."""
    batch, (group, maps, *taps), rank = image.shape[0], w.shape, len(windows)
    read: Read = image, [2 + rank, 0, 1, *_sliding(windows, 3 + rank, 2)]
    columns = f.compute(image.dtype, [group, *taps, batch, *counts], lambda value: value, [read])
    columns = views.reshape(f, columns, [group, dims.product(taps), batch * dims.product(counts)])
    product = matmul(f, views.reshape(f, w, [group, maps, dims.product(taps)]), columns)
    return views.transpose(f, views.reshape(f, product, [group * maps, batch, dims.product(counts)]), [1, 0, 2])


def _tap_by_tap(f: Function, image: Tensor, w: Tensor, windows: Sequence[Window], counts: Sequence[Dim]) -> Tensor:
    (batch, group, _, *sizes), (_, maps, _, *kernel), rank = image.shape, w.shape, len(windows)
    pixels: Read = views.reshape(f, image, [batch, group, *sizes]), [0, 1, *_sliding(windows, 3, 3 + rank)]
    taps = views.reshape(f, w, [group, maps, *kernel]), [1, 2, *range(3 + rank, 3 + 2 * rank)]

    def add(total: Scalar, pixel: Scalar, tap: Scalar) -> Scalar:
        return total + pixel.to(total.element) * tap.to(total.element)

    return f.accumulate(f.full(types.widened(w.dtype), [batch, group, maps, *counts], 0), add, [pixels, taps])
