"""Reading images at positions that are computed: GridSample, its AffineGrid, and DeformConv."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from prism_passes.dialect import types
from prism_passes.rewrite import Size, Tensor, arange, concat, decomposition, op, require
from prism_passes.rules.idioms import along, as_float, elements, larger, product, size_as
from prism_passes.rules.spatial.convolution import biased, conv_windows, weighted_patches
from prism_passes.rules.spatial.interpolation import RADIUS, Taps, index_of, taps_around
from prism_passes.rules.spatial.windows import reframed


def pixels_at(x: Tensor, image: Tensor, axes: Sequence[Taps], combine: Callable[..., Tensor] = op.Add) -> Tensor:
    """The weighted sum of the taps, with the channels last. `image` and the taps broadcast against each other."""
    sizes = x.shape[2:]
    # With the channels last, one index serves them all.
    pixels = x.move(1, -1).reshape([x.shape[0] * product(sizes), x.shape[1]])

    places = [image * product(sizes)]
    for axis, taps in enumerate(axes):
        places = [start + index * product(sizes[axis + 1 :]) for start in places for index, _ in taps]
    # One Gather reads every tap, because RKNN takes several Gathers of one table for the same.
    gathered, count = op.Gather(pixels, concat(places, 0), axis=0), places[0].shape[0]
    values = (gathered.slice(0, tap * count, (tap + 1) * count) for tap in range(len(places)))

    def from_axis(axis: int) -> Tensor:
        if axis == len(axes):
            return next(values).sized([*places[0].shape, x.shape[1]]) if places[1:] else gathered
        terms = []
        for _, weight in axes[axis]:
            inner = from_axis(axis + 1)
            terms.append(inner if weight is None else inner * weight.unsqueeze(weight.rank))
        return functools.reduce(combine, terms)

    return from_axis(0)


def _reflected(index: Tensor, size: Size, align_corners: int) -> Tensor:
    """The mirrors stand on the outermost pixels' centres if the corners are aligned, and else on their edges."""
    period = size_as(larger(2 * (size - 1), 1) if align_corners else 2 * size, index.dtype)
    phase = index - op.Floor(index / period) * period
    return op.Min(phase, (period if align_corners else period - 1) - phase)


def _padded_taps(position: Tensor, size: Size, mode: str, padding: str, align_corners: int) -> Taps:
    if padding == "reflection":
        return taps_around(position, mode, lambda index: index_of(_reflected(index, size, align_corners), size))
    # Farther out nothing changes any more, and an infinite position would have no fraction.
    reach = RADIUS.get(mode, 1) + (1 if padding == "zeros" else -1)
    low = size_as(-reach, position.dtype)
    high = size_as(size + (reach - 1), position.dtype)
    position = op.Where(low >= position, low, op.Where(position >= high, high, position))
    if padding == "zeros":
        return taps_around(position, mode, lambda index: index_of(index + 1, size + 2))
    require(padding == "border", f"'{padding}' is not a padding mode")
    return taps_around(position, mode, lambda index: index_of(index, size))


def _sampled(x: Tensor, positions: Sequence[Tensor], mode: str, padding: str, align_corners: int = 0) -> Tensor:
    """Each image at its own positions, which count pixels. The channels come last."""
    axes = [_padded_taps(p, size, mode, padding, align_corners) for p, size in zip(positions, x.shape[2:], strict=True)]
    # A frame of zeros, since a weight of zero would let an infinite pixel through as NaN.
    framed = reframed(x, [(1, 1)] * len(axes)) if padding == "zeros" else x
    return pixels_at(framed, along(arange(x.shape[0]), 0, positions[0].rank), axes)


@decomposition("GridSample", widen=True)
def gathered_neighbours(x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int) -> Tensor:
    """A Gather of the neighbours of the positions, in any rank."""
    mode = mode.removeprefix("bi")
    x = x if mode == "nearest" else as_float(x)
    grid = grid.cast(types.FLOAT64) if x.dtype == types.FLOAT64 else grid
    positions = []
    for axis, size in enumerate(x.shape[2:]):
        unit = op.Gather(grid, x.rank - 3 - axis, axis=grid.rank - 1) + 1
        length = size_as(size, grid.dtype)
        positions.append(unit * ((length - 1) / 2) if align_corners else (unit * length - 1) / 2)
    values = x if mode == "nearest" else x.cast(grid.dtype)
    return _sampled(values, positions, mode, padding_mode, align_corners).move(-1, 1)


@decomposition("AffineGrid", widen=True)
def transformed_coordinates(theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    """The translation, plus each axis's coordinates times a column of theta. As in PyTorch, a lone pixel is at 0."""
    rank = theta.type.size(1) or size.static_size(0, "the length of its size") - 2
    columns = theta.unsqueeze(range(1, rank + 1))
    grid = op.Gather(columns, rank, axis=rank + 2)
    for axis, length in enumerate(elements(size.sized([rank + 2]), "its size")[2:]):
        centred = (2 * arange(length) - (length - 1)).cast(theta.dtype)
        coordinate = centred / size_as(larger(length - 1, 1) if align_corners else length, theta.dtype)
        grid = grid + along(coordinate, axis + 1, rank + 2) * op.Gather(columns, rank - 1 - axis, axis=rank + 2)
    return grid


def _coordinates(sizes: Sequence[Size], axis: int) -> Tensor:
    """Along one axis, of every element of a flattened box."""
    return op.Mod(arange(product(sizes)) // product(sizes[axis + 1 :]), sizes[axis])


@decomposition("DeformConv", widen=True)
def weights_times_moved_patches(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    b: Tensor | None,
    mask: Tensor | None,
    *,
    group: int,
    offset_group: int,
    **geometry: Any,
) -> Tensor:
    """im2col by linear interpolation at the moved taps, and a matrix product."""
    windows = conv_windows(x, w, **geometry)
    batch, channels, *sizes = x.shape
    kernel = [each.kernel for each in windows]
    counts = offset.shape[2:]
    rank = len(windows)
    images = batch * offset_group
    taps = product(kernel)
    places = product(counts)
    moves = offset.reshape([images, taps, rank, places])
    positions = []
    for axis, window in enumerate(windows):
        tap, place = _coordinates(kernel, axis), _coordinates(counts, axis)
        regular = (tap * window.dilation - window.before).unsqueeze(1) + place * window.stride
        positions.append(regular.cast(x.dtype) + op.Gather(moves, axis, axis=2))
    columns = _sampled(x.reshape([images, channels // offset_group, *sizes]), positions, "linear", "zeros")
    if mask is not None:
        columns = columns * mask.reshape([images, taps, places, 1])
    return biased(weighted_patches(columns.move(-1, 1).reshape([batch, channels, taps, *counts]), w, group), b)
