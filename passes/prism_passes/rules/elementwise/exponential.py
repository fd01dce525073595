"""Exponentials, powers, logarithms and the error function, without cancellation near zero or overflow far from it.

An operand is guarded before it enters a branch that will not be selected, so that derivatives stay finite.
"""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import FLOAT64
from prism_passes.rewrite import Tensor, constant, decomposition, only_if, op
from prism_passes.rules.idioms import as_float, common, is_integral

_LOG_2 = math.log(2)


def _epsilon(x: Tensor) -> float:
    return float(np.finfo(x.dtype).eps)


def sign_and_magnitude(x: Tensor) -> tuple[Tensor, Tensor]:
    """Zero counts as positive, so that their product has a derivative of 1 there too."""
    sign = 1 - 2 * (x < 0).cast(x.dtype)
    return sign, sign * x


def identity_near_zero(x: Tensor, result: Tensor) -> Tensor:
    """For a function with a slope of 1 at 0. This keeps subnormal numbers and the sign of zero."""
    return op.Where(op.Abs(x) < _epsilon(x) / 2, x, result)


def log1p_of_finite(x: Tensor) -> Tensor:
    """For finite x above -1. The second term restores what rounding 1 + x lost."""
    rounded = 1 + x
    return op.Log(rounded) + (x - (rounded - 1)) / rounded


@decomposition("Log1p", widen=True)
def corrected_log(x: Tensor) -> Tensor:
    is_regular = (x > -1) & (x < math.inf)
    result = op.Where(is_regular, log1p_of_finite(op.Where(is_regular, x, 0)), op.Log(1 + x))
    return identity_near_zero(x, result)


@decomposition("Log", widen=True)
def whole_part_plus_series(x: Tensor) -> Tensor:
    """Square roots bring x near enough to 1 to guess the whole part. The series for the rest reaches full precision."""
    is_regular = (x > 0) & (x < math.inf)
    halvings, terms = (10, 16) if x.dtype == FLOAT64 else (7, 7)
    regular = root = op.Where(is_regular, x, 1)
    for _ in range(halvings):
        root = op.Sqrt(root)
    whole = op.Round(2**halvings * _log_series(root, 4))
    shrink = op.Exp(-0.5 * whole)
    edge = op.Abs(op.Sqrt(x))
    return op.Where(is_regular, whole + _log_series(regular * shrink * shrink, terms), edge - 1 / edge)


def _log_series(x: Tensor, terms: int) -> Tensor:
    ratio = (x - 1) / (x + 1)
    return ratio * polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(terms)])


@decomposition("Expm1", widen=True)
def by_half_tanh(x: Tensor) -> Tensor:
    """exp(x) - 1 is tanh(x / 2) (exp(x) + 1), which does not cancel."""
    grown = op.Exp(x)
    return identity_near_zero(x, op.Where(op.Abs(x) < 1, op.Tanh(0.5 * x) * (grown + 1), grown - 1))


@decomposition("Tanh", widen=True)
def continued_fraction_or_sigmoid(x: Tensor) -> Tensor:
    """Lambert's continued fraction near zero, where 2 sigmoid(2x) - 1 cancels."""
    is_small = op.Abs(x) < 1
    small = op.Where(is_small, x, 0)
    last = 19 if x.dtype == FLOAT64 else 11
    denominator = (last - 2) + small * small / last
    for odd in range(last - 4, 0, -2):
        denominator = odd + small * small / denominator
    return op.Where(is_small, small / denominator, 2 * op.Sigmoid(2 * x) - 1)


def _half_exp(x: Tensor) -> Tensor:
    """exp(x) / 2, also where exp(x) alone would overflow."""
    root = op.Exp(0.5 * x)
    return 0.5 * root * root


@decomposition("Cosh", widen=True)
def mean_of_exps(x: Tensor) -> Tensor:
    return _half_exp(x) + _half_exp(-x)


@decomposition("Sinh", widen=True)
def tanh_times_cosh(x: Tensor) -> Tensor:
    """The difference of two exponentials would cancel near zero."""
    return identity_near_zero(x, op.Tanh(x) * op.Cosh(x))


def _log_of_double_if_large(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whether x * x + 1 rounds to x * x, and log(2x), to which asinh and acosh then round."""
    is_large = x > 1 / math.sqrt(_epsilon(x))
    return is_large, op.Log(op.Where(is_large, x, 1)) + _LOG_2


@decomposition("Asinh", widen=True)
def log_of_sum_with_hypotenuse(x: Tensor) -> Tensor:
    sign, magnitude = sign_and_magnitude(x)
    is_large, for_large = _log_of_double_if_large(magnitude)
    a = op.Where(is_large, 0, magnitude)
    return sign * op.Where(is_large, for_large, log1p_of_finite(a + a * a / (1 + op.Sqrt(1 + a * a))))


@decomposition("Acosh", widen=True)
def log_of_sum_with_leg(x: Tensor) -> Tensor:
    is_large, for_large = _log_of_double_if_large(x)
    excess = op.Where(is_large, 1, x - 1)
    return op.Where(is_large, for_large, log1p_of_finite(excess + op.Sqrt(excess) * op.Sqrt(excess + 2)))


@decomposition("Atanh", widen=True)
def half_log_of_ratio(x: Tensor) -> Tensor:
    sign, magnitude = sign_and_magnitude(x)
    return sign * (0.5 * op.Log1p(2 * magnitude / (1 - magnitude)))


@decomposition("Erf", since=9, widen=True)
def from_gelu(x: Tensor) -> Tensor:
    """erf(x) is 2 Gelu(z) / z - 1 for z = x sqrt(2). That cancels near zero, where the series serves."""
    sign, magnitude = sign_and_magnitude(as_float(x))
    is_small = magnitude < 0.5
    z = math.sqrt(2) * op.Clip(magnitude, 0.5, 6)
    return sign * op.Where(is_small, _erf_series(op.Where(is_small, magnitude, 0)), 2 * op.Gelu(z) / z - 1)


def _erf_series(x: Tensor) -> Tensor:
    """Taylor's, with enough terms for the precision of the type up to 0.5."""
    terms = range(12 if x.dtype == FLOAT64 else 6)
    return x * polynomial(x * x, [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in terms])


@decomposition("Erf", since=9, widen=True, error="6e-7 absolute")
def polynomial_times_gaussian(x: Tensor) -> Tensor:
    """Formula 7.1.26 of Abramowitz and Stegun."""
    sign, magnitude = sign_and_magnitude(as_float(x))
    t = 1 / (1 + 0.3275911 * magnitude)
    tail = t * polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    return sign * (1 - tail * op.Exp(-(magnitude * magnitude)))


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """From the constant term up."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


@decomposition("Tan", widen=True)
def sine_over_cosine(x: Tensor) -> Tensor:
    return op.Sin(x) / op.Cos(x)


@decomposition("Asin", widen=True)
def atan_of_legs(x: Tensor) -> Tensor:
    """1 - x * x would cancel near 1."""
    return op.Atan(x / op.Sqrt((1 - x) * (1 + x)))


@decomposition("Acos", widen=True)
def twice_the_half_angle(x: Tensor) -> Tensor:
    """pi / 2 - asin(x) would cancel near 1."""
    return 2 * op.Atan(op.Sqrt((1 - x) / (1 + x)))


@decomposition("Atan", widen=True)
def series_of_quarter_angle(x: Tensor) -> Tensor:
    """Below pi / 16, a few terms of Taylor's series reach the precision of the type."""
    sign, magnitude = sign_and_magnitude(x)
    is_steep = magnitude > 1
    tangent = op.Where(is_steep, 1 / op.Where(is_steep, magnitude, 1), magnitude)
    for _ in range(2):
        tangent = tangent / (1 + op.Sqrt(1 + tangent * tangent))
    terms = range(11 if x.dtype == FLOAT64 else 5)
    angle = tangent * polynomial(tangent * tangent, [4 * (-1) ** n / (2 * n + 1) for n in terms])
    return sign * op.Where(is_steep, math.pi / 2 - angle, angle)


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
