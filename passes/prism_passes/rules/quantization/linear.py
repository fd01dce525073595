"""QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear."""

import ml_dtypes
import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import FLOAT32, FLOAT64, INT32, DType
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, arange, constant, op
from prism_passes.rules.idioms.axes import along, scalar
from prism_passes.rules.idioms.element_types import is_known_zero
from prism_passes.rules.idioms.refusals import only_if

_UINT8 = np.dtype(np.uint8)


def is_integer_type(dtype: DType) -> bool:
    return "int" in dtype.name


def _is_single(parameter: Tensor) -> bool:
    return parameter.type.shape in ((), (1,))


def broadcastable(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, shaped to broadcast against x."""
    if _is_single(parameter) or x.rank == 0:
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


def _in_steps(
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
    steps = _in_steps(x, scale, zero_point, axis, block_size, precision, is_whole=is_integer_type(dtype))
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
    steps = _in_steps(x, scale, zero_point, axis, block_size, precision, is_whole=True)
    return op.QuantizeLinear(steps.cast(FLOAT32), constant(1, FLOAT32), constant(0, np.int8))


@decomposition("DynamicQuantizeLinear", since=11)
def quantized_over_own_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The range includes zero. That of nothing but zeros has the scale 1."""
    below, above = (op.Max(each.max(keepdims=False), 0) for each in (-x, x))
    scale = op.Where(below + above > 0, (above + below) / 255, 1)
    zero_point = op.QuantizeLinear(below, scale)
    return op.QuantizeLinear(x, scale, zero_point), scale, zero_point
