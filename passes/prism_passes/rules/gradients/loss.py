"""Gradients of the losses, and onnxruntime's training losses. Labels and class weights stop the gradient."""

from collections.abc import Callable

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import BOOL, INT64
from prism_passes.rewrite.gradient import Gradients, gradient
from prism_passes.rewrite.rule import MICROSOFT, decomposition
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.gradients.layout import zeros_like
from prism_passes.rules.gradients.matrix import as_rows
from prism_passes.rules.loss import CROSS_ENTROPY, LIKELIHOOD, Labels, checked_reduction, reduced
from prism_passes.rules.softmax_gradient import log_softmax_gradient


def _row_scale(dy: Tensor, labels: Labels, weight: Tensor, reduction: str) -> Tensor:
    """The gradient of the loss by minus the label's log-probability, with a class axis of size 1."""
    upstream = dy / weight.sum(keepdims=False) if checked_reduction(reduction) == "mean" else dy
    return labels.masked(weight * upstream).unsqueeze(1)


def by_one_hot(dy: Tensor, log_prob: Tensor, labels: Labels, weights: Tensor | None, reduction: str) -> Tensor:
    scale = _row_scale(dy, labels, labels.weights_by_einsum(weights), reduction)
    return labels.without_ignored((op.Exp(log_prob) - labels.one_hot().cast(log_prob.dtype)) * scale)


def by_scatter(dy: Tensor, log_prob: Tensor, labels: Labels, weights: Tensor | None, reduction: str) -> Tensor:
    scale = _row_scale(dy, labels, labels.weights_by_gather(weights), reduction)
    return labels.without_ignored(scattered_errors(log_prob, labels.index.unsqueeze(1)) * scale)


def scattered_errors(log_prob: Tensor, index: Tensor) -> Tensor:
    """Softmax less one-hot."""
    probabilities = op.Exp(log_prob)
    return op.ScatterElements(probabilities, index, op.GatherElements(probabilities, index, axis=1) - 1, axis=1)


def _register_gradient_operators(form: Callable[..., Tensor], loss_form: str) -> None:
    def from_attribute(
        dy: Tensor,
        log_prob: Tensor,
        labels: Tensor,
        weights: Tensor | None = None,
        *,
        reduction: str = "mean",
        ignore_index: int | None = None,
    ) -> Tensor:
        """(softmax - one-hot) times each row's share of the loss."""
        return form(dy, log_prob, Labels(labels, log_prob, ignore_index), weights, reduction)

    def from_input(
        dy: Tensor,
        log_prob: Tensor,
        labels: Tensor,
        weights: Tensor | None = None,
        ignore_index: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        reduction: str = "mean",
        output_type: int | None = None,
    ) -> Tensor:
        """The same with ignore_index as an input, and a bias added."""
        narrow = types.dtype_of(output_type) if output_type else log_prob.dtype
        dtype = _working_type(log_prob, narrow)
        weights = None if weights is None else weights.cast(dtype)
        result = form(dy.cast(dtype), log_prob.cast(dtype), Labels(labels, log_prob, ignore_index), weights, reduction)
        return (result if bias is None else result + bias.cast(dtype).reshape_like(result)).cast(narrow)

    from_attribute.__name__ = from_input.__name__ = form.__name__
    decomposition("SoftmaxCrossEntropyLossGrad", domain=MICROSOFT, widen=True, loss_form=loss_form)(from_attribute)
    decomposition("SoftmaxCrossEntropyLossInternalGrad", domain=MICROSOFT, loss_form=loss_form)(from_input)


_register_gradient_operators(by_one_hot, "onehot")
_register_gradient_operators(by_scatter, "gather")


def _working_type(x: Tensor, output: types.DType) -> types.DType:
    return types.FLOAT64 if types.FLOAT64 in (x.dtype, output) else types.FLOAT32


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
    (to_loss, to_log_prob), log_prob = dy, y[1]
    terms = [] if to_log_prob is None else [log_softmax_gradient(to_log_prob, log_prob, 1)]
    if to_loss is not None:
        terms.append(by_scatter(to_loss, log_prob, Labels(labels, log_prob, ignore_index), weights, reduction))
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
    rows = Labels(labels, log_prob, ignore_index)
    scale = _row_scale(dy, rows, rows.weights_by_gather(weights), reduction)
    return op.ScatterElements(zeros_like(log_prob), rows.index.unsqueeze(1), 0 - scale, axis=1)


_NO_LABEL = -(2**63)


@decomposition("NegativeLogLikelihoodLossInternal", domain=MICROSOFT, widen=True)
@decomposition("NegativeLogLikelihoodLossInternal2", domain=MICROSOFT, widen=True)
def with_ignore_index_as_attribute(
    log_prob: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    ignore_index: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    ignored = None if ignore_index is None else _NO_LABEL
    if ignore_index is not None and ignore_index.constant is not None:
        ignored = ignore_index.constant.item()
    elif ignore_index is not None:
        labels = op.Where(op.Equal(labels.cast(INT64), ignore_index), _NO_LABEL, labels.cast(INT64))
    return op.NegativeLogLikelihoodLoss(
        log_prob, labels, weights, reduction=checked_reduction(reduction), ignore_index=ignored
    )


@decomposition("SoftmaxCrossEntropyLossInternal", domain=MICROSOFT)
def likelihood_in_the_wider_type(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    ignore_index: Tensor | None = None,
    *,
    reduction: str = "mean",
    output_type: int | None = None,
) -> Gradients:
    narrow = types.dtype_of(output_type) if output_type else scores.dtype
    log_prob = scores.cast(_working_type(scores, narrow)).log_softmax(1)
    weights = None if weights is None else weights.cast(log_prob.dtype)
    loss = with_ignore_index_as_attribute(log_prob, labels, weights, ignore_index, reduction=reduction)
    return loss.cast(narrow), log_prob.cast(narrow)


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
    scale = (
        dy.unsqueeze(-1)
        if checked_reduction(reduction) == "none"
        else dy / _row_count(labels)
        if reduction == "mean"
        else dy
    )
    return (op.Exp(log_prob) - labels) * scale


@decomposition("nll_loss", domain="", widen=True)
def weighted_by_sample(first: Tensor, second: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean, with the classes last and a weight for each sample. The first two inputs come in either order."""
    log_prob, labels = (first, second) if first.dtype in types.FLOATS else (second, first)
    return _sample_losses(log_prob, labels, weights, "mean")


def _sample_losses(log_prob: Tensor, labels: Tensor, weights: Tensor | None, reduction: str) -> Tensor:
    flat = op.NegativeLogLikelihoodLoss(as_rows(log_prob), op.Reshape(labels, [-1]), reduction="none")
    losses = flat.reshape_like(labels)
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
    rows, flat = as_rows(log_prob), op.Reshape(labels, [-1])
    weight = op.Expand(np.ones((), dy.dtype), op.Shape(flat)) if weights is None else op.Reshape(weights, [-1])
    scale = (
        weight * op.Reshape(dy, [-1]) / (weight.sum(keepdims=False) if checked_reduction(reduction) == "mean" else 1)
    )
    errors = by_scatter(scale, rows, Labels(flat, rows, None), None, "none")
    return op.Where(weight.cast(BOOL).unsqueeze(1), errors, 0).reshape_like(log_prob)
