"""The older training losses, whose classes are on the last axis and whose weights are per sample."""

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import BOOL
from prism_passes.rewrite.gradient import Gradients
from prism_passes.rewrite.rule import MICROSOFT, decomposition
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.gradients.loss import by_scatter
from prism_passes.rules.idioms.axes import as_rows, flat
from prism_passes.rules.labels import Labels
from prism_passes.rules.loss import checked_reduction, reduced


def _row_count(x: Tensor) -> Tensor:
    return (op.Size(x) // x.size(-1)).cast(x.dtype)


@decomposition("SoftmaxCrossEntropy", domain=MICROSOFT, widen=True)
def with_soft_labels(scores: Tensor, labels: Tensor, *, reduction: str = "mean") -> Gradients:
    """The classes are on the last axis."""
    log_prob = op.LogSoftmax(scores, axis=-1)
    losses = -(op.Where(op.Equal(labels, 0), 0, log_prob) * labels).sum(-1, keepdims=False)
    return reduced(losses, _row_count(scores), reduction), log_prob


@decomposition("SoftmaxCrossEntropyGrad", domain=MICROSOFT, widen=True)
def less_the_soft_labels(dy: Tensor, log_prob: Tensor, labels: Tensor, *, reduction: str = "mean") -> Tensor:
    scale = dy.unsqueeze(-1) if checked_reduction(reduction) == "none" else dy
    if reduction == "mean":
        scale = scale / _row_count(labels)
    return (op.Exp(log_prob) - labels) * scale


@decomposition("nll_loss", domain="", widen=True)
def weighted_by_sample(first: Tensor, second: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean, with the classes last and a weight for each sample. The first two inputs come in either order."""
    log_prob, labels = (first, second) if first.dtype in types.FLOATS else (second, first)
    return _sample_losses(log_prob, labels, weights, "mean")


def _sample_losses(log_prob: Tensor, labels: Tensor, weights: Tensor | None, reduction: str) -> Tensor:
    rows = op.NegativeLogLikelihoodLoss(as_rows(log_prob), flat(labels), reduction="none")
    losses = rows.reshape_like(labels)
    if weights is None:
        return reduced(losses, op.Size(labels).cast(losses.dtype), reduction)
    weights = weights.cast(losses.dtype).reshape_like(labels)
    return reduced(op.Where(weights.cast(BOOL), losses * weights, 0), weights, reduction)


@decomposition("SparseSoftmaxCrossEntropy", domain="", widen=True)
def with_sample_weights(
    scores: Tensor, labels: Tensor, weights: Tensor | None = None, *, reduction: str = "mean"
) -> Gradients:
    """The classes are on the last axis, and there is a weight for each sample."""
    log_prob = op.LogSoftmax(scores, axis=-1)
    return _sample_losses(log_prob, labels, weights, reduction), log_prob


@decomposition("SparseSoftmaxCrossEntropyGrad", domain="", widen=True)
def times_sample_weights(
    dy: Tensor, log_prob: Tensor, labels: Tensor, weights: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    rows, labels = as_rows(log_prob), flat(labels)
    weight = op.Expand(np.ones((), dy.dtype), op.Shape(labels)) if weights is None else flat(weights)
    scale = weight * flat(dy)
    if checked_reduction(reduction) == "mean":
        scale = scale / weight.sum(keepdims=False)
    errors = by_scatter(scale, rows, Labels(labels, rows, None), None, "none")
    return op.Where(weight.cast(BOOL).unsqueeze(1), errors, 0).reshape_like(log_prob)
