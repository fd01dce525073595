"""Look-ups and scatters. Indices are clamped and then reported. Updates are applied in order, so they may repeat."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from prism_passes.analysis import Dim, dims
from prism_passes.analysis.shaped import Constraints, Shaped, checked_axis, infers
from prism_passes.analysis.shapes.indexing import OUT_OF_RANGE
from prism_passes.analysis.shapes.layout import expand
from prism_passes.backend.codegen.expressions import INDEX, Expr
from prism_passes.backend.emit import views
from prism_passes.backend.emit.broadcasting import broadcast_read
from prism_passes.backend.emit.folds import check_indices, clamped, require_within
from prism_passes.backend.emit.function import FunctionBuilder, Read, TensorValue, guards, lowers
from prism_passes.backend.emit.views import own_copy
from prism_passes.backend.iree.devices import Device
from prism_passes.dialect import types
from prism_passes.dialect.operators import KERNELS
from prism_passes.dialect.types import BOOL, INT64, DType
from prism_passes.rewrite import Tensor, require
from prism_passes.rewrite.fusion import Fused, fusion
from prism_passes.rewrite.pattern import Capture, Found, op


def _look_up(
    f: FunctionBuilder,
    data: TensorValue,
    shape: Sequence[Dim],
    indices: Mapping[int, Read],
    loop_of: Callable[[int], int],
) -> TensorValue:
    """Along the axes in `indices` the position comes from a tensor, and along each other axis from a loop."""
    for axis, (tensor, _) in indices.items():
        check_indices(f, tensor, data.shape[axis])
    if data.count == 0:
        return f.empty(data.dtype, shape)

    def body(*values: Expr) -> Expr:
        given = dict(zip(indices, values, strict=True))
        place = [
            clamped(given[axis].to(INDEX), f.scalar(size)) if axis in given else f.position(loop_of(axis))
            for axis, size in enumerate(data.shape)
        ]
        return f.extract(data, place)

    return f.compute(data.dtype, shape, body, list(indices.values()))


@lowers("Gather")
def gather(f: FunctionBuilder, data: TensorValue, indices: TensorValue, *, axis: int, result: Shaped) -> TensorValue:
    axis %= data.rank
    if indices.rank == 0 and indices.known is not None:  # a loop's index, say
        index, size = f.integer(indices, "its index"), data.shape[axis]
        f.require(dims.is_index(index, size), OUT_OF_RANGE)
        return views.entry(f, data, axis, dims.from_the_front(index, size))
    read = indices, range(axis, axis + indices.rank)
    return _look_up(
        f, data, result.shape, {axis: read}, lambda other: other if other < axis else other + indices.rank - 1
    )


@lowers("GatherElements")
def gather_elements(f: FunctionBuilder, data: TensorValue, indices: TensorValue, *, axis: int) -> TensorValue:
    axis = checked_axis(axis, data.rank)
    require_within(f, indices, data, axis)
    return _look_up(f, data, indices.shape, {axis: (indices, range(indices.rank))}, lambda other: other)


@lowers("GatherND")
def gather_nd(
    f: FunctionBuilder, data: TensorValue, indices: TensorValue, *, batch_dims: int, result: Shaped
) -> TensorValue:
    *outer, depth = indices.shape
    columns = [views.window(f, indices, [*[0] * len(outer), column], [*outer, 1]) for column in range(depth)]
    reads = {batch_dims + n: (views.reshape(f, column, outer), range(len(outer))) for n, column in enumerate(columns)}
    inner = batch_dims + depth
    return _look_up(f, data, result.shape, reads, lambda axis: axis if axis < batch_dims else axis - inner + len(outer))


_COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "none": lambda new, _: new,
    "add": operator.add,
    "mul": operator.mul,
    "max": Expr.maximum,
    "min": Expr.minimum,
}


def scatter_rows(
    f: FunctionBuilder, table: TensorValue, places: TensorValue, rows: TensorValue, width: Dim, reduction: str
) -> TensorValue:
    """Read `table` and `rows` as rows of this width, and combine each with the one at its place, which is unchecked."""
    if 0 in (table.count, rows.count):
        return table
    if table.dtype == BOOL:
        wide, reduction = np.dtype(np.uint8), "max" if reduction == "add" else reduction
    else:
        wide = table.dtype if reduction == "none" else types.widened(table.dtype)

    def matrix(x: TensorValue, dtype: DType, shape: Sequence[Dim]) -> TensorValue:
        return views.unfused(f, f.cast(x, dtype), shape)

    old = matrix(own_copy(f, f.cast(table, wide)), wide, [dims.quotient(table.count, width), width])
    new, at = matrix(rows, wide, [places.count, width]), matrix(places, INT64, [places.count, 1])
    name = f.code.assign(
        f"iree_linalg_ext.scatter dimension_map = [0] unique_indices(false) "
        f"ins({new.name}, {at.name} : {new.type}, {at.type}) outs({old.name} : {old.type}) "
        f"{f.block([new, old], _COMBINE[reduction], 'iree_linalg_ext')} -> {old.type}"
    )
    flat = views.opaque_reshape(f, TensorValue(wide, old.shape, name), [table.count])
    return f.cast(views.reshape(f, flat, table.shape), table.dtype)


@guards("ScatterElements")
def known_reduction(device: Device, *inputs: Tensor, axis: int, reduction: str) -> None:
    require(reduction in _COMBINE, f"the reduction '{reduction}' has no lowering")


_data, _indices, _updates, _shape = map(Capture, ("data", "indices", "updates", "shape"))


@fusion("scatter_rows", op.ScatterElements(_data, op.Expand(_indices, _shape), _updates), domain=KERNELS, literal=True)
def with_repeated_indices(found: Found) -> Fused:
    """Along the axes on which an Expand repeats the indices, whole rows move, as in an embedding's gradient."""
    attributes = {name: found.nodes[0].attribute(name) for name in ("axis", "reduction")}
    require(attributes["reduction"] in _COMBINE, "its reduction has no lowering")
    return Fused("scatter_rows", [_data, _indices, _updates, _shape], attributes)


@infers("prism.scatter_rows")
def like_the_data(c: Constraints, data: Shaped, *others: Shaped, **_: Any) -> Shaped:
    return data.with_shape(data.shape)


@lowers("ScatterElements", "prism.scatter_rows")
def scatter_elements(
    f: FunctionBuilder,
    data: TensorValue,
    source: TensorValue,
    updates: TensorValue,
    shape: TensorValue | None = None,
    *,
    axis: int,
    reduction: str,
) -> TensorValue:
    """The indices are `source`, expanded to `shape`."""
    axis, indices = checked_axis(axis, data.rank), source if shape is None else expand(f, source, shape)
    require_within(f, indices, data, axis)
    f.require_shape(indices.shape, updates.shape, "its indices and updates differ in shape")
    if 0 in (indices.count, updates.count):
        return data
    source = views.reshape(f, source, [*[1] * (data.rank - source.rank), *source.shape])

    def moves_whole(other: int) -> bool:
        is_covered = any(data.shape[other] == x.shape[other] for x in (indices, updates))
        return other != axis and source.shape[other] == 1 and is_covered

    inner = [*filter(moves_whole, range(data.rank))]
    outer = [a for a in range(data.rank) if a not in inner]
    order, sizes = [*outer, *inner], [indices.shape[a] for a in outer]
    check_indices(f, source, data.shape[axis])

    def place(index: Expr) -> Expr:
        linear = f.scalar(0)
        for loop, a in enumerate(outer):
            size = f.scalar(data.shape[a])
            linear = linear * size + (clamped(index.to(INDEX), size) if a == axis else f.position(loop))
        return linear

    source = views.reshape(f, source, [source.shape[a] for a in outer])
    places = f.compute(INT64, sizes, place, [broadcast_read(f, source, sizes, range(len(outer)))])
    table, rows = views.transpose(f, data, order), views.transpose(f, updates, order)
    moved = scatter_rows(f, table, places, rows, dims.product(data.shape[a] for a in inner), reduction)
    return views.transpose(f, moved, [order.index(a) for a in range(data.rank)])
