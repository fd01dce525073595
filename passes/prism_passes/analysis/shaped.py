"""What is known of a tensor ahead of time, and what shape functions work with. Axes may be data too."""

import itertools
from collections.abc import Sequence

import numpy as np

from prism_passes.analysis import dims
from prism_passes.analysis.dims import Dim
from prism_passes.analysis.polynomials import atom, plain
from prism_passes.dialect.caching import cached
from prism_passes.dialect.operators import without_trailing_none
from prism_passes.dialect.program import LARGEST_INLINE_CONSTANT
from prism_passes.dialect.types import Array, DType, TensorType
from prism_passes.errors import Misfit, Refusal
from prism_passes.rewrite.binding import Registry
from prism_passes.rewrite.call import Call

infers = Registry()
"""Registers a shape function: `function(constraints, *inputs, **attributes)`, which returns each result's `Shaped`."""


class Shaped:
    """A tensor's element type and symbolic shape. `known` holds its elements: numbers, or `Dim`s as objects."""

    def __init__(self, dtype: DType, shape: Sequence[Dim], known: Array | None = None) -> None:
        self.dtype, self.shape, self.known = dtype, tuple(map(plain, shape)), known

    @classmethod
    def of(cls, elements: Array, dtype: DType | None = None) -> "Shaped":
        """Of numbers, or (with its `dtype`) of `Dim`s."""
        dtype = elements.dtype if dtype is None else dtype
        if elements.dtype == object and dims.are_static(elements.flat):
            elements = np.array([*map(dims.as_int64, elements.flat)], np.int64).astype(dtype).reshape(elements.shape)
        return Shaped(dtype, elements.shape, elements)

    def with_shape(self, shape: Sequence[Dim]) -> "Shaped":
        return Shaped(self.dtype, shape)

    @property
    def static_type(self) -> TensorType:
        return TensorType(self.dtype, tuple(size if dims.is_static(size) else None for size in self.shape))

    @cached
    def spelling(self) -> str:
        return str(self.static_type)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Dim:
        return dims.product(self.shape)

    @property
    def constant(self) -> Array | None:
        return None if self.known is None or self.known.dtype == object else self.known


def is_small(shape: Sequence[Dim]) -> bool:
    """Whether a tensor's elements are worth following."""
    return dims.are_static(shape) and dims.product(max(size, 1) for size in shape) <= LARGEST_INLINE_CONSTANT


class Constraints:
    """What an operator needs of its operands. The analysis refuses what cannot hold; a module checks the rest."""

    def __init__(self, *, are_checked: bool) -> None:
        self.are_checked = are_checked
        """Whether they will be at run time."""
        self.symbol_count = 0

    def new_symbol(self, *, is_size: bool = True) -> Dim:
        self.symbol_count += 1
        return atom(f"s{self.symbol_count}", is_nonnegative=is_size)

    def element_of(self, x: Shaped, position: Sequence[int]) -> Dim:
        """Of a tensor that is data."""
        return self.new_symbol(is_size=False)

    def require(self, condition: Dim, message: str) -> None:
        if condition == 0:
            raise Misfit(message)

    def assume(self, condition: Dim, message: str) -> None:
        """For what a valid model need not meet, and nearly all do."""
        if not self.are_checked and condition != 1:
            raise Refusal(message)
        self.require(condition, message)

    def require_equal(self, a: Dim, b: Dim, message: str) -> Dim:
        """Returns the better known of the two."""
        self.require(dims.equal(a, b), message)
        return b if dims.is_static(b) else a

    def require_shape(self, shape: Sequence[Dim], expected: Sequence[Dim], message: str) -> None:
        self.require(int(len(shape) == len(expected)), message)
        for size, other in zip(shape, expected, strict=True):
            self.require_equal(size, other, message)

    def require_room(self, shape: Sequence[Dim]) -> None:
        self.require(dims.has_room(shape), "a tensor would be too large for any memory")

    def as_size(self, dim: Dim, message: str = "a size is negative") -> Dim:
        self.require(dims.at_most(0, dim), message)
        return dims.maximum(dim, 0)

    def integers(self, x: Shaped, what: str) -> list[Dim]:
        if x.known is not None:
            return list(map(plain, x.known.flat))
        if not is_small(x.shape):
            raise Refusal(f"the length of {what} must be fixed")
        return [self.element_of(x, position) for position in itertools.product(*map(range, x.shape))]

    def integer(self, x: Shaped, what: str) -> Dim:
        self.require_equal(x.count, 1, f"{what} must have one element")
        return self.element_of(x, [0] * x.rank) if x.known is None else plain(x.known.item())

    def broadcast(self, *shapes: Sequence[Dim]) -> list[Dim]:
        """Sizes that are not provably equal may turn out to be 1."""
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                if size != result[axis] and 1 not in (size, result[axis]):
                    has_one = dims.either(dims.equal(size, 1), dims.equal(result[axis], 1))
                    fits = dims.either(dims.equal(size, result[axis]), has_one)
                    self.require(fits, "the shapes of its inputs do not broadcast")
                result[axis] = dims.broadcast(result[axis], size)
        return result

    def by_shape_function(self, call: Call, operands: Sequence[Shaped | None]) -> list[Shaped] | None:
        """None unless a shape function tells."""
        if (binding := infers.get(call.operator)) is None:
            return None
        inputs = binding.inputs(call, without_trailing_none(operands), Shaped.of)
        returned = binding.function(self, *inputs, **binding.keywords(call))
        return [returned] if isinstance(returned, Shaped) else returned and list(returned)


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Misfit(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def checked_axes(axes: Sequence[int], rank: int) -> list[int]:
    checked = [checked_axis(axis, rank) for axis in axes]
    if len(set(checked)) != len(checked):
        raise Misfit(f"the axes {list(axes)} repeat")
    return checked


def axes_in(c: Constraints, given: Shaped, rank: int) -> list[Dim]:
    """Counted from the front, and checked."""
    listed = c.integers(given, "its axes")
    if dims.are_static(listed):
        return checked_axes(listed, rank)
    c.require(int(len(listed) <= rank), f"it has {len(listed)} axes for a tensor of rank {rank}")
    for axis in listed:
        c.require(dims.is_index(axis, rank), f"an axis is outside a tensor of rank {rank}")
    listed = [dims.from_the_front(axis, rank) for axis in listed]
    for a, b in itertools.combinations(listed, 2):
        c.require(dims.differs(a, b), "its axes repeat")
    return listed


def placed(values: Sequence[Dim], axes: Sequence[Dim], defaults: Sequence[Dim]) -> list[Dim]:
    """For every axis, its value if it is listed, and else its default."""
    result = list(defaults)
    for axis, value in zip(axes, values, strict=True):
        result = [dims.select(dims.equal(axis, other), value, old) for other, old in enumerate(result)]
    return result


def size_at(shape: Sequence[Dim], axis: Dim) -> Dim:
    size: Dim = 1
    for other, candidate in enumerate(shape):
        size = dims.select(dims.equal(axis, other), candidate, size)
    return size


def around(shape: Sequence[Dim], axis: Dim) -> list[Dim]:
    """The shape as three sizes: all that comes before the axis, its own, and all that comes after."""
    before = dims.product(dims.select(dims.less(other, axis), size, 1) for other, size in enumerate(shape))
    after = dims.product(dims.select(dims.less(axis, other), size, 1) for other, size in enumerate(shape))
    return [before, size_at(shape, axis), after]


def _among_the_rest(axis: int, axes: Sequence[Dim]) -> Dim:
    """Where an axis comes once the listed ones are gone; -1 if it is one of them."""
    is_listed = sum(dims.equal(listed, axis) for listed in axes)
    return dims.select(is_listed, -1, axis - sum(dims.less(listed, axis) for listed in axes))


def without(shape: Sequence[Dim], axes: Sequence[Dim]) -> list[Dim]:
    return placed(shape, [_among_the_rest(axis, axes) for axis in range(len(shape))], [1] * (len(shape) - len(axes)))


def with_ones(shape: Sequence[Dim], axes: Sequence[Dim]) -> list[Dim]:
    return [size_at(shape, _among_the_rest(axis, axes)) for axis in range(len(shape) + len(axes))]
