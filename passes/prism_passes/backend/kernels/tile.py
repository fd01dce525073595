"""The heart of the products: a tile of sums that stays in the vector registers."""

from collections.abc import Callable, Sequence

from prism_passes.analysis import Dim, dims
from prism_passes.backend.codegen.expressions import Expr
from prism_passes.backend.codegen.workgroup import Processor
from prism_passes.dialect.types import DType

TILE_ROWS = 6
STEPS_UNROLLED = 4


def tile_columns(processor: Processor, dtype: DType, wanted: int | None) -> int:
    """Enough to fill three quarters of the registers, unless fewer are wanted."""
    columns = processor.registers * 3 // 4 // TILE_ROWS * processor.lanes(dtype)
    while wanted and wanted <= columns // 2:
        columns //= 2
    return columns


def blocks_of_tiles(rows: Dim, most: int) -> tuple[Dim, Dim]:
    """How many blocks of about equal size the rows make, and how many rows each has."""
    blocks = dims.steps_within(rows, most)
    return blocks, dims.steps_within(rows, dims.maximum(blocks, 1) * TILE_ROWS) * TILE_ROWS


def tile_rows(first: Expr, end: Expr) -> list[Expr]:
    """Past the end, the last row repeats."""
    return [(first + offset).minimum(end - 1) for offset in range(TILE_ROWS)]


def add_products(
    sums: Sequence[Expr],
    steps: Expr,
    left: Callable[[int, Expr], Expr],
    right: Callable[[Expr], Expr],
    prefetch: Callable[[Expr], None] | None = None,
) -> list[Expr]:
    """Each step adds the number `left(row, step)` times the vector `right(step)` to each row of sums.

    One step in `STEPS_UNROLLED` calls `prefetch(step)`, so that the arithmetic hides the wait for memory.
    """

    def add(step: Expr, *so_far: Expr) -> Sequence[Expr]:
        vector = right(step)
        return [vector.apply("vector.fma", left(row, step), total) for row, total in enumerate(so_far)]

    if prefetch is None:
        return steps.code.loop((0, steps, 1), sums, add)

    def add_several(first: Expr, *before: Expr) -> Sequence[Expr]:
        prefetch(first)
        so_far: Sequence[Expr] = before
        for offset in range(STEPS_UNROLLED):
            so_far = add(first + offset, *so_far)
        return so_far

    unrolled = steps & -STEPS_UNROLLED
    sums = steps.code.loop((0, unrolled, STEPS_UNROLLED), sums, add_several)
    return steps.code.loop((unrolled, steps, 1), sums, add)
