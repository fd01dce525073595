"""Operators that pick elements by their positions."""

import math

import numpy as np

from prism_passes.dialect.types import BOOL, FLOATS, INT64
from prism_passes.rewrite import Size, Tensor, arange, concat, constant, decomposition, only_if, op, require
from prism_passes.rules.idioms import along, flat, from_front, per_axis, positions, product, with_size

_END = 2**63 - 1
_MOST_SLICES_FOR_A_GATHER = 16


def linear_index(coordinates: list[Tensor], sizes: list[Size]) -> Tensor:
    """The position in row-major order."""
    index = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        index = index * size + coordinate
    return index


def element_coordinates(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    """Where in x each of the indices of a GatherElements or a ScatterElements points, for each axis."""
    indices = indices.sized([-1] * x.rank)
    return [from_front(indices, x.size(i)) if i == axis % x.rank else positions(indices, i) for i in range(x.rank)]


def rows_and_index(x: Tensor, indices: Tensor, batch_dims: int = 0) -> tuple[Tensor, Tensor]:
    """x with the axes that a GatherND or a ScatterND indexes merged into one, and the indices into that one."""
    depth = indices.static_size(-1, "the last axis of its indices")
    last = indices.rank - 1
    require(depth, "its indices have no coordinates")
    sizes = x.shape[: batch_dims + depth]
    batches = [along(arange(x.size(axis)), axis, last) for axis in range(batch_dims)]
    stated = [from_front(op.Gather(indices, i, axis=last), sizes[batch_dims + i]) for i in range(depth)]
    rows = x if len(sizes) == 1 else x.reshape([product(sizes), *x.shape[len(sizes) :]])
    return rows, linear_index([*batches, *stated], sizes)


@decomposition("GatherElements")
def gather_from_flattened(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return op.Gather(flat(x), linear_index(element_coordinates(x, indices, axis), x.shape))


@decomposition("GatherND")
def gather_from_merged_axes(x: Tensor, indices: Tensor, *, batch_dims: int) -> Tensor:
    return op.Gather(*rows_and_index(x, indices, batch_dims))


@decomposition("Gather", since=11)
def counted_from_the_front(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """Before opset 11, no index is negative."""
    only_if(indices.constant is not None and indices.constant.min(initial=0) < 0, "no index is a negative constant")
    return op.Gather(x, from_front(indices, x.size(axis)), axis=axis)


@decomposition("Gather")
def of_all_in_order(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """As transformers' attention masks are read."""
    listed = [] if indices.constant is None else indices.constant.ravel().tolist()
    only_if(len(listed) == x.type.size(axis) and listed == [*range(len(listed))], "it does not take each element once")
    return x.reshape(with_size(x, axis, *indices.shape))


def _runs(indices: list[int]) -> list[list[int]]:
    """Stretches that count up by one. A slice cannot run on from -1 to 0."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and index == runs[-1][-1] + 1 and index != 0:
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs


@decomposition("Gather")
def joined_slices(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """For constant indices: one slice for each run of them."""
    axis = axis % x.rank
    listed = np.ravel(indices.known("its indices")).tolist()
    runs = _runs(listed)
    only_if(0 < len(runs) <= _MOST_SLICES_FOR_A_GATHER, "its indices are not a few runs")
    joined = concat([x.slice(axis, run[0], run[-1] + 1 or None) for run in runs], axis)
    if indices.rank < 2:
        return joined if indices.rank else joined.squeeze(axis)
    return joined.reshape(with_size(x, axis, *indices.shape))


@decomposition("Gather")
def with_listed_indices(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """For targets that take no scalar index, or few axes."""
    only_if(indices.rank != 1, "its indices are a list already")
    picked = op.Gather(x, flat(indices), axis=axis)
    return picked.reshape(with_size(x, axis, *indices.shape)) if indices.rank else picked.squeeze(axis % x.rank)


def _in_place_of_axis(picked: Tensor, count: int, axis: int) -> Tensor:
    """Moves the first `count` axes behind the next `axis`."""
    return picked.transpose([*range(count, count + axis), *range(count), *range(count + axis, picked.rank)])


@decomposition("Gather")
def by_gather_nd(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    picked = op.GatherND(x.move(axis, 0), indices.cast(INT64).unsqueeze(indices.rank))
    return _in_place_of_axis(picked, indices.rank, axis % x.rank)


@decomposition("Gather")
def by_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    only_if(not indices.is_constant, "its indices are known")
    listed, axis = flat(indices), axis % x.rank
    spread = along(listed, axis, x.rank).expand(with_size(x, axis, product(indices.shape)))
    return op.GatherElements(x, spread, axis=axis).reshape(with_size(x, axis, *indices.shape))


def sums_of_rows(is_hot: Tensor, rows: Tensor) -> Tensor:
    """A product with flags. Zero times infinity is NaN, so what is not finite is counted apart, NaN as both signs."""
    flags = is_hot.cast(rows.dtype)
    rises, falls = ~(rows < math.inf), ~(rows > -math.inf)
    total = flags @ op.Where(rises | falls, 0, rows)
    for is_infinite, infinity in (rises, math.inf), (falls, -math.inf):
        total += op.Where((flags @ is_infinite.cast(rows.dtype)).cast(BOOL), constant(infinity, rows.dtype), 0)
    return total


@decomposition("Gather")
def one_hot_product(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """For targets that cannot index at all."""
    only_if(x.dtype in FLOATS, "only floats are picked by a product")
    table = x.move(axis, 0)
    is_hot = op.Equal(flat(from_front(indices, x.size(axis))).unsqueeze(1), arange(x.size(axis)))
    picked = sums_of_rows(is_hot, op.Flatten(table, axis=1))
    return _in_place_of_axis(picked.reshape([*indices.shape, *table.shape[1:]]), indices.rank, axis % x.rank)


@decomposition("Slice", since=10)
def along_every_axis(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None, steps: Tensor | None) -> Tensor:
    """For axes that are known only at run time."""
    only_if(axes is not None and not axes.is_constant, "its axes are constant already")
    assert axes is not None
    strides = None if steps is None else per_axis(steps, axes, x.rank, 1)
    return op.Slice(x, per_axis(starts, axes, x.rank, 0), per_axis(ends, axes, x.rank, _END), arange(x.rank), strides)


def _sliced_axes(x: Tensor, starts: Tensor, axes: Tensor | None) -> list[int]:
    listed = range(starts.static_size(0, "the number of starts")) if axes is None else axes.known("its axes")
    return [axis % x.rank for axis in listed]


@decomposition("Slice")
def gathered_ranges(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None, steps: Tensor | None) -> Tensor:
    for entry, axis in enumerate(_sliced_axes(x, starts, axes)):
        size = x.size(axis)
        step = constant(1, INT64) if steps is None else op.Gather(steps, entry).cast(INT64)
        start, end = (from_front(op.Gather(bounds, entry), size) for bounds in (starts, ends))
        backwards = (step < 0).cast(INT64)
        first = op.Min(op.Max(start, 0), size - backwards)
        stop = op.Min(op.Max(end, -backwards), size - backwards)
        x = op.Gather(x, op.Range(first, stop, step), axis=axis)
    return x


@decomposition("Slice", since=10)
def in_batch_of_one(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None, steps: Tensor | None) -> Tensor:
    only_if(x.type.size(0) != 1, "its batch size is 1 already")
    shifted = constant([axis + 1 for axis in _sliced_axes(x, starts, axes)], starts.dtype)
    return op.Slice(x.unsqueeze(0), starts, ends, shifted, steps).squeeze(0)


@decomposition("Compress")
def gathered_where_true(x: Tensor, condition: Tensor, *, axis: int | None) -> Tensor:
    chosen = op.NonZero(condition.sized([-1])).squeeze(0)
    return op.Gather(flat(x), chosen) if axis is None else op.Gather(x, chosen, axis=axis)


@decomposition("ReverseSequence")
def gathered_backwards(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    time = positions(x, time_axis)
    length = along(lengths, batch_axis, x.rank)
    return op.GatherElements(x, op.Where(time < length, length - 1 - time, time).expand_like(x), axis=time_axis)
