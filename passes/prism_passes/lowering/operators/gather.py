"""Look-ups. An index is clamped before the read and reported afterwards, so nothing reads outside a tensor."""

from collections.abc import Callable, Sequence

import numpy as np

from prism_passes.codegen.scalars import INDEX, Scalar
from prism_passes.errors import Refusal
from prism_passes.lowering import dims, views
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.function import Function, Read
from prism_passes.lowering.registry import lowers
from prism_passes.lowering.tensor import Tensor, checked_axis

_OUT_OF_RANGE = "an index is outside the tensor it points into"


def check_indices(f: Function, indices: Tensor, size: Dim) -> None:
    message = f"{_OUT_OF_RANGE}, which has {size} entries on that axis" if dims.is_static(size) else _OUT_OF_RANGE
    if indices.count == 0:
        return
    if indices.constant is not None:
        for extreme in int(indices.constant.min()), int(indices.constant.max()):
            f.host.require(dims.less(extreme, size) * dims.at_most(-size, extreme), message)
        return
    # Clamping needs an entry to clamp to.
    f.host.require(dims.either(dims.less(0, size), dims.equal(indices.count, 0)), message)
    limit = f.host.scalar(size)
    f.forbid(indices, lambda index: (index.to(INDEX) >= limit) | (index.to(INDEX) < -limit), message)


def clamped(index: Scalar, size: Scalar) -> Scalar:
    return (index < 0).select(index + size, index).minimum(size - 1).maximum(0)


def _look_up(
    f: Function,
    data: Tensor,
    shape: Sequence[Dim],
    indices: dict[int, Read],
    loop_of: Callable[[int], int],
) -> Tensor:
    """Along the axes in `indices` the position comes from a tensor, and along each other axis from a loop."""
    for axis, (tensor, _) in indices.items():
        check_indices(f, tensor, data.shape[axis])
    if data.count == 0:
        return f.empty(data.dtype, shape)

    def body(*values: Scalar) -> Scalar:
        given = {a: clamped(v.to(INDEX), f.host.scalar(data.shape[a])) for a, v in zip(indices, values, strict=True)}
        return f.extract(data, [given[a] if a in given else f.position(loop_of(a)) for a in range(data.rank)])

    return f.compute(data.dtype, shape, body, list(indices.values()))


@lowers("Gather")
def gather(f: Function, data: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = checked_axis(axis, data.rank)
    if data.known is not None and indices.constant is not None:
        check_indices(f, indices, data.shape[axis])
        return f.known(np.asarray(np.take(data.known, indices.constant, axis), data.known.dtype), data.dtype)
    if indices.rank == 0 and indices.known is not None:  # a loop's index, say
        index, size = f.integer(indices, "its index"), data.shape[axis]
        f.host.require(dims.less(index, size) * dims.at_most(-size, index), _OUT_OF_RANGE)
        return views.entry(f, data, axis, dims.select(dims.less(index, 0), index + size, index))
    shape = [*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]]
    read = indices, range(axis, axis + indices.rank)
    return _look_up(f, data, shape, {axis: read}, lambda other: other if other < axis else other + indices.rank - 1)


@lowers("GatherElements")
def gather_elements(f: Function, data: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = checked_axis(axis, data.rank)
    require_within(f, indices, data, axis)
    return _look_up(f, data, indices.shape, {axis: (indices, range(indices.rank))}, lambda other: other)


def require_within(f: Function, indices: Tensor, data: Tensor, axis: int) -> None:
    f.host.require(int(indices.rank == data.rank), "its data and indices differ in rank")
    for other in range(data.rank):
        if other != axis:
            f.host.require(
                dims.at_most(indices.shape[other], data.shape[other]), "its indices are larger than its data"
            )


@lowers("GatherND")
def gather_nd(f: Function, data: Tensor, indices: Tensor, *, batch_dims: int) -> Tensor:
    if not 0 <= batch_dims < indices.rank or not dims.is_static(indices.shape[-1]):
        raise Refusal("the last axis of its indices must have a fixed size, and come after the batch axes")
    *outer, depth = indices.shape
    if not 0 < depth <= data.rank - batch_dims:
        raise Refusal(f"its indices have {depth} coordinates, which its data does not")
    for axis in range(batch_dims):
        f.host.require_equal(data.shape[axis], outer[axis], "its data and indices differ in their batch axes")
    columns = [views.window(f, indices, [*[0] * len(outer), column], [*outer, 1]) for column in range(depth)]
    reads = {batch_dims + n: (views.reshape(f, column, outer), range(len(outer))) for n, column in enumerate(columns)}
    inner = batch_dims + depth
    shape = [*outer, *data.shape[inner:]]
    return _look_up(f, data, shape, {**reads}, lambda axis: axis if axis < batch_dims else axis - inner + len(outer))
