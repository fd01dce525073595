"""Gradients of operators that move elements: each is moved back, and copies are added up."""

from collections.abc import Callable

import numpy as np

from prism_passes.dialect.types import INT64
from prism_passes.rewrite import Gradients, gradient, require
from prism_passes.rewrite.tensor import Size, Tensor, arange, concat, constant, current_opset, full, op, vector
from prism_passes.rules.idioms import flat, from_front, is_known_zero, positions, product, unbroadcast, zeros_like

FIRST_OPSET_THAT_ADDS = 16


def added_at(zeros: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Not by ScatterND, which onnxruntime runs on several threads that lose updates to a repeated index."""
    can_add = current_opset() >= FIRST_OPSET_THAT_ADDS  # a route around it would take the product of both sizes
    require(can_add, f"it needs a scatter that adds, which came with opset {FIRST_OPSET_THAT_ADDS}")
    return op.ScatterElements(zeros, indices, updates, axis=axis, reduction="add")


def moved_back(dy: Tensor, shape: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """For any operator that only picks elements: applied to their positions, it tells where each came from."""
    count = op.ReduceProd(shape, keepdims=0)
    sources = move(op.Reshape(arange(count), shape, allowzero=1))
    totals = added_at(full([count], 0, dy.dtype), flat(sources), flat(dy), 0)
    return op.Reshape(totals, shape, allowzero=1)


@gradient("Reshape")
def in_the_old_shape(dy: Tensor, y: Tensor, x: Tensor, shape: Tensor, *, allowzero: int) -> Tensor:
    return dy.reshape_like(x)


@gradient("Flatten")
def unflattened(dy: Tensor, y: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return dy.reshape_like(x)


@gradient("Squeeze")
def with_the_axes_back(dy: Tensor, y: Tensor, x: Tensor, axes: Tensor | None) -> Tensor:
    return dy.reshape_like(x) if axes is None or axes.constant is None else dy.unsqueeze(axes.known("the axes"))


@gradient("Unsqueeze")
def without_the_new_axes(dy: Tensor, y: Tensor, x: Tensor, axes: Tensor) -> Tensor:
    return dy.reshape_like(x) if axes.constant is None else op.Squeeze(dy, axes)


@gradient("Transpose")
def transposed_back(dy: Tensor, y: Tensor, x: Tensor, *, perm: list[int] | None) -> Tensor:
    return op.Transpose(dy) if perm is None else dy.transpose(np.argsort(perm).tolist())


@gradient("Expand", widen=True)
def summed_over_copies(dy: Tensor, y: Tensor, x: Tensor, shape: Tensor) -> Tensor:
    return unbroadcast(dy, x, y)


@gradient("Tile", widen=True)
def summed_over_tiles(dy: Tensor, y: Tensor, x: Tensor, repeats: Tensor) -> Tensor:
    pairs = [size for axis in range(x.rank) for size in (op.Gather(repeats, axis), x.size(axis))]
    return dy.reshape(pairs).sum(range(0, 2 * x.rank, 2), keepdims=False)


@gradient("Concat")
def cut_apart(dy: Tensor, y: Tensor, *parts: Tensor, axis: int) -> Gradients:
    gradients, start = [], constant(0, INT64)
    for part in parts:
        stop = start + part.size(axis)
        gradients.append(dy.slice(axis, start, stop))
        start = stop
    return gradients


@gradient("Split", outputs=None)
def joined(
    dy: Gradients, y: list[Tensor], x: Tensor, split: Tensor | None, *, axis: int, num_outputs: int | None
) -> Tensor:
    return concat([zeros_like(part) if d is None else d for d, part in zip(dy, y, strict=True)], axis)


@gradient("Slice")
def in_its_place(
    dy: Tensor, y: Tensor, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None, steps: Tensor | None
) -> Tensor:
    return unsliced(dy, op.Shape(x), starts, ends, axes, steps)


def unsliced(
    dy: Tensor, shape: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None, steps: Tensor | None
) -> Tensor:
    """Zeros around a contiguous slice, and a scatter for any other."""
    shape, count = shape.cast(INT64), starts.type.size(0)
    is_contiguous = steps is None or (steps.constant is not None and (steps.constant == 1).all())
    if not is_contiguous or count is None or dy.type.rank is None or (axes is not None and axes.constant is None):
        return moved_back(dy, shape, lambda places: op.Slice(places, starts, ends, axes, steps))
    before: list[Size] = [0] * dy.rank
    after: list[Size] = [0] * dy.rank
    for index, axis in enumerate(range(count) if axes is None else axes.known("the axes")):
        size = op.Gather(shape, axis % dy.rank)
        start = op.Gather(starts, index).cast(INT64)
        if not is_known_zero(start):
            start = from_front(start, size)
            before[axis] = op.Where(start < 0, 0, op.Where(start > size, size, start))
        after[axis] = size - dy.size(axis) - before[axis]
    return op.Pad(dy, vector([*before, *after]))


@gradient("Pad", since=11, widen=True)
def unpadded(
    dy: Tensor, y: Tensor, x: Tensor, pads: Tensor, value: Tensor | None, axes: Tensor | None, *, mode: str
) -> Gradients:
    if mode != "constant":
        return [moved_back(dy, op.Shape(x), lambda places: op.Pad(places, pads, None, axes, mode=mode))]
    dx = op.Pad(dy, 0 - pads, None, axes)
    return dx, None, None if value is None else (dy.sum(keepdims=False) - dx.sum(keepdims=False)).reshape_like(value)


@gradient("Trilu")
def in_the_same_triangle(dy: Tensor, y: Tensor, x: Tensor, k: Tensor | None, *, upper: int) -> Tensor:
    return op.Trilu(dy, k, upper=upper)


def slices_added(dy: Tensor, sizes: list[Size], indices: Tensor, axis: int) -> Tensor:
    axis %= len(sizes)
    updates = dy.reshape([*sizes[:axis], product(indices.shape), *sizes[axis + 1 :]])
    if current_opset() < FIRST_OPSET_THAT_ADDS:
        hot = op.Equal(arange(sizes[axis]).unsqueeze(1), from_front(flat(indices), sizes[axis])).cast(dy.dtype)
        columns = updates.reshape([product(sizes[:axis]), updates.shape[axis], product(sizes[axis + 1 :])])
        return (hot @ columns).reshape(sizes)
    along_axis = op.Reshape(indices, [-1 if other == axis else 1 for other in range(len(sizes))])
    return added_at(full(sizes, 0, dy.dtype), along_axis.expand_like(updates), updates, axis)


@gradient("Gather", widen=True)
def added_at_each_index(dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return slices_added(dy, x.shape, indices, axis)


def is_row(ids: Tensor, table: Tensor, row: int) -> Tensor:
    """Both the ids and the row may count from the end. The result broadcasts against the rows that were looked up."""
    alias = table.size(0) + row if row < 0 else row - table.size(0)
    ids = ids.cast(INT64)
    return (op.Equal(ids, row) | op.Equal(ids, alias)).unsqueeze(range(ids.rank, ids.rank + table.rank - 1))


def embedding_gradient(dy: Tensor, table: Tensor, ids: Tensor, padding_idx: int | None, by_frequency: bool) -> Tensor:
    if padding_idx is not None:
        dy = op.Where(is_row(ids, table, padding_idx), 0, dy)
    if by_frequency:
        counts = slices_added(full(ids.shape, 1, dy.dtype), table.shape[:1], ids, 0)
        dy = dy / op.Gather(counts, ids).unsqueeze(range(ids.rank, dy.rank))
    return slices_added(dy, table.shape, ids, 0)


@gradient("GatherElements", widen=True)
def added_at_each_element(dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return added_at(zeros_like(x), indices, dy, axis)


@gradient("GatherND", widen=True)
def added_at_each_tuple(dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, *, batch_dims: int) -> Tensor:
    return moved_back(dy, op.Shape(x), lambda places: op.GatherND(places, indices, batch_dims=batch_dims))


@gradient("TopK", since=10, outputs=2)
def to_where_each_came_from(
    dy: Gradients, y: list[Tensor], x: Tensor, k: Tensor, *, axis: int, largest: int, sorted: int
) -> Tensor:
    return op.ScatterElements(zeros_like(x), y[1], dy[0], axis=axis)


@gradient("ScatterElements")
def to_the_elements_that_stay(
    dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str
) -> Gradients:
    _require_linear(reduction)
    to_updates = op.GatherElements(dy, indices, axis=axis)
    if reduction == "add":
        return dy, None, to_updates
    # Of several updates to one place, only the one that is kept has a gradient.
    numbers = positions(updates, axis).expand_like(updates)
    winners = op.ScatterElements(full(x.shape, 0, INT64), indices, numbers, axis=axis)
    kept = op.GatherElements(winners, indices, axis=axis)
    dx = op.ScatterElements(dy, indices, zeros_like(updates), axis=axis)
    return dx, None, op.Where(op.Equal(kept, numbers), to_updates, 0)


@gradient("ScatterND")
def to_the_slices_that_stay(
    dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str
) -> Gradients:
    _require_linear(reduction)
    dx = dy if reduction == "add" else op.ScatterND(dy, indices, zeros_like(updates))
    return dx, None, op.GatherND(dy, indices)


def _require_linear(reduction: str) -> None:
    require(reduction in ("none", "add"), f"the reduction '{reduction}' has no gradient rule")
