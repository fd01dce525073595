"""Arithmetic that is a short formula of other arithmetic."""

import functools
import operator

import numpy as np

from prism_passes.dialect import types
from prism_passes.rewrite import Tensor, decomposition, only_if, op
from prism_passes.rules.idioms import common, is_integral, mirrored, select


@decomposition("Sum", widen=True)
def chain_of_additions(*terms: Tensor) -> Tensor:
    return functools.reduce(operator.add, terms)


@decomposition("Mean", widen=True)
def sum_over_count(*terms: Tensor) -> Tensor:
    return chain_of_additions(*terms) / len(terms)


@decomposition("Reciprocal")
def one_over(x: Tensor) -> Tensor:
    return 1 / x


@decomposition("Neg")
def times_minus_one(x: Tensor) -> Tensor:
    """Unlike 0 - x, this flips the sign of zero."""
    return common(x) * -1


@decomposition("Sub")
def plus_negated(a: Tensor, b: Tensor) -> Tensor:
    only_if(a.dtype != np.uint64, "no signed type holds its values")
    return common(a) + -common(b)


@decomposition("Div")
def estimated_in_floats(a: Tensor, b: Tensor) -> Tensor:
    """For integers. Each estimate of what is left falls a little short, and gains 19 bits; the last may overshoot."""
    only_if(is_integral(a) and a.dtype != np.uint64, "only integers that a signed type holds are estimated")
    rounds = 4 if a.dtype.itemsize == 8 else 2
    a, b = common(a), common(b)

    def estimate(quotient: Tensor | int, factor: float) -> Tensor:
        return ((a - quotient * b).cast(types.FLOAT32) / b.cast(types.FLOAT32) * factor).cast(a.dtype)

    quotient = estimate(0, 1 - 2**-20)
    for _ in range(rounds - 1):
        quotient += estimate(quotient, 1 - 2**-20)
    last = estimate(quotient, 1 + 2**-20)
    rest = (a - (quotient + last) * b).cast(types.FLOAT32)
    fits = op.Clip(rest * a.cast(types.FLOAT32) + 1, 0, 1)  # unless the rest has changed its sign
    return quotient + last * fits.cast(a.dtype)


@decomposition("Abs")
def negated_unless_positive(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "u" else op.Where(common(x) > 0, common(x), 0 - common(x))


@decomposition("Abs")
def sum_of_both_parts(x: Tensor) -> Tensor:
    only_if(not is_integral(x), "only floats are split into their positive and negative parts")
    return op.Relu(x) + op.Relu(-x)


@decomposition("Sign")
def by_comparisons(x: Tensor) -> Tensor:
    """Zero and NaN stay as they are."""
    if x.dtype.kind == "u":
        return x.cast(types.BOOL)
    return op.Where(common(x) > 0, 1, op.Where(common(x) < 0, -1, common(x)))


def _chosen(a: Tensor, b: Tensor, *, takes_b: Tensor) -> Tensor:
    return select(takes_b if is_integral(a) else takes_b | op.IsNaN(b), b, a)


@decomposition("Max")
def larger_of_each_pair(*terms: Tensor) -> Tensor:
    return functools.reduce(lambda a, b: _chosen(a, b, takes_b=a < b), map(common, terms))


@decomposition("Min")
def smaller_of_each_pair(*terms: Tensor) -> Tensor:
    return functools.reduce(lambda a, b: _chosen(a, b, takes_b=b < a), map(common, terms))


@decomposition("Min")
def mirrored_max(*terms: Tensor) -> Tensor:
    return mirrored(op.Max(*(mirrored(common(term)) for term in terms)))


@decomposition("Max")
def mirrored_min(*terms: Tensor) -> Tensor:
    return mirrored(op.Min(*(mirrored(common(term)) for term in terms)))


@decomposition("Clip")
def max_then_min(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    raised = common(x) if low is None else op.Max(common(x), common(low))
    return raised if high is None else op.Min(raised, common(high))


@decomposition("Ceil", widen=True)
def mirrored_floor(x: Tensor) -> Tensor:
    return -op.Floor(-x)


@decomposition("Floor", widen=True)
def mirrored_ceil(x: Tensor) -> Tensor:
    return -op.Ceil(-x)


@decomposition("Round", widen=True)
def half_to_even(x: Tensor) -> Tensor:
    """Floor(x + 0.5) would round twice."""
    below = op.Floor(x)
    fraction = x - below
    is_odd = op.Floor(below * 0.5) * 2 < below
    return op.Where((fraction > 0.5) | (is_odd & ~(fraction < 0.5)), op.Ceil(x), below)


@decomposition("Mod", widen=True)
def minus_whole_multiples(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    """For integers, whose Div rounds towards zero."""
    only_if(is_integral(a), "a - trunc(a / b) * b is not exact in floats")
    is_unsigned = a.dtype.kind == "u"
    a = common(a)
    b = common(b)
    if not is_unsigned:  # the lowest integer over -1 overflows
        b = op.Where(op.Equal(b, -1), 1, b)
    remainder = a - a / b * b
    return remainder if fmod or is_unsigned else _with_sign_of_divisor(remainder, b)


def _with_sign_of_divisor(remainder: Tensor, b: Tensor) -> Tensor:
    return op.Where(((remainder < 0) & (b > 0)) | ((remainder > 0) & (b < 0)), remainder + b, remainder)


@decomposition("Mod", widen=True)
def from_truncated_remainder(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    """Before opset 28, floats have only fmod=1."""
    only_if(not fmod and not is_integral(a), "it is a remainder that every opset has")
    remainder = op.Mod(a, b, fmod=1)
    return op.Where(op.Equal(remainder, 0), 0 * op.Sign(b), _with_sign_of_divisor(remainder, b))


@decomposition("Mod", widen=True, error="one rounding of the dividend, modulo the divisor")
def minus_rounded_multiples(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    only_if(fmod and not is_integral(a), "only the truncated remainder of floats is approximated")
    multiples = op.Floor(op.Abs(a / b))
    return op.Where(op.Abs(a) < op.Abs(b), a, a - op.Sign(a) * multiples * op.Abs(b))
