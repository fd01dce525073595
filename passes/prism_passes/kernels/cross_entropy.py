"""The fused loss kernel: log-softmax, the label's score, its weight and the partial sums, in one dispatch.

The loss is log1p of the other classes' share, not the log of a sum that includes 1, so small losses keep their digits.
"""

from dataclasses import dataclass

from prism_passes.codegen.elements import F64, I1, I64, INDEX
from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.kernels.buffer import Buffer
from prism_passes.kernels.class_axis import ClassAxis, Task
from prism_passes.kernels.executable import Workgroup
from prism_passes.kernels.softmax import log_sum_exp
from prism_passes.kernels.vector_math import exp, log1p

TOTALS = ("loss", "weight", "labels outside the classes")
"""What each workgroup adds up, in float64."""

_LARGEST_SAFE_SUM = 2.0**100


@dataclass(frozen=True)
class LossKernel:
    """Buffers: scores, labels, weights?; totals, losses?, log_prob?."""

    dtype: DType
    label_dtype: DType
    axis: ClassAxis
    ignore_index: int | None
    weighted: bool
    normalize: bool
    """False if the scores are log-probabilities already."""
    stores_losses: bool
    stores_log_prob: bool

    @property
    def name(self) -> str:
        return "cross_entropy" if self.normalize else "negative_log_likelihood"

    def write(self, workgroup: Workgroup) -> None:
        scores, labels = workgroup.next_buffer(self.dtype), workgroup.next_buffer(self.label_dtype)
        weights = workgroup.next_buffer(self.dtype) if self.weighted else None
        totals = workgroup.next_buffer(types.FLOAT64)
        losses = workgroup.next_buffer(self.dtype) if self.stores_losses else None
        log_prob = workgroup.next_buffer(self.dtype) if self.stores_log_prob else None

        def run_task(task: Task, *so_far: Scalar) -> list[Scalar]:
            label = task.load_own(labels).to(I64)
            in_range = (label >= 0) & (label < task.classes.to(I64))
            kept = task.only_own(self._is_kept(label))
            counted, index = kept & in_range, label.to(INDEX)

            weight = counted.to(scores.element) if weights is None else weights.gather(index, counted)
            loss = counted.select(self._unweighted_loss(task, index, counted, log_prob) * weight, 0)
            if losses is not None:
                task.store_own(losses, loss)
            terms = loss, weight, (kept & ~in_range).to(scores.element)
            return [total + term.across_lanes("add").to(F64) for total, term in zip(so_far, terms, strict=True)]

        zeros = [workgroup.code.constant(0, F64)] * len(TOTALS)
        for slot, total in enumerate(self.axis.run_tasks(workgroup, scores, run_task, zeros)):
            totals.store(total, workgroup.number * len(TOTALS) + slot)

    def _is_kept(self, label: Scalar) -> Scalar:
        return (
            label.code.constant(1, I1, label.lanes) if self.ignore_index is None else label.differs(self.ignore_index)
        )

    def _unweighted_loss(self, task: Task, label: Scalar, counted: Scalar, log_prob: Buffer | None) -> Scalar:
        """Meaningless where the position is not counted."""
        score = task.score_of(label, counted)
        if not self.normalize:
            return -score
        if log_prob is not None:
            return _loss_in_two_passes(task, score, log_prob)
        return task.code.branch(
            _in_any_lane(counted), lambda: _loss_in_one_pass(task, label, score, counted), lambda: score
        )


def _in_any_lane(condition: Scalar) -> Scalar:
    return condition.across_lanes("or")


def _loss_in_one_pass(task: Task, label: Scalar, score: Scalar, counted: Scalar) -> Scalar:
    """Shift by the label's own score, which needs no search for the maximum, unless that overflows."""
    nan_unless_finite = score - score
    others = task.sum_except(label, lambda other: exp(other - score)) + nan_unless_finite
    overflows = _in_any_lane(counted & ~(others < _LARGEST_SAFE_SUM))
    return task.code.branch(overflows, lambda: _loss_in_two_passes(task, score), lambda: log1p(others))


def _loss_in_two_passes(task: Task, score: Scalar, log_prob: Buffer | None = None) -> Scalar:
    maximum, log_sum = log_sum_exp(task)
    if log_prob is not None:
        task.store_scores(log_prob, lambda other, _: (other - maximum) - log_sum)
    return (maximum - score) + log_sum
