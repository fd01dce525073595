"""The heart of the products: a tile of sums that stays in the vector registers."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from prism_passes.analysis import Dim, dims
from prism_passes.backend.codegen.expressions import Element, Expr
from prism_passes.backend.codegen.workgroup import CACHE_LINE_BITS, Buffer, Processor, Workgroup
from prism_passes.dialect.types import DType

TILE_ROWS = 6
_HEIGHTS = (TILE_ROWS, 4, 1)
_STEPS_UNROLLED = 4

MultiplyAdd: TypeAlias = Callable[[Expr, Expr, Expr], Expr]
"""Of a vector, a number and a vector of sums."""


def tile_columns(processor: Processor, dtype: DType, wanted: int | None = None) -> int:
    """Enough to fill three quarters of the registers, unless fewer are wanted."""
    columns = processor.registers * 3 // 4 // TILE_ROWS * processor.lanes(dtype)
    while wanted and wanted <= columns // 2:
        columns //= 2
    return columns


def blocks_of_tiles(rows: Dim, most: int) -> tuple[Dim, Dim]:
    """How many blocks of about equal size the rows make, and how many rows each has."""
    blocks = dims.steps_within(rows, most)
    return blocks, dims.steps_within(rows, dims.maximum(blocks, 1) * TILE_ROWS) * TILE_ROWS


def tile_rows(first: Expr, end: Expr, height: int = TILE_ROWS) -> list[Expr]:
    """Past the end, the last row repeats."""
    return [(first + offset).minimum(end - 1) for offset in range(height)]


def fused(vector: Expr, number: Expr, total: Expr) -> Expr:
    return vector.apply("vector.fma", number, total)


def add_products(
    sums: Sequence[Expr],
    steps: Expr,
    left: Callable[[int, Expr], Expr],
    right: Callable[[Expr], Expr],
    prefetch: Callable[[Expr], None] = lambda step: None,
    multiply_add: MultiplyAdd = fused,
) -> list[Expr]:
    """Each step adds the number `left(row, step)` times the vector `right(step)` to each row of sums.

    Every few steps it calls `prefetch(step)`, so that the arithmetic hides the wait for memory.
    """
    code, height = steps.code, len(sums)

    def add(step: Expr, *so_far: Expr) -> Sequence[Expr]:
        vector = right(step)
        return [multiply_add(vector, left(row, step), total) for row, total in enumerate(so_far)]

    def add_several(first: Expr, *before: Expr) -> Sequence[Expr]:
        if height > 1:
            prefetch(first)
        totals = list(before)
        for offset in range(_STEPS_UNROLLED):
            turn = offset * height % len(totals)
            step = first + offset if height > 1 else (first + unrolled * offset) / _STEPS_UNROLLED
            totals[turn : turn + height] = add(step, *totals[turn : turn + height])
        return totals

    # With one row, each step would wait for the one before, and all for memory. So each quarter of the steps has a sum
    # of its own, and the processor prefetches four streams, faster than hints do.
    spare = [sums[0].like(0)] * (_STEPS_UNROLLED - 1) if height == 1 else []
    unrolled = steps & -_STEPS_UNROLLED
    sums = code.loop((0, unrolled, _STEPS_UNROLLED), [*sums, *spare], add_several)
    return code.loop((unrolled, steps, 1), [functools.reduce(operator.add, sums)] if spare else sums, add)


def prefetcher(
    buffer: Buffer, start: Expr, step_length: int, steps: Expr, tile: Expr, tiles: Expr
) -> Callable[..., None]:
    """Weights come from main memory. So while tiles work on some steps, each fetches a share of as many more."""
    count = max(2 * step_length * buffer.stored.bits // CACHE_LINE_BITS, 1)
    pace = (tiles + (step_length - 1)) / tiles
    first, gap = start + tile * pace * steps, pace * _STEPS_UNROLLED / count

    def prefetch(step: Expr) -> None:
        for line in range(count):
            buffer.prefetch(first + step * pace + gap * line, 1, level=2)

    return prefetch


class Tile:
    """Finished sums wait on the stack, so that what follows is written once, whatever the tile's height."""

    def __init__(self, workgroup: Workgroup, element: Element, columns: int, count: int = 1) -> None:
        self._code, self._columns = workgroup.code, columns
        self._buffer = workgroup.stack_buffer(element, count * TILE_ROWS * columns)

    def fill(self, rows: Expr, add: Callable[[list[Expr]], Sequence[Expr]], number: Expr | int = 0) -> None:
        """`add` gets a row of zeros for each of at least so many rows, and gives their sums."""

        def of_height(height: int, *lower: int) -> None:
            def write() -> None:
                zeros = [self._code.constant(0, self._buffer.element, self._columns)] * height
                for row, total in enumerate(add(zeros)):
                    self._buffer.store(total, self._at(rows.like(row), number))

            if lower:
                self._code.when(rows > lower[0], write, lambda: of_height(*lower))
            else:
                write()

        of_height(*_HEIGHTS)

    def row(self, row: Expr, number: Expr | int = 0) -> Expr:
        return self._buffer.load(self._at(row, number), self._columns)

    def _at(self, row: Expr, number: Expr | int) -> Expr:
        return (row + number * TILE_ROWS) * self._columns
