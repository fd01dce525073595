"""Indices that are data. Each is clamped before its use and reported afterwards, so nothing leaves a tensor."""

from prism_passes.codegen.elements import INDEX
from prism_passes.codegen.scalars import Scalar
from prism_passes.lowering import dims
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.folds import forbid
from prism_passes.lowering.function import Function
from prism_passes.lowering.tensor import Tensor

OUT_OF_RANGE = "an index is outside the tensor it points into"


def check_indices(f: Function, indices: Tensor, size: Dim) -> None:
    message = f"{OUT_OF_RANGE}, which has {size} entries on that axis" if dims.is_static(size) else OUT_OF_RANGE
    if indices.count == 0:
        return
    if indices.constant is not None:
        for extreme in int(indices.constant.min()), int(indices.constant.max()):
            f.host.require(dims.is_index(extreme, size), message)
        return
    # Clamping needs an entry to clamp to.
    f.host.require(dims.either(dims.less(0, size), dims.equal(indices.count, 0)), message)
    forbid(f, indices, lambda index: is_outside(index.to(INDEX), f.host.scalar(size)), message)


def is_outside(index: Scalar, size: Scalar) -> Scalar:
    return (index >= size) | (index < -size)


def from_the_front(index: Scalar, size: Scalar) -> Scalar:
    return (index < 0).select(index + size, index)


def clamped(index: Scalar, size: Scalar) -> Scalar:
    return from_the_front(index, size).minimum(size - 1).maximum(0)


def require_within(f: Function, indices: Tensor, data: Tensor, axis: int) -> None:
    f.host.require(int(indices.rank == data.rank), "its data and indices differ in rank")
    for other in range(data.rank):
        if other != axis:
            f.host.require(
                dims.at_most(indices.shape[other], data.shape[other]), "its indices are larger than its data"
            )
