"""The matrix product kernel: [batch, M, K] times [batch, K, N], of which either may be stored transposed.

IREE's own is fast only with data tiling, and both of its ways of doing that compute some dynamic shapes wrongly.

A workgroup takes a panel of columns and a block of rows. It copies the panel to its stack a slab at a time, where the
slab stays in the first-level cache whatever N is, and runs over the rows with a tile of sums held in registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.kernels.buffer import first_lanes
from prism_passes.kernels.executable import Workgroup
from prism_passes.kernels.tile import TILE_ROWS, add_products, tile_rows
from prism_passes.kernels.transpose import transposed

MOST_ROWS_PER_WORKGROUP = 520
_SLAB_BYTES = 30 * 1024  # IREE allows a workgroup 32 KiB of stack
_SLAB_ROWS_FETCHED_PER_TILE = 2
_MOST_EXACT_TERMS = 256
"""So many products of bytes add up to less than 2^24, as far as float32 holds every integer."""


@dataclass(frozen=True)
class MatMulKernel:
    """Sizes: M, N, K, panels, row blocks, rows in a block. Buffers: the factors; the product.

    If the right factor holds bytes, the left holds differences of bytes in float32, and the product is exact.
    """

    dtype: DType
    right_dtype: DType
    columns: int
    lanes: int
    left_is_transposed: bool = False
    right_is_transposed: bool = False
    right_is_in_panels: bool = False
    """One matrix, as [panels, K, columns]."""
    name = "matmul"

    @property
    def product_dtype(self) -> DType:
        return types.widened(self.dtype) if self.right_dtype in types.FLOATS else types.INT32

    def write(self, workgroup: Workgroup) -> None:
        _Block(self, workgroup).write()


class _Block:
    """The part of the product that one workgroup computes."""

    def __init__(self, kernel: MatMulKernel, workgroup: Workgroup) -> None:
        self.kernel, self.code, wide = kernel, workgroup.code, types.widened(kernel.dtype)
        self.m, self.n, self.k, panels, blocks, rows = workgroup.sizes
        dtypes = kernel.dtype, kernel.right_dtype, kernel.product_dtype
        self.left, self.right, self.product = map(workgroup.next_buffer, dtypes)
        self.depth = _SLAB_BYTES // (kernel.columns * wide.itemsize) // kernel.lanes * kernel.lanes
        if kernel.product_dtype == types.INT32:
            self.depth = min(self.depth, _MOST_EXACT_TERMS)
        self.slab = workgroup.stack_buffer(wide, self.depth * kernel.columns)
        self.matrix = workgroup.number / panels / blocks
        self.column = workgroup.number % panels * kernel.columns
        self.first_row = workgroup.number / panels % blocks * rows
        self.end_row = (self.first_row + rows).minimum(self.m)
        self.width = (self.n - self.column).minimum(kernel.columns)

    def write(self) -> None:
        def add_slab(start: Scalar) -> None:
            count = (self.k - start).minimum(self.depth)
            (self._copy_transposed if self.kernel.right_is_transposed else self._copy)(start, count)
            self.code.each((self.first_row, self.end_row, TILE_ROWS), lambda row: self._add_tile(row, start, count))

        self.code.each((0, self.k.maximum(1), self.depth), add_slab)  # with K = 0, one empty slab writes the zeros

    def _left_at(self, row: Scalar, inner: Scalar) -> Scalar:
        if self.kernel.left_is_transposed:
            return (self.matrix * self.k + inner) * self.m + row
        return (self.matrix * self.m + row) * self.k + inner

    def _right_at(self, inner: Scalar, column: Scalar) -> Scalar:
        if self.kernel.right_is_in_panels:
            return column * self.k + inner * self.kernel.columns
        if self.kernel.right_is_transposed:
            return (self.matrix * self.n + column) * self.k + inner
        return (self.matrix * self.k + inner) * self.n + column

    def _copy(self, start: Scalar, count: Scalar) -> None:
        def copy_row(step: Scalar) -> None:
            row = self.right.load_first(self._right_at(start + step, self.column), self.width, self.kernel.columns)
            self.slab.store(row, step * self.kernel.columns)

        self.code.each((0, count, 1), copy_row)

    def _copy_transposed(self, start: Scalar, count: Scalar) -> None:
        lanes = self.kernel.lanes

        def copy_square(offset: Scalar, step: Scalar) -> None:
            # Past the end the last column repeats. Its sums are not stored.
            columns = [(self.column + offset + lane).minimum(self.n - 1) for lane in range(lanes)]
            rows = [self.right.load_first(self._right_at(start + step, each), count - step, lanes) for each in columns]
            for lane, row in enumerate(transposed(rows)):
                self.slab.store(row, (step + lane) * self.kernel.columns + offset)

        across = (0, self.kernel.columns, lanes)
        self.code.each(across, lambda offset: self.code.each((0, count, lanes), lambda step: copy_square(offset, step)))

    def _add_tile(self, row: Scalar, start: Scalar, count: Scalar) -> None:
        columns = self.kernel.columns
        rows = tile_rows(row, self.end_row)
        places = [(self.matrix * self.m + each) * self.n + self.column for each in rows]
        for place in places:
            self.product.prefetch(place, columns + 1)
        self._prefetch_slab((row - self.first_row) / TILE_ROWS, start + self.depth)
        sums = [x.to(self.product.element) for x in self._sums([self._left_at(each, start) for each in rows], count)]
        is_first = start.equals(0)

        def store(is_whole: bool) -> None:
            mask = None if is_whole else first_lanes(self.code, self.width, columns)

            def added(at: Scalar, total: Scalar) -> Scalar:
                return total + (
                    self.product.load(at, columns) if mask is None else self.product.load_masked(at, mask, 0)
                )

            def write(values: Sequence[Scalar]) -> None:
                for place, value in zip(places, values, strict=True):
                    self.product.store(value, place, mask)

            self.code.when(is_first, lambda: write(sums), lambda: write(list(map(added, places, sums))))

        self.code.when(self.width.equals(columns), lambda: store(True), lambda: store(False))

    def _sums(self, starts: Sequence[Scalar], count: Scalar) -> list[Scalar]:
        """Starting each slab from zero keeps the rounding error of a long sum small."""
        columns = self.kernel.columns

        def left(row: int, step: Scalar) -> Scalar:
            return self.left.load(starts[row] + (step * self.m if self.kernel.left_is_transposed else step))

        zeros = [self.code.constant(0, self.slab.element, columns)] * TILE_ROWS
        return add_products(zeros, count, left, lambda step: self.slab.load(step * columns, columns))

    def _prefetch_slab(self, tile: Scalar, start: Scalar) -> None:
        """Each tile fetches a little of the next slab, whose rows are too far apart for the processor to foresee."""
        if self.kernel.right_is_transposed:
            at = self._right_at(start, self.column + tile)
            self.code.when(tile < self.kernel.columns, lambda: self.right.prefetch(at, self.depth + 1, level=2))
            return
        first = tile * _SLAB_ROWS_FETCHED_PER_TILE

        def fetch() -> None:
            for row in range(_SLAB_ROWS_FETCHED_PER_TILE):
                self.right.prefetch(self._right_at(start + first + row, self.column), self.kernel.columns + 1, level=2)

        self.code.when(first < (self.k - start).minimum(self.depth), fetch)
