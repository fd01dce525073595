"""Activations."""

import math
from collections.abc import Callable

from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, op


@decomposition("Softmax", since=13, widen=True)
def normalized_exp(x: Tensor, *, axis: int) -> Tensor:
    """Shifting keeps exp from overflowing and the sum from reaching zero."""
    exps = op.Exp(x - x.max(axis))
    return exps / exps.sum(axis)


@decomposition("LogSoftmax", since=13, widen=True)
def shifted_by_max(x: Tensor, *, axis: int) -> Tensor:
    """The maximum's own term of 1 stays out of the sum, so that log-probabilities near 0 keep their digits."""
    shifted = x - x.max(axis)
    is_max = op.Equal(shifted, 0)
    others = op.Where(is_max, 0, op.Exp(shifted)).sum(axis) + (is_max.cast(x.dtype).sum(axis) - 1)
    return shifted - _log1p(others)


def _log1p(x: Tensor) -> Tensor:
    """For finite x from 0 up. The ratio undoes the rounding of 1 + x."""
    rounded = (1 + x) - 1
    return op.Where(rounded > 0, op.Log(1 + x) * (x / rounded), x)


@decomposition("Softmax", until=12, widen=True)
def normalized_exp_of_flattened(x: Tensor, *, axis: int) -> Tensor:
    return _over_trailing_axes(normalized_exp, x, axis)


@decomposition("LogSoftmax", since=11, until=12, widen=True)
def shifted_by_max_of_flattened(x: Tensor, *, axis: int) -> Tensor:
    return _over_trailing_axes(shifted_by_max, x, axis)


def _over_trailing_axes(rule: Callable[..., Tensor], x: Tensor, axis: int) -> Tensor:
    """Before opset 13, the softmax family spans `axis` and every axis after it."""
    return rule(x, axis=list(range(axis % x.rank, x.rank)))


@decomposition("Softplus", widen=True)
def log_one_plus_exp(x: Tensor) -> Tensor:
    """exp only sees negative numbers."""
    return op.Relu(x) + _log1p(op.Exp(-op.Abs(x)))


@decomposition("Gelu", widen=True)
def gaussian_gate(x: Tensor, *, approximate: str) -> Tensor:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
        return x * op.Sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))
    return 0.5 * x * (1 + op.Erf(x / math.sqrt(2)))
