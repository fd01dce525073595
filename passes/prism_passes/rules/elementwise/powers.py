"""Pow and Sqrt."""

import functools
import math
import operator

import numpy as np

from prism_passes.dialect import types
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, constant, op
from prism_passes.rules.idioms.element_types import common, is_integral
from prism_passes.rules.idioms.refusals import only_if

_LARGEST_UNROLLED_EXPONENT = 64


@decomposition("Pow", widen=True)
def repeated_squaring(x: Tensor, exponent: Tensor) -> Tensor:
    """For a small constant exponent that is a multiple of one half."""
    adds_no_axis = exponent.type.shape == () or (exponent.type.shape == (1,) and x.type.rank)
    only_if(exponent.constant is not None and adds_no_axis, "its exponent is not one constant")
    power = np.ravel(exponent.known("the exponent"))[0]
    only_if(0 < abs(power) <= _LARGEST_UNROLLED_EXPONENT and power % 0.5 == 0, "its exponent is not small and simple")
    only_if(not is_integral(x) or (power > 0 and power % 1 == 0), "integers have no roots or reciprocals")
    if power % 1:  # unlike Sqrt, such a power drops the sign of zero and of infinity
        x = op.Where(op.Equal(x, 0) | op.Equal(x, -math.inf), op.Abs(x), x)
    factors = [op.Sqrt(x)] if power % 1 else []
    whole = int(abs(power))
    for bit in range(whole.bit_length()):
        if whole >> bit & 1:
            factors.append(x)
        x = x * x
    result: Tensor = functools.reduce(operator.mul, factors)
    return result if power > 0 else 1 / result


@decomposition("Pow", widen=True, error="one rounding of the logarithm of the result")
def exp_of_scaled_log(x: Tensor, exponent: Tensor) -> Tensor:
    """A negative base has a power only if the exponent is whole, and keeps its sign if that is odd."""
    only_if(not is_integral(x), "integers are not approximated")
    y = exponent.cast(x.dtype)
    magnitude = op.Where(op.Equal(y, 0) | op.Equal(op.Abs(x), 1), 1, op.Exp(y * op.Log(op.Abs(x))))
    is_fractional, is_odd = op.Floor(y) < y, 2 * op.Floor(y / 2) < y
    sign = op.Where(is_fractional, math.nan, op.Where(is_odd, constant(-1, x.dtype), 1))
    return op.Where(x < 0, sign, 1) * magnitude


@decomposition("Sqrt")
def power_of_one_half(x: Tensor) -> Tensor:
    return op.Where(x < 0, math.nan, op.Pow(x, constant(0.5, x.dtype)))


@decomposition("Pow", widen=True)
def in_one_float_type(x: Tensor, exponent: Tensor) -> Tensor:
    """Before opset 12, base and exponent are floats of one type."""
    only_if(x.dtype != exponent.dtype, "its operands have one type already")
    only_if(not (is_integral(x) and is_integral(exponent)), "floats do not hold every power of integers")
    dtype = types.FLOAT64 if is_integral(x) else x.dtype
    with np.errstate(all="ignore"):
        is_held = (
            exponent.constant is not None and exponent.constant.astype(dtype).tolist() == exponent.constant.tolist()
        )
    if is_held or (np.can_cast(exponent.dtype, dtype) and not (is_integral(exponent) and exponent.dtype.itemsize == 8)):
        return op.Pow(x.cast(dtype), exponent.cast(dtype))
    if not is_integral(exponent):
        return op.Pow(x.cast(exponent.dtype), exponent)
    # Rounding would make a large odd exponent even, and lose the sign.
    even = common(exponent) / 2 * 2
    return op.Pow(x, even.cast(dtype)) * op.Pow(x, (common(exponent) - even).cast(dtype))


@decomposition("Pow")
def product_of_squares(x: Tensor, exponent: Tensor) -> Tensor:
    """Of integers, bit by bit. From the type's width on, and below 0, only the powers of 0, 1 and -1 are integers."""
    only_if(is_integral(x) and is_integral(exponent), "only integers are raised bit by bit")
    width, exponent = 8 * x.dtype.itemsize, exponent.cast(types.INT64)
    is_negative = exponent < 0
    bits = op.Where(is_negative | (exponent > width - 1), op.Mod(exponent, 2) + (width - 2), exponent)
    x = op.Where(is_negative & ((x > 1) | (x < -1)), 0, x)
    result = constant(1, x.dtype)
    for _ in range((width - 1).bit_length()):
        result = op.Where(op.Equal(op.Mod(bits, 2), 1), result * x, result)
        x, bits = x * x, bits / 2
    return result
