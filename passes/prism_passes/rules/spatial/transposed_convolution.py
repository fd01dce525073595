"""ConvTranspose, described by the tight windows of the Conv that it transposes: their `size` is that of the result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prism_passes.errors import Inapplicable, Refusal
from prism_passes.rewrite import Gradients, Size, Tensor, decomposition, full, gradient, only_if, op
from prism_passes.rules.idioms import checked, flat, flipped, is_exactly, larger, product
from prism_passes.rules.spatial.convolution import biased, conv_windows, convolved
from prism_passes.rules.spatial.pooling import divisor, pool_windows, window_sums
from prism_passes.rules.spatial.windows import (
    Window,
    alternating,
    attributes_of,
    for_one_row,
    mirrored_windows,
    patches,
    repeated,
    spread_by_strides,
    without_margins,
)
from prism_passes.rules.tensors.gradients import added_at


def transposed_windows(
    x: Tensor,
    w: Tensor,
    *,
    auto_pad: str = "NOTSET",
    pads: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **steps: Any,
) -> list[Window]:
    """From ConvTranspose's attributes."""
    windows = []
    for axis, window in enumerate(conv_windows(x, w, pads=pads if auto_pad == "NOTSET" else None, **steps)):
        extra = output_padding[axis] if output_padding else 0
        covered = (window.size - 1) * window.stride + window.extent
        if output_shape:
            size: Size = output_shape[axis + 2 - x.rank]  # some exporters put the batch and the channels first
            before = window.padded_by(larger(covered + extra - size, 0), auto_pad).before
            windows.append(replace(window, size=size, before=before, after=covered - size - before))
            continue
        if "SAME" in auto_pad:
            if extra or (isinstance(window.extent, int) and window.extent < window.stride):
                raise Refusal("runtimes disagree on its size under this auto_pad", "export it with pads")
            total = window.extent - window.stride
            if isinstance(total, Tensor) and window.stride > 1:
                total = checked(total, excess=0 - total)
            window = window.padded_by(total, auto_pad)
        after = window.after - extra
        windows.append(replace(window, size=covered - (window.before + after), after=after))
    return windows


def _turned(w: Tensor, group: int) -> Tensor:
    """The kernel back to front, with each group's inputs and outputs exchanged."""
    inputs, outputs, *kernel = w.shape
    taps = w.reshape([group, inputs // group, outputs, product(kernel)]).swap(1, 2)
    return flipped(taps, 3).reshape([group * outputs, inputs // group, *kernel])


def convolved_back(x: Tensor, w: Tensor, b: Tensor | None, windows: Sequence[Window], group: int) -> Tensor:
    """What a ConvTranspose computes, by a Conv."""
    return convolved(spread_by_strides(x, windows), _turned(w, group), b, mirrored_windows(windows), group)


@decomposition("ConvTranspose")
def conv_of_spread_input(x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    """Zeros between the elements stand for the strides, and the kernel is turned round."""
    return convolved_back(x, w, b, transposed_windows(x, w, **geometry), group)


def _is_tiled_by_strides(window: Window) -> bool:
    return isinstance(window.kernel, int) and window.kernel % window.stride == 0 and window.dilation == 1


@decomposition("ConvTranspose")
def conv_for_each_phase(x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    """Each position within a stride is a channel of one small Conv, so no zeros are multiplied."""
    windows = transposed_windows(x, w, **geometry)
    strides = [each.stride for each in windows]
    inputs, outputs, *kernel = w.shape
    rank = len(windows)
    is_tiled = all(map(_is_tiled_by_strides, windows))
    only_if(is_tiled and max(strides) != 1, "its kernel is not a multiple of a stride above 1")
    short = [size // stride for size, stride in zip(kernel, strides, strict=True)]
    phases = w.reshape([inputs * outputs, *alternating(short, strides)])
    phases = phases.transpose([0, *range(2, 2 * rank + 1, 2), *range(1, 2 * rank, 2)])
    whole = [Window(size + taps - 1, taps) for size, taps in zip(x.shape[2:], short, strict=True)]
    y = convolved_back(x, phases.reshape([inputs, outputs * product(strides), *short]), None, whole, group)
    batch, sizes = x.shape[0], [each.size for each in whole]
    y = y.reshape([batch * (outputs * group), *strides, *sizes])
    y = y.transpose([0, *alternating(range(rank + 1, 2 * rank + 1), range(1, rank + 1))])
    y = y.reshape([batch, outputs * group, *(size * stride for size, stride in zip(sizes, strides, strict=True))])
    return biased(without_margins(y, windows), b)


def transposed(x: Tensor, w: Tensor, windows: Sequence[Window], group: int, *, may_extend: bool = True) -> Tensor:
    """A ConvTranspose with static pads, and with output_padding if it `may_extend`. The rest is done to its result."""
    inner, extras, rest = [], [], []
    for window in windows:
        before, after = (pad if isinstance(pad, int) else 0 for pad in (window.before, window.after))
        extra = min(max(-after, 0), window.stride - 1) if may_extend else 0
        inner.append(replace(window, before=before, after=max(after, 0)))
        extras.append(extra)
        rest.append(replace(window, before=window.before - before, after=window.after - (max(after, 0) - extra)))
    y = op.ConvTranspose(x, w, group=group, output_padding=extras if any(extras) else None, **attributes_of(inner))
    return without_margins(y, rest)


@decomposition("ConvTranspose")
def with_pads_alone(x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    """Without auto_pad, output_shape, output_padding, kernel_shape or a bias."""
    is_plain = not any(geometry[name] for name in ("output_shape", "output_padding", "kernel_shape"))
    if is_plain and geometry["auto_pad"] == "NOTSET" and b is None:
        raise Inapplicable("it is as plain as it can be")
    return biased(transposed(x, w, transposed_windows(x, w, **geometry), group, may_extend=False), b)


@decomposition("ConvTranspose")
def into_one_row(x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    """One spatial axis as two."""
    return op.ConvTranspose(x.unsqueeze(2), w.unsqueeze(2), b, group=group, **for_one_row(x, geometry)).squeeze(2)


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
