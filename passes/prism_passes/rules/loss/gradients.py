"""Gradients of the losses. Labels and class weights stop the gradient."""

from prism_passes.dialect.operators import CROSS_ENTROPY, LIKELIHOOD
from prism_passes.rewrite import Gradients, Tensor, gradient, op
from prism_passes.rules.idioms import zeros_like
from prism_passes.rules.layers.softmax import log_softmax_gradient
from prism_passes.rules.loss.decompositions import OFF_AND_ON, Mask, by_class, checked_reduction


def _row_scale(dy: Tensor, labels: Mask, weight: Tensor, reduction: str) -> Tensor:
    """The gradient of the loss by minus the label's log-probability, with a class axis of size 1."""
    upstream = dy / weight.sum(keepdims=False) if checked_reduction(reduction) == "mean" else dy
    return labels.apply(weight * upstream).unsqueeze(1)


def by_one_hot(dy: Tensor, log_prob: Tensor, labels: Mask, weights: Tensor | None, reduction: str) -> Tensor:
    hot, weight = op.OneHot(labels.index, log_prob.size(1), OFF_AND_ON, axis=1), labels.gathered(None)
    if weights is not None:
        weight = op.Where(labels.counted, op.Einsum(hot.cast(weights.dtype), weights, equation=by_class(log_prob)), 0)
    scale = _row_scale(dy, labels, weight, reduction)
    return labels.without_ignored((op.Exp(log_prob) - hot.cast(log_prob.dtype)) * scale)


def by_scatter(dy: Tensor, log_prob: Tensor, labels: Mask, weights: Tensor | None, reduction: str) -> Tensor:
    scale = _row_scale(dy, labels, labels.gathered(weights), reduction)
    return labels.without_ignored(scattered_errors(log_prob, labels.index.unsqueeze(1)) * scale)


def scattered_errors(log_prob: Tensor, index: Tensor) -> Tensor:
    """Softmax less one-hot."""
    probabilities = op.Exp(log_prob)
    return op.ScatterElements(probabilities, index, op.GatherElements(probabilities, index, axis=1) - 1, axis=1)


@gradient(CROSS_ENTROPY, widen=True, outputs=2)
def from_log_prob(
    dy: Gradients,
    y: list[Tensor],
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    *,
    reduction: str,
    ignore_index: int | None,
) -> Tensor:
    to_loss, to_log_prob = dy
    log_prob = y[1]
    terms = [] if to_log_prob is None else [log_softmax_gradient(to_log_prob, log_prob, 1)]
    if to_loss is not None:
        terms.append(by_scatter(to_loss, log_prob, Mask(labels, log_prob, ignore_index), weights, reduction))
    return sum(terms[1:], terms[0])


@gradient(LIKELIHOOD, widen=True)
def to_the_label_alone(
    dy: Tensor,
    y: Tensor,
    log_prob: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    *,
    reduction: str,
    ignore_index: int | None,
) -> Tensor:
    rows = Mask(labels, log_prob, ignore_index)
    scale = _row_scale(dy, rows, rows.gathered(weights), reduction)
    return op.ScatterElements(zeros_like(log_prob), rows.index.unsqueeze(1), 0 - scale, axis=1)
