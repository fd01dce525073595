"""SoftmaxCrossEntropyLoss and NegativeLogLikelihoodLoss, to their two forms and back.

Everything is masked with Where and never with Mul: a masked value may be infinite or NaN.
"""

import math

import numpy as np

from prism_passes.dialect.types import BOOL, INT64
from prism_passes.errors import Refusal
from prism_passes.matching.fusion import Guess, Probe, fusion
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, op

CROSS_ENTROPY, LIKELIHOOD = LOSSES = "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"
LOSS_FORMS = ("onehot", "gather")


class Labels:
    """A graph cannot raise, so a label outside the classes makes its row NaN rather than quietly something else."""

    def __init__(self, labels: Tensor, log_prob: Tensor, ignore_index: int | Tensor | None) -> None:
        labels, self._log_prob = labels.cast(INT64), log_prob
        self.ignored = None if ignore_index is None else op.Equal(labels, ignore_index)
        in_range = (labels > -1) & (labels < log_prob.size(1))
        self._counted = in_range if self.ignored is None else in_range & ~self.ignored
        self.index = op.Where(self._counted, labels, 0)

    def one_hot(self) -> Tensor:
        """In float32, the one float type in which onnxruntime has OneHot."""
        return op.OneHot(self.index, self._log_prob.size(1), np.array([0, 1], np.float32), axis=1)

    def weights_by_einsum(self, weights: Tensor | None) -> Tensor:
        """The weight of each row: that of its class, and 0 if it is ignored."""
        if weights is None:
            return self.weights_by_gather(None)
        rest = "..." if self._log_prob.type.rank is None else "defghijklmopqrstuvwxyz"[: self._log_prob.rank - 2]
        picked = op.Einsum(self.one_hot().cast(weights.dtype), weights, equation=f"nc{rest},c->n{rest}")
        return op.Where(self._counted, picked, 0)

    def weights_by_gather(self, weights: Tensor | None) -> Tensor:
        if weights is None:
            return self._counted.cast(self._log_prob.dtype)
        return op.Where(self._counted, op.Gather(weights, self.index), 0)

    def without_ignored(self, rows: Tensor) -> Tensor:
        """For a tensor with a class axis."""
        return rows if self.ignored is None else op.Where(self.ignored.unsqueeze(1), 0, rows)

    def masked(self, rows: Tensor) -> Tensor:
        nan = np.array(math.nan, rows.dtype)
        return op.Where(self._counted, rows, nan if self.ignored is None else op.Where(self.ignored, 0, nan))


def checked_reduction(reduction: str) -> str:
    if reduction not in ("none", "sum", "mean"):
        raise Refusal(f"reduction is '{reduction}', but must be 'none', 'sum' or 'mean'")
    return reduction


def reduced(losses: Tensor, weight: Tensor, reduction: str) -> Tensor:
    """The mean divides by the sum of the weights."""
    if checked_reduction(reduction) == "none":
        return losses
    total = losses.sum(keepdims=False)
    return total if reduction == "sum" else total / weight.sum(keepdims=False)


@decomposition(CROSS_ENTROPY, widen=True)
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
    rows = Labels(labels, log_prob, ignore_index)
    picked = op.Where(rows.one_hot().cast(BOOL), log_prob, 0).sum(1, keepdims=False)
    weight = rows.weights_by_einsum(weights)
    return reduced(rows.masked(-picked * weight), weight, reduction)


@decomposition(LIKELIHOOD, widen=True, loss_form="gather")
def by_gather(
    log_prob: Tensor, labels: Tensor, weights: Tensor | None, *, reduction: str, ignore_index: int | None
) -> Tensor:
    rows = Labels(labels, log_prob, ignore_index)
    picked = op.GatherElements(log_prob, rows.index.unsqueeze(1), axis=1).squeeze(1)
    weight = rows.weights_by_gather(weights)
    return reduced(rows.masked(-picked * weight), weight, reduction)


@fusion(LIKELIHOOD, dynamic_axis=1)
def likelihood_from_either_form(result: Probe) -> Guess | None:
    loss = result.past("Cast")
    reduction = "mean" if loss.through("Div") else "sum" if loss.through("ReduceSum") else "none"
    losses = loss.past("Div").past("ReduceSum")
    product, ignored = losses.through("Where", 1), losses.through("Where", 2).through("Where")
    picked, class_weight = product.through("Mul").through("Neg"), product.through("Mul", 1).through("Where", 1)
    log_prob = picked.through("Squeeze").through("GatherElements") or picked.through("ReduceSum").through("Where", 1)
    if not log_prob:
        return None
    in_range = losses.through("Where").through("And") if ignored else losses.through("Where")
    labels = in_range.through("And").through("Greater")
    weights = class_weight.through("Gather") or class_weight.through("Einsum", 1)
    index = ignored.through("Equal", 1).constant
    ignore_index = index.item() if index is not None and index.shape == () and index.dtype == INT64 else None
    return Guess([log_prob, labels, weights], {"reduction": reduction, "ignore_index": ignore_index})


@fusion(CROSS_ENTROPY)
def cross_entropy_from_likelihood(result: Probe) -> Guess | None:
    loss = result.past("Cast")
    log_prob, labels, weights = (loss.through(LIKELIHOOD, index) for index in range(3))
    scores = log_prob.through("LogSoftmax") or log_prob.through("Transpose").through("LogSoftmax").through("Transpose")
    if not scores:
        return None
    return Guess([scores, labels, weights], {name: loss.attribute(name) for name in ("reduction", "ignore_index")})
