"""Operators that give elements another shape or order, read a shape, or make a tensor from one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from prism_passes.analysis import Dim, dims
from prism_passes.analysis.polynomials import is_nonnegative
from prism_passes.analysis.shaped import (
    Constraints,
    Shaped,
    axes_in,
    checked_axes,
    checked_axis,
    infers,
    is_small,
    size_at,
    with_ones,
    without,
)
from prism_passes.dialect import types
from prism_passes.dialect.types import INT64, Array
from prism_passes.errors import Misfit, Refusal

_LONGEST_SHAPE = 16


def _reshaped(x: Shaped, shape: Sequence[Dim]) -> Shaped:
    is_known = x.known is not None and dims.are_static(shape)
    return Shaped(x.dtype, shape, np.reshape(x.known, shape) if is_known else None)  # type: ignore[arg-type]


@infers("Identity")
def identity(c: Constraints, x: Shaped) -> Shaped:
    return x


@infers("Shape")
def shape(c: Constraints, x: Shaped, *, start: int, end: int | None) -> Shaped:
    return Shaped.of(np.array(x.shape[start:end], object), INT64)


@infers("Size")
def size(c: Constraints, x: Shaped) -> Shaped:
    return Shaped.of(np.array(x.count, object), INT64)


@infers("Reshape")
def reshape(c: Constraints, x: Shaped, shape: Shaped, *, allowzero: int) -> Shaped:
    sizes = c.integers(shape, "the shape")
    if not allowzero:
        sizes = [_zero_copies(c, size, x.shape[axis]) if axis < x.rank else size for axis, size in enumerate(sizes)]
    inferred = [dims.equal(size, -1) for size in sizes]
    c.require(dims.at_most(sum(inferred), 1), "more than one size is -1")
    rest = dims.quotient(x.count, dims.product(map(dims.select, inferred, [1] * len(sizes), sizes)))
    sizes = [c.as_size(dims.select(flag, rest, size)) for flag, size in zip(inferred, sizes, strict=True)]
    c.require_room(sizes)
    c.require_equal(x.count, dims.product(sizes), "the new shape does not hold the same number of elements")
    return _reshaped(x, sizes)


def _zero_copies(c: Constraints, size: Dim, original: Dim) -> Dim:
    """A size of 0 stands for the input's size on that axis."""
    if not dims.is_static(size) and is_nonnegative(size):
        # Exporters mean the size itself, and keeping its expression is what lets later sizes be proven equal.
        message = "a computed size of 0 would stand for the input's size; set allowzero"
        c.require(dims.either(dims.less(0, size), dims.equal(size, original)), message)
        return size
    return dims.select(dims.equal(size, 0), original, size)


@infers("Flatten")
def flatten(c: Constraints, x: Shaped, *, axis: int) -> Shaped:
    cut = axis if axis == x.rank else checked_axis(axis, x.rank)
    return _reshaped(x, [dims.product(x.shape[:cut]), dims.product(x.shape[cut:])])


@infers("Squeeze")
def squeeze(c: Constraints, x: Shaped, axes: Shaped | None) -> Shaped:
    if axes is None:
        dropped = [axis for axis, size in enumerate(x.shape) if size == 1]
        for size in x.shape:
            if not dims.is_static(size):
                c.assume(dims.differs(size, 1), "a dynamic size of 1 would change the rank; give it axes")
    else:
        dropped = axes_in(c, axes, x.rank)
    for axis in dropped:
        c.require_equal(size_at(x.shape, axis), 1, "an axis that it drops is not of size 1")
    return _reshaped(x, without(x.shape, dropped))


@infers("Unsqueeze")
def unsqueeze(c: Constraints, x: Shaped, axes: Shaped) -> Shaped:
    if not dims.is_static(axes.count):
        raise Refusal("the length of its axes must be fixed")
    return _reshaped(x, with_ones(x.shape, axes_in(c, axes, x.rank + axes.count)))


def permutation(perm: Sequence[int] | None, rank: int) -> list[int]:
    order = list(range(rank))[::-1] if perm is None else checked_axes(perm, rank)
    if len(order) != rank:
        raise Misfit(f"perm has {len(order)} entries for a tensor of rank {rank}")
    return order


@infers("Transpose")
def transpose(c: Constraints, x: Shaped, *, perm: Sequence[int] | None) -> Shaped:
    order = permutation(perm, x.rank)
    return Shaped(x.dtype, [x.shape[axis] for axis in order], None if x.known is None else x.known.transpose(order))


@infers("Expand")
def expand(c: Constraints, x: Shaped, shape: Shaped) -> Shaped:
    full = c.broadcast(x.shape, [c.as_size(size) for size in c.integers(shape, "the shape")])
    return Shaped(x.dtype, full, np.broadcast_to(x.known, full) if x.known is not None and is_small(full) else None)


@infers("Tile")
def tile(c: Constraints, x: Shaped, repeats: Shaped) -> Shaped:
    counts = [c.as_size(count) for count in c.integers(repeats, "the repeats")]
    if len(counts) != x.rank:
        raise Misfit(f"it has {len(counts)} repeats for a tensor of rank {x.rank}")
    return x.with_shape([count * size for count, size in zip(counts, x.shape, strict=True)])


@infers("Concat")
def concat(c: Constraints, *parts: Shaped, axis: int) -> Shaped:
    mismatch = "its inputs differ in shape on an axis that is not joined"
    axis, dtype, shape = checked_axis(axis, parts[0].rank), parts[0].dtype, list(parts[0].shape)
    for part in parts[1:]:
        c.require(int(part.rank == len(shape)), "its inputs differ in rank")
        for other, size in enumerate(part.shape):
            shape[other] = shape[other] + size if other == axis else c.require_equal(shape[other], size, mismatch)
    known = [part.known for part in parts if part.known is not None]
    if known and is_small(shape):
        if len(known) == len(parts):
            return Shaped.of(np.concatenate(known, axis), dtype)
        if dtype == INT64 and len(shape) == 1 and shape[0] <= _LONGEST_SHAPE:  # a shape, of which some sizes are data
            return Shaped.of(np.array([n for part in parts for n in c.integers(part, "its input")], object), dtype)
    return Shaped(dtype, shape)


NO_END = "delta is 0, or a bound is not finite"


@infers("ConstantOfShape")
def constant_of_shape(c: Constraints, shape: Shaped, *, value: Array | None) -> Shaped:
    fill = np.zeros(1, np.float32) if value is None else value
    c.require(int(fill.size == 1), "its value must have one element")
    sizes = [c.as_size(size) for size in c.integers(shape, "the shape")]
    return Shaped(fill.dtype, sizes, np.full(sizes, fill.reshape(()), fill.dtype) if is_small(sizes) else None)


@infers("Range")
def range_(c: Constraints, start: Shaped, limit: Shaped, delta: Shaped, **_: Any) -> Shaped | None:
    for bound in start, limit, delta:
        c.require_equal(bound.count, 1, "its inputs must be scalars")
    if start.dtype in types.FLOATS:
        numbers = [float(bound.constant.item()) for bound in (start, limit, delta) if bound.constant is not None]
        if len(numbers) < 3:
            return None
        steps = (numbers[1] - numbers[0]) / numbers[2] if numbers[2] else math.nan
        c.require(int(math.isfinite(steps)), NO_END)
        return start.with_shape([max(math.ceil(steps), 0)])
    first, last, step = (c.integer(bound, "each input") for bound in (start, limit, delta))
    c.require(dims.differs(step, 0), "delta is 0")
    if is_small([length := dims.range_length(first, last, step)]):
        return Shaped.of(np.array([first + step * index for index in range(length)], object), start.dtype)
    return start.with_shape([length])


@infers("OneHot", since=11)
def one_hot(c: Constraints, indices: Shaped, depth: Shaped, values: Shaped, *, axis: int) -> Shaped:
    c.require_equal(values.count, 2, "its values must be a pair")
    axis, classes = checked_axis(axis, indices.rank + 1), c.as_size(c.integer(depth, "its depth"))
    return values.with_shape([*indices.shape[:axis], classes, *indices.shape[axis:]])
