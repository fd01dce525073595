"""Transposing a batch of matrices. With dynamic sizes IREE would move one element at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from prism_passes.analysis import Constraints, Shaped, dims
from prism_passes.analysis.shapes.layout import permutation
from prism_passes.backend.codegen.expressions import Expr
from prism_passes.backend.codegen.workgroup import Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch, shared_out
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.selection import Kernel, selects
from prism_passes.dialect import types
from prism_passes.rewrite import Tensor, require
from prism_passes.rules.idioms import product

BLOCK_SIDE = 64


@selects("Transpose", cost=0.5, is_copy=True)
def exchange(device: Device, x: Tensor, *, perm: Sequence[int] | None) -> Tensor:
    """The axes from `cut` on change places with those between the first and `cut`, as between an image's layouts."""
    order, lanes = permutation(perm, x.rank), device.cpu.lanes(x.dtype)
    cut = order[1] if x.rank > 2 else 0
    require(cut > 1 and order == [0, *range(cut, x.rank), *range(1, cut)], "it is no batch of matrices")
    sides = [product(x.shape[1:cut]), product(x.shape[cut:])]
    is_wide = all(isinstance(side, Tensor) or side >= lanes for side in sides)
    require(x.dtype in types.FLOATS and is_wide and not x.is_constant, "plain loops are as fast")
    return Transpose(cut)(x)


@dataclass(frozen=True)
class Transpose(Kernel, name="transpose"):
    cut: int = field(compare=False)

    def infer(self, c: Constraints, x: Shaped) -> Shaped:
        return x.with_shape([x.shape[0], *x.shape[self.cut :], *x.shape[1 : self.cut]])

    def launch(self, f: FunctionBuilder, result: Shaped, x: TensorValue) -> TensorValue:
        rows, columns = dims.product(x.shape[1 : self.cut]), dims.product(x.shape[self.cut :])
        blocks = x.shape[0] * dims.steps_within(rows, BLOCK_SIDE) * dims.steps_within(columns, BLOCK_SIDE)
        groups, blocks_per_group = shared_out(blocks, BLOCK_SIDE**2)
        sizes = [blocks, blocks_per_group, rows, columns]
        return dispatch(f, self, groups, sizes, [x], [result], f.device.cpu.lanes(x.dtype))[0]

    def write(self, workgroup: Workgroup, lanes: int) -> None:
        code, (blocks, blocks_per_group, rows, columns) = workgroup.code, workgroup.sizes
        (source,), (result,) = workgroup.inputs, workgroup.results

        def copy_square(start: Expr, row: Expr, column: Expr) -> None:
            places = [start + (row + lane).minimum(rows - 1) * columns + column for lane in range(lanes)]
            for at in places:  # there are more rows than the processor follows by itself
                source.prefetch(at + BLOCK_SIDE, lanes)
            square = [source.load_first(at, columns - column, lanes) for at in places]
            for lane, values in enumerate(transposed(square)):
                count = (column + lane < columns).select(rows - row, 0)
                result.store_first(values, start + (column + lane) * rows + row, count)

        def squares(block: Expr, size: Expr) -> tuple[Expr, Expr, int]:
            return block * BLOCK_SIDE, ((block + 1) * BLOCK_SIDE).minimum(size), lanes

        def copy_block(block: Expr) -> None:
            matrix, down, across = block.unraveled([0, rows.steps_of(BLOCK_SIDE), columns.steps_of(BLOCK_SIDE)])

            def copy_strip(row: Expr) -> None:
                code.each(squares(across, columns), lambda column: copy_square(matrix * rows * columns, row, column))

            code.each(squares(down, rows), copy_strip)

        code.each(workgroup.share_of(blocks, blocks_per_group), copy_block)


def transposed(rows: Sequence[Expr]) -> Sequence[Expr]:
    """A square is transposed by interleaving its two halves, once for each bit of its size."""
    size = len(rows)

    def interleaved(first: Expr, second: Expr, start: int) -> Expr:
        return first.shuffled(second, [start + lane // 2 + lane % 2 * size for lane in range(size)])

    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[: size // 2], rows[size // 2 :], strict=True)
        rows = [interleaved(first, second, start) for first, second in pairs for start in (0, size // 2)]
    return rows
