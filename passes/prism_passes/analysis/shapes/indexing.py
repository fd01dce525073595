"""Operators that cut a tensor down, pad it out, or look into it."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prism_passes.analysis import Dim, dims
from prism_passes.analysis.shaped import (
    Constraints,
    Shaped,
    axes_in,
    checked_axes,
    checked_axis,
    infers,
    is_small,
    placed,
    size_at,
)
from prism_passes.dialect.types import INT64
from prism_passes.errors import Misfit, Refusal

OUT_OF_RANGE = "an index is outside the tensor it points into"


class Block(NamedTuple):
    """For each axis."""

    starts: Sequence[Dim]
    shape: Sequence[Dim]
    steps: Sequence[Dim]


def _block_of(x: Shaped, block: Block) -> Shaped:
    if x.known is None or not dims.are_static(itertools.chain(*block)):
        return x.with_shape(block.shape)
    picks = [np.array([start + step * n for n in range(size)], int) for start, size, step in zip(*block, strict=True)]
    return Shaped.of(x.known[np.ix_(*picks)] if picks else x.known, x.dtype)


def sliced(c: Constraints, x: Shaped, starts: Shaped, ends: Shaped, axes: Shaped | None, steps: Shaped | None) -> Block:
    # Where nothing fixes their length, it is taken to be 1, as in PyTorch's x[offsets[i]:offsets[i + 1]].
    length = next((each.count for each in (starts, ends, axes, steps) if each and dims.is_static(each.count)), 1)

    def listed(bounds: Shaped) -> list[Dim]:
        c.assume(dims.equal(bounds.count, length), f"its starts and its ends must have the length {length}")
        if dims.is_static(bounds.count):
            return c.integers(bounds, "its bounds")
        return [c.element_of(bounds, [*[0] * (bounds.rank - 1), index]) for index in range(length)]

    firsts, lasts = listed(starts), listed(ends)
    chosen = checked_axes(range(length), x.rank) if axes is None else axes_in(c, axes, x.rank)
    strides = [1] * length if steps is None else c.integers(steps, "the steps")
    c.require(int(length == len(chosen) == len(strides)), "its starts, ends, axes and steps differ in length")
    for step in strides:
        c.require(dims.differs(step, 0), "a step is 0")
    ranges = list(map(_clamped_range, [size_at(x.shape, axis) for axis in chosen], firsts, lasts, strides))
    offsets = placed([first for first, _ in ranges], chosen, [0] * x.rank)
    return Block(offsets, placed([n for _, n in ranges], chosen, x.shape), placed(strides, chosen, [1] * x.rank))


def _clamped_range(size: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim]:
    """The first position and the length of a slice, clamped as the standard says."""
    start, end = dims.from_the_front(start, size), dims.from_the_front(end, size)
    backwards = dims.less(step, 0)
    start = dims.maximum(start, 0)
    first = dims.minimum(start, size - backwards)
    end = dims.minimum(dims.maximum(end, -backwards), size - backwards)
    # Forwards the unclamped start gives the same length, in an expression that x[1:] and x[:-1] share.
    distance = end - dims.select(backwards, first, start)
    return first, dims.steps_within(distance, step)


@infers("Slice")
def slice_(
    c: Constraints, x: Shaped, starts: Shaped, ends: Shaped, axes: Shaped | None, steps: Shaped | None
) -> Shaped:
    return _block_of(x, sliced(c, x, starts, ends, axes, steps))


def pieces(
    c: Constraints, x: Shaped, sizes: Shaped | None, axis: int, num_outputs: int | None, count: int
) -> list[Block]:
    axis = checked_axis(axis, x.rank)
    total = x.shape[axis]
    if sizes is not None:
        lengths = c.integers(sizes, "the split")
    elif num_outputs:  # the last part may be shorter
        each = dims.quotient(total + count - 1, count)
        lengths = [*[each] * (count - 1), total - each * (count - 1)]
    else:
        lengths = [dims.quotient(total, count)] * count
    if (parts := num_outputs or len(lengths)) != count or len(lengths) != count:
        raise Misfit(f"it makes {parts} parts for {count} outputs")
    lengths = [c.as_size(length) for length in lengths]
    for length in lengths:  # or their sum could wrap around
        c.require_room([length])
    c.require_equal(sum(lengths), total, "the parts do not add up to the axis")
    return [
        Block(placed([start], [axis], [0] * x.rank), placed([length], [axis], x.shape), [1] * x.rank)
        for start, length in zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    ]


@infers("Split")
def split(
    c: Constraints, x: Shaped, sizes: Shaped | None, *, axis: int, num_outputs: int | None, wanted: Sequence[bool]
) -> list[Shaped]:
    return [_block_of(x, block) for block in pieces(c, x, sizes, axis, num_outputs, len(wanted))]


def margins(c: Constraints, x: Shaped, pads: Shaped, axes: Shaped | None) -> tuple[list[Dim], list[Dim]]:
    """Before and after each axis."""
    padded = range(x.rank) if axes is None else axes_in(c, axes, x.rank)
    amounts = c.integers(pads, "the pads")
    c.require(int(len(amounts) == 2 * len(padded)), f"it has {len(amounts)} pads for {len(padded)} axes")
    for amount in amounts:  # or their sum could wrap around
        c.require_room([dims.maximum(amount, -amount)])
    return placed(amounts[: len(padded)], padded, [0] * x.rank), placed(amounts[len(padded) :], padded, [0] * x.rank)


@infers("Pad", since=11)
def pad(c: Constraints, x: Shaped, pads: Shaped, value: Shaped | None, axes: Shaped | None, **_: Any) -> Shaped:
    return x.with_shape([c.as_size(sum(each)) for each in zip(x.shape, *margins(c, x, pads, axes), strict=True)])


def require_indices(c: Constraints, indices: Shaped, size: Dim) -> str:
    """As far as they are known. Returns what to say of the others."""
    message = f"{OUT_OF_RANGE}, which has {size} entries on that axis" if dims.is_static(size) else OUT_OF_RANGE
    for extreme in (
        (indices.constant.min(), indices.constant.max()) if indices.constant is not None and indices.count else ()
    ):
        c.require(dims.is_index(int(extreme), size), message)
    return message


@infers("Gather")
def gather(c: Constraints, data: Shaped, indices: Shaped, *, axis: int) -> Shaped:
    axis = checked_axis(axis, data.rank)
    shape = [*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]]
    if data.known is None or indices.constant is None or not is_small(shape):
        return data.with_shape(shape)
    require_indices(c, indices, data.shape[axis])
    return Shaped.of(np.asarray(np.take(data.known, indices.constant, axis), data.known.dtype), data.dtype)


@infers("GatherND")
def gather_nd(c: Constraints, data: Shaped, indices: Shaped, *, batch_dims: int) -> Shaped:
    if not 0 <= batch_dims < indices.rank or not dims.is_static(indices.shape[-1]):
        raise Refusal("the last axis of its indices must have a fixed size, and come after the batch axes")
    *outer, depth = indices.shape
    c.require(
        int(0 < depth <= data.rank - batch_dims), f"its indices have {depth} coordinates, which its data does not"
    )
    c.require_shape(data.shape[:batch_dims], outer[:batch_dims], "its data and indices differ in their batch axes")
    return data.with_shape([*outer, *data.shape[batch_dims + depth :]])


@infers("TopK", since=10)
def top_k(c: Constraints, x: Shaped, k: Shaped, *, axis: int, **_: Any) -> list[Shaped]:
    axis, count = checked_axis(axis, x.rank), c.as_size(c.integer(k, "its K"), "its K is negative")
    c.require(dims.at_most(count, x.shape[axis]), "its K is more than the length of the axis")
    return [Shaped(dtype, placed([count], [axis], x.shape)) for dtype in (x.dtype, INT64)]
