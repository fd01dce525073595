"""Arithmetic that is a short formula of other arithmetic."""

import functools
import math
import operator

import numpy as np

from prism_passes.dialect import types
from prism_passes.errors import Refusal
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, assume, constant, op
from prism_passes.rules.idioms import common, is_integral, only_if, select

_LARGEST_UNROLLED_EXPONENT = 64


@decomposition("Gemm", widen=True)
def scaled_product_plus_bias(
    a: Tensor, b: Tensor, c: Tensor | None, *, alpha: float, beta: float, transA: int, transB: int, opset: int
) -> Tensor:
    if a.dtype not in types.FLOATS and (alpha % 1 or beta % 1):
        raise Refusal("the standard does not say how a fractional alpha or beta rounds for integers")
    product = op.MatMul(_transposed(a, opset) if transA else a, _transposed(b, opset) if transB else b)
    scaled = product if alpha == 1 else product * alpha
    return scaled if c is None or beta == 0 else scaled + (c if beta == 1 else c * beta)


def _transposed(x: Tensor, opset: int) -> Tensor:
    rank = 2 if opset < 29 else x.rank  # Gemm took only matrices until then
    return x if rank < 2 else x.transpose([*range(rank - 2), -1, -2])


@decomposition("Gemm", since=11)
def with_zero_bias(
    a: Tensor, b: Tensor, c: Tensor | None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    """Before opset 11, C is required."""
    only_if(c is None and a.type.rank == 2, "it has a C already, or is not a product of matrices")
    return op.Gemm(a, b, constant([0], a.dtype), alpha=alpha, transA=transA, transB=transB)


@decomposition("MatMul")
def sum_of_integer_products(a: Tensor, b: Tensor) -> Tensor:
    """Exact, where a product in floats would round. It holds all M x K x N products at once."""
    only_if(is_integral(a), "only a product of integers has a rule")
    if b.rank == 1:
        return (a * b).sum(-1, keepdims=False)
    return (a.unsqueeze(a.rank) * (b if a.rank == 1 else b.unsqueeze(b.rank - 2))).sum(-2, keepdims=False)


@decomposition("MatMul", widen=True)
def dot_product(a: Tensor, b: Tensor) -> Tensor:
    only_if(a.rank == b.rank == 1, "its operands are not both vectors")
    return (a * b).sum(0, keepdims=False)


@decomposition("MatMul")
def of_expanded_batches(a: Tensor, b: Tensor) -> Tensor:
    """For a target that does not broadcast a batch axis of size 1."""

    def expanded(x: Tensor, other: Tensor) -> Tensor:
        shared = range(-min(x.rank, other.rank), -2)
        axes = [axis for axis in shared if x.type.size(axis) == 1 != other.type.size(axis)]
        return x.expand([(other if axis in axes else x).shape[axis] for axis in range(-x.rank, 0)]) if axes else x

    left, right = expanded(a, b), expanded(b, a)
    only_if(left is not a or right is not b, "it broadcasts no batch axis")
    return op.MatMul(left, right)


@decomposition("Sum", widen=True)
def chain_of_additions(*terms: Tensor) -> Tensor:
    return functools.reduce(operator.add, terms)


@decomposition("Mean", widen=True)
def sum_over_count(*terms: Tensor) -> Tensor:
    return chain_of_additions(*terms) / len(terms)


@decomposition("Reciprocal")
def one_over(x: Tensor) -> Tensor:
    return 1 / x


@decomposition("CastLike", since=15)
def cast_to_known_type(x: Tensor, like: Tensor, *, saturate: int, round_mode: str) -> Tensor:
    return op.Cast(x, to=types.code_of(like.dtype), saturate=saturate, round_mode=round_mode)


@decomposition("Neg")
def times_minus_one(x: Tensor) -> Tensor:
    """Unlike 0 - x, this flips the sign of zero."""
    return common(x) * -1


@decomposition("Sub")
def plus_negated(a: Tensor, b: Tensor) -> Tensor:
    only_if(a.dtype != np.uint64, "no signed type holds its values")
    return common(a) + -common(b)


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


def mirrored(x: Tensor) -> Tensor:
    """Reverses the order of all values of a type, and is its own inverse. Neg fails the lowest integer."""
    if x.dtype == types.BOOL:
        return ~x
    return -x if not is_integral(x) else constant(~np.zeros((), x.dtype)) - x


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
    fraction, is_odd = x - below, op.Floor(below * 0.5) * 2 < below
    return op.Where((fraction > 0.5) | (is_odd & ~(fraction < 0.5)), op.Ceil(x), below)


@decomposition("Pow", widen=True)
def repeated_squaring(x: Tensor, exponent: Tensor) -> Tensor:
    """For a small constant exponent that is a multiple of one half."""
    is_one_number = exponent.constant is not None and exponent.type.shape in ((), (1,) * min(x.type.rank or 0, 1))
    only_if(is_one_number, "its exponent is not one constant")
    power = np.ravel(exponent.known("the exponent"))[0]
    only_if(0 < abs(power) <= _LARGEST_UNROLLED_EXPONENT and power % 0.5 == 0, "its exponent is not small and simple")
    if power < 0 or power % 1:
        only_if(not is_integral(x), "integers have no roots or reciprocals")
    factors = [op.Sqrt(x)] if power % 1 else []
    for bit in reversed(f"{int(abs(power)):b}"):
        factors += [x] * int(bit)
        x = x * x
    result: Tensor = functools.reduce(operator.mul, factors)
    return result if power > 0 else 1 / result


@decomposition("Pow", widen=True, error="one rounding of the logarithm of the result")
def exp_of_scaled_log(x: Tensor, exponent: Tensor) -> Tensor:
    """A negative base has a power only if the exponent is whole, and keeps its sign if that is odd."""
    only_if(not is_integral(x), "integers are not approximated")
    y = exponent.cast(x.dtype)
    magnitude = op.Where(op.Equal(y, 0) | op.Equal(op.Abs(x), 1), 1, op.Exp(y * op.Log(op.Abs(x))))
    sign = op.Where(op.Floor(y) < y, math.nan, op.Where(2 * op.Floor(y / 2) < y, constant(-1, x.dtype), 1))
    return op.Where(x < 0, sign, 1) * magnitude


@decomposition("Sqrt")
def power_of_one_half(x: Tensor) -> Tensor:
    return op.Where(x < 0, math.nan, op.Pow(x, constant(0.5, x.dtype)))


@decomposition("Pow", widen=True)
def in_one_float_type(x: Tensor, exponent: Tensor) -> Tensor:
    """Before opset 12, base and exponent are floats of one type."""
    if not is_integral(x):
        only_if(x.dtype != exponent.dtype, "its operands have one type already")
        return op.Pow(x, exponent.cast(x.dtype))
    if x.dtype.itemsize == 8:
        assume("integer powers stay below 2^53")
    return op.Pow(x.cast(types.FLOAT64), exponent.cast(types.FLOAT64))


@decomposition("Mod", widen=True)
def minus_whole_multiples(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    """For integers, whose Div rounds towards zero."""
    only_if(is_integral(a), "a - trunc(a / b) * b is not exact in floats")
    is_unsigned, a, b = a.dtype.kind == "u", common(a), common(b)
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
