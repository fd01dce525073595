"""How the matrix kernels share out a product, and walk their share.

A workgroup takes a block of rows, which stays in the second-level cache, and a few panels of columns. It takes a panel
a slab at a time, which stays in the first-level cache, and runs over the rows with a tile of sums held in registers.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from prism_passes.analysis import Dim, dims
from prism_passes.backend.codegen.expressions import Element, Expr
from prism_passes.backend.codegen.workgroup import Workgroup
from prism_passes.backend.kernels.epilogue import Finishing, Output
from prism_passes.backend.kernels.tile import TILE_ROWS, Tile, blocks_of_tiles, tile_rows
from prism_passes.dialect.types import Array

MOST_ROWS_PER_WORKGROUP = 520
SLAB_BYTES = 30 * 1024
_BYTES_OF_A_BLOCK = 192 * 1024
_BYTES_OF_PANELS = 32 * 1024
_BYTES_OF_PANELS_FOR_ONE_TILE = 256 * 1024
"""Then the time goes to reading them, which is fastest in long runs."""


def in_panels(matrix: Array, columns: int) -> Array:
    """[K, N, ...] as [panels, K, columns, ...], with zeros beyond the last column."""
    depth, width, *rest = matrix.shape
    whole, panels = width // columns, np.zeros((-(-width // columns), depth, columns, *rest), matrix.dtype)
    panels[:whole] = matrix[:, : whole * columns].reshape(depth, whole, columns, *rest).swapaxes(0, 1)
    panels[whole:, :, : width % columns] = matrix[:, whole * columns :]
    return panels


def rows_in_cache(row_bytes: int) -> int:
    return min(max(_BYTES_OF_A_BLOCK // max(row_bytes, 1), 8 * TILE_ROWS), MOST_ROWS_PER_WORKGROUP // 2)


def shared_out(m: Dim, n: Dim, k: Dim, columns: int, most_rows: int, panel_bytes: int | None) -> tuple[Dim, list[Dim]]:
    """The workgroups of one matrix, and the sizes that a `Block` takes."""
    many, few = (max(size // (panel_bytes or size), 1) for size in (_BYTES_OF_PANELS, _BYTES_OF_PANELS_FOR_ONE_TILE))
    width = columns * dims.select(dims.less(TILE_ROWS, m), many, few)
    across, (blocks, rows) = dims.steps_within(n, width), blocks_of_tiles(m, most_rows)
    return across * blocks, [m, n, k, across, width, blocks, rows]


class Block(ABC):
    """The part of a product that one workgroup computes."""

    def __init__(self, kernel: Finishing, workgroup: Workgroup, element: Element, columns: int) -> None:
        self.code, self.columns = workgroup.code, columns
        self.m, self.n, self.k, across, width, blocks, rows = workgroup.sizes[:7]
        self.output, self.tile = Output(kernel, workgroup), Tile(workgroup, element, columns)
        self.matrix, block, place = workgroup.number.unraveled([0, blocks, across])
        self.first_row, self.first_column = block * rows, place * width
        self.end_row, self.end_column = (self.first_row + rows).minimum(self.m), (place * width + width).minimum(self.n)
        self.tiles = (self.end_row - self.first_row).steps_of(TILE_ROWS).maximum(1)

    def write(self, depth: Expr) -> None:
        """In slabs of this depth. Starting each from zero keeps the rounding error of a long sum small."""

        def write_panel(column: Expr) -> None:
            def add_slab(start: Expr) -> None:
                self.prepare(column, start, count := (self.k - start).minimum(depth))
                rows = self.first_row, self.end_row, TILE_ROWS
                self.code.each(rows, lambda row: self._add_tile(row, column, start, count))

            self.code.each((0, self.k.maximum(1), depth), add_slab)  # with K = 0, one empty slab writes the zeros

        self.code.each((self.first_column, self.end_column, self.columns), write_panel)

    def prepare(self, column: Expr, start: Expr, count: Expr) -> None:  # noqa: B027
        """Before the tiles of a slab."""

    @abstractmethod
    def sums(self, zeros: list[Expr], rows: Sequence[Expr], column: Expr, start: Expr, count: Expr) -> Sequence[Expr]:
        """Of these rows with one slab."""

    def finish(self, total: Expr, row: Expr, column: Expr, start: Expr, count: Expr) -> None:
        """The result holds the sums of the slabs so far."""
        at, width = self.place(row, column), self.n - column
        result = self.output.buffer.of_bits(total.element)
        total = self.code.branch(
            start.equals(0), lambda: total, lambda: total + result.load_first(at, width, self.columns)
        )
        self.code.when(
            start + count < self.k,
            lambda: result.store_first(total, at, width),
            lambda: self.output.store(total, at, column, width),
        )

    def place(self, row: Expr, column: Expr) -> Expr:
        return (self.matrix * self.m + row) * self.n + column

    def tile_number(self, row: Expr) -> Expr:
        return (row - self.first_row) / TILE_ROWS

    def _add_tile(self, first: Expr, column: Expr, start: Expr, count: Expr) -> None:
        height = (self.end_row - first).minimum(TILE_ROWS)
        for row in tile_rows(first, self.end_row):
            self.output.prefetch(self.place(row, column), self.columns)
        self.tile.fill(
            height, lambda zeros: self.sums(zeros, tile_rows(first, self.end_row, len(zeros)), column, start, count)
        )
        self.code.each((0, height, 1), lambda row: self.finish(self.tile.row(row), first + row, column, start, count))
