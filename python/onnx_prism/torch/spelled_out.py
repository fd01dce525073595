"""Operators of which PyTorch's exporter would drop a part, in terms of operators that it keeps whole.

A function that returns NotImplemented leaves the call as it is.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from prism_passes.errors import Refusal

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)


def _cross_entropy(
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    if scores.dim() == 1:
        loss = aten.cross_entropy_loss(scores[None], target[None], weight, reduction, ignore_index, label_smoothing)
        return loss.reshape(())
    if not label_smoothing and not target.is_floating_point():
        return _at_a_safe_rank(aten.cross_entropy_loss, scores, target, weight, reduction, ignore_index)
    log_prob, classes = scores.log_softmax(1), scores.shape[1]
    weighted = log_prob if weight is None else log_prob * weight.reshape(-1, *[1] * (scores.dim() - 2))
    if target.is_floating_point():
        smoothed = target * (1 - label_smoothing) + label_smoothing / classes if label_smoothing else target
        losses = -(weighted * smoothed).sum(1)
        return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()

    counted = target != ignore_index
    picked = aten.nll_loss_nd(log_prob, target, weight, _NONE, ignore_index)
    losses = (1 - label_smoothing) * picked - label_smoothing * torch.where(counted, weighted.mean(1), 0)
    if reduction != _MEAN:
        return losses if reduction == _NONE else losses.sum()
    wide = torch.promote_types(losses.dtype, torch.float32)  # a sum over a batch overflows in half precision
    shares = counted if weight is None else torch.where(counted, weight[torch.where(counted, target, 0)], 0)
    return (losses.to(wide).sum() / shares.to(wide).sum()).to(losses.dtype)


def _likelihood_loss(
    log_prob: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN, ignore_index: int = -100
) -> Any:
    return _at_a_safe_rank(aten.nll_loss_nd, log_prob, target, weight, reduction, ignore_index)


def _at_a_safe_rank(
    loss: Any, scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> Any:
    """ONNX's losses need a batch, and PyTorch takes an unreduced loss of rank 2 for a scalar if that is dynamic."""
    if scores.dim() == 1:
        return loss(scores[None], target.reshape(1), weight, reduction, ignore_index).reshape(())
    if scores.dim() == 2 and reduction == _NONE:
        return loss(scores.unsqueeze(2), target.unsqueeze(1), weight, reduction, ignore_index).squeeze(1)
    return NotImplemented


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> Any:
    """The exporter normalises by the running statistics even in training."""
    if not training:
        return NotImplemented
    axes, per_channel = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.mean(axes)
    centered = wide - mean.reshape(per_channel)
    variance = (centered * centered).mean(axes)
    inverse_deviation = (variance + epsilon).rsqrt()
    y = centered * (inverse_deviation if weight is None else inverse_deviation * weight).reshape(per_channel)
    results = (y if bias is None else y + bias.reshape(per_channel)).to(x.dtype), mean, inverse_deviation
    if running_mean is None or running_var is None:
        return results
    count = torch.scalar_tensor(math.prod(x.shape[axis] for axis in axes), dtype=wide.dtype)
    pairs = (running_mean, mean), (running_var, variance * count / (count - 1))
    return *results, *(((1 - momentum) * old + momentum * new).to(old.dtype) for old, new in pairs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """The exporter writes its dropout in inference mode, and gives a row that sees no key their mean, not zero."""
    if mask is None and not dropout_p:
        return NotImplemented
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(query.dtype)
    # Such a row is unmasked first, since the NaN in its softmax would reach the gradient.
    is_blind = None if mask is None else mask.amax(-1, keepdim=True) == -math.inf
    mask = None if is_blind is None else torch.where(is_blind, 0, mask)
    result = aten._scaled_dot_product_attention_math(query, key, value, mask, dropout_p, is_causal, **options)[0]
    return result if is_blind is None else torch.where(is_blind, 0, result)


def _embedding_bag(table: Tensor, ids: Tensor, offsets: Tensor, scale_grad_by_freq: bool = False, *_: Any) -> Any:
    if scale_grad_by_freq:
        raise Refusal("scale_grad_by_freq is kept only for Embedding, not for EmbeddingBag")
    return NotImplemented


def _instance_norm(
    x: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, use_input_stats: bool, *_: Any
) -> Any:
    if use_input_stats and running_mean is not None:
        raise Refusal(
            "InstanceNorm would stop updating its running statistics; call eval() on it, or do not track them"
        )
    return NotImplemented


SPELLED_OUT: dict[Any, Callable[..., Any]] = {
    aten.cross_entropy_loss.default: _cross_entropy,
    aten.nll_loss_nd.default: _likelihood_loss,
    aten._native_batch_norm_legit_functional.default: _batch_norm,
    aten._native_batch_norm_legit.no_stats: lambda x, weight, bias, *rest: _batch_norm(
        x, weight, bias, None, None, *rest
    ),
    aten.scaled_dot_product_attention.default: _attention,
    aten._safe_softmax.default: lambda x, axis, dtype=None: x.softmax(axis, dtype),  # _attention has made it safe
    aten.instance_norm.default: _instance_norm,
    aten.embedding_bag.default: _embedding_bag,
    aten.embedding_bag.padding_idx: _embedding_bag,
}
