"""Scatters. Updates are applied in order, so indices may repeat; they are clamped and reported as in a look-up."""

import operator
from collections.abc import Callable

import numpy as np

from prism_passes.codegen.scalars import INDEX, Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import BOOL, INT64
from prism_passes.errors import Refusal
from prism_passes.lowering import dims, views
from prism_passes.lowering.function import Function
from prism_passes.lowering.operators.gather import check_indices, clamped, require_within
from prism_passes.lowering.registry import lowers
from prism_passes.lowering.tensor import Tensor, checked_axis

_COMBINE: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "none": lambda new, _: new,
    "add": operator.add,
    "mul": operator.mul,
    "max": Scalar.maximum,
    "min": Scalar.minimum,
}


def scatter_rows(f: Function, table: Tensor, places: Tensor, rows: Tensor, reduction: str = "none") -> Tensor:
    """Combine each of `rows` with the row of `table` at its place. Nothing checks the places."""
    if 0 in (table.count, rows.count):
        return table
    dtype = table.dtype
    if dtype == BOOL:
        wide, reduction = np.dtype(np.uint8), "max" if reduction == "add" else reduction
    else:
        wide = dtype if reduction == "none" else types.widened(dtype)
    table, rows = f.cast(table, wide), f.cast(rows, wide)
    block = f.block([rows, table], _COMBINE[reduction], "iree_linalg_ext")
    name = f.code.assign(
        f"iree_linalg_ext.scatter dimension_map = [0] unique_indices(false) "
        f"ins({rows.name}, {places.name} : {rows.type}, {places.type}) outs({table.name} : {table.type}) "
        f"{block} -> {table.type}"
    )
    return f.cast(Tensor(wide, table.shape, name), dtype)


@lowers("ScatterElements")
def scatter_elements(
    f: Function, data: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str
) -> Tensor:
    """Along the axes on which an Expand repeats the indices, whole rows move, as in an embedding's gradient."""
    if reduction not in _COMBINE:
        raise Refusal(f"the reduction '{reduction}' has no lowering")
    axis = checked_axis(axis, data.rank)
    require_within(f, indices, data, axis)
    f.host.require(int(indices.rank == updates.rank), "its indices and updates differ in rank")
    for size, other in zip(indices.shape, updates.shape, strict=True):
        f.host.require_equal(size, other, "its indices and updates differ in shape")
    if 0 in (indices.count, updates.count):
        return data

    source = indices.unexpanded or indices
    source = views.reshape(f, source, [*[1] * (data.rank - source.rank), *source.shape])
    inner = [a for a in range(data.rank) if a != axis and source.shape[a] == 1]
    inner = [
        a for a in inner if dims.same(data.shape[a], indices.shape[a]) or dims.same(data.shape[a], updates.shape[a])
    ]
    outer = [a for a in range(data.rank) if a not in inner]
    order, sizes = [*outer, *inner], [indices.shape[a] for a in outer]
    check_indices(f, source, data.shape[axis])

    def place(index: Scalar) -> Scalar:
        linear = f.host.scalar(0)
        for loop, a in enumerate(outer):
            size = f.host.scalar(data.shape[a])
            linear = linear * size + (clamped(index.to(INDEX), size) if a == axis else f.position(loop))
        return linear

    source = views.reshape(f, source, [source.shape[a] for a in outer])
    places = f.compute(INT64, sizes, place, [views.broadcast_read(f, source, sizes, range(len(outer)))])
    width = [dims.product(data.shape[a] for a in inner)] if inner else []
    table = views.reshape(f, views.transpose(f, data, order), [dims.product(data.shape[a] for a in outer), *width])
    rows = views.reshape(f, views.transpose(f, updates, order), [places.count, *width])
    table = scatter_rows(f, table, views.reshape(f, places, [places.count]), rows, reduction)
    moved = views.reshape(f, table, [data.shape[a] for a in order])
    return views.transpose(f, moved, [order.index(a) for a in range(data.rank)])
