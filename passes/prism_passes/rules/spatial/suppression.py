"""NonMaxSuppression."""

from collections.abc import Sequence

from prism_passes.dialect.types import FLOAT32, INT64
from prism_passes.rewrite.recurrence import recur
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Size, Tensor, concat, constant, full, op
from prism_passes.rules.idioms.axes import positions, scalar
from prism_passes.rules.idioms.optional import given
from prism_passes.rules.reductions.ordering import first_best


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
