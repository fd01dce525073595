"""Look-ups."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from prism_passes.codegen.elements import INDEX
from prism_passes.codegen.scalars import Scalar
from prism_passes.errors import Refusal
from prism_passes.lowering import dims, views
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.function import Function, Read
from prism_passes.lowering.indices import OUT_OF_RANGE, check_indices, clamped, require_within
from prism_passes.lowering.registry import lowers
from prism_passes.lowering.tensor import Tensor, checked_axis


def _look_up(
    f: Function,
    data: Tensor,
    shape: Sequence[Dim],
    indices: Mapping[int, Read],
    loop_of: Callable[[int], int],
) -> Tensor:
    """Along the axes in `indices` the position comes from a tensor, and along each other axis from a loop."""
    for axis, (tensor, _) in indices.items():
        check_indices(f, tensor, data.shape[axis])
    if data.count == 0:
        return f.empty(data.dtype, shape)

    def body(*values: Scalar) -> Scalar:
        given = dict(zip(indices, values, strict=True))
        place = [
            clamped(given[axis].to(INDEX), f.host.scalar(size)) if axis in given else f.position(loop_of(axis))
            for axis, size in enumerate(data.shape)
        ]
        return f.extract(data, place)

    return f.compute(data.dtype, shape, body, list(indices.values()))


@lowers("Gather")
def gather(f: Function, data: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = checked_axis(axis, data.rank)
    if data.known is not None and indices.constant is not None:
        check_indices(f, indices, data.shape[axis])
        return f.known(np.asarray(np.take(data.known, indices.constant, axis), data.known.dtype), data.dtype)
    if indices.rank == 0 and indices.known is not None:  # a loop's index, say
        index, size = f.integer(indices, "its index"), data.shape[axis]
        f.host.require(dims.is_index(index, size), OUT_OF_RANGE)
        return views.entry(f, data, axis, dims.from_the_front(index, size))
    shape = [*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]]
    read = indices, range(axis, axis + indices.rank)
    return _look_up(f, data, shape, {axis: read}, lambda other: other if other < axis else other + indices.rank - 1)


@lowers("GatherElements")
def gather_elements(f: Function, data: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = checked_axis(axis, data.rank)
    require_within(f, indices, data, axis)
    return _look_up(f, data, indices.shape, {axis: (indices, range(indices.rank))}, lambda other: other)


@lowers("GatherND")
def gather_nd(f: Function, data: Tensor, indices: Tensor, *, batch_dims: int) -> Tensor:
    if not 0 <= batch_dims < indices.rank or not dims.is_static(indices.shape[-1]):
        raise Refusal("the last axis of its indices must have a fixed size, and come after the batch axes")
    *outer, depth = indices.shape
    if not 0 < depth <= data.rank - batch_dims:
        raise Refusal(f"its indices have {depth} coordinates, which its data does not")
    f.host.require_shape(data.shape[:batch_dims], outer[:batch_dims], "its data and indices differ in their batch axes")
    columns = [views.window(f, indices, [*[0] * len(outer), column], [*outer, 1]) for column in range(depth)]
    reads = {batch_dims + n: (views.reshape(f, column, outer), range(len(outer))) for n, column in enumerate(columns)}
    inner = batch_dims + depth
    shape = [*outer, *data.shape[inner:]]
    return _look_up(f, data, shape, reads, lambda axis: axis if axis < batch_dims else axis - inner + len(outer))
