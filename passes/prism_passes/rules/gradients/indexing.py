"""Gradients of gathers and scatters, and embeddings."""

from prism_passes.dialect.types import INT64
from prism_passes.rewrite.gradient import Gradients, gradient
from prism_passes.rewrite.tensor import Size, Tensor, arange, current_opset, full, op
from prism_passes.rules.gradients.layout import FIRST_OPSET_THAT_ADDS, added_at, moved_back
from prism_passes.rules.idioms.axes import flat, from_front, positions
from prism_passes.rules.idioms.refusals import require
from prism_passes.rules.idioms.sizes import product, zeros_like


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
