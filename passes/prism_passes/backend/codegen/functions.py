"""Mathematical functions that IREE lacks, lacks in float64, or gets wrong."""

import functools
import itertools
import math
from collections.abc import Sequence

from prism_passes.backend.codegen.expressions import F32, F64, FLOAT_LAYOUTS, I32, I64, INDEX, Expr

LARGEST_FLOAT64_ANGLE = 2.0**64


def exp(x: Expr) -> Expr:
    """IREE's own gives no subnormal numbers in float32, so those are squares."""
    if x.element != F32:
        return x.apply("math.exp")
    is_tiny = x < -80
    root = is_tiny.select(x * 0.5, x).apply("math.exp")
    return root * is_tiny.select((x < -105).select(0, root), 1)


def log(x: Expr) -> Expr:
    """IREE's own takes a subnormal float32 for the smallest normal one."""
    if x.element != F32:
        return x.apply("math.log")
    is_tiny = x < 2.0**-126
    return (x * is_tiny.select(x.like(2.0**32), 1)).apply("math.log") - is_tiny.select(x.like(32 * math.log(2)), 0)


def sigmoid(x: Expr) -> Expr:
    small = exp(-abs(x))
    return (x < 0).select(small, 1) / (1 + small)


def tanh(x: Expr) -> Expr:
    if x.element != F64:
        # IREE's own is several units off near 1, and GELU's 1 + tanh(x) has nothing else left.
        series = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
        size = 1 - 2 / ((abs(x).minimum(10) * 2).apply("math.exp") + 1)
        return (abs(x) < 0.35).select(series, size.apply("math.copysign", x))
    # -expm1(y) / (2 + expm1(y)), with Kahan's expm1.
    y = (abs(x) * -2).maximum(-80)
    rounded = y.apply("math.exp")
    expm1 = rounded.equals(1).select(y, (rounded - 1) * y / rounded.apply("math.log"))
    return (expm1 / (expm1 + 2)).apply("math.copysign", x)


def erf(x: Expr) -> Expr:
    if x.element != F64:
        return x.apply("math.erf")
    # 2 / sqrt(pi) * x * exp(-x^2) * sum of (2 x^2)^n / (2n + 1)!!, whose terms are all positive. From 6 on, erf is 1.
    square, series = x * x, x.like(1)
    for n in range(120, 0, -1):
        series = series * square * (2 / (2 * n + 1)) + 1
    inside = x * (-square).apply("math.exp") * series * (2 / math.sqrt(math.pi))
    return (abs(x) >= 6).select(x.like(1).apply("math.copysign", x), inside)


def sin(x: Expr) -> Expr:
    if x.element == F64:
        return _sine_in_float64(x, 0)
    angle = _within_one_turn(x)  # IREE's own adds a turn to a negative one, and so loses all of a small one
    return abs(angle).apply("math.sin") * x.like(1).apply("math.copysign", angle)


def cos(x: Expr) -> Expr:
    return _sine_in_float64(x, 1) if x.element == F64 else _within_one_turn(x).apply("math.cos")


def _within_one_turn(x: Expr) -> Expr:
    """IREE reduces the angle in float32, which is off by 1e-4 at 2000 and by everything at 1e8.

    Here each 29-bit piece of 1 / (2 pi) has an exact product with x in float64, whose whole turns drop out exactly.
    """
    if F64 in x.code.lacks:
        return _within_one_turn_in_32_bits(x)
    wide = x.to(F64)
    turns = wide.like(0)
    for piece in _pieces_of_one_over_tau():
        turns = _fraction(turns + _fraction(wide * piece))
    return (abs(x) < math.pi).select(x, (turns * math.tau).to(x.element))


def _within_one_turn_in_32_bits(x: Expr) -> Expr:
    """The same with 12 bits of each, and a sum in fixed point, which wraps around at a whole turn."""
    upper, turns = (x.reinterpreted(I32) & -(2**12)).reinterpreted(F32), x.code.constant(0, I32)
    for piece, half in itertools.product(_pieces_of_one_over_tau(12, 14), (upper, x - upper)):
        product = half * piece if piece > 2**-64 else half * 2**-64 * (piece * 2**64)  # or the piece would underflow
        turns += (_fraction(product) * 2**31).apply("math.roundeven").to(I32) << 1
    return (abs(x) < math.pi).select(x, (abs(x) < math.inf).select(turns.to(F32) * (math.tau / 2**32), math.nan))


def _sine_in_float64(x: Expr, quarter_turns_ahead: int) -> Expr:
    """The same reduction, of each half of x's digits, keeping what the sum rounds off. Then Taylor's series."""
    upper = (x.reinterpreted(I64) & -(2**26)).reinterpreted(F64)
    turns = lost = x.like(0)
    for piece, half in itertools.product(_pieces_of_one_over_tau(26, 7), (upper, x - upper)):
        term = _fraction(half * piece)
        total = turns + term
        taken = total - turns
        turns, lost = _fraction(total), lost + ((turns - (total - taken)) + (term - taken))
    quarters = (turns * 4).apply("math.roundeven")
    angle = (abs(x) < 0.75).select(x, (turns - quarters * 0.25 + lost) * math.tau)
    sine, cosine = (
        polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + odd) for n in range(10)]) for odd in (1, 0)
    )
    quarters = quarters + quarter_turns_ahead
    value = _fraction(quarters * 0.5).equals(0).select(angle * sine, cosine)
    return ((quarters < 0) | (quarters > 1)).select(-value, value)


def polynomial(x: Expr, coefficients: Sequence[float], *, fused: bool = False) -> Expr:
    """The lowest power comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.apply("math.fma", x, coefficient) if fused else total * x + coefficient
    return total


def atan(x: Expr) -> Expr:
    """Taylor's series, for half an angle of at most pi / 4."""
    is_steep = abs(x) > 1
    slope = is_steep.select(1 / abs(x), abs(x))
    half = slope / (1 + (1 + slope * slope).apply("math.sqrt"))
    angle = half * polynomial(half * half, [2 * (-1) ** n / (2 * n + 1) for n in range(x.element.bits // 3)])
    return is_steep.select(math.pi / 2 - angle, angle).apply("math.copysign", x)


def _fraction(x: Expr) -> Expr:
    return x - x.apply("math.roundeven")


@functools.cache
def _pieces_of_one_over_tau(bits: int = 29, count: int = 6) -> list[float]:
    digits = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410 >> 192 - bits * count  # 2^192 / tau
    return [(digits >> bits * (count - place)) % 2**bits * 2.0 ** (-bits * place) for place in range(1, count + 1)]


def remainder(x: Expr, y: Expr) -> Expr:
    """C's fmod. Where IREE has no exact one, it is a long division of the significands, a few bits at a time."""
    if x.element != x.code.widest_float:
        return x % y
    word, digits, _ = FLOAT_LAYOUTS[x.element]
    step = word.bits - digits - 2  # as far as a significand can be shifted and stay positive

    def parts(value: Expr) -> tuple[Expr, Expr]:
        bits = abs(value).reinterpreted(word)
        exponent = (bits >> digits).maximum(1)  # a subnormal number has the lowest, and no leading 1
        return bits - ((exponent - 1) << digits), exponent

    (dividend, high), (divisor, low) = parts(x), parts(y)
    divisor = divisor.maximum(1)

    def divide(done: Expr, rest: Expr) -> list[Expr]:
        return [(rest << (high - low - done.to(word)).minimum(step)) % divisor]

    (rest,) = x.code.loop((0, (high - low).to(INDEX), step), [dividend % divisor], divide)
    size = rest.to(x.element) * 2.0**-digits * (low << digits).reinterpreted(x.element)
    is_defined = (abs(x) < math.inf) & (abs(y) > 0)
    return is_defined.select((abs(x) < abs(y)).select(x, size.apply("math.copysign", x)), math.nan)


def fixed_power(x: Expr, exponent: int) -> Expr:
    if exponent < 2:
        return x if exponent else x.like(1)
    root = fixed_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def integer_power(x: Expr, exponent: Expr) -> Expr:
    """Rounded towards zero. Where the result is beyond the type, the standard leaves it open."""
    if exponent.element.is_float:
        real = real_power(x.to(F64), exponent)
        nearest = real.apply("math.roundeven")
        real = (abs(real - nearest) <= abs(real) * 1e-14).select(nearest, real)
        is_whole = exponent.apply("math.floor").equals(exponent) & (abs(exponent) < 64)
        return is_whole.select(integer_power(x, exponent.to(I64)), real.to(x.element))
    # Past 63, only the powers of 0, 1 and -1 are in range, and they depend on the parity alone.
    steps = (abs(exponent) < 64).select(abs(exponent), (exponent & 1) + 62)
    result, square = x.like(1), x
    for bit in range(6):
        result, square = (steps & 2**bit).differs(0).select(result * square, result), square * square
    return ((exponent < 0) & abs(x).differs(1)).select(0, result)


def real_power(x: Expr, exponent: Expr) -> Expr:
    """In float64 if possible: exp magnifies the error of log. IREE's powf is NaN for a negative base and for 0^0."""
    is_odd = None if exponent.element.is_float else (exponent.to(I64) & 1).equals(1)
    result = x.element
    x, y = x.to(x.code.widest_float), exponent.to(x.code.widest_float)
    is_whole = y.apply("math.floor").equals(y)
    is_odd = is_whole & (y * 0.5).apply("math.floor").differs(y * 0.5) if is_odd is None else is_odd
    magnitude = abs(x).equals(1).select(x.like(1), exp(y * log(abs(x))))
    signed = is_odd.select(magnitude.apply("math.copysign", x), magnitude)
    is_complex = (x < 0) & (x > -math.inf) & ~is_whole
    return y.equals(0).select(1, is_complex.select(math.nan, signed)).to(result)
