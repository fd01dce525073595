"""Operators that order elements, or pick the best of them: TopK, Unique and NonMaxSuppression."""

import math
from collections.abc import Sequence

from prism_passes.dialect.types import FLOAT32, INT64
from prism_passes.rewrite.recurrence import recur
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Size, Tensor, arange, assume, concat, constant, full, op, outputs_of, vector
from prism_passes.rules.arithmetic import mirrored
from prism_passes.rules.idioms import common, flat, is_integral, lowest, only_if, positions, product, require, scalar

_MOST_UNROLLED_STEPS = 256


def _keys(x: Tensor, axis: int, largest: int) -> Tensor:
    """What a TopK takes the largest of, along the last axis. NaN counts as infinity."""
    keys = common(x) if is_integral(x) else op.Where(op.IsNaN(x), math.inf, x)
    return (keys if largest else mirrored(keys)).swap(axis, -1)


def _first_best(keys: Tensor, is_left: Tensor) -> Tensor:
    """The position on the last axis of the largest key that is left, or the length of the axis if none is."""
    is_best = is_left & op.Equal(keys, op.Where(is_left, keys, lowest(keys.dtype)).max(-1))
    return keys.size(-1) - op.Max(op.Where(is_best, keys.size(-1) - positions(keys, -1), 0).max(-1), 0)


def _picked(x: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    indices = indices.swap(axis, -1)
    return op.GatherElements(x, indices, axis=axis), indices


@decomposition("TopK", since=10, widen=True)
def one_at_a_time(x: Tensor, k: Tensor, *, axis: int, largest: int, sorted: int) -> tuple[Tensor, Tensor]:
    count = scalar(k).known("its K")
    only_if(0 < count <= _MOST_UNROLLED_STEPS, f"its K is not from 1 to {_MOST_UNROLLED_STEPS}")
    keys, is_left, found = _keys(x, axis, largest), constant(True), []
    for _ in range(count):
        found.append(_first_best(keys, is_left))
        is_left = is_left & ~op.Equal(positions(keys, -1), found[-1])
    return _picked(x, concat(found, x.rank - 1), axis)


@decomposition("TopK", since=10, widen=True)
def by_counting_rivals(x: Tensor, k: Tensor, *, axis: int, largest: int, sorted: int) -> tuple[Tensor, Tensor]:
    """An element's place is the number of those that beat it. This compares all pairs at once."""
    keys, index = _keys(x, axis, largest), arange(x.size(axis))
    own, rival = keys.unsqueeze(x.rank), keys.unsqueeze(x.rank - 1)
    is_beaten = (own < rival) | (op.Equal(own, rival) & (index < index.unsqueeze(1)))
    places = is_beaten.cast(INT64).sum(-1, keepdims=False).unsqueeze(x.rank - 1)
    indices = op.Where(op.Equal(places, arange(scalar(k)).unsqueeze(1)), index, 0).sum(-1, keepdims=False)
    return _picked(x, indices, axis)


@decomposition("TopK", since=11, widen=True)
def largest_of_mirrored(x: Tensor, k: Tensor, *, axis: int, largest: int, sorted: int) -> tuple[Tensor, Tensor]:
    """Before opset 11, it takes only the largest, and always sorts."""
    only_if(not (largest and sorted), "it takes the largest in order already")
    values, indices = outputs_of("TopK", 2, common(x) if largest else mirrored(common(x)), k, axis=axis)
    return values if largest else mirrored(values), indices


def _ascending_order(keys: Tensor) -> Tensor:
    """TopK is stable."""
    return outputs_of("TopK", 2, keys, vector([keys.size(0)]), largest=0)[1].sized([keys.size(0)])


@decomposition("Unique", widen=True)
def starts_of_sorted_runs(x: Tensor, *, axis: int | None, sorted: int) -> list[Tensor]:
    require(x.dtype.kind != "O", "strings cannot be sorted")
    if not is_integral(x):
        assume("the input of a Unique holds no NaN")
    if axis is None:
        x, axis = flat(x), 0
    items, count = common(x).move(axis, 0), x.size(axis)
    rows = items.reshape([count, product(items.shape[1:])])
    width = rows.static_size(1, "the size of the slices that it compares")
    require(width <= _MOST_UNROLLED_STEPS, f"it compares slices of more than {_MOST_UNROLLED_STEPS} elements")
    order = arange(count)
    for column in reversed(range(width)):
        order = op.Gather(order, _ascending_order(op.Gather(op.Gather(rows, column, axis=1), order)))
    rows = op.Gather(rows, order)
    changes = (~op.Equal(rows.slice(0, 1), rows.slice(0, 0, -1))).cast(INT64).sum(1, keepdims=False)
    is_start = op.Concat([True], changes > 0, axis=0).slice(0, 0, count)
    starts = op.NonZero(is_start).squeeze(0)
    firsts, counts = op.Gather(order, starts), concat([starts, vector([count])], 0).slice(0, 1) - starts
    runs = op.ScatterElements(order, order, op.CumSum(is_start.cast(INT64), 0) - 1)
    if not sorted:
        by_first = _ascending_order(firsts)
        firsts, counts = op.Gather(firsts, by_first), op.Gather(counts, by_first)
        runs = op.Gather(op.ScatterElements(by_first, by_first, arange(by_first.size(0))), runs)
    return [op.Gather(x, firsts, axis=axis), firsts, runs, counts]


def _corners(boxes: Tensor, center_point_box: int) -> tuple[Tensor, Tensor]:
    first, second = boxes.slice(-1, 0, 2), boxes.slice(-1, 2)
    if center_point_box:
        return first - second / 2, first + second / 2
    return op.Min(first, second), op.Max(first, second)


def _area(low: Tensor, high: Tensor) -> Tensor:
    sides = op.Relu(high - low)
    return op.Gather(sides, 0, axis=3) * op.Gather(sides, 1, axis=3)


def _if_given(x: Tensor | None) -> Tensor | None:
    return None if x is None or x.type.shape == (0,) else scalar(x)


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
    most, iou_threshold, score_threshold = map(_if_given, (most, iou_threshold, score_threshold))
    boxes, scores = boxes.sized([-1, -1, 4]), scores.sized([-1] * 3)
    if most is None:
        return full([0, 3], 0, INT64)
    low, high = _corners(boxes.unsqueeze(1), center_point_box)
    with_none = concat([boxes, full([boxes.size(0), 1, 4], 0, FLOAT32)], 1)

    def pick(_: Size, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        found = _first_best(scores, is_left := state[0])
        best = op.GatherElements(with_none, found.expand([*scores.shape[:2], 4]), axis=1)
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
