"""Linear quantisation, and products and convolutions of quantised tensors, whose sums stay exact."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import FLOAT32, FLOAT64, INT32, DType
from prism_passes.rewrite import Size, Tensor, arange, constant, decomposition, only_if, op, require
from prism_passes.rules.idioms import along, checked, is_known_zero, product, scalar, size_as
from prism_passes.rules.spatial.convolution import biased
from prism_passes.rules.spatial.windows import with_one_padding

_UINT8 = np.dtype(np.uint8)


def is_integer_type(dtype: DType) -> bool:
    return "int" in dtype.name


def is_single(parameter: Tensor) -> bool:
    return parameter.type.shape in ((), (1,))


def broadcastable(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, shaped to broadcast against x."""
    if is_single(parameter) or x.rank == 0:
        return scalar(parameter)
    if block_size:
        return op.Gather(parameter, arange(x.size(axis)) // block_size, axis=axis)
    return along(parameter, axis, x.rank) if parameter.rank == 1 and axis < x.rank else parameter


def centered(x: Tensor, zero_point: Tensor | None, axis: int, dtype: DType = FLOAT32, block_size: int = 0) -> Tensor:
    if zero_point is None or is_known_zero(zero_point):
        return x.cast(dtype)
    return x.cast(dtype) - broadcastable(zero_point.cast(dtype), x, axis, block_size)


@decomposition("DequantizeLinear", since=10)
def centered_and_scaled(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, *, axis: int, block_size: int, output_dtype: int
) -> Tensor:
    return centered(x, zero_point, axis, FLOAT32, block_size) * broadcastable(scale.cast(FLOAT32), x, axis, block_size)


def in_steps(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, block_size: int, precision: int, *, is_whole: bool
) -> Tensor:
    """The quotient is rounded to the scale's precision first, which decides ties."""
    exact = types.dtype_of(precision) if precision else scale.dtype
    if exact not in types.FLOATS:
        exact = FLOAT64 if exact == INT32 else FLOAT32
    dividend, divisor = (each.cast(exact).cast(types.widened(exact)) for each in (x, scale))
    quotient = (dividend / broadcastable(divisor, x, axis, block_size)).cast(exact).cast(dividend.dtype)
    steps = op.Round(quotient) if is_whole else quotient
    if zero_point is None or is_known_zero(zero_point):
        return steps
    return steps + broadcastable(zero_point.cast(steps.dtype), x, axis, block_size)


@decomposition("QuantizeLinear", since=10)
def rounded_and_saturated(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    *,
    axis: int,
    block_size: int,
    output_dtype: int,
    precision: int,
    saturate: int,
) -> Tensor:
    implied = _UINT8 if zero_point is None else zero_point.dtype
    dtype = types.dtype_of(output_dtype) if output_dtype else implied
    steps = in_steps(x, scale, zero_point, axis, block_size, precision, is_whole=is_integer_type(dtype))
    if not is_integer_type(dtype):
        return op.Cast(steps, to=types.code_of(dtype), saturate=saturate)
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return op.Clip(steps, limits.min, limits.max).cast(dtype)


@decomposition("QuantizeLinear", since=10)
def shifted_before_saturation(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    *,
    axis: int,
    block_size: int,
    output_dtype: int,
    precision: int,
    saturate: int,
) -> Tensor:
    """For targets on which only a QuantizeLinear with the zero point 0 writes int8."""
    only_if(zero_point is not None and zero_point.dtype == np.int8 and not is_known_zero(zero_point), "it is symmetric")
    steps = in_steps(x, scale, zero_point, axis, block_size, precision, is_whole=True)
    return op.QuantizeLinear(steps.cast(FLOAT32), constant(1, FLOAT32), constant(0, np.int8))


@decomposition("DynamicQuantizeLinear", since=11)
def quantized_over_own_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The range includes zero. That of nothing but zeros has the scale 1."""
    below, above = (op.Max(each.max(keepdims=False), 0) for each in (-x, x))
    scale = op.Where(below + above > 0, (above + below) / 255, 1)
    zero_point = op.QuantizeLinear(below, scale)
    return op.QuantizeLinear(x, scale, zero_point), scale, zero_point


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
