"""A copy that broadcasts along axes which only the run shows. IREE would gather it element by element."""

from dataclasses import dataclass

from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect.types import DType
from prism_passes.kernels.executable import Workgroup


@dataclass(frozen=True)
class StretchKernel:
    """Sizes: rows, rows per workgroup, the result's shape, the source's strides. Buffers: the source; the result."""

    dtype: DType
    rank: int
    lanes: int
    name = "stretch"

    def write(self, workgroup: Workgroup) -> None:
        code, (rows, rows_per_group, *rest) = workgroup.code, workgroup.sizes
        (*shape, length), (*strides, step) = rest[: self.rank], rest[self.rank :]
        source, result = workgroup.next_buffer(self.dtype), workgroup.next_buffer(self.dtype)

        def copy_row(row: Scalar) -> None:
            start = row.offset_in(shape, strides)

            def copy_vector(at: Scalar) -> None:
                values = code.branch(
                    step.equals(0),
                    lambda: source.load(start).spread(self.lanes),
                    lambda: source.load_first(start + at, length - at, self.lanes),
                )
                result.store_first(values, row * length + at, length - at)

            code.each((0, length, self.lanes), copy_vector)

        code.each(workgroup.share_of(rows, rows_per_group), copy_row)
