"""Products and convolutions of quantised tensors, whose sums stay exact."""

from collections.abc import Callable
from typing import Any

from prism_passes.dialect.types import FLOAT32, INT32
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Size, Tensor, constant, op
from prism_passes.rules.idioms.axes import scalar
from prism_passes.rules.idioms.refusals import require
from prism_passes.rules.idioms.sizes import checked, product, size_as
from prism_passes.rules.quantization.linear import broadcastable, centered, is_integer_type
from prism_passes.rules.spatial.convolution import biased
from prism_passes.rules.spatial.windows import with_one_padding

_EXACT_IN_FLOAT32 = 2**24
_LARGEST_DIFFERENCE = 255
_HALF_BYTE = 16


def _exact_in_float32(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, terms: Size) -> Tensor:
    """Sums of products of bytes. Operands are split into half bytes until no sum can outgrow float32's integers."""
    most = _EXACT_IN_FLOAT32 // _HALF_BYTE**2
    if isinstance(terms, Tensor):
        b, terms = b * size_as(checked(1, excess=terms - most), FLOAT32), most
    require(terms <= most, f"it sums {terms} terms, and only {most} are exact in float32")

    def by_halves(x: Tensor, then: Callable[[Tensor], Tensor]) -> Tensor:
        high = op.Floor(x / _HALF_BYTE)
        return then(high) * _HALF_BYTE + then(x - high * _HALF_BYTE)

    if terms * _LARGEST_DIFFERENCE**2 <= _EXACT_IN_FLOAT32:
        return multiply(a, b).cast(INT32)
    if terms * _LARGEST_DIFFERENCE * _HALF_BYTE <= _EXACT_IN_FLOAT32:
        return by_halves(b, lambda right: multiply(a, right).cast(INT32))
    return by_halves(a, lambda left: by_halves(b, lambda right: multiply(left, right).cast(INT32)))


@decomposition("MatMulInteger", since=10)
def product_in_int32(a: Tensor, b: Tensor, a_zero_point: Tensor | None, b_zero_point: Tensor | None) -> Tensor:
    return centered(a, a_zero_point, -2, INT32) @ centered(b, b_zero_point, -1, INT32)


@decomposition("MatMulInteger", since=10)
def product_in_float32(a: Tensor, b: Tensor, a_zero_point: Tensor | None, b_zero_point: Tensor | None) -> Tensor:
    terms = b.shape[-min(b.rank, 2)] if a.type.size(-1) is None else a.shape[-1]
    return _exact_in_float32(op.MatMul, centered(a, a_zero_point, -2), centered(b, b_zero_point, -1), terms)


@decomposition("ConvInteger", since=10)
def convolution_in_float32(
    x: Tensor,
    weights: Tensor,
    x_zero_point: Tensor | None,
    w_zero_point: Tensor | None,
    *,
    group: int,
    **geometry: Any,
) -> Tensor:
    """Centring comes first, so that the padding stands for the zero point."""

    def convolve(image: Tensor, kernel: Tensor) -> Tensor:
        return op.Conv(image, kernel, group=group, **with_one_padding(**geometry)).sized([-1] * x.rank)

    operands = centered(x, x_zero_point, 1), centered(weights, w_zero_point, 0)
    return _exact_in_float32(convolve, *operands, product(weights.shape[1:]))


def requantized(sums: Tensor, sum_scale: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """One multiplier takes the sums to the result's scale, as in the runtimes."""
    return op.QuantizeLinear(sums.cast(FLOAT32) * (sum_scale / scale), constant(1, FLOAT32), zero_point)


@decomposition("QLinearMatMul", since=10, widen=True)
def requantized_product(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    if is_integer_type(a.dtype) and is_integer_type(b.dtype):
        sums = op.MatMulInteger(a, b, a_zero_point, b_zero_point)
    else:
        sums = centered(a, a_zero_point, -2) @ centered(b, b_zero_point, -1)
    require(y_scale.rank == 0 or y_scale.type.shape in ((1,), (None,)), "its result must have one scale")
    sum_scale = broadcastable(a_scale, sums, -2) * broadcastable(b_scale, sums, -1)
    return requantized(sums, sum_scale, scalar(y_scale), scalar(y_zero_point))


@decomposition("QLinearConv", since=10)
def requantized_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    weights: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None,
    *,
    group: int,
    **geometry: Any,
) -> Tensor:
    # Not through ConvInteger, which onnxruntime has only with one zero point for all filters.
    sums = biased(convolution_in_float32(x, weights, x_zero_point, w_zero_point, group=group, **geometry), bias)
    return requantized(sums, scalar(x_scale) * broadcastable(w_scale, sums, 1), scalar(y_scale), scalar(y_zero_point))
