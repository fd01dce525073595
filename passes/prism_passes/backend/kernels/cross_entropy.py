"""The fused loss kernel: log-softmax, the label's score, its weight and the partial sums, in one dispatch.

The loss is log1p of the other classes' share, not the log of a sum that includes 1, so small losses keep their digits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prism_passes.analysis import Constraints, Dim, Shaped, dims
from prism_passes.backend.codegen.expressions import F64, I1, I32, I64, INDEX, Expr
from prism_passes.backend.codegen.workgroup import Buffer, Workgroup
from prism_passes.backend.emit import views
from prism_passes.backend.emit.broadcasting import elementwise
from prism_passes.backend.emit.folds import forbid
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels.class_axis import ClassAxis, Task, along_axis
from prism_passes.backend.kernels.softmax import log_sum_exp
from prism_passes.backend.kernels.vector_math import log1p
from prism_passes.backend.selection import Kernel, selects
from prism_passes.dialect import types
from prism_passes.dialect.operators import CROSS_ENTROPY, LIKELIHOOD
from prism_passes.rewrite import Tensor, require, widened
from prism_passes.rules.loss.decompositions import by_gather

TOTALS = ("loss", "weight", "labels outside the classes")
"""What each workgroup adds up, in float64."""

_LARGEST_SAFE_SUM = 2.0**100


@selects(CROSS_ENTROPY, cost=0.5)
def of_scores(device: Device, *inputs: Tensor | None, wanted: Sequence[bool], **options: Any) -> list[Tensor]:
    require(device.processor, "its kernel is for CPUs")
    return CrossEntropy(normalize=1, stores_log_prob=int(any(wanted[1:])), **options).outputs(*inputs)


@selects(LIKELIHOOD, cost=0.5)
def of_log_prob(device: Device, log_prob: Tensor, labels: Tensor, weights: Tensor | None, **options: Any) -> Tensor:
    """A GPU has no kernel, and the rule alone would make a stray label's loss NaN."""
    if device.processor:
        return CrossEntropy(normalize=0, **options)(log_prob, labels, weights)
    labels = CheckedLabels(options["ignore_index"])(log_prob, labels, weights)
    loss: Tensor = by_gather(log_prob.cast(types.widened(log_prob.dtype)), labels, *widened([weights]), **options)
    return loss


def _require_shapes(c: Constraints, scores: Shaped, labels: Shaped, weights: Shaped | None) -> None:
    has_ranks = scores.rank >= 2 and labels.rank == scores.rank - 1 and (weights is None or weights.rank == 1)
    c.require(int(has_ranks), "it needs scores [N, C, ...], labels [N, ...] and weights [C]")
    positions = scores.shape[:1] + scores.shape[2:]
    c.require_shape(labels.shape, positions, "the labels must have the shape of the scores, less the class axis")
    if weights is not None:
        c.require_equal(weights.shape[0], scores.shape[1], "there must be one weight per class")


def _stray_label(classes: Dim, ignore_index: int | None) -> str:
    allowed = f"0 to {classes - 1}" if dims.is_static(classes) else "0 to the class count less 1"
    ignored = "set ignore_index to skip it" if ignore_index is None else f"only {ignore_index} is ignored"
    return f"a label is outside the classes ({allowed}); {ignored}"


@dataclass(frozen=True)
class CheckedLabels(Kernel, name="checked_labels"):
    ignore_index: int | None = None

    def infer(self, c: Constraints, scores: Shaped, labels: Shaped, weights: Shaped | None = None) -> Shaped:
        _require_shapes(c, scores, labels, weights)
        return labels.with_shape(labels.shape)

    def launch(self, f: FunctionBuilder, result: Shaped, scores: Shaped, labels: TensorValue, *_: Any) -> TensorValue:
        def is_stray(label: Expr) -> Expr:
            label = label.to(I64)
            is_outside = (label < 0) | (label >= f.scalar(scores.shape[1]).to(I64))
            return is_outside if self.ignore_index is None else is_outside & label.differs(self.ignore_index)

        forbid(f, labels, is_stray, _stray_label(scores.shape[1], self.ignore_index))
        return labels


@dataclass(frozen=True)
class CrossEntropy(Kernel, name="cross_entropy"):
    reduction: str
    normalize: int
    """0 if the scores are log-probabilities already."""
    stores_log_prob: int = 0
    ignore_index: int | None = None

    def infer(self, c: Constraints, scores: Shaped, labels: Shaped, weights: Shaped | None = None) -> list[Shaped]:
        _require_shapes(c, scores, labels, weights)
        shapes = [labels.shape if self.reduction == "none" else (), *[scores.shape] * self.stores_log_prob]
        return list(map(scores.with_shape, shapes))

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> list[TensorValue]:
        scores, is_reduced = inputs[0], self.reduction != "none"
        axis, groups, sizes = along_axis(f, scores.shape, 1, scores.dtype)
        results = [Shaped(types.FLOAT64, [groups, len(TOTALS)]), *self.infer(f, *inputs)[is_reduced:]]
        partials, *stored = dispatch(f, self, groups, sizes, inputs, results, axis)
        totals = f.accumulate(f.full(types.FLOAT64, [len(TOTALS)], 0), lambda a, b: a + b, [(partials, [1, 0])])
        loss, weight, strays = (views.entry(f, totals, 0, n) for n in range(len(TOTALS)))
        flag = elementwise(f, types.INT32, lambda count: (count > 0).to(I32), strays)
        f.require_clear(flag.name, _stray_label(scores.shape[1], self.ignore_index))
        if not is_reduced:
            return stored
        return [
            elementwise(f, result.dtype, lambda a, b: a / b if self.reduction == "mean" else a, loss, weight),
            *stored,
        ]

    def write(self, workgroup: Workgroup, axis: ClassAxis) -> None:
        (scores, labels, *others), (totals, *stored) = workgroup.inputs, workgroup.results
        weights, log_prob = others[0] if others else None, stored[-1] if self.stores_log_prob else None
        losses = stored[0] if self.reduction == "none" else None

        def run_task(task: Task, *so_far: Expr) -> list[Expr]:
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
        for slot, total in enumerate(axis.run_tasks(workgroup, scores, run_task, zeros)):
            totals.store(total, workgroup.number * len(TOTALS) + slot)

    def _is_kept(self, label: Expr) -> Expr:
        return (
            label.code.constant(1, I1, label.lanes) if self.ignore_index is None else label.differs(self.ignore_index)
        )

    def _unweighted_loss(self, task: Task, label: Expr, counted: Expr, log_prob: Buffer | None) -> Expr:
        """Meaningless where the position is not counted."""
        if not self.normalize:
            return -task.score_of(label, counted)

        def in_two_passes() -> Expr:
            maximum, log_sum = log_sum_exp(task)
            if log_prob is not None:
                task.store_scores(log_prob, lambda other, _: (other - maximum) - log_sum)
            return (maximum - task.score_of(label, counted)) + log_sum

        def in_one_pass() -> Expr:
            odds = task.odds_against(label, counted)
            overflows = (counted & ~(odds < _LARGEST_SAFE_SUM)).across_lanes("or")
            return task.code.branch(overflows, in_two_passes, lambda: log1p(odds))

        if log_prob is not None:
            return in_two_passes()
        return task.code.branch(counted.across_lanes("or"), in_one_pass, lambda: counted.to(task.scores.element))
