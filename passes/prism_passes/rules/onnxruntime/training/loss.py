"""The training losses, and the gradient operators of those and of Softmax and LogSoftmax."""

from collections.abc import Callable

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import BOOL, INT64
from prism_passes.errors import Refusal
from prism_passes.rewrite import MICROSOFT, Gradients, Tensor, decomposition, op, pattern, require
from prism_passes.rewrite.fusion import Fused, fusion
from prism_passes.rewrite.pattern import Capture, Found, either
from prism_passes.rules.idioms import as_rows, axes_from, flat
from prism_passes.rules.layers.softmax import log_softmax_gradient, softmax_gradient
from prism_passes.rules.loss.decompositions import Mask, checked_reduction, reduced
from prism_passes.rules.loss.gradients import by_one_hot, by_scatter


@decomposition("SoftmaxGrad_13", domain=MICROSOFT, widen=True)
def centered_by_probabilities(dy: Tensor, y: Tensor, *, axis: int = -1) -> Tensor:
    """Y * (dY - sum(dY * Y)), along one axis."""
    return softmax_gradient(dy, y, _checked(y, axis))


@decomposition("SoftmaxGrad", domain=MICROSOFT, widen=True)
def centered_over_trailing_axes(dy: Tensor, y: Tensor, *, axis: int = 1) -> Tensor:
    """Y * (dY - sum(dY * Y)), over `axis` and every axis after it."""
    return softmax_gradient(dy, y, axes_from(y, _checked(y, axis)))


@decomposition("LogSoftmaxGrad_13", domain=MICROSOFT, widen=True)
def less_share_of_total(dy: Tensor, y: Tensor, *, axis: int = -1) -> Tensor:
    """dY - exp(Y) * sum(dY), along one axis."""
    return log_softmax_gradient(dy, y, _checked(y, axis))


@decomposition("LogSoftmaxGrad", domain=MICROSOFT, widen=True)
def less_share_of_trailing_total(dy: Tensor, y: Tensor, *, axis: int = 1) -> Tensor:
    """dY - exp(Y) * sum(dY), over `axis` and every axis after it."""
    return log_softmax_gradient(dy, y, axes_from(y, _checked(y, axis)))


def _checked(y: Tensor, axis: int) -> int:
    require(y.type.rank is None or -y.rank <= axis < y.rank, f"its axis {axis} is outside an input of rank {y.rank}")
    return axis


dy, y = Capture("dY"), Capture("Y")


@fusion("SoftmaxGrad", either(y * dy - y * (y * dy).sum(), y * (dy - (y * dy).sum())), domain=MICROSOFT)
def spelled_out_softmax_gradient(found: Found) -> Fused:
    return _along_one_axis("SoftmaxGrad", found)


@fusion("LogSoftmaxGrad", dy - pattern.op.Exp(y) * dy.sum(), domain=MICROSOFT)
def spelled_out_log_softmax_gradient(found: Found) -> Fused:
    if {found.reader.float_type(copies[-1]) for copies in found.values.values()} == {types.BFLOAT16}:
        raise Refusal("onnxruntime does not define it for bfloat16")
    return _along_one_axis("LogSoftmaxGrad", found)


def _along_one_axis(kind: str, found: Found) -> Fused:
    """The plain operator sums over its axis and every later one, which is the same only for the last."""
    axes, first, second = found.axes or (), found.shape(dy), found.shape(y)
    if len(axes) != 1:
        raise Refusal(f"it sums over {len(axes)} axes, not one")
    if first is not None and second is not None and [n == 1 for n in first] != [n == 1 for n in second]:
        raise Refusal("dY and Y differ in shape, and would broadcast")
    axis = axes[0] % len(second) if second else axes[0]
    return Fused(kind if axes == (-1,) else f"{kind}_13", [dy, y], {"axis": axis})


_NO_LABEL = -(2**63)
"""Stands for an ignored label whose value only the run shows."""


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
        return form(dy, log_prob, Mask(labels, log_prob, ignore_index), weights, reduction)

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
        result = form(dy.cast(dtype), log_prob.cast(dtype), Mask(labels, log_prob, ignore_index), weights, reduction)
        return (result if bias is None else result + bias.cast(dtype).reshape_like(result)).cast(narrow)

    from_attribute.__name__ = from_input.__name__ = form.__name__
    decomposition("SoftmaxCrossEntropyLossGrad", domain=MICROSOFT, widen=True, loss_form=loss_form)(from_attribute)
    decomposition("SoftmaxCrossEntropyLossInternalGrad", domain=MICROSOFT, loss_form=loss_form)(from_input)


_register_gradient_operators(by_one_hot, "onehot")
_register_gradient_operators(by_scatter, "gather")


def _working_type(x: Tensor, output: types.DType) -> types.DType:
    return types.FLOAT64 if types.FLOAT64 in (x.dtype, output) else types.FLOAT32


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
    errors = by_scatter(scale, rows, Mask(labels, rows, None), None, "none")
    return op.Where(weight.cast(BOOL).unsqueeze(1), errors, 0).reshape_like(log_prob)
