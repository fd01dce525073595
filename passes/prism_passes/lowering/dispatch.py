"""Calling a vector kernel from the function being written."""

from collections.abc import Sequence

from prism_passes.codegen.elements import I32
from prism_passes.dialect.types import DType
from prism_passes.errors import Refusal
from prism_passes.kernels.class_axis import ClassAxis
from prism_passes.kernels.executable import Kernel, executable
from prism_passes.kernels.processor import Processor
from prism_passes.kernels.tile import TILE_ROWS
from prism_passes.lowering import dims
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.function import Function
from prism_passes.lowering.tensor import Tensor

_ELEMENTS_PER_WORKGROUP = 2**16
"""Enough to hide the cost of scheduling a workgroup, and few enough to spread small batches over the cores."""


def processor_of(f: Function) -> Processor:
    if f.processor is None:
        raise Refusal("its kernel is for CPUs")
    return f.processor


def shared_out(tasks: Dim, elements_in_each: Dim) -> tuple[Dim, Dim]:
    """How many workgroups there are, and how many tasks each takes."""
    tasks_per_group = dims.quotient(_ELEMENTS_PER_WORKGROUP, elements_in_each + 1) + 1
    return dims.maximum(dims.steps_within(tasks, tasks_per_group), 1), tasks_per_group


def blocks_of_tiles(rows: Dim, most: int) -> tuple[Dim, Dim]:
    """How many blocks of about equal size the rows make, and how many rows each has."""
    blocks = dims.steps_within(rows, most)
    return blocks, dims.steps_within(rows, dims.maximum(blocks, 1) * TILE_ROWS) * TILE_ROWS


def along_axis(f: Function, x: Tensor, axis: int) -> tuple[ClassAxis, Dim, list[Dim]]:
    """For a kernel that walks this axis: its layout, its number of workgroups, and its sizes."""
    batch, classes, inner = dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :])
    layout = ClassAxis(classes if dims.is_static(classes) else None, inner == 1, processor_of(f).lanes(x.dtype))
    tasks = batch * dims.steps_within(inner, layout.positions_per_task)
    groups, tasks_per_group = shared_out(tasks, classes * layout.positions_per_task)
    return layout, groups, [tasks, tasks_per_group, classes, inner]


def dispatch(
    f: Function,
    kernel: Kernel,
    workgroups: Dim,
    sizes: Sequence[Dim],
    inputs: Sequence[Tensor],
    results: Sequence[tuple[DType, Sequence[Dim]]],
) -> list[Tensor]:
    if kernel not in f.kernels:
        f.kernels[kernel] = f"{kernel.name}_{len(f.kernels)}"
        f.globals.append(executable(f.kernels[kernel], kernel, len(sizes), len(inputs), len(results)))
    for _, shape in results:
        f.host.require_room(shape)
    for size in (workgroups, *sizes):
        f.host.require(dims.less(size, 2**31), "a size is beyond the kernel's limit of 2^31")
    scalars = [f.host.scalar(size).to(I32) for size in sizes]
    # IREE cannot bind a tensor that is known to be empty. The kernel will not touch its stand-in.
    inputs = [f.full(x.dtype, [1], 0) if x.count == 0 else (x.unreshaped or x) for x in inputs]
    outputs = [(dtype, [1] if 0 in shape else shape) for dtype, shape in results]
    operands = ", ".join([*(scalar.name for scalar in scalars), *(x.name for x in inputs)])
    operand_types = [*(scalar.type for scalar in scalars), *(f.shaped_type(x.dtype, x.shape) for x in inputs)]
    result_types = [f.shaped_type(dtype, shape) for dtype, shape in outputs]
    symbol = f.kernels[kernel]
    text = (
        f"flow.dispatch @{symbol}::@{symbol}[{f.host.scalar(workgroups).name}]({operands}) "
        f": ({', '.join(operand_types)}) -> ({', '.join(result_types)})"
    )
    return [
        f.empty(dtype, shape) if 0 in shape else Tensor(dtype, shape, name)
        for (dtype, shape), name in zip(results, f.code.assign_many(text, len(results)), strict=True)
    ]
