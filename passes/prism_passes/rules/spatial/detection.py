"""Pooling over regions of interest, and NonMaxSuppression.

Every bin is read at as many places as the largest needs, and the rest are masked. A pool's tensors have the axes
[region, bin row, bin column, place in the bin], and then the channels.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from prism_passes.dialect import types
from prism_passes.dialect.types import FLOAT32, INT64
from prism_passes.rewrite import Size, Tensor, arange, concat, constant, decomposition, full, only_if, op
from prism_passes.rewrite.trace import recur
from prism_passes.rules.idioms import along, as_size, flat, given, positions, scalar, size_as
from prism_passes.rules.reductions.ordering import first_best
from prism_passes.rules.spatial.interpolation import Taps, clamped, index_of, taps_around
from prism_passes.rules.spatial.sampling import pixels_at

_RANK = 4
_PLACES = 3


def _column(rois: Tensor, index: int) -> Tensor:
    return along(op.Gather(rois, index, axis=1), 0, _RANK)


def _bins(count: int, axis: int, like: Tensor) -> Tensor:
    return along(arange(count).cast(like.dtype), axis + 1, _RANK)


def _most(counts: Tensor) -> Size:
    """At least 1, even without any region."""
    return as_size(concat([flat(counts), constant([1], counts.dtype)], 0).max(keepdims=False))


def _places(counts: Sequence[Tensor], x: Tensor) -> list[Tensor]:
    """The row and the column of each place in a bin."""
    rows, columns = map(_most, counts)
    place = arange(rows * columns)
    row = place // columns
    return [row.cast(x.dtype), (place - row * columns).cast(x.dtype)]


def _sampled_bins(
    rois: Tensor,
    *,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str,
    opset: int,
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For rows and for columns: where each bin starts, its length, and its number of samples."""
    is_aligned = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    corners = rois * spatial_scale - 0.5 if is_aligned else rois * spatial_scale
    axes = []
    for axis, bins in enumerate((output_height, output_width)):
        start = _column(corners, 1 - axis)
        length = _column(corners, 3 - axis) - start
        step = (length if is_aligned else op.Max(length, 1)) / bins
        count = constant(sampling_ratio, rois.dtype) if sampling_ratio > 0 else op.Max(op.Ceil(step), 0)
        axes.append((start + _bins(bins, axis, rois) * step, step, count))
    return axes


def _samples_at(
    place: Tensor, start: Tensor, step: Tensor, count: Tensor, size: Size, mode: str
) -> tuple[Taps, Tensor]:
    """Their taps, and whether they count as 0. A surplus place repeats the last, which leaves a maximum as it is."""
    position = start + (op.Min(place, count - 1) + 0.5) * step / op.Max(count, 1)
    taps = taps_around(clamped(position, size), "linear", partial(index_of, size=size))
    unused = count <= (0 if mode == "max" else place)
    return taps, (position < -1) | (position > size_as(size, position.dtype)) | unused


@decomposition("RoiAlign", widen=True)
def pooled_samples(x: Tensor, rois: Tensor, batch_indices: Tensor, *, mode: str, opset: int, **grid: Any) -> Tensor:
    """Linear samples on a regular grid in each bin. As in the standard, `max` compares their weighted neighbours."""
    bins = _sampled_bins(rois, opset=opset, **grid)
    counts = [count for _, _, count in bins]
    (rows, is_off_rows), (columns, is_off_columns) = (
        _samples_at(place, *each, size, mode)
        for place, each, size in zip(_places(counts, x), bins, x.shape[2:], strict=True)
    )
    samples = pixels_at(x, along(batch_indices, 0, _RANK), [rows, columns], op.Max if mode == "max" else op.Add)
    samples = op.Where((is_off_rows | is_off_columns).unsqueeze(_RANK), 0, samples)
    if mode == "max":
        return samples.max(_PLACES, keepdims=False).move(-1, 1)
    return (samples.sum(_PLACES, keepdims=False) / op.Max(counts[0] * counts[1], 1)).move(-1, 1)


@decomposition("RoiAlign", widen=True)
def samples_within_the_image(
    x: Tensor, rois: Tensor, batch_indices: Tensor, *, mode: str, opset: int, **grid: Any
) -> Tensor:
    """With static shapes, one axis at a time. Adaptive samples are over half a pixel apart, so few are in the image."""
    only_if(grid["sampling_ratio"] <= 0 and x.type.is_static, "its shapes would be no more static for it")
    images, image = x.move(1, -1), along(batch_indices, 0, _RANK)
    for axis, (start, step, count) in enumerate(_sampled_bins(rois, opset=opset, **grid)):
        number, size, other, channels = images.shape
        last_before = op.Floor((-1 - start) * count / op.Max(step, 1)) - 1
        place = op.Max(last_before, 0) + arange(2 * size + 7).cast(x.dtype)
        taps, is_off = _samples_at(place, start, step, count, size, mode)
        lines = images.reshape([number * size, other * channels])
        near, far = (
            op.Gather(lines, image * size + index) * weight.unsqueeze(_RANK)
            for index, weight in taps
            if weight is not None
        )
        samples = op.Where(is_off.unsqueeze(_RANK), 0, op.Max(near, far) if mode == "max" else near + far)
        pooled = (
            samples.max(_PLACES, keepdims=False)
            if mode == "max"
            else samples.sum(_PLACES, keepdims=False) / op.Max(count, 1)
        )
        images = pooled.reshape([rois.shape[0], pooled.shape[axis + 1], other, channels]).swap(1, 2)
        image = along(arange(rois.shape[0]), 0, _RANK)
    return images.move(-1, 1)


def _covered_pixels(x: Tensor, rois: Tensor, pooled_shape: list[int], scale: float) -> list[tuple[Tensor, Tensor]]:
    """For rows and for columns: each bin's first, and their number. Regions are rounded to whole pixels."""
    scaled = rois * scale
    corners = op.Where(scaled < 0, op.Ceil(scaled - 0.5), op.Floor(scaled + 0.5))
    axes = []
    for axis, (bins, size) in enumerate(zip(pooled_shape, x.shape[2:], strict=True)):
        start = _column(corners, 2 - axis)
        index = _bins(bins, axis, x)
        step = op.Max(_column(corners, 4 - axis) - start + 1, 1) / bins
        first = clamped(start + op.Floor(index * step), size + 1)
        axes.append((first, clamped(start + op.Ceil((index + 1) * step), size + 1) - first))
    return axes


@decomposition("MaxRoiPool", widen=True)
def largest_in_each_bin(x: Tensor, rois: Tensor, *, pooled_shape: list[int], spatial_scale: float) -> Tensor:
    """The maximum of each bin's gathered pixels. An empty bin gives 0."""
    bins = _covered_pixels(x, rois, pooled_shape, spatial_scale)
    lengths = [length for _, length in bins]
    axes = [
        [(index_of(first + op.Min(place, length - 1), size), None)]
        for (first, length), place, size in zip(bins, _places(lengths, x), x.shape[2:], strict=True)
    ]
    largest = pixels_at(x, _column(rois, 0).cast(types.INT64), axes).max(_PLACES, keepdims=False)
    return op.Where((lengths[0] < 1) | (lengths[1] < 1), 0, largest).move(-1, 1)


@decomposition("MaxRoiPool", widen=True)
def largest_of_masked_image(x: Tensor, rois: Tensor, *, pooled_shape: list[int], spatial_scale: float) -> Tensor:
    """With static shapes, one axis at a time."""
    only_if(x.type.is_static, "its shapes would be no more static for it")
    bins = _covered_pixels(x, rois, pooled_shape, spatial_scale)
    largest = op.Gather(x.transpose([0, 3, 2, 1]), op.Gather(rois, 0, axis=1).cast(types.INT64)).unsqueeze(1)
    for axis, ((first, length), size) in enumerate(zip(bins, x.shape[2:], strict=True)):
        place = arange(size).cast(x.dtype)
        is_covered = ~(place < first) & (place < first + length)
        largest = op.Where(is_covered.unsqueeze(_RANK), largest, -math.inf).max(_PLACES, keepdims=False)
        largest = largest if axis else largest.unsqueeze(2)
    return op.Where((bins[0][1] < 1) | (bins[1][1] < 1), 0, largest).move(-1, 1)


def _corners(boxes: Tensor, center_point_box: int) -> tuple[Tensor, Tensor]:
    first, second = boxes.slice(-1, 0, 2), boxes.slice(-1, 2)
    if center_point_box:
        return first - second / 2, first + second / 2
    return op.Min(first, second), op.Max(first, second)


def _area(low: Tensor, high: Tensor) -> Tensor:
    sides = op.Relu(high - low)
    return op.Gather(sides, 0, axis=3) * op.Gather(sides, 1, axis=3)


def _setting(x: Tensor | None) -> Tensor | None:
    return None if (x := given(x)) is None else scalar(x)


@decomposition("NonMaxSuppression")
def one_box_a_round(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None,
    iou_threshold: Tensor | None,
    score_threshold: Tensor | None,
    *,
    center_point_box: int,
) -> Tensor:
    """Each round picks the best box that is left, for every image and class at once."""
    most, iou_threshold, score_threshold = map(_setting, (most, iou_threshold, score_threshold))
    boxes, scores = boxes.sized([-1, -1, 4]), scores.sized([-1] * 3)
    if most is None:
        return full([0, 3], 0, INT64)
    low, high = _corners(boxes.unsqueeze(1), center_point_box)
    with_blank = concat(
        [boxes, full([boxes.size(0), 1, 4], 0, FLOAT32)], 1
    )  # the index past the end means that none is left

    def pick(_: Size, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        (is_left,) = state
        found = first_best(scores, is_left)
        best = op.GatherElements(with_blank, found.expand([*scores.shape[:2], 4]), axis=1)
        best_low, best_high = _corners(best.unsqueeze(2), center_point_box)
        shared = _area(op.Max(low, best_low), op.Min(high, best_high))
        overlap = shared / (_area(low, high) + _area(best_low, best_high) - shared)
        is_covered = overlap > (0 if iou_threshold is None else iou_threshold)
        return [is_left & ~is_covered & ~op.Equal(positions(scores, 2), found)], [found.squeeze(2)]

    is_candidate = constant(True).expand_like(scores) if score_threshold is None else scores > score_threshold
    most_left = op.Max(is_candidate.cast(INT64).sum(2).max(keepdims=False), 0)
    rounds = op.Max(op.Min(most, most_left), 0)
    _, (picks,) = recur(rounds, [is_candidate], pick, [scores.shape[:2]])
    picks = picks.move(0, 2)
    kept = op.NonZero(picks < scores.size(2)).transpose([1, 0]).sized([-1, 3])
    return concat([kept.slice(1, 0, 2), op.GatherND(picks, kept).unsqueeze(1)], 1)
