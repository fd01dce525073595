"""Activations."""

import math
from collections.abc import Callable

from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.trace import Tensor, op


@decomposition("Softmax", since=13, widen=True)
def normalized_exp(x: Tensor, *, axis: int) -> Tensor:
    """Shifting keeps exp from overflowing and the sum from reaching zero."""
    exps = op.Exp(x - x.max(axis))
    return exps / exps.sum(axis)


@decomposition("LogSoftmax", since=13, widen=True)
def shifted_by_max(x: Tensor, *, axis: int) -> Tensor:
    shifted = x - x.max(axis)
    return shifted - op.Log(op.Exp(shifted).sum(axis))


@decomposition("Softmax", until=12, widen=True)
def normalized_exp_of_flattened(x: Tensor, *, axis: int) -> Tensor:
    return _over_trailing_axes(normalized_exp, x, axis)


@decomposition("LogSoftmax", until=12, widen=True)
def shifted_by_max_of_flattened(x: Tensor, *, axis: int) -> Tensor:
    return _over_trailing_axes(shifted_by_max, x, axis)


def _over_trailing_axes(rule: Callable[..., Tensor], x: Tensor, axis: int) -> Tensor:
    """Before opset 13, the softmax family spans `axis` and every axis after it."""
    return rule(x, axis=list(range(axis % x.rank, x.rank)))


@decomposition("Softplus", widen=True)
def log_one_plus_exp(x: Tensor) -> Tensor:
    """exp only sees negative numbers. log(1 + small) is scaled by small / ((1 + small) - 1), which undoes the rounding."""
    small = op.Exp(-op.Abs(x))
    rounded = (1 + small) - 1
    return op.Relu(x) + op.Where(rounded > 0, op.Log(1 + small) * (small / rounded), small)


@decomposition("Gelu", widen=True)
def gaussian_gate(x: Tensor, *, approximate: str) -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + op.Tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + op.Erf(x / math.sqrt(2)))
