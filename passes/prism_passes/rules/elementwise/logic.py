"""Logic, comparisons and selection."""

import math

import numpy as np

from prism_passes.dialect.types import BOOL, FLOAT32, FLOATS, INT32, INT64
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, arange, concat, op
from prism_passes.rules.idioms.axes import flat
from prism_passes.rules.idioms.element_types import common, is_integral
from prism_passes.rules.idioms.refusals import only_if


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
