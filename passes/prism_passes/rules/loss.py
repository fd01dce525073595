"""SoftmaxCrossEntropyLoss and NegativeLogLikelihoodLoss, to their two forms and back.

Everything is masked with Where and never with Mul: a masked value may be infinite or NaN.
"""

import math
from collections.abc import Callable

import numpy as np

from prism_passes.dialect.types import BOOL, INT64
from prism_passes.rewrite.fusion import Guess, Probe, fusion
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, op

CROSS_ENTROPY, LIKELIHOOD = LOSSES = "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"
LOSS_FORMS = ("onehot", "gather")

_Pick = Callable[[Tensor], tuple[Tensor, Tensor | None]]
"""From labels that are all in range to their log-probabilities and class weights."""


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
    def pick(index: Tensor) -> tuple[Tensor, Tensor | None]:
        hot = op.OneHot(
            index, log_prob.size(1), np.array([0, 1], np.float32), axis=1
        )  # onnxruntime has no float64 OneHot
        picked = op.Where(hot.cast(BOOL), log_prob, 0).sum(1, keepdims=False)
        if weights is None:
            return picked, None
        rest = "..." if log_prob.type.rank is None else "defghijklmopqrstuvwxyz"[: log_prob.rank - 2]
        return picked, op.Einsum(hot.cast(weights.dtype), weights, equation=f"nc{rest},c->n{rest}")

    return _weighted_loss(pick, labels.cast(INT64), log_prob.size(1), reduction, ignore_index)


@decomposition(LIKELIHOOD, widen=True, loss_form="gather")
def by_gather(
    log_prob: Tensor, labels: Tensor, weights: Tensor | None, *, reduction: str, ignore_index: int | None
) -> Tensor:
    def pick(index: Tensor) -> tuple[Tensor, Tensor | None]:
        picked = op.Squeeze(op.GatherElements(log_prob, op.Unsqueeze(index, [1]), axis=1), [1])
        return picked, None if weights is None else op.Gather(weights, index)

    return _weighted_loss(pick, labels.cast(INT64), log_prob.size(1), reduction, ignore_index)


def _weighted_loss(pick: _Pick, labels: Tensor, classes: Tensor, reduction: str, ignore_index: int | None) -> Tensor:
    """A graph cannot raise, so a label outside the classes makes its loss NaN rather than quietly something else."""
    ignored = None if ignore_index is None else op.Equal(labels, ignore_index)
    in_range = (labels > -1) & (labels < classes)
    counted = in_range if ignored is None else in_range & ~ignored

    picked, class_weight = pick(op.Where(counted, labels, 0))
    weight = counted.cast(picked.dtype) if class_weight is None else op.Where(counted, class_weight, 0)
    nan = np.array(math.nan, picked.dtype)
    losses = op.Where(counted, -picked * weight, nan if ignored is None else op.Where(ignored, 0, nan))

    if reduction == "none":
        return losses
    total = losses.sum(keepdims=False)
    return total if reduction == "sum" else total / weight.sum(keepdims=False)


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
