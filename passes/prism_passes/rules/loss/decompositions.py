"""SoftmaxCrossEntropyLoss and NegativeLogLikelihoodLoss: each row's loss is -log_prob[label] * weights[label].

Rows are masked with Where and never with Mul, since a masked value may be infinite or NaN.
"""

import numpy as np

from prism_passes.dialect.operators import CROSS_ENTROPY, LIKELIHOOD
from prism_passes.dialect.types import BOOL, INT64
from prism_passes.rewrite import Tensor, decomposition, op, require


@decomposition(CROSS_ENTROPY, widen=True, loss_form="onehot")
def likelihood_of_log_softmax(
    scores: Tensor, labels: Tensor, weights: Tensor | None, *, reduction: str, ignore_index: int | None
) -> tuple[Tensor, Tensor]:
    log_prob = scores.log_softmax(axis=1)
    loss = op.NegativeLogLikelihoodLoss(log_prob, labels, weights, reduction=reduction, ignore_index=ignore_index)
    return loss, log_prob


@decomposition(LIKELIHOOD, widen=True, loss_form="onehot")
def by_one_hot(
    log_prob: Tensor, labels: Tensor, weights: Tensor | None, *, reduction: str, ignore_index: int | None
) -> Tensor:
    mask = Mask(labels, log_prob, ignore_index)
    hot = op.OneHot(mask.index, log_prob.size(1), OFF_AND_ON, axis=1)
    picked = op.ReduceSum(op.Where(hot.cast(BOOL), log_prob, 0), [1], keepdims=0)
    if weights is None:
        weight = mask.counted.cast(log_prob.dtype)
    else:
        weight = op.Where(mask.counted, op.Einsum(hot.cast(weights.dtype), weights, equation=by_class(log_prob)), 0)
    return reduced(mask.apply(op.Mul(-picked, weight)), weight, reduction)


class Mask:
    def __init__(self, labels: Tensor, log_prob: Tensor, ignore_index: int | Tensor | None) -> None:
        labels, self._dtype = labels.cast(INT64), log_prob.dtype
        self.ignored = None if ignore_index is None else op.Equal(labels, ignore_index)
        is_a_class = (labels > -1) & (labels < log_prob.size(1))
        self.counted = is_a_class if self.ignored is None else is_a_class & ~self.ignored
        self.index = op.Where(self.counted, labels, 0)

    def apply(self, rows: Tensor) -> Tensor:
        """0 in a row that is ignored. A graph cannot raise, so a row whose label is no class is NaN."""
        nan = np.array(np.nan, rows.dtype)
        return op.Where(self.counted, rows, nan if self.ignored is None else op.Where(self.ignored, 0, nan))

    def without_ignored(self, rows: Tensor) -> Tensor:
        """For a tensor with a class axis."""
        return rows if self.ignored is None else op.Where(self.ignored.unsqueeze(1), 0, rows)

    def gathered(self, weights: Tensor | None) -> Tensor:
        """The weight of each row: that of its class, and 0 if it is not counted."""
        if weights is None:
            return self.counted.cast(self._dtype)
        return op.Where(self.counted, op.Gather(weights, self.index), 0)


def reduced(losses: Tensor, weight: Tensor, reduction: str) -> Tensor:
    """The mean divides by the sum of the weights."""
    if checked_reduction(reduction) == "none":
        return losses
    total = losses.sum(keepdims=False)
    return total if reduction == "sum" else total / weight.sum(keepdims=False)


@decomposition(CROSS_ENTROPY, widen=True, loss_form="gather", spelling=True)
def likelihood_along_any_axis(
    scores: Tensor, labels: Tensor, weights: Tensor | None, *, reduction: str, ignore_index: int | None
) -> tuple[Tensor, Tensor]:
    """Off the last axis, onnxruntime's LogSoftmax is far slower than its parts. Both round tiny losses to 0."""
    if scores.type.rank in (None, 2):
        log_prob = scores.log_softmax(axis=1)
    else:
        shifted = scores - scores.max(1)
        log_prob = shifted - op.Log(op.Exp(shifted).sum(1))
    loss = op.NegativeLogLikelihoodLoss(log_prob, labels, weights, reduction=reduction, ignore_index=ignore_index)
    return loss, log_prob


@decomposition(LIKELIHOOD, widen=True, loss_form="gather")
def by_gather(
    log_prob: Tensor, labels: Tensor, weights: Tensor | None, *, reduction: str, ignore_index: int | None
) -> Tensor:
    mask = Mask(labels, log_prob, ignore_index)
    picked = op.GatherElements(log_prob, mask.index.unsqueeze(1), axis=1).squeeze(1)
    weight = mask.gathered(weights)
    return reduced(mask.apply(-picked * weight), weight, reduction)


LOSS_FORMS = ("onehot", "gather")
OFF_AND_ON = np.array([0, 1], np.float32)
"""float32 is the one float type in which onnxruntime has OneHot."""


def by_class(log_prob: Tensor) -> str:
    """The equation that sums one-hot rows times the classes' weights."""
    rest = "..." if log_prob.type.rank is None else "defghijklmopqrstuvwxyz"[: log_prob.rank - 2]
    return f"nc{rest},c->n{rest}"


def checked_reduction(reduction: str) -> str:
    require(reduction in ("none", "sum", "mean"), f"reduction is '{reduction}', but must be 'none', 'sum' or 'mean'")
    return reduction
