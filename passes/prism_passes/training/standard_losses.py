"""The losses that can be attached. Each computes what its namesake in PyTorch does."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from prism_passes.errors import UsageError
from prism_passes.rewrite.tensor import Tensor, constant, op
from prism_passes.rules.labels import Labels
from prism_passes.rules.loss import reduced
from prism_passes.training.losses import loss
from prism_passes.training.options import require_fraction
from prism_passes.training.stability import softplus


@loss("cross-entropy", class_labels=True, undoes="Softmax")
def cross_entropy(
    scores: Tensor,
    labels: Tensor,
    *,
    axis: Any = None,
    weight: Any = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    require_fraction("label_smoothing", label_smoothing, may_be_one=True)
    weights = _class_weights(weight, scores, axis)

    def of_rows(scores: Tensor, labels: Tensor) -> Tensor:
        if not label_smoothing:
            return op.SoftmaxCrossEntropyLoss(scores, labels, weights, reduction=reduction, ignore_index=ignore_index)
        rows = Labels(labels, scores, ignore_index)
        log_prob = rows.without_ignored(scores).log_softmax(1)
        own = op.NegativeLogLikelihoodLoss(log_prob, labels, weights, reduction="none", ignore_index=ignore_index)
        uniform = rows.masked(-_weighted(log_prob, weights, 1).mean(1, keepdims=False))
        losses = (1 - label_smoothing) * own + label_smoothing * uniform
        return reduced(losses, rows.weights_by_gather(weights), reduction)

    return _with_classes_second(of_rows, scores, labels, axis)


@loss("nll", class_labels=True, undoes="Softmax")
def negative_log_likelihood(
    log_prob: Tensor,
    labels: Tensor,
    *,
    axis: Any = None,
    weight: Any = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
) -> Tensor:
    weights = _class_weights(weight, log_prob, axis)

    def of_rows(log_prob: Tensor, labels: Tensor) -> Tensor:
        return op.NegativeLogLikelihoodLoss(log_prob, labels, weights, reduction=reduction, ignore_index=ignore_index)

    return _with_classes_second(of_rows, log_prob, labels, axis)


@loss("soft-cross-entropy", undoes="Softmax")
def soft_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    *,
    axis: Any = None,
    weight: Any = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    require_fraction("label_smoothing", label_smoothing, may_be_one=True)
    if label_smoothing:
        labels = labels * (1 - label_smoothing) + label_smoothing / scores.size(axis).cast(labels.dtype)
    log_prob = op.Where(op.Equal(labels, 0), 0, scores.log_softmax(axis))  # 0 times minus infinity counts as 0
    terms = _weighted(labels, _class_weights(weight, scores, axis), axis) * log_prob
    return _by_element(-terms.sum(axis, keepdims=False), reduction)


@loss("mse")
def mean_squared_error(prediction: Tensor, labels: Tensor, *, reduction: str = "mean") -> Tensor:
    error = prediction - labels
    return _by_element(error * error, reduction)


@loss("l1")
def mean_absolute_error(prediction: Tensor, labels: Tensor, *, reduction: str = "mean") -> Tensor:
    return _by_element(op.Abs(prediction - labels), reduction)


@loss("bce-with-logits", undoes="Sigmoid")
def binary_cross_entropy(logits: Tensor, labels: Tensor, *, pos_weight: Any = None, reduction: str = "mean") -> Tensor:
    positive = labels if pos_weight is None else labels * constant(_numbers("pos_weight", pos_weight), labels.dtype)
    return _by_element(positive * softplus(-logits) + (1 - labels) * softplus(logits), reduction)


def _by_element(losses: Tensor, reduction: str) -> Tensor:
    return reduced(losses, op.Size(losses).cast(losses.dtype), reduction)


def _numbers(name: str, value: Any) -> Any:
    try:
        return np.asarray(value, np.float64)
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be a list of numbers, as in [1,3,1]") from None


def _class_weights(weight: Any, scores: Tensor, axis: int) -> Tensor | None:
    if weight is None:
        return None
    weights, classes = _numbers("weight", weight), scores.type.size(axis)
    if weights.ndim != 1 or classes not in (None, len(weights)):
        raise UsageError(
            f"weight has the shape {[*weights.shape]}, but must have one number for each of {classes} classes"
        )
    return constant(weights, scores.dtype)


def _weighted(x: Tensor, weights: Tensor | None, axis: int) -> Tensor:
    return x if weights is None else x * weights.unsqueeze(range(1, x.rank - axis))


def _with_classes_second(
    of_rows: Callable[[Tensor, Tensor], Tensor], scores: Tensor, labels: Tensor, axis: int
) -> Tensor:
    """Classes that come last stay last, in a matrix: that needs no copy, and runtimes are fastest on it."""
    if axis < scores.rank - 1 or scores.rank == 2:
        return of_rows(scores.move(axis, 1), labels)
    count = math.prod(scores.shape[:-1])
    losses = of_rows(scores.reshape([count, scores.shape[-1]]), labels.reshape([count]))
    return losses.reshape_like(labels) if losses.rank else losses
