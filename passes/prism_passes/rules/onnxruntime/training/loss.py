"""The training losses with their classes on axis 1, and their gradient operators."""

from collections.abc import Callable

from prism_passes.dialect import types
from prism_passes.dialect.types import INT64
from prism_passes.rewrite.gradient import Gradients
from prism_passes.rewrite.rule import MICROSOFT, decomposition
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.gradients.loss import by_one_hot, by_scatter
from prism_passes.rules.labels import Labels
from prism_passes.rules.loss import checked_reduction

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
