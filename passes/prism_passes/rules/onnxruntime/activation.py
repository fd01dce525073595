"""Gelu and its relatives, and the biases that are fused with them."""

from prism_passes.rewrite.rule import MICROSOFT, decomposition
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.elementwise.activation import sigmoid_gate
from prism_passes.rules.idioms.optional import plus


@decomposition("Gelu", domain=MICROSOFT)
def standard_gelu(x: Tensor) -> Tensor:
    return op.Gelu(x)


@decomposition("BiasGelu", domain=MICROSOFT, widen=True)
def gelu_of_sum(x: Tensor, bias: Tensor) -> Tensor:
    return op.Gelu(x + bias)


@decomposition("FastGelu", domain=MICROSOFT, widen=True)
def tanh_gelu_of_sum(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return op.Gelu(plus(x, bias), approximate="tanh")


@decomposition("QuickGelu", domain=MICROSOFT, widen=True)
def standard_swish(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return sigmoid_gate(x, alpha=alpha)


@decomposition("BiasSplitGelu", domain=MICROSOFT, widen=True)
def first_half_gated_by_second(x: Tensor, bias: Tensor) -> Tensor:
    total, half = x + bias, x.shape[-1] // 2
    return total.slice(-1, 0, half) * op.Gelu(total.slice(-1, half))


@decomposition("BiasAdd", domain=MICROSOFT, widen=True)
def sum_of_three(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip
