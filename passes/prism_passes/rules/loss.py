"""SoftmaxCrossEntropyLoss and NegativeLogLikelihoodLoss: each row's loss is -log_prob[label] * weights[label]."""

from prism_passes.dialect.types import BOOL
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.idioms.refusals import require
from prism_passes.rules.labels import Labels

CROSS_ENTROPY, LIKELIHOOD = LOSSES = "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"
LOSS_FORMS = ("onehot", "gather")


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


def reduced(losses: Tensor, weight: Tensor, reduction: str) -> Tensor:
    """The mean divides by the sum of the weights."""
    if checked_reduction(reduction) == "none":
        return losses
    total = losses.sum(keepdims=False)
    return total if reduction == "sum" else total / weight.sum(keepdims=False)


def checked_reduction(reduction: str) -> str:
    require(reduction in ("none", "sum", "mean"), f"reduction is '{reduction}', but must be 'none', 'sum' or 'mean'")
    return reduction
