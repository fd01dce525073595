"""Sizes and other host integers, as sympy expressions of the inputs' sizes.

Equal expressions prove equal sizes, which lets a broadcast be an indexing map and a reshape be free. A condition is an
integer too, 0 or 1. The functions here are opaque to sympy, whose own Min and Piecewise are far too slow.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import sympy

from prism_passes.codegen.scalars import Scalar

Dim: TypeAlias = Any
"""An int, or a sympy expression."""

MOST_ELEMENTS = 2**48
"""Of one tensor. No machine has the memory, and sums of such sizes in bytes stay far from overflowing."""
_BEYOND_ANY_SIZE = 2**62
_LARGEST_PLAIN_FACTOR = 2**20


def size_symbol(name: str) -> Dim:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def data_symbol(name: str) -> Dim:
    return sympy.Symbol(name, integer=True)


def plain(dim: Dim) -> Dim:
    return dim if isinstance(dim, sympy.Expr) and not dim.is_Integer else int(dim)


def is_static(dim: Dim) -> bool:
    return isinstance(plain(dim), int)


def are_static(dims: Iterable[Dim]) -> bool:
    return all(map(is_static, dims))


def symbols_in(dim: Dim) -> set[Dim]:
    return set() if is_static(dim) else set(dim.free_symbols)


def product(dims: Iterable[Dim]) -> Dim:
    return plain(math.prod(dims))


def same(a: Dim, b: Dim) -> bool:
    """Whether the two are provably equal."""
    return bool(a == b or (not is_static(a) and not is_static(b) and sympy.expand(a - b) == 0))


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_nonnegative(dim: Dim) -> bool:
    return bool(dim >= 0 if is_static(dim) else dim.is_nonnegative)


@functools.cache
def _opaque(name: str, nonnegative: bool) -> Any:
    return sympy.Function(name, integer=True, **({"nonnegative": True} if nonnegative else {}))


def _name(dim: Dim) -> str:
    return "" if is_static(dim) else str(dim.func.__name__)


def less(a: Dim, b: Dim) -> Dim:
    if is_nonnegative(b - a - 1):
        return 1
    if is_nonnegative(a - b):
        return 0
    # Exporters write "to the end" as INT64_MAX.
    for huge, other, answer in (b, a, 1), (a, b, 0):
        if is_static(huge) and abs(huge) >= _BEYOND_ANY_SIZE and _is_moderate(other):
            return answer if huge > 0 else 1 - answer
    return _opaque("less", True)(a, b)


def equal(a: Dim, b: Dim) -> Dim:
    if same(a, b):
        return 1
    if less(a, b) == 1 or less(b, a) == 1:
        return 0
    return _opaque("equal", True)(*sympy.ordered(map(sympy.sympify, (a, b))))


def at_most(a: Dim, b: Dim) -> Dim:
    return 1 - less(b, a)


def differs(a: Dim, b: Dim) -> Dim:
    return 1 - equal(a, b)


def is_index(index: Dim, size: Dim) -> Dim:
    """Whether it lies on an axis of this size, counted from either end."""
    return at_most(-size, index) * less(index, size)


def from_the_front(index: Dim, size: Dim) -> Dim:
    return select(less(index, 0), index + size, index)


def fits_int32(number: Dim) -> Dim:
    return is_index(number, 2**31)


def has_room(shape: Sequence[Dim]) -> Dim:
    """Whether the sizes that are not 0 have a product of at most `MOST_ELEMENTS`, with nothing wrapping around."""
    room = MOST_ELEMENTS // product(max(int(size), 1) for size in shape if is_static(size))
    dynamic = [size for size in shape if not is_static(size)]
    return _opaque("within", True)(room, *sympy.ordered(dynamic)) if room and dynamic else int(room > 0)


def either(a: Dim, b: Dim) -> Dim:
    return select(a, 1, b) if not is_static(b) or b == 0 else 1


def select(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    if is_static(condition) or same(if_true, if_false):
        return plain(if_false if condition == 0 else if_true)
    return _opaque("select", is_nonnegative(if_true) and is_nonnegative(if_false))(condition, if_true, if_false)


def _in_order(a: Dim, b: Dim) -> tuple[Dim, Dim] | None:
    """The smaller and the larger, if that is provable."""
    if at_most(a, b) == 1:
        return plain(a), plain(b)
    return (plain(b), plain(a)) if at_most(b, a) == 1 else None


def minimum(a: Dim, b: Dim) -> Dim:
    if in_order := _in_order(a, b):
        return in_order[0]
    return _opaque("minimum", is_nonnegative(a) and is_nonnegative(b))(a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    if in_order := _in_order(a, b):
        return in_order[1]
    return _opaque("maximum", is_nonnegative(a) or is_nonnegative(b))(a, b)


def quotient(a: Dim, b: Dim) -> Dim:
    """Rounded towards zero. Division by zero gives some number rather than a crash, so check for it separately."""
    if b == 0:
        return 0
    if is_static(a) and is_static(b):
        return abs(int(a)) // abs(int(b)) * (1 if (a < 0) == (b < 0) else -1)
    for simplify in sympy.sympify, sympy.cancel:  # the second is slow
        exact = simplify(sympy.sympify(a) / b)
        if exact.as_numer_denom()[1] == 1:
            return plain(exact)
    return _opaque("quotient", is_nonnegative(a) and is_nonnegative(b))(a, b)


def steps_within(distance: Dim, step: Dim) -> Dim:
    """`len(range(0, distance, step))`"""
    backwards = less(step, 0)
    distance, step = select(backwards, -distance, distance), select(backwards, -step, step)
    if step == 1:
        return maximum(distance, 0)
    return maximum(select(less(0, distance), quotient(distance - 1, step) + 1, 0), 0)


def range_length(start: Dim, stop: Dim, step: Dim) -> Dim:
    """Of any int64, which may be further apart than int64 can say. A length of 2^63 or more comes out negative."""
    if are_static((start, stop, step)) or all(map(_is_moderate, (start, stop, step))):
        return steps_within(stop - start, step)
    return _opaque("range_length", True)(start, stop, step)


def _is_moderate(dim: Dim) -> bool:
    """Whether it follows from sizes alone, and stays far inside int64."""
    if is_static(dim):
        return bool(abs(dim) <= MOST_ELEMENTS)
    return all(symbol.is_nonnegative for symbol in symbols_in(dim)) and not _may_overflow(dim)


def _may_overflow(dim: Dim) -> bool:
    has_high_power = any(power.exp > 2 for power in dim.atoms(sympy.Pow))
    return has_high_power or any(abs(number) > _LARGEST_PLAIN_FACTOR for number in dim.atoms(sympy.Integer))


def as_int64(dim: Dim) -> Dim:
    """What may wrap around, as a hash does, is hidden from sympy, whose integers do not."""
    if is_static(dim):
        return (int(dim) + 2**63) % 2**64 - 2**63
    return _opaque("wrapped", False)(dim) if _name(dim) in ("Add", "Mul", "Pow") and _may_overflow(dim) else dim


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two sizes broadcast to, given that they do."""
    if same(a, b) or b == 1 or (is_static(a) and a != 1):
        return a
    if is_static(b) or a == 1:
        return b
    members = {member for dim in (a, b) for member in (dim.args if _name(dim) == "broadcast" else [dim])}
    return _opaque("broadcast", True)(*sympy.ordered(members))


def evaluate(dim: Dim, scalar_of: Callable[[Dim], Scalar]) -> Scalar:
    """Emit the outermost operation of an expression, given a way to get its operands as `index` values."""
    operands = [scalar_of(dim.base)] * int(dim.exp) if dim.is_Pow else [scalar_of(operand) for operand in dim.args]
    a, b = (operands * 2)[:2]
    match _name(dim):
        case "wrapped":  # IREE too would cancel a factor
            return a.code.value(f"util.optimization_barrier {a.name} : index", a.element)
        case "Add":
            return functools.reduce(operator.add, operands)
        case "Mul" | "Pow":
            return functools.reduce(operator.mul, operands)
        case "less":
            return (a < b).select(a.like(1), 0)
        case "equal":
            return a.equals(b).select(a.like(1), 0)
        case "select":
            return a.differs(0).select(b, operands[2])
        case "minimum":
            return a.minimum(b)
        case "maximum":
            return a.maximum(b)
        case "quotient":
            return a.safe_quotient(b)
        case "range_length":
            step, unsigned = operands[2], replace(a.element, is_signed=False)
            low, high = (step < 0).select(b, a), (step < 0).select(a, b)
            steps = (high - low - 1).to(unsigned) / abs(step).to(unsigned).maximum(1) + 1
            return (low < high).select(steps.to(a.element), 0)
        case "within":
            for size in operands[1:]:
                a = (size < 0).select(0, a / size.maximum(1))
            return a.minimum(1)
        case "broadcast":
            return functools.reduce(lambda size, other: size.equals(1).select(other, size), operands)
    raise AssertionError(f"no operation computes {dim}")
