"""Logic, comparisons, selection, and bit operators."""

import math

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import BOOL, FLOAT32, FLOATS, INT32, INT64
from prism_passes.rewrite import Tensor, arange, concat, constant, decomposition, only_if, op, require
from prism_passes.rules.idioms import common, flat, is_integral, mirrored, select


@decomposition("Not")
def equal_to_false(x: Tensor) -> Tensor:
    return op.Equal(x, False)


@decomposition("Not")
def one_minus(x: Tensor) -> Tensor:
    return 1 - x.cast(INT32)


@decomposition("And")
def product_of_flags(a: Tensor, b: Tensor) -> Tensor:
    return a.cast(INT32) * b.cast(INT32)


@decomposition("Or")
def not_both_false(a: Tensor, b: Tensor) -> Tensor:
    return ~(~a & ~b)


@decomposition("Xor")
def not_equal(a: Tensor, b: Tensor) -> Tensor:
    return ~op.Equal(a, b)


@decomposition("Greater")
def swapped_less(a: Tensor, b: Tensor) -> Tensor:
    return b < a


@decomposition("Less")
def swapped_greater(a: Tensor, b: Tensor) -> Tensor:
    return b > a


@decomposition("Less", widen=True)
def positive_difference(a: Tensor, b: Tensor) -> Tensor:
    """For targets without comparisons: a cast to bool tells zero from the rest."""
    if is_integral(a):
        return op.Max(common(a), common(b)) - common(a)
    excess = op.Relu(b - a)
    return excess.cast(BOOL) & ~op.IsNaN(excess)


@decomposition("LessOrEqual")
def less_or_equal(a: Tensor, b: Tensor) -> Tensor:
    """Only integers can do without Equal: NaN is neither less, equal nor greater."""
    return ~(b < a) if is_integral(a) else (a < b) | op.Equal(a, b)


@decomposition("GreaterOrEqual")
def swapped_less_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return b <= a


@decomposition("Equal", widen=True)
def neither_less_nor_greater(a: Tensor, b: Tensor) -> Tensor:
    only_if(a.dtype in FLOATS, "only floats are compared by their order")
    return ~((a < b) | (b < a) | op.IsNaN(a) | op.IsNaN(b))


@decomposition("Equal", widen=True)
def no_difference(a: Tensor, b: Tensor) -> Tensor:
    """For targets without comparisons."""
    is_finite = a.dtype in FLOATS and any(x.constant is not None and np.isfinite(x.constant).all() for x in (a, b))
    only_if(is_integral(a) or is_finite, "equal infinities, and strings, have no difference")
    return ~(common(a) - common(b)).cast(BOOL)


def _comparable(x: Tensor) -> Tensor:
    return x if x.dtype in FLOATS else x.cast(FLOAT32)


@decomposition("IsNaN", widen=True)
def unequal_to_itself(x: Tensor) -> Tensor:
    return ~op.Equal(_comparable(x), _comparable(x))


@decomposition("IsNaN", widen=True)
def outside_the_order(x: Tensor) -> Tensor:
    return ~(_comparable(x) < 1) & ~(_comparable(x) > 0)


@decomposition("IsNaN", widen=True)
def surviving_zero(x: Tensor) -> Tensor:
    """For targets without comparisons. Tanh makes everything else finite."""
    return op.Tanh(_comparable(x)) * 0


@decomposition("IsInf", widen=True)
def beyond_the_largest(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    x = _comparable(x)
    largest = float(np.finfo(x.dtype).max)
    if detect_negative and detect_positive:
        return op.Abs(x) > largest
    if detect_negative:
        return x < -largest
    return x > (largest if detect_positive else math.inf)


@decomposition("Where")
def either_branch(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Bools by logic and integers by arithmetic, which have no NaN to leak from the other branch."""
    only_if(is_integral(a), "only integers and bools can be selected by arithmetic")
    if a.dtype == BOOL:
        return (condition & a) | (~condition & b)
    flag = condition.cast(common(a).dtype)
    return flag * common(a) + (1 - flag) * common(b)


@decomposition("Where")
def gathered_from_both(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Selects between the positions of the elements, which are integers."""
    only_if(not is_integral(a), "integers and bools are selected by arithmetic")
    in_a, in_b = (arange(op.Size(x)).reshape_like(x) for x in (a, b))
    return op.Gather(concat([flat(a), flat(b)], 0), either_branch(condition, in_a, in_b + op.Size(a)).cast(INT64))


_WORD = 2**32


@decomposition("BitwiseNot")
def all_ones_minus(x: Tensor) -> Tensor:
    return mirrored(common(x))


@decomposition("BitwiseOr")
def plus_missing_bits(a: Tensor, b: Tensor) -> Tensor:
    a, b = common(a), common(b)
    return a + (b - op.BitwiseAnd(a, b))


@decomposition("BitwiseXor")
def bits_of_only_one(a: Tensor, b: Tensor) -> Tensor:
    a, b = common(a), common(b)
    return (a - op.BitwiseAnd(a, b)) + (b - op.BitwiseAnd(a, b))


@decomposition("BitwiseAnd")
def remainder_for_low_bits(a: Tensor, b: Tensor) -> Tensor:
    only_if(b.type.rank == 0 and b.constant is not None, "its mask is not one constant")
    modulus = b.known("its mask") + 1
    only_if(modulus.bit_count() == 1 and 0 < modulus <= _WORD, "its mask is not a run of the lowest bits")
    return op.Mod(a.cast(INT64), modulus)


@decomposition("BitwiseAnd")
def sum_of_common_bits(a: Tensor, b: Tensor) -> Tensor:
    """32 bits at a time, since some runtimes sum integers in float64."""
    width = 8 * a.dtype.itemsize
    weights = 2 ** np.arange(min(width, 32))

    def common_bits(a: Tensor, b: Tensor) -> Tensor:
        first, second = (op.Mod(op.Mod(x, _WORD).unsqueeze(x.rank) / weights, 2) for x in (a, b))
        return (first * second * weights).sum(-1, keepdims=False)

    a, b = a.cast(INT64), b.cast(INT64)
    if width <= 32:
        return common_bits(a, b)
    high = common_bits(*((x - op.Mod(x, _WORD)) / _WORD for x in (a, b)))
    return high.cast(INT32).cast(INT64) * _WORD + common_bits(a, b)


@decomposition("BitShift")
def by_power_of_two(x: Tensor, places: Tensor, *, direction: str) -> Tensor:
    """A shift by less than 0, or by all the bits, leaves only the sign."""
    require(direction in ("LEFT", "RIGHT"), f"'{direction}' is not a direction")
    width, is_signed = 8 * x.dtype.itemsize, x.dtype.kind == "i"
    usable = width - 1 if is_signed and direction == "RIGHT" else width
    x = x if x.dtype == np.uint64 else x.cast(INT64)
    places = places.cast(INT64)
    is_usable = (places > -1) & (places < usable)
    powers = constant((1 << np.arange(usable, dtype=np.uint64)).astype(x.dtype))
    power = op.Gather(powers, op.Where(is_usable, places, 0))
    if direction == "LEFT":
        return select(is_usable, x * power, 0)
    if not is_signed:
        return select(is_usable, x / power, 0)
    return select(is_usable, (x - op.Mod(x, power)) / power, op.Where(x < 0, -1, 0))


@decomposition("CastLike", since=15)
def cast_to_known_type(x: Tensor, like: Tensor, *, saturate: int, round_mode: str) -> Tensor:
    return op.Cast(x, to=types.code_of(like.dtype), saturate=saturate, round_mode=round_mode)


@decomposition("Cast")
def through_signed_of_same_width(x: Tensor, *, to: int, saturate: int, round_mode: str) -> Tensor:
    """Both casts keep the low bits."""
    unsigned = types.dtype_of(to)
    signed = np.dtype(f"i{unsigned.itemsize}")
    only_if(unsigned.kind == "u" and x.dtype.kind in "bi" and x.dtype != signed, "it makes no integer unsigned")
    return x.cast(signed).cast(unsigned)


@decomposition("Cast")
def flags_through_float(x: Tensor, *, to: int, saturate: int, round_mode: str) -> Tensor:
    only_if(x.dtype == types.BOOL and types.dtype_of(to).kind in "iu", "it makes no integers of booleans")
    return x.cast(types.FLOAT32).cast(types.dtype_of(to))


@decomposition("Cast")
def to_its_own_type(x: Tensor, *, to: int, saturate: int, round_mode: str) -> Tensor:
    only_if(x.dtype == types.dtype_of(to), "it changes the type")
    return x


@decomposition("Cast")
def unequal_to_zero(x: Tensor, *, to: int, saturate: int, round_mode: str) -> Tensor:
    only_if(types.dtype_of(to) == types.BOOL and x.dtype.kind in "iuf", "it makes no booleans of numbers")
    return ~op.Equal(x, 0)


@decomposition("Cast")
def through_int32(x: Tensor, *, to: int, saturate: int, round_mode: str) -> Tensor:
    is_held = x.dtype.kind in "biu" and x.dtype.itemsize < 4
    only_if(is_held and types.dtype_of(to) not in (INT32, types.BOOL), "int32 is no step on its way")
    return x.cast(INT32).cast(types.dtype_of(to))


@decomposition("Cast")
def dequantized_with_scale_one(x: Tensor, *, to: int, saturate: int, round_mode: str) -> Tensor:
    """For targets on which DequantizeLinear is the only reader of int8."""
    only_if(x.dtype == np.int8 and types.dtype_of(to) in (*types.FLOATS, INT32), "it does not widen int8")
    return op.DequantizeLinear(x, constant(1, FLOAT32))
