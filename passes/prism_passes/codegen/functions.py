"""Mathematical functions that IREE lacks, lacks in float64, or gets wrong."""

import functools
import math

import sympy

from prism_passes.codegen.scalars import F64, I64, Scalar
from prism_passes.errors import Refusal


def sigmoid(x: Scalar) -> Scalar:
    small = (-abs(x)).apply("math.exp")
    return (x < 0).select(small, 1) / (1 + small)


def tanh(x: Scalar) -> Scalar:
    if x.element != F64:
        return x.apply("math.tanh")
    # -expm1(y) / (2 + expm1(y)), with Kahan's expm1.
    y = (abs(x) * -2).maximum(-80)
    rounded = y.apply("math.exp")
    expm1 = rounded.equals(1).select(y, (rounded - 1) * y / rounded.apply("math.log"))
    return (expm1 / (expm1 + 2)).apply("math.copysign", x)


def erf(x: Scalar) -> Scalar:
    if x.element != F64:
        return x.apply("math.erf")
    # 2 / sqrt(pi) * x * exp(-x^2) * sum of (2 x^2)^n / (2n + 1)!!, whose terms are all positive. From 6 on, erf is 1.
    square, series = x * x, x.like(1)
    for n in range(120, 0, -1):
        series = series * square * (2 / (2 * n + 1)) + 1
    inside = x * (-square).apply("math.exp") * series * (2 / math.sqrt(math.pi))
    return (abs(x) >= 6).select(x.like(1).apply("math.copysign", x), inside)


def sin(x: Scalar) -> Scalar:
    return _within_one_turn(x).apply("math.sin")


def cos(x: Scalar) -> Scalar:
    return _within_one_turn(x).apply("math.cos")


def _within_one_turn(x: Scalar) -> Scalar:
    """IREE reduces the angle in float32, which is off by 1e-4 at 2000 and by everything at 1e8.

    Here each 29-bit piece of 1 / (2 pi) has an exact product with x in float64, whose whole turns drop out exactly.
    """
    if x.element == F64:
        raise Refusal("IREE has no sine or cosine in float64; cast the input to float32")
    wide = x.to(F64)
    turns = wide.like(0)
    for piece in _pieces_of_one_over_tau():
        turns = _fraction(turns + _fraction(wide * piece))
    return (abs(x) < math.pi).select(x, (turns * math.tau).to(x.element))


def _fraction(x: Scalar) -> Scalar:
    return x - x.apply("math.roundeven")


@functools.cache
def _pieces_of_one_over_tau(bits: int = 29, count: int = 6) -> list[float]:
    digits = int(sympy.N(2 ** (bits * count) / (2 * sympy.pi), 80))
    return [(digits >> bits * (count - place)) % 2**bits * 2.0 ** (-bits * place) for place in range(1, count + 1)]


def fixed_power(x: Scalar, exponent: int) -> Scalar:
    if exponent < 2:
        return x if exponent else x.like(1)
    root = fixed_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def real_power(x: Scalar, exponent: Scalar) -> Scalar:
    """In float64, because exp magnifies the error of log. IREE's own powf is NaN for a negative base and for 0^0."""
    is_odd = None if exponent.element.is_float else (exponent.to(I64) & 1).equals(1)
    result = x.element
    x, y = x.to(F64), exponent.to(F64)
    is_whole = y.apply("math.floor").equals(y)
    is_odd = is_whole & (y * 0.5).apply("math.floor").differs(y * 0.5) if is_odd is None else is_odd
    magnitude = abs(x).equals(1).select(x.like(1), (y * abs(x).apply("math.log")).apply("math.exp"))
    signed = is_odd.select(magnitude.apply("math.copysign", x), magnitude)
    is_complex = (x < 0) & (x > -math.inf) & ~is_whole
    return y.equals(0).select(1, is_complex.select(math.nan, signed)).to(result)
