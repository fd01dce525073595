"""A copy that broadcasts along axes which only the run shows. IREE would gather it element by element."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from prism_passes.analysis import Dim, dims
from prism_passes.backend.codegen.expressions import Expr
from prism_passes.backend.codegen.workgroup import Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, Read, TensorValue, dispatch, shared_out
from prism_passes.backend.emit.views import reshape
from prism_passes.dialect import types
from prism_passes.dialect.types import DType


@dataclass(frozen=True)
class BroadcastKernel:
    """Sizes: rows, rows per workgroup, the result's shape, the source's strides."""

    rank: int
    lanes: int
    name: ClassVar[str] = "broadcast"

    def write(self, workgroup: Workgroup) -> None:
        code, (rows, rows_per_group, *rest) = workgroup.code, workgroup.sizes
        (*shape, length), (*strides, step) = rest[: self.rank], rest[self.rank :]
        (source,), (result,) = workgroup.inputs, workgroup.results

        def copy_row(row: Expr) -> None:
            start = row.offset_in(shape, strides)

            def copy_vector(at: Expr) -> None:
                values = code.branch(
                    step.equals(0),
                    lambda: source.load(start).spread(self.lanes),
                    lambda: source.load_first(start + at, length - at, self.lanes),
                )
                result.store_first(values, row * length + at, length - at)

            code.each((0, length, self.lanes), copy_vector)

        code.each(workgroup.share_of(rows, rows_per_group), copy_row)


def broadcast_read(f: FunctionBuilder, x: TensorValue, sizes: Sequence[Dim], loops: Sequence[int]) -> Read:
    """How to read `x` in loops of these sizes, one for each of its axes, to which it is known to broadcast."""
    kept = [axis for axis in range(x.rank) if x.shape[axis] != 1 or sizes[axis] == 1]
    is_empty = x.count == 0 or 0 in sizes
    skips_an_inner_axis = bool(kept) and kept != list(range(kept[0], kept[-1] + 1))
    if f.processor is None and skips_an_inner_axis and not is_empty:  # IREE miscompiles such a map for Vulkan
        return _broadcast(f, x, sizes), loops
    x, sizes = reshape(f, x, [x.shape[axis] for axis in kept]), [sizes[axis] for axis in kept]
    if x.shape != tuple(sizes):
        x = f.empty(x.dtype, sizes) if is_empty else _broadcast(f, x, sizes)
    return x, [loops[axis] for axis in kept]


def _broadcast(f: FunctionBuilder, x: TensorValue, sizes: Sequence[Dim]) -> TensorValue:
    """Only at run time does it show whether an axis of unproven size has the full length or stretches from 1."""
    steps = [1 if own == size else dims.less(1, own) for own, size in zip(x.shape, sizes, strict=True)]
    if f.processor is None or x.dtype not in types.FLOATS:
        return f.remap(x, sizes, lambda axis, at: at if steps[axis] == 1 else at * f.scalar(steps[axis]))
    strides = [step * dims.product(x.shape[axis + 1 :]) for axis, step in enumerate(steps)]
    groups, rows_per_group = shared_out(rows := dims.product(sizes[:-1]), sizes[-1])
    kernel = BroadcastKernel(x.rank, f.processor.lanes(x.dtype))
    return dispatch(f, kernel, groups, [rows, rows_per_group, *sizes, *strides], [x], [x.with_shape(sizes)])[0]


def elementwise(
    f: FunctionBuilder, dtype: DType, body: Callable[..., Expr], *operands: TensorValue, shape: Sequence[Dim] = ()
) -> TensorValue:
    """Apply `body` to operands that broadcast to each other and to `shape`."""
    full = f.broadcast(shape, *(x.shape for x in operands))
    reads = [broadcast_read(f, x, full[len(full) - x.rank :], range(len(full) - x.rank, len(full))) for x in operands]
    return f.compute(dtype, full, body, reads)


def broadcast_to(f: FunctionBuilder, x: TensorValue, shape: Sequence[Dim], dtype: DType | None = None) -> TensorValue:
    """As in Expand, the shape may also stretch to `x`."""
    return elementwise(f, x.dtype if dtype is None else dtype, lambda value: value, x, shape=shape)
