"""Conv as a plainer Conv, or as a matrix product."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prism_passes.errors import Inapplicable
from prism_passes.rewrite import Tensor, concat, decomposition, only_if, op
from prism_passes.rules.idioms import along, product
from prism_passes.rules.spatial.windows import (
    Window,
    attributes_of,
    for_one_row,
    padded,
    patches,
    reframed,
    unpadded,
    windows_of,
)

_MOST_SEPARATED_GROUPS = 32


def conv_windows(x: Tensor, w: Tensor, *, kernel_shape: list[int] | None = None, **steps: Any) -> list[Window]:
    return windows_of(x.shape[2:], kernel_shape or w.shape[2:], **steps)


def biased(y: Tensor, b: Tensor | None) -> Tensor:
    return y if b is None else y + along(b, 1, y.rank)


def convolved(x: Tensor, w: Tensor, b: Tensor | None, windows: Sequence[Window], group: int) -> Tensor:
    """A Conv with explicit pads. Those that an attribute cannot hold, the negative and the dynamic, are done first."""
    inner = [replace(each, before=_as_pad(each.before), after=_as_pad(each.after)) for each in windows]
    outer = [(each.before - kept.before, each.after - kept.after) for each, kept in zip(windows, inner, strict=True)]
    y = op.Conv(reframed(x, outer), w, b, group=group, **attributes_of(inner))
    return y.sized([x.shape[0], w.shape[0], *(window.count for window in windows)])


def _as_pad(margin: int | Tensor) -> int:
    return max(margin, 0) if isinstance(margin, int) else 0


def weighted_patches(columns: Tensor, w: Tensor, group: int) -> Tensor:
    """From [N, C, taps, *counts] to [N, M, *counts]."""
    batch, _, _, *counts = columns.shape
    depth = product(w.shape[1:])
    groups = [group] if group > 1 else []
    matrices = w.reshape([*groups, w.shape[0] // group, depth])
    return (matrices @ columns.reshape([batch, *groups, depth, product(counts)])).reshape([batch, w.shape[0], *counts])


@decomposition("Conv", widen=True)
def weights_times_patches(x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    """im2col and a matrix product, in any type and rank."""
    return biased(weighted_patches(patches(x, conv_windows(x, w, **geometry)), w, group), b)


@decomposition("Conv")
def over_one_row(x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    """One spatial axis as two."""
    return op.Conv(x.unsqueeze(2), w.unsqueeze(2), b, group=group, **for_one_row(x, geometry)).squeeze(2)


@decomposition("Conv")
def over_planes(x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    """A volume as images: the depth joins the batch, and the kernel's depth the channels."""
    only_if(x.rank >= 5, "it has fewer than three spatial axes")
    depth, *plane = conv_windows(x, w, **geometry)
    batch, channels, _, *sizes = x.shape
    maps, inputs, _, *kernel = w.shape
    columns = patches(x, [depth, *(Window(size, 1) for size in sizes)])
    images = columns.move(3, 1).reshape([batch * depth.count, channels * depth.kernel, *sizes])
    y = convolved(images, w.reshape([maps, inputs * depth.kernel, *kernel]), b, plane, group)
    return y.reshape([batch, depth.count, *y.shape[1:]]).swap(1, 2)


@decomposition("Conv")
def with_explicit_pads(x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    """Without auto_pad."""
    only_if(geometry["auto_pad"] != "NOTSET", "its pads are explicit")
    return convolved(x, w, b, conv_windows(x, w, **geometry), group)


@decomposition("Conv")
def over_padded_input(x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    """A Pad, and a Conv without pads."""
    windows = conv_windows(x, w, **geometry)
    only_if(any(window.is_padded for window in windows), "it has no pads")
    return convolved(padded(x, windows), w, b, unpadded(windows), group)


@decomposition("Conv")
def with_bias_added(x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    """For targets that take only a constant bias."""
    if b is None or b.is_constant:
        raise Inapplicable("it has no bias that is computed")
    return biased(convolved(x, w, None, conv_windows(x, w, **geometry), group), b)


@decomposition("Conv")
def group_by_group(x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    """One Conv for each group."""
    only_if(1 < group <= _MOST_SEPARATED_GROUPS, f"it does not have 2 to {_MOST_SEPARATED_GROUPS} groups")

    def part(whole: Tensor, axis: int, index: int) -> Tensor:
        size = whole.shape[axis] // group
        return whole.slice(axis, index * size, (index + 1) * size)

    windows = conv_windows(x, w, **geometry)
    return biased(concat([convolved(part(x, 1, i), part(w, 0, i), None, windows, 1) for i in range(group)], 1), b)
