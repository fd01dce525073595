"""Sizes and other small integers, as expressions of the inputs' sizes.

Equal expressions prove equal sizes, which lets a broadcast be an indexing map and a reshape be free. A condition is an
integer too, 0 or 1.
"""

import functools
import math
from collections.abc import Iterable, Sequence

from prism_passes.analysis.polynomials import Dim as Dim
from prism_passes.analysis.polynomials import Polynomial, atom, exact_quotient, is_nonnegative, may_overflow, plain

MOST_ELEMENTS = 2**48
"""Of one tensor. No machine has the memory, and sums of such sizes in bytes stay far from overflowing."""
_BEYOND_ANY_SIZE = 2**62
_remembered = functools.lru_cache(2**14, typed=True)
"""Layers that repeat ask the same questions."""


def is_static(dim: Dim) -> bool:
    return not isinstance(dim, Polynomial)


def are_static(dims: Iterable[Dim]) -> bool:
    return all(map(is_static, dims))


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(map(plain, dims))


@_remembered
def less(a: Dim, b: Dim) -> Dim:
    if is_nonnegative(b - a - 1):
        return 1
    if is_nonnegative(a - b):
        return 0
    # Exporters write "to the end" as INT64_MAX.
    for huge, other, answer in (b, a, 1), (a, b, 0):
        if is_static(huge) and abs(huge) >= _BEYOND_ANY_SIZE and _is_moderate(other):
            return answer if huge > 0 else 1 - answer
    return atom("less", a, b)


@_remembered
def equal(a: Dim, b: Dim) -> Dim:
    if a == b:
        return 1
    if less(a, b) == 1 or less(b, a) == 1:
        return 0
    return atom("equal", *sorted((a, b), key=hash))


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
    return atom("within", room, *sorted(dynamic, key=hash)) if room and dynamic else int(room > 0)


def either(a: Dim, b: Dim) -> Dim:
    return select(a, 1, b) if not is_static(b) or b == 0 else 1


def select(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    if is_static(condition) or if_true == if_false:
        return plain(if_false if condition == 0 else if_true)
    if {*_arguments(condition, "equal")} == {if_true, if_false}:  # as where a gradient asks whether an axis broadcast
        return plain(if_false)
    return atom(
        "select", condition, if_true, if_false, is_nonnegative=is_nonnegative(if_true) and is_nonnegative(if_false)
    )


def _in_order(a: Dim, b: Dim) -> tuple[Dim, Dim] | None:
    """The smaller and the larger, if that is provable."""
    if at_most(a, b) == 1:
        return plain(a), plain(b)
    return (plain(b), plain(a)) if at_most(b, a) == 1 else None


@_remembered
def minimum(a: Dim, b: Dim) -> Dim:
    if in_order := _in_order(a, b):
        return in_order[0]
    return atom("minimum", a, b, is_nonnegative=is_nonnegative(a) and is_nonnegative(b))


@_remembered
def maximum(a: Dim, b: Dim) -> Dim:
    if in_order := _in_order(a, b):
        return in_order[1]
    return atom("maximum", a, b, is_nonnegative=is_nonnegative(a) or is_nonnegative(b))


@_remembered
def quotient(a: Dim, b: Dim) -> Dim:
    """Rounded towards zero. Division by zero gives some number rather than a crash, so check for it separately."""
    if b == 0:
        return 0
    if is_static(a) and is_static(b):
        return abs(int(a)) // abs(int(b)) * (1 if (a < 0) == (b < 0) else -1)
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    return atom("quotient", a, b, is_nonnegative=is_nonnegative(a) and is_nonnegative(b))


@_remembered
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
    return atom("range_length", start, stop, step)


def _is_moderate(dim: Dim) -> bool:
    """Whether it follows from sizes alone, and stays far inside int64."""
    if is_static(dim):
        return bool(abs(dim) <= MOST_ELEMENTS)
    return dim.is_of_sizes and not may_overflow(dim)


def as_int64(dim: Dim) -> Dim:
    """What may wrap around, as a hash does, is hidden from the algebra, whose integers do not."""
    if is_static(dim):
        return (int(dim) + 2**63) % 2**64 - 2**63
    return atom("wrapped", dim, is_nonnegative=False) if may_overflow(dim) and not _arguments(dim) else dim


def _arguments(dim: Polynomial, name: str | None = None) -> tuple[Dim, ...]:
    """Of an expression that is one function, of this name if there is one."""
    match dim.terms:
        case [([only], 1)] if name in (None, only.name):
            return tuple(only.arguments)
    return ()


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two sizes broadcast to, given that they do."""
    if a == b or b == 1 or (is_static(a) and a != 1):
        return a
    if is_static(b) or a == 1:
        return b
    members = {member for dim in (a, b) for member in _arguments(dim, "broadcast") or [dim]}
    return atom("broadcast", *sorted(members, key=hash))
