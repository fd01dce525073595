"""The fused loss kernel: log-softmax, the label's score, its weight and the partial sums, in one dispatch.

The loss is log1p of the other classes' share, not the log of a sum that includes 1, so small losses keep their digits.
"""

from dataclasses import dataclass

from prism_passes.codegen.scalars import F64, I64, INDEX, Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.kernels.class_axis import Columns, Row, Task
from prism_passes.kernels.executable import Buffer, Workgroup
from prism_passes.kernels.vector_math import exp, log1p

TOTALS = ("loss", "weight", "labels outside the classes")
"""What each workgroup adds up, in float64."""

_VECTOR_BYTES = 64
_VECTORS_IN_FLIGHT = 4
_LARGEST_SAFE_SUM = 2.0**100


@dataclass(frozen=True)
class LossKernel:
    """Sizes: tasks, tasks per workgroup, C, D. Buffers: scores, labels, weights?; totals, losses?, log_prob?."""

    dtype: DType
    label_dtype: DType
    classes: int | None
    classes_are_last: bool
    ignore_index: int | None
    weighted: bool
    normalize: bool
    """False if the scores are log-probabilities already."""
    stores_losses: bool
    stores_log_prob: bool

    @property
    def name(self) -> str:
        return "cross_entropy" if self.normalize else "negative_log_likelihood"

    @property
    def lanes(self) -> int:
        one_vector = _VECTOR_BYTES // types.widened(self.dtype).itemsize
        is_short_row = self.classes_are_last and self.classes is not None and self.classes < 128 * one_vector
        return one_vector if is_short_row else one_vector * _VECTORS_IN_FLIGHT

    @property
    def positions_per_task(self) -> int:
        return 1 if self.classes_are_last else self.lanes

    def write(self, workgroup: Workgroup) -> None:
        code, (tasks, tasks_per_group, classes, inner) = workgroup.code, workgroup.sizes
        scores, labels = workgroup.next_buffer(self.dtype), workgroup.next_buffer(self.label_dtype)
        weights = workgroup.next_buffer(self.dtype) if self.weighted else None
        totals = workgroup.next_buffer(types.FLOAT64)
        losses = workgroup.next_buffer(self.dtype) if self.stores_losses else None
        log_prob = workgroup.next_buffer(self.dtype) if self.stores_log_prob else None
        if self.classes is not None:
            classes = code.constant(self.classes)

        def run_task(number: Scalar, *so_far: Scalar) -> list[Scalar]:
            common = scores, classes, self.lanes
            task = Row(*common, number) if self.classes_are_last else Columns(*common, inner, number)
            label = task.load_own(labels).to(I64)
            in_range = (label >= 0) & (label < classes.to(I64))
            kept = task.only_own(label.equals(label) if self.ignore_index is None else label.differs(self.ignore_index))
            counted, index = kept & in_range, label.to(INDEX)

            weight = counted.to(scores.element) if weights is None else weights.gather(index, counted)
            loss = counted.select(self._unweighted_loss(task, index, counted, log_prob) * weight, 0)
            if losses is not None:
                task.store_own(losses, loss)
            terms = loss, weight, (kept & ~in_range).to(scores.element)
            return [total + term.across_lanes("add").to(F64) for total, term in zip(so_far, terms, strict=True)]

        first = workgroup.number * tasks_per_group
        zeros = [code.constant(0, F64)] * len(TOTALS)
        for slot, total in enumerate(code.loop((first, (first + tasks_per_group).minimum(tasks), 1), zeros, run_task)):
            totals.store(total, workgroup.number * len(TOTALS) + slot)

    def _unweighted_loss(self, task: Task, label: Scalar, counted: Scalar, log_prob: Buffer | None) -> Scalar:
        """Meaningless where the position is not counted."""
        score = task.score_of(label, counted)
        if not self.normalize:
            return -score
        if isinstance(task, Row) and log_prob is None:
            return task.code.branch(counted, lambda: _loss_in_one_pass(task, label, score), lambda: score)
        return _loss_in_two_passes(task, score, log_prob)


def _loss_in_one_pass(row: Row, label: Scalar, score: Scalar) -> Scalar:
    """Shift by the label's own score, which needs no search for the maximum, unless that overflows."""
    nan_unless_finite = score - score
    others = row.sum_except(label, lambda other: exp(other - score)) + nan_unless_finite
    return row.code.branch(others < _LARGEST_SAFE_SUM, lambda: log1p(others), lambda: _loss_in_two_passes(row, score))


def _loss_in_two_passes(task: Task, score: Scalar, log_prob: Buffer | None = None) -> Scalar:
    maximum = task.maximum()

    def terms(other: Scalar) -> tuple[Scalar, Scalar]:
        shifted = other - maximum
        is_maximum = shifted.equals(0)
        return is_maximum.select(0, exp(shifted)), is_maximum.select(shifted.like(1), 0)

    below_maximum, maxima = task.sums(terms, 2)
    log_sum = log1p(below_maximum + (maxima - 1))
    if log_prob is not None:
        task.store_scores(log_prob, lambda other: (other - maximum) - log_sum)
    return (maximum - score) + log_sum
