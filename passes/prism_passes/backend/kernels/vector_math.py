"""exp and log1p in plain arithmetic, which vectorises in float32 and float64 on any processor."""

import math
from collections.abc import Sequence

import numpy as np

from prism_passes.backend.codegen.expressions import F32, FLOAT_LAYOUTS, I32, Element, Expr
from prism_passes.backend.codegen.functions import polynomial

# ln 2 in two parts, the first short enough for its product with any exponent to be exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06


def _fma(a: Expr, b: Expr | float, c: Expr | float) -> Expr:
    return a.apply("math.fma", b, c)


def exp(x: Expr, scale: int = 0, *, is_at_most_zero: bool = False, is_coarse: bool = False) -> Expr:
    """exp(x) * 2^scale, as 2^n * exp(r).

    Results below the smallest normal number are 0, those within a factor of 1.5 of the largest inf. One that
    `is_coarse` is within 1e-4, for a sum that ends in half precision.
    """
    integer, fraction_bits, bias = FLOAT_LAYOUTS[x.element]
    low, high = (-bias - scale) * math.log(2), (bias + 1 - scale) * math.log(2)
    x = (x < low).select(low, x)  # unlike a maximum, this keeps NaN and is one instruction
    x = x if is_at_most_zero else (x > high).select(high, x)
    # Adding this rounds to a whole number, and leaves n + bias in the low bits.
    rounder = 1.5 * 2**fraction_bits + bias + scale
    rounded = _fma(x, 1 / math.log(2), rounder)
    n = rounded - rounder
    # float32 is within 2e-9 of ln 2, so one part does.
    r = _fma(n, -math.log(2), x) if x.element == F32 else _fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x))
    two_to_the_n = (rounded.reinterpreted(integer) << fraction_bits).reinterpreted(x.element)
    # In pairs of terms, since the time goes to waiting for each step.
    coefficients, square = _exp_coefficients(x.element, is_coarse), r * r
    *pairs, total = (_fma(r, odd, even) for even, odd in zip(coefficients[::2], coefficients[1::2], strict=True))
    for pair in reversed(pairs):
        total = _fma(total, square, pair)
    return total * two_to_the_n


def _exp_coefficients(element: Element, is_coarse: bool) -> Sequence[float]:
    if element != F32:
        return [1 / math.factorial(power) for power in range(14)]
    # Interpolating at Chebyshev points does with degree 5 what Taylor's series needs 7 for.
    points = np.polynomial.chebyshev.chebpts1(4 if is_coarse else 6) * math.log(2) / 2
    return list(map(float, np.polynomial.polynomial.polyfit(points, np.exp(points), len(points) - 1)))


def log1p(x: Expr) -> Expr:
    """For x that is NaN, or finite and not negative: k ln 2 + 2 atanh(f / (2 + f)), where 1 + x = 2^k (1 + f)."""
    integer, fraction_bits, bias = FLOAT_LAYOUTS[x.element]
    k = (((x + 1) * math.sqrt(2)).reinterpreted(integer) >> fraction_bits) - bias
    scaled = (x + 1) * ((bias - k) << fraction_bits).reinterpreted(x.element)
    f = k.equals(0).select(x, scaled - 1)  # x itself has digits that 1 + x lost
    z = f / (f + 2)
    terms = 5 if x.element == F32 else 11
    atanh = z * polynomial(z * z, [1 / (2 * power + 1) for power in range(terms)], fused=True)
    return _fma(k.to(I32).to(x.element), math.log(2), atanh + atanh)
