"""Pools over regions of interest. Every bin is read at as many places as the largest needs, and the rest are masked.

Tensors here have the axes [region, bin row, bin column, place in the bin], and then the channels.
"""

from functools import partial

from prism_passes.dialect import types
from prism_passes.errors import Refusal
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Size, Tensor, arange, concat, constant, op
from prism_passes.rules.idioms import along
from prism_passes.rules.interpolation import clamped, index_of, taps_around
from prism_passes.rules.resize_axes import as_size, number
from prism_passes.rules.sampling import pixels_at

_RANK = 4
_PLACES = 3


def _column(rois: Tensor, index: int) -> Tensor:
    return along(op.Gather(rois, index, axis=1), 0, _RANK)


def _bins(count: int, axis: int, like: Tensor) -> Tensor:
    return along(arange(count).cast(like.dtype), axis + 1, _RANK)


def _largest(counts: Tensor) -> Size:
    """At least 1, even without any region."""
    return as_size(concat([op.Reshape(counts, [-1]), constant([1], counts.dtype)], 0).max(keepdims=False))


def _places(rows: Size, columns: Size, like: Tensor) -> list[Tensor]:
    place = arange(rows * columns)
    row = place // columns
    return [row.cast(like.dtype), (place - row * columns).cast(like.dtype)]


@decomposition("RoiAlign", widen=True)
def pooled_samples(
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
    """Linear samples on a regular grid in each bin. As in the standard, `max` compares the weighted neighbours."""
    if mode not in ("avg", "max"):
        raise Refusal(f"'{mode}' is not a way to pool")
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
    places = _places(_largest(counts[0]), _largest(counts[1]), x)
    axes, outside = [], []
    for start, step, count, place, size in zip(starts, steps, counts, places, x.shape[2:], strict=True):
        # A surplus place repeats the last one, which leaves a maximum as it is.
        position = start + (op.Min(place, count - 1) + 0.5) * step / op.Max(count, 1)
        axes.append(taps_around(clamped(position, size), "linear", partial(index_of, size=size)))
        unused = count <= (0 if mode == "max" else place)
        outside.append((position < -1) | (position > number(size, x.dtype)) | unused)
    samples = pixels_at(x, along(batch_indices, 0, _RANK), axes, op.Max if mode == "max" else op.Add)
    samples = op.Where((outside[0] | outside[1]).unsqueeze(_RANK), 0, samples)
    if mode == "max":
        return samples.max(_PLACES, keepdims=False).move(-1, 1)
    return (samples.sum(_PLACES, keepdims=False) / op.Max(counts[0] * counts[1], 1)).move(-1, 1)


@decomposition("MaxRoiPool", widen=True)
def largest_in_each_bin(x: Tensor, rois: Tensor, *, pooled_shape: list[int], spatial_scale: float) -> Tensor:
    """Regions are rounded to whole pixels, and an empty bin gives 0."""
    scaled = rois * spatial_scale
    corners = op.Where(scaled < 0, op.Ceil(scaled - 0.5), op.Floor(scaled + 0.5))
    firsts, lengths = [], []
    for axis, (bins, size) in enumerate(zip(pooled_shape, x.shape[2:], strict=True)):
        start, index = _column(corners, 2 - axis), _bins(bins, axis, x)
        step = op.Max(_column(corners, 4 - axis) - start + 1, 1) / bins
        first = clamped(start + op.Floor(index * step), size + 1)
        firsts.append(first)
        lengths.append(clamped(start + op.Ceil((index + 1) * step), size + 1) - first)
    places = _places(_largest(lengths[0]), _largest(lengths[1]), x)
    axes = [
        [(index_of(first + op.Min(place, length - 1), size), None)]
        for first, length, place, size in zip(firsts, lengths, places, x.shape[2:], strict=True)
    ]
    largest = pixels_at(x, _column(rois, 0).cast(types.INT64), axes).max(_PLACES, keepdims=False)
    return op.Where((lengths[0] < 1) | (lengths[1] < 1), 0, largest).move(-1, 1)
