"""The geometry of sliding windows, which convolutions and pools share. Sizes may be dynamic; strides never are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from prism_passes.rewrite import Size, Tensor, arange, concat, only_if, op, require, vector
from prism_passes.rules.idioms import checked, is_exactly, larger, product, smaller, with_size

_MOST_SLICED_TAPS = 16
"""A longer window is read by one Gather, which is slower than slices but keeps the graph small."""


def spatial_axes(x: Tensor) -> range:
    require(x.rank >= 3, "its input has no spatial axis")
    return range(2, x.rank)


@dataclass(frozen=True, eq=False)
class Window:
    """How a kernel moves along one axis of `size` elements, with explicit padding `before` and `after` them."""

    size: Size
    kernel: Size
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0

    @property
    def extent(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padded_size(self) -> Size:
        return self.size + (self.before + self.after)

    @property
    def count(self) -> Size:
        """The size of the output."""
        return (self.size + (self.before + self.after + self.stride - self.extent)) // self.stride

    @property
    def is_padded(self) -> bool:
        return not (is_exactly(self.before, 0) and is_exactly(self.after, 0))

    def padded_by(self, total: Size, auto_pad: str) -> "Window":
        """SAME_UPPER puts an odd element at the end, and the other modes at the start."""
        half = total // 2
        before, after = (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)
        return replace(self, before=before, after=after)

    def rounded_up(self) -> "Window":
        """For ceil_mode: padding for a last, partial window, unless that would start beyond the input."""
        most = replace(self, after=smaller(self.after + self.stride - 1, larger(self.extent, self.after) - 1))
        if isinstance(count := most.count, Tensor):
            return most
        needed = (count - 1) * self.stride + self.extent - self.size - self.before
        return replace(self, after=larger(needed, smaller(self.after, most.after)))

    def tight(self) -> "Window":
        """Ending where the last window ends. `after` is negative if no window reaches the last elements."""
        if self.stride == 1:
            return self
        covered = (self.count - 1) * self.stride + self.extent
        return replace(self, after=covered - self.size - self.before)

    def positions(self) -> Tensor:
        """[kernel, count]: where each tap of each window lies in the padded axis."""
        return (arange(self.kernel) * self.dilation).unsqueeze(1) + arange(self.count) * self.stride

    def taps(self, x: Tensor, axis: int) -> list[Tensor] | None:
        """What each tap reads of a padded tensor, or None if there are too many taps to list."""
        if isinstance(self.kernel, Tensor) or self.kernel > _MOST_SLICED_TAPS:
            return None
        if self.kernel == self.stride == 1:
            return [x]
        starts = range(0, self.kernel * self.dilation, self.dilation)
        return [x.slice(axis, start, start - starts[-1] or None, self.stride) for start in starts]


def windows_of(
    sizes: Sequence[Size],
    kernel: Sequence[Size],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
) -> list[Window]:
    """One window for each of the spatial `sizes`, from the attributes of a convolution or a pool."""
    rank = len(sizes)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    lengths = {len(kernel), len(strides), len(dilations), len(pads) / 2}
    require(rank and lengths == {rank}, f"its kernel, strides, dilations and pads do not all fit {rank} spatial axes")
    is_in_range = min(*strides, *dilations) >= 1 and min(pads) >= 0
    require(is_in_range, "its strides and dilations must be positive, and its pads not negative")
    windows = list(map(Window, sizes, kernel, strides, dilations, pads[:rank], pads[rank:]))
    if auto_pad in ("NOTSET", "VALID"):
        return windows
    require(auto_pad in ("SAME_UPPER", "SAME_LOWER"), f"'{auto_pad}' is not a value of auto_pad")
    return [window.padded_by(_padding_for_same_size(window), auto_pad) for window in windows]


def _padding_for_same_size(window: Window) -> Size:
    if window.stride == 1:
        return window.extent - 1
    last_start = (window.size - 1) // window.stride * window.stride
    needed = last_start + window.extent - window.size
    # Two or more elements beyond the last window are a negative padding, by which only some runtimes move the windows.
    least = needed if isinstance(needed, int) else window.extent - window.stride
    if isinstance(least, int):
        require(least > -2, "runtimes disagree on where its windows start under this auto_pad", "export it with pads")
    elif window.stride > 2:
        needed = checked(needed, excess=-1 - needed)
    return 0 if is_exactly(window.kernel, 1) else larger(needed, 0)


def pads_of(windows: Sequence[Window]) -> list[Size]:
    """In the order of the attribute."""
    return [*(window.before for window in windows), *(window.after for window in windows)]


def has_static_pads(windows: Sequence[Window]) -> bool:
    return all(isinstance(pad, int) for pad in pads_of(windows))


def unpadded(windows: Sequence[Window]) -> list[Window]:
    """The same windows, on a tensor that has been padded."""
    return [replace(window, size=window.padded_size, before=0, after=0) for window in windows]


def attributes_of(windows: Sequence[Window]) -> dict[str, Any]:
    """For a convolution or a pool with static pads. Defaults are left out, since older opsets lack some."""
    pads = pads_of(windows)
    strides = [w.stride for w in windows]
    dilations = [w.dilation for w in windows]
    return {
        "pads": pads if any(pads) else None,
        "strides": strides if max(strides) > 1 else None,
        "dilations": dilations if max(dilations) > 1 else None,
    }


def with_one_padding(*, auto_pad: str, pads: Sequence[int] | None, **others: Any) -> dict[str, Any]:
    """The same attributes, with only that one of auto_pad and pads which takes effect."""
    return others | ({"pads": pads} if auto_pad == "NOTSET" else {"auto_pad": auto_pad})


def padded(x: Tensor, windows: Sequence[Window], value: float | None = None) -> Tensor:
    """Pad the trailing axes, with zeros by default."""
    result = reframed(x, [(window.before, window.after) for window in windows], value)
    return result.sized([*x.shape[: x.rank - len(windows)], *(window.padded_size for window in windows)])


def without_margins(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """The inverse of `padded`."""
    result = reframed(x, [(-window.before, -window.after) for window in windows])
    return result.sized([*x.shape[: x.rank - len(windows)], *(window.size for window in windows)])


def reframed(x: Tensor, margins: Sequence[tuple[Size, Size]], value: float | None = None) -> Tensor:
    """Add elements before and after each trailing axis. A negative margin crops, which fewer targets take from Pad."""
    kept: list[tuple[Size, Size]] = [(0, 0)] * (x.rank - len(margins))
    for axis, (before, after) in enumerate(margins, len(kept)):
        start, stop = (max(-margin, 0) if isinstance(margin, int) else 0 for margin in (before, after))
        if start or stop:
            x = x.slice(axis, start, -stop or None)
        kept.append((before + start, after + stop))
    pads = [margin for side in zip(*kept, strict=True) for margin in side]
    if all(is_exactly(pad, 0) for pad in pads):
        return x
    return op.Pad(x, vector(pads), value).sized([size + sum(pair) for size, pair in zip(x.shape, kept, strict=True)])


def patches(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """im2col: [N, C, *sizes] becomes [N, C, taps, *counts], with the kernel's taps in row-major order."""
    columns = padded(x, windows).unsqueeze(2)
    for axis, window in reversed(list(enumerate(windows, 3))):
        if taps := window.taps(columns, axis):
            columns = concat(taps, 2)
        else:
            sizes = columns.shape
            sizes[2] = window.kernel * sizes[2]
            sizes[axis] = window.count
            columns = op.Gather(columns, window.positions(), axis=axis).move(axis, 2).reshape(sizes)
    return columns.sized([*x.shape[:2], product([w.kernel for w in windows]), *(w.count for w in windows)])


def alternating(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [element for pair in zip(first, second, strict=True) for element in pair]


def for_one_row(x: Tensor, geometry: dict[str, Any]) -> dict[str, Any]:
    """The attributes that say of an image of one row what `geometry` says of the only spatial axis of `x`."""
    only_if(x.rank == 3, "it has more than one spatial axis")
    neutral = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_shape": 1, "output_padding": 0, "pads": 0}
    stated = {name: geometry[name] for name in neutral if geometry.get(name)}
    return geometry | {name: alternating([neutral[name]] * len(value), value) for name, value in stated.items()}


def _lengthened(x: Tensor, axis: int, count: int, fill: Callable[[Tensor], Tensor]) -> Tensor:
    """`count` elements for each along an axis. `fill` lengthens the last axis but one from 1 to that."""
    if count == 1:
        return x
    outer, inner = product(x.shape[: axis + 1]), product(x.shape[axis + 1 :])
    # onnxruntime pads and expands an innermost axis ten times more slowly than it transposes.
    is_last = is_exactly(inner, 1)
    wide = fill(x.reshape([1, outer])).swap(0, 1) if is_last else fill(x.reshape([outer, 1, inner]))
    return wide.reshape(with_size(x, axis, x.shape[axis] * count))


def spaced(x: Tensor, axis: int, stride: int) -> Tensor:
    """Each element followed by `stride - 1` zeros."""
    return _lengthened(x, axis, stride, lambda rows: reframed(rows, [(0, stride - 1), (0, 0)]))


def repeated(x: Tensor, counts: Sequence[int]) -> Tensor:
    """Each element so many times along each trailing axis."""
    for axis, count in reversed(list(enumerate(counts, x.rank - len(counts)))):
        x = _lengthened(x, axis, count, partial(_copies, count=count))
    return x


def _copies(rows: Tensor, count: int) -> Tensor:
    return rows.expand(with_size(rows, -2, count))


def spread_by_strides(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """One element for each tight window, laid out so that a mirrored window of stride 1 undoes their movement."""
    for axis, window in reversed(list(enumerate(windows, x.rank - len(windows)))):
        x = spaced(x, axis, window.stride)
    return x


def mirrored_windows(windows: Sequence[Window]) -> list[Window]:
    """The windows that go with `spread_by_strides`. Their pads may be negative."""
    return [
        Window(w.count * w.stride, w.kernel, 1, w.dilation, w.extent - 1 - w.before, w.extent - w.stride - w.after)
        for w in windows
    ]
