"""Pools over regions of interest. Every bin is read at as many places as the largest needs, and the rest are masked.

Tensors here have the axes [region, bin row, bin column, place in the bin], and then the channels.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from prism_passes.dialect import types
from prism_passes.errors import Inapplicable
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Size, Tensor, arange, assume, concat, constant, op
from prism_passes.rules.idioms.axes import along, flat
from prism_passes.rules.idioms.refusals import require
from prism_passes.rules.idioms.sizes import as_size, size_as
from prism_passes.rules.spatial.interpolation import clamped, index_of, taps_around
from prism_passes.rules.spatial.sampling import pixels_at

_RANK = 4
_PLACES = 3


def _column(rois: Tensor, index: int) -> Tensor:
    return along(op.Gather(rois, index, axis=1), 0, _RANK)


def _bins(count: int, axis: int, like: Tensor) -> Tensor:
    return along(arange(count).cast(like.dtype), axis + 1, _RANK)


def _as_measured(counts: Tensor, usual: Size) -> Size:
    """At least 1, even without any region."""
    return as_size(concat([flat(counts), constant([1], counts.dtype)], 0).max(keepdims=False))


def _as_assumed(counts: Tensor, usual: Size) -> Size:
    """For targets that need static shapes."""
    if counts.constant is not None or isinstance(usual, Tensor):
        raise Inapplicable("its shapes would be no more static for an assumption")
    assume("no region of interest is larger than the image")
    return usual + 1  # for rounding


Bound = Callable[[Tensor, Size], Size]
"""From the numbers of places that bins need, and what a region as large as the image needs, to the number to read."""


def _places(bound: Bound, counts: Sequence[Tensor], bins: Sequence[int], x: Tensor) -> list[Tensor]:
    """The row and the column of each place in a bin."""
    rows, columns = (bound(n, (size + (k - 1)) // k) for n, size, k in zip(counts, x.shape[2:], bins, strict=True))
    place = arange(rows * columns)
    row = place // columns
    return [row.cast(x.dtype), (place - row * columns).cast(x.dtype)]


def _pooled_samples(
    bound: Bound,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str,
    opset: int,
) -> Tensor:
    """As in the standard, `max` compares the weighted neighbours of the samples."""
    require(mode in ("avg", "max"), f"'{mode}' is not a way to pool")
    is_aligned = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    corners = rois * spatial_scale - 0.5 if is_aligned else rois * spatial_scale
    starts, steps, counts = [], [], []
    for axis, bins in enumerate((output_height, output_width)):
        start = _column(corners, 1 - axis)
        length = _column(corners, 3 - axis) - start
        step = (length if is_aligned else op.Max(length, 1)) / bins
        starts.append(start + _bins(bins, axis, x) * step)
        steps.append(step)
        counts.append(constant(sampling_ratio, x.dtype) if sampling_ratio > 0 else op.Max(op.Ceil(step), 0))
    places = _places(bound, counts, (output_height, output_width), x)
    axes, outside = [], []
    for start, step, count, place, size in zip(starts, steps, counts, places, x.shape[2:], strict=True):
        # A surplus place repeats the last one, which leaves a maximum as it is.
        position = start + (op.Min(place, count - 1) + 0.5) * step / op.Max(count, 1)
        axes.append(taps_around(clamped(position, size), "linear", partial(index_of, size=size)))
        unused = count <= (0 if mode == "max" else place)
        outside.append((position < -1) | (position > size_as(size, x.dtype)) | unused)
    samples = pixels_at(x, along(batch_indices, 0, _RANK), axes, op.Max if mode == "max" else op.Add)
    samples = op.Where((outside[0] | outside[1]).unsqueeze(_RANK), 0, samples)
    if mode == "max":
        return samples.max(_PLACES, keepdims=False).move(-1, 1)
    return (samples.sum(_PLACES, keepdims=False) / op.Max(counts[0] * counts[1], 1)).move(-1, 1)


def _largest_in_each_bin(
    bound: Bound, x: Tensor, rois: Tensor, *, pooled_shape: list[int], spatial_scale: float
) -> Tensor:
    """Regions are rounded to whole pixels, and an empty bin gives 0."""
    scaled = rois * spatial_scale
    corners = op.Where(scaled < 0, op.Ceil(scaled - 0.5), op.Floor(scaled + 0.5))
    firsts, lengths = [], []
    for axis, (bins, size) in enumerate(zip(pooled_shape, x.shape[2:], strict=True)):
        start = _column(corners, 2 - axis)
        index = _bins(bins, axis, x)
        step = op.Max(_column(corners, 4 - axis) - start + 1, 1) / bins
        first = clamped(start + op.Floor(index * step), size + 1)
        firsts.append(first)
        lengths.append(clamped(start + op.Ceil((index + 1) * step), size + 1) - first)
    places = _places(bound, lengths, pooled_shape, x)
    axes = [
        [(index_of(first + op.Min(place, length - 1), size), None)]
        for first, length, place, size in zip(firsts, lengths, places, x.shape[2:], strict=True)
    ]
    largest = pixels_at(x, _column(rois, 0).cast(types.INT64), axes).max(_PLACES, keepdims=False)
    return op.Where((lengths[0] < 1) | (lengths[1] < 1), 0, largest).move(-1, 1)


@decomposition("RoiAlign", widen=True)
def pooled_samples(x: Tensor, rois: Tensor, batch_indices: Tensor, *, opset: int, **attributes: Any) -> Tensor:
    """Linear samples on a regular grid in each bin."""
    return _pooled_samples(_as_measured, x, rois, batch_indices, opset=opset, **attributes)


@decomposition("RoiAlign", widen=True)
def pooled_samples_of_fixed_number(
    x: Tensor, rois: Tensor, batch_indices: Tensor, *, opset: int, **attributes: Any
) -> Tensor:
    """The same with static shapes, although the sampling ratio adapts to each region."""
    return _pooled_samples(_as_assumed, x, rois, batch_indices, opset=opset, **attributes)


@decomposition("MaxRoiPool", widen=True)
def largest_in_each_bin(x: Tensor, rois: Tensor, **attributes: Any) -> Tensor:
    """The maximum of each bin's gathered pixels."""
    return _largest_in_each_bin(_as_measured, x, rois, **attributes)


@decomposition("MaxRoiPool", widen=True)
def largest_of_fixed_number(x: Tensor, rois: Tensor, **attributes: Any) -> Tensor:
    """The same with static shapes."""
    return _largest_in_each_bin(_as_assumed, x, rois, **attributes)
