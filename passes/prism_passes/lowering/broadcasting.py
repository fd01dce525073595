"""Broadcasting, where sizes that are not provably equal may turn out to be 1."""

from collections.abc import Callable, Sequence

from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.kernels.stretch import StretchKernel
from prism_passes.lowering import dims
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.dispatch import dispatch, shared_out
from prism_passes.lowering.function import Function, Read
from prism_passes.lowering.tensor import Tensor
from prism_passes.lowering.views import channels_first, channels_last, reshape

_CANNOT_BROADCAST = "the shapes of its inputs do not broadcast"


def broadcast_shape(f: Function, *shapes: Sequence[Dim]) -> list[Dim]:
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            one_stretches = dims.either(dims.equal(size, 1), dims.equal(result[axis], 1))
            f.host.require(dims.either(dims.equal(size, result[axis]), one_stretches), _CANNOT_BROADCAST)
            result[axis] = dims.broadcast(result[axis], size)
    return result


def broadcast_read(f: Function, x: Tensor, sizes: Sequence[Dim], loops: Sequence[int]) -> Read:
    """How to read `x` in loops of these sizes, one for each of its axes, to which it is known to broadcast."""
    kept = [axis for axis in range(x.rank) if x.shape[axis] != 1 or sizes[axis] == 1]
    is_empty = x.count == 0 or 0 in sizes
    skips_an_inner_axis = bool(kept) and kept != list(range(kept[0], kept[-1] + 1))
    if f.processor is None and skips_an_inner_axis and not is_empty:  # IREE miscompiles such a map for Vulkan
        return _stretched(f, x, sizes), loops
    x, sizes = reshape(f, x, [x.shape[axis] for axis in kept]), [sizes[axis] for axis in kept]
    if not dims.same_shape(x.shape, sizes):
        x = f.empty(x.dtype, sizes) if is_empty else _stretched(f, x, sizes)
    return x, [loops[axis] for axis in kept]


def _stretched(f: Function, x: Tensor, sizes: Sequence[Dim]) -> Tensor:
    """Only at run time does it show whether an axis of unproven size has the full length or stretches from 1."""
    steps = [1 if dims.same(own, size) else dims.less(1, own) for own, size in zip(x.shape, sizes, strict=True)]
    if f.processor is None or x.dtype not in types.FLOATS:
        return f.remap(x, sizes, lambda axis, at: at if steps[axis] == 1 else at * f.host.scalar(steps[axis]))
    strides = [step * dims.product(x.shape[axis + 1 :]) for axis, step in enumerate(steps)]
    groups, rows_per_group = shared_out(rows := dims.product(sizes[:-1]), sizes[-1])
    kernel = StretchKernel(x.dtype, x.rank, f.processor.lanes(x.dtype))
    return dispatch(f, kernel, groups, [rows, rows_per_group, *sizes, *strides], [x], [(x.dtype, sizes)])[0]


def elementwise(
    f: Function, dtype: DType, body: Callable[..., Scalar], *operands: Tensor, shape: Sequence[Dim] = ()
) -> Tensor:
    """Apply `body` to operands that broadcast to each other and to `shape`."""
    full = broadcast_shape(f, shape, *(x.shape for x in operands))
    if not shape and any(x.with_channels_last and x.rank == len(full) for x in operands):
        images = [channels_last(f, reshape(f, x, [*[1] * (len(full) - x.rank), *x.shape])) for x in operands]
        return channels_first(f, elementwise(f, dtype, body, *images))
    reads = [broadcast_read(f, x, full[len(full) - x.rank :], range(len(full) - x.rank, len(full))) for x in operands]
    return f.compute(dtype, full, body, reads)


def broadcast_to(f: Function, x: Tensor, shape: Sequence[Dim], dtype: DType | None = None) -> Tensor:
    """As in Expand, the shape may also stretch to `x`."""
    return elementwise(f, x.dtype if dtype is None else dtype, lambda value: value, x, shape=shape)
