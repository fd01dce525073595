"""Operators that slide a window. Padding that depends on the input's size is left to the rules, which make it a Pad."""

from collections.abc import Sequence
from typing import Any

from prism_passes.analysis import Shaped, dims
from prism_passes.analysis.shapes.reductions import has_explicit_pads, positions
from prism_passes.backend.codegen.expressions import I64, Expr
from prism_passes.backend.emit import views
from prism_passes.backend.emit.folds import limits
from prism_passes.backend.emit.function import FunctionBuilder, Read, Strided, TensorValue, guards, lowers
from prism_passes.backend.emit.views import inserted, own_copy
from prism_passes.backend.iree.devices import Device
from prism_passes.dialect import types
from prism_passes.dialect.types import INT64
from prism_passes.rewrite import Tensor, require
from prism_passes.rules.idioms import is_exactly
from prism_passes.rules.spatial.convolution import conv_windows
from prism_passes.rules.spatial.windows import Window, windows_of


@guards("Conv")
def depthwise_only(device: Device, x: Tensor, w: Tensor, b: Tensor | None, **geometry: Any) -> None:
    require(has_explicit_pads(**geometry) and w.type.size(1) == 1, "its pads are not explicit, or its groups are deep")


@lowers("Conv")
def tap_by_tap(
    f: FunctionBuilder,
    x: TensorValue,
    w: TensorValue,
    b: TensorValue | None,
    *,
    group: int,
    result: Shaped,
    **geometry: Any,
) -> TensorValue:
    (batch, maps, *counts), kernel, rank = result.shape, w.shape[2:], x.rank - 2
    windows, each = conv_windows(x, w, **geometry), dims.quotient(maps, group)  # type: ignore[arg-type]
    image = padded(f, views.reshape(f, x, [batch, group, *x.shape[2:]]), windows)
    pixels: Read = image, [0, 1, *sliding(windows, 3, 3 + rank)]
    taps = views.reshape(f, w, [group, each, *kernel]), [1, 2, *range(3 + rank, 3 + 2 * rank)]

    def add(total: Expr, pixel: Expr, tap: Expr) -> Expr:
        return total + pixel.to(total.element) * tap.to(total.element)

    sums = f.accumulate(f.full(types.widened(w.dtype), [batch, group, each, *counts], 0), add, [pixels, taps])
    y = views.reshape(f, sums, result.shape)
    if b is None:
        return f.cast(y, x.dtype)
    reads = [(y, range(y.rank)), (views.reshape(f, b, [maps]), [1])]
    return f.compute(x.dtype, y.shape, lambda total, bias: total + bias.to(total.element), reads)


@guards("MaxPool")
def plain_windows(device: Device, x: Tensor, *, storage_order: int, wanted: Sequence[bool], **geometry: Any) -> None:
    require(has_explicit_pads(**geometry), "its pads are not explicit")
    require(not storage_order or not any(wanted[1:]), "its Indices are column-major")
    counts = [window.count for window in pool_windows(x, **geometry)]
    require(
        device.processor or not any(is_exactly(n, 1) for n in counts), "IREE can get a single window wrong on a GPU"
    )


@lowers("MaxPool")
def max_pool(
    f: FunctionBuilder, x: TensorValue, *, storage_order: int, wanted: Sequence[bool], result: Shaped, **geometry: Any
) -> list[TensorValue]:
    """Indices name the first maximum of each window."""
    windows, shape, rank = pool_windows(x, **geometry), result.shape, x.rank
    lowest = limits(x.dtype)[0]
    reads: list[Read] = [
        (padded(f, x, windows, lowest), [0, 1, *sliding(windows, 2, rank)]),
        (f.empty(x.dtype, geometry["kernel_shape"]), range(rank, 2 * rank - 2)),  # gives the taps' loops their lengths
    ]
    largest = f.accumulate(f.full(x.dtype, shape, lowest), lambda so_far, value, _: so_far.maximum(value), reads)
    if not any(wanted[1:]):
        return [largest]
    nowhere = limits(INT64)[1]

    def first_hit(best: Expr, value: Expr, _: Expr, top: Expr) -> Expr:
        is_hit, index = ~(value < top), f.position(0) * f.scalar(x.shape[1]) + f.position(1)
        for n, window in enumerate(windows):
            at = f.position(2 + n) * window.stride + f.position(rank + n) * window.dilation
            at, size = at - f.scalar(window.before), f.scalar(window.size)
            is_hit, index = is_hit & (at >= 0) & (at < size), index * size + at
        return best.minimum(is_hit.select(index.to(I64), nowhere))

    return [largest, f.accumulate(f.full(INT64, shape, nowhere), first_hit, [*reads, (largest, range(rank))])]


def pool_windows(x: Tensor | Shaped, *, kernel_shape: list[int], ceil_mode: int, **steps: Any) -> list[Window]:
    return windows_of(x.shape[2:], kernel_shape, **steps)


def padded(f: FunctionBuilder, x: TensorValue, windows: Sequence[Window], value: float = 0) -> TensorValue:
    if any(window.is_padded for window in windows):
        frame = own_copy(f, f.full(x.dtype, [*x.shape[:2], *(each.padded_size for each in windows)], value))
        x = inserted(f, frame, [0, 0, *(window.before for window in windows)], x)
    # IREE drops a loop of one turn, and then expects the axis to be as long as the window.
    sizes = [window.extent if positions(f, window) == 1 else window.padded_size for window in windows]
    return views.window(f, x, [0] * x.rank, [*x.shape[:2], *sizes])


def sliding(windows: Sequence[Window], first_place: int, first_tap: int) -> list[Strided]:
    return [{first_place + n: each.stride, first_tap + n: each.dilation} for n, each in enumerate(windows)]
