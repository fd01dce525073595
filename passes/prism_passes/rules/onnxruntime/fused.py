"""Gelu and its relatives, and products and convolutions with a transposition or an activation fused in."""

from collections.abc import Sequence

from prism_passes.rewrite import MICROSOFT, Tensor, decomposition, op, outputs_of, require
from prism_passes.rules.elementwise.activation import sigmoid_gate
from prism_passes.rules.idioms import at_least_float32, plus
from prism_passes.rules.spatial.windows import with_one_padding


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


_ACTIVATION_ATTRIBUTES = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


@decomposition("TransposeMatMul", domain=MICROSOFT)
def product_of_transposes(a: Tensor, b: Tensor, *, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Tensor:
    return scaled_product_of_transposes(a, b, alpha=alpha, transA=transA, transB=transB)


@decomposition("FusedMatMul", domain=MICROSOFT)
def scaled_product_of_transposes(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    """transBatch moves the first axis behind the batch axes, before the last two are swapped."""

    def arranged(x: Tensor, swaps: int, moves_batch: int) -> Tensor:
        if not (swaps or moves_batch) or x.rank < 2:
            return x
        *batch, row, column = [*range(1, x.rank - 1), 0, -1] if moves_batch else range(x.rank)
        return x.transpose([*batch, column, row] if swaps else [*batch, row, column])

    left, right = arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)
    # The product may be too large for half precision until it is scaled.
    return left @ right if alpha == 1 else (at_least_float32(left) @ at_least_float32(right) * alpha).cast(a.dtype)


def _activated(x: Tensor, activation: str, values: Sequence[float | None]) -> Tensor:
    if not activation:
        return x
    require(activation in _ACTIVATION_ATTRIBUTES, f"its activation {activation} has no rule")
    return outputs_of(activation, 1, x, **dict(zip(_ACTIVATION_ATTRIBUTES[activation], values, strict=False)))[0]


@decomposition("FusedGemm", domain=MICROSOFT)
def activated_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    product = op.Gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activated(product, activation, [activation_alpha, second])


@decomposition("FusedConv", domain=MICROSOFT)
def activated_convolution(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    window = with_one_padding(
        auto_pad=auto_pad, pads=pads, dilations=dilations, kernel_shape=kernel_shape, strides=strides
    )
    convolved = op.Conv(x, weights, bias, group=group, **window)
    return _activated(plus(convolved, residual), activation, activation_params)
