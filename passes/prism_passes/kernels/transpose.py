"""Transposing a batch of matrices. With dynamic sizes IREE would move one element at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

from prism_passes.codegen.elements import spell
from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect.types import DType
from prism_passes.kernels.executable import Workgroup

BLOCK_SIDE = 64


@dataclass(frozen=True)
class TransposeKernel:
    """Sizes: blocks, blocks per workgroup, the source's rows and columns. Buffers: the source; the result."""

    dtype: DType
    lanes: int
    name = "transpose"

    def write(self, workgroup: Workgroup) -> None:
        code, lanes, (blocks, blocks_per_group, rows, columns) = workgroup.code, self.lanes, workgroup.sizes
        source, result = workgroup.next_buffer(self.dtype), workgroup.next_buffer(self.dtype)

        def copy_square(start: Scalar, row: Scalar, column: Scalar) -> None:
            places = [start + (row + lane).minimum(rows - 1) * columns + column for lane in range(lanes)]
            for at in places:  # there are more rows than the processor follows by itself
                source.prefetch(at + BLOCK_SIDE, lanes)
            square = [source.load_first(at, columns - column, lanes) for at in places]
            for lane, values in enumerate(transposed(square)):
                count = (column + lane < columns).select(rows - row, 0)
                result.store_first(values, start + (column + lane) * rows + row, count)

        def squares(block: Scalar, size: Scalar) -> tuple[Scalar, Scalar, int]:
            return block * BLOCK_SIDE, ((block + 1) * BLOCK_SIDE).minimum(size), lanes

        def copy_block(block: Scalar) -> None:
            matrix, down, across = block.unraveled([0, rows.steps_of(BLOCK_SIDE), columns.steps_of(BLOCK_SIDE)])

            def copy_strip(row: Scalar) -> None:
                code.each(squares(across, columns), lambda column: copy_square(matrix * rows * columns, row, column))

            code.each(squares(down, rows), copy_strip)

        code.each(workgroup.share_of(blocks, blocks_per_group), copy_block)


def transposed(rows: Sequence[Scalar]) -> Sequence[Scalar]:
    """A square is transposed by interleaving its two halves, once for each bit of its size."""
    size = len(rows)

    def interleaved(first: Scalar, second: Scalar, start: int) -> Scalar:
        lanes = [start + lane // 2 + lane % 2 * size for lane in range(size)]
        spelled = spell(first.element, size)
        text = f"vector.shuffle {first.name}, {second.name} {lanes} : {spelled}, {spelled}"
        return first.code.value(text, first.element, size)

    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[: size // 2], rows[size // 2 :], strict=True)
        rows = [interleaved(first, second, start) for first, second in pairs for start in (0, size // 2)]
    return rows
