"""Exponentials, logarithms and the error function, without cancellation near zero or overflow far from it.

An operand is guarded before it enters a branch that will not be selected, so that derivatives stay finite.
"""

import math
from collections.abc import Sequence

import numpy as np

from prism_passes.dialect.types import FLOAT64
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.idioms.element_types import as_float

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
