"""Scatters. Updates are applied in order, so indices may repeat; they are clamped and reported as in a look-up."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from prism_passes.codegen.elements import INDEX
from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import BOOL, INT64, DType
from prism_passes.errors import Refusal
from prism_passes.lowering import dims, views
from prism_passes.lowering.broadcasting import broadcast_read
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.function import Function
from prism_passes.lowering.indices import check_indices, clamped, require_within
from prism_passes.lowering.registry import lowers
from prism_passes.lowering.tensor import Tensor, checked_axis
from prism_passes.lowering.updates import own_copy

_COMBINE: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "none": lambda new, _: new,
    "add": operator.add,
    "mul": operator.mul,
    "max": Scalar.maximum,
    "min": Scalar.minimum,
}


def scatter_rows(f: Function, table: Tensor, places: Tensor, rows: Tensor, width: Dim, reduction: str) -> Tensor:
    """Read `table` and `rows` as rows of this width, and combine each with the one at its place, which is unchecked."""
    if 0 in (table.count, rows.count):
        return table
    if table.dtype == BOOL:
        wide, reduction = np.dtype(np.uint8), "max" if reduction == "add" else reduction
    else:
        wide = table.dtype if reduction == "none" else types.widened(table.dtype)

    def matrix(x: Tensor, dtype: DType, shape: Sequence[Dim]) -> Tensor:
        return views.unfused(f, f.cast(x, dtype), shape)

    old = matrix(own_copy(f, f.cast(table, wide)), wide, [dims.quotient(table.count, width), width])
    new, at = matrix(rows, wide, [places.count, width]), matrix(places, INT64, [places.count, 1])
    name = f.code.assign(
        f"iree_linalg_ext.scatter dimension_map = [0] unique_indices(false) "
        f"ins({new.name}, {at.name} : {new.type}, {at.type}) outs({old.name} : {old.type}) "
        f"{f.block([new, old], _COMBINE[reduction], 'iree_linalg_ext')} -> {old.type}"
    )
    flat = views.opaque_reshape(f, Tensor(wide, old.shape, name), [table.count])
    return f.cast(views.reshape(f, flat, table.shape), table.dtype)


@lowers("ScatterElements")
def scatter_elements(
    f: Function, data: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str
) -> Tensor:
    """Along the axes on which an Expand repeats the indices, whole rows move, as in an embedding's gradient."""
    if reduction not in _COMBINE:
        raise Refusal(f"the reduction '{reduction}' has no lowering")
    axis = checked_axis(axis, data.rank)
    require_within(f, indices, data, axis)
    f.host.require_shape(indices.shape, updates.shape, "its indices and updates differ in shape")
    if 0 in (indices.count, updates.count):
        return data

    source = indices.unexpanded or indices
    source = views.reshape(f, source, [*[1] * (data.rank - source.rank), *source.shape])

    def moves_whole(other: int) -> bool:
        is_covered = any(dims.same(data.shape[other], x.shape[other]) for x in (indices, updates))
        return other != axis and source.shape[other] == 1 and is_covered

    inner = [*filter(moves_whole, range(data.rank))]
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
    places = f.compute(INT64, sizes, place, [broadcast_read(f, source, sizes, range(len(outer)))])
    table, rows = views.transpose(f, data, order), views.transpose(f, updates, order)
    moved = scatter_rows(f, table, places, rows, dims.product(data.shape[a] for a in inner), reduction)
    return views.transpose(f, moved, [order.index(a) for a in range(data.rank)])
