"""The matrix product kernel: [batch, M, K] times [batch, K, N], of which either may be stored transposed.

IREE's own is fast only with data tiling, and both of its ways of doing that compute some dynamic shapes wrongly.

A workgroup takes a panel of columns and a block of rows. It copies the panel to its stack a slab at a time, where the
slab stays in the first-level cache whatever N is, and runs over the rows with a tile of sums held in registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from prism_passes.analysis import Constraints, Shaped, dims
from prism_passes.analysis.shapes.reductions import matmul
from prism_passes.backend.codegen.expressions import Expr
from prism_passes.backend.codegen.workgroup import Workgroup, first_lanes
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels.tile import TILE_ROWS, add_products, blocks_of_tiles, tile_columns, tile_rows
from prism_passes.backend.kernels.transpose import transposed
from prism_passes.backend.linalg.reduction import stacked
from prism_passes.backend.selection import Kernel, selects
from prism_passes.dialect import types
from prism_passes.rewrite import Tensor, require

MOST_ROWS_PER_WORKGROUP = 520
_SLAB_BYTES = 30 * 1024  # IREE allows a workgroup 32 KiB of stack
_SLAB_ROWS_FETCHED_PER_TILE = 2
_MOST_EXACT_TERMS = 256
"""So many products of bytes add up to less than 2^24, as far as float32 holds every integer."""


@selects("MatMul", cost=0.5)
def of_floats(device: Device, a: Tensor, b: Tensor) -> Tensor:
    require(a.dtype in types.FLOATS, "its kernel is for floats")
    y = _product(device, a.unsqueeze([0] * (a.rank == 1)), b.unsqueeze([1] * (b.rank == 1)))
    return y.squeeze([-2] * (a.rank == 1) + [-1] * (b.rank == 1))


@selects("MatMulInteger", cost=0.5)
def of_bytes(device: Device, a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """The kernel reads the right factor as the bytes that it is, so its zero point is made up for afterwards."""
    require(min(a.rank, b.rank) >= 2, "its kernel is for matrices")
    left = a.cast(types.FLOAT32)
    if a_zero is not None:
        left -= a_zero.cast(types.FLOAT32).unsqueeze([1] * (a_zero.rank == 1))
    y = _product(device, left, b)
    if b_zero is None or (b_zero.constant is not None and not b_zero.constant.any()):
        return y
    return y - left.cast(types.INT32).sum(-1) * b_zero.cast(types.INT32)


def _product(device: Device, a: Tensor, b: Tensor) -> Tensor:
    n = b.type.size(-1)
    return MatMul(tile_columns(device.cpu, a.dtype, n and max(n, device.cpu.lanes(a.dtype))))(a, b)


@dataclass(frozen=True)
class MatMul(Kernel, name="matmul"):
    """If the right factor holds bytes, the left holds differences of bytes in float32, and the product is exact."""

    columns: int
    left_layout: str = "rows"
    """Or "columns", if it is stored transposed."""
    right_layout: str = "rows"
    """Likewise; or "panels", for one matrix of this `width` as [panels, K, columns]."""
    width: int | None = field(default=None, compare=False)

    def infer(self, c: Constraints, a: Shaped, b: Shaped) -> Shaped:
        shape = matmul(c, self._as_rows(a, self.left_layout), self._as_rows(b, self.right_layout)).shape
        return Shaped(types.widened(a.dtype) if b.dtype in types.FLOATS else types.INT32, shape)

    def _as_rows(self, x: Shaped, layout: str) -> Shaped:
        shapes = {"rows": x.shape, "columns": (*x.shape[:-2], *x.shape[:-3:-1]), "panels": (x.shape[1], self.width)}
        require(layout in shapes, f"'{layout}' is not a layout that it has")
        return x.with_shape(shapes[layout])

    def launch(self, f: FunctionBuilder, result: Shaped, a: TensorValue, b: TensorValue) -> TensorValue:
        if 0 in result.shape:
            return f.empty(result.dtype, result.shape)
        (*batch, m, n), k = result.shape, self._as_rows(a, self.left_layout).shape[-1]
        if self._as_rows(b, self.right_layout).rank == 2 and self.left_layout == "rows":  # all rows make one product
            batch, m = [], dims.product(batch) * m
        left = stacked(f, a, batch, a.shape[-2:]) if batch else a
        right = stacked(f, b, batch, b.shape[-2:]) if batch and self.right_layout != "panels" else b
        panels, (blocks, rows) = dims.steps_within(n, self.columns), blocks_of_tiles(m, MOST_ROWS_PER_WORKGROUP)
        workgroups, sizes = dims.product(batch) * panels * blocks, [m, n, k, panels, blocks, rows]
        return dispatch(f, self, workgroups, sizes, [left, right], [result], f.device.cpu.lanes(a.dtype))[0]

    def write(self, workgroup: Workgroup, lanes: int) -> None:
        _Block(self, workgroup, lanes).write()


class _Block:
    """The part of the product that one workgroup computes."""

    def __init__(self, kernel: MatMul, workgroup: Workgroup, lanes: int) -> None:
        self.kernel, self.code, self.lanes = kernel, workgroup.code, lanes
        self.m, self.n, self.k, panels, blocks, rows = workgroup.sizes
        (self.left, self.right), (self.product,) = workgroup.inputs, workgroup.results
        self.depth = _SLAB_BYTES // (kernel.columns * self.left.element.bits // 8) // lanes * lanes
        if not self.product.element.is_float:
            self.depth = min(self.depth, _MOST_EXACT_TERMS)
        self.slab = workgroup.stack_buffer(self.left.element, self.depth * kernel.columns)
        self.matrix = workgroup.number / panels / blocks
        self.column = workgroup.number % panels * kernel.columns
        self.first_row = workgroup.number / panels % blocks * rows
        self.end_row = (self.first_row + rows).minimum(self.m)
        self.width = (self.n - self.column).minimum(kernel.columns)

    def write(self) -> None:
        def add_slab(start: Expr) -> None:
            count = (self.k - start).minimum(self.depth)
            (self._copy_transposed if self.kernel.right_layout == "columns" else self._copy)(start, count)
            self.code.each((self.first_row, self.end_row, TILE_ROWS), lambda row: self._add_tile(row, start, count))

        self.code.each((0, self.k.maximum(1), self.depth), add_slab)  # with K = 0, one empty slab writes the zeros

    def _left_at(self, row: Expr, inner: Expr) -> Expr:
        if self.kernel.left_layout == "columns":
            return (self.matrix * self.k + inner) * self.m + row
        return (self.matrix * self.m + row) * self.k + inner

    def _right_at(self, inner: Expr, column: Expr) -> Expr:
        if self.kernel.right_layout == "panels":
            return column * self.k + inner * self.kernel.columns
        if self.kernel.right_layout == "columns":
            return (self.matrix * self.n + column) * self.k + inner
        return (self.matrix * self.k + inner) * self.n + column

    def _copy(self, start: Expr, count: Expr) -> None:
        def copy_row(step: Expr) -> None:
            row = self.right.load_first(self._right_at(start + step, self.column), self.width, self.kernel.columns)
            self.slab.store(row, step * self.kernel.columns)

        self.code.each((0, count, 1), copy_row)

    def _copy_transposed(self, start: Expr, count: Expr) -> None:
        lanes = self.lanes

        def copy_square(offset: Expr, step: Expr) -> None:
            # Past the end the last column repeats. Its sums are not stored.
            columns = [(self.column + offset + lane).minimum(self.n - 1) for lane in range(lanes)]
            rows = [self.right.load_first(self._right_at(start + step, each), count - step, lanes) for each in columns]
            for lane, row in enumerate(transposed(rows)):
                self.slab.store(row, (step + lane) * self.kernel.columns + offset)

        across = (0, self.kernel.columns, lanes)
        self.code.each(across, lambda offset: self.code.each((0, count, lanes), lambda step: copy_square(offset, step)))

    def _add_tile(self, row: Expr, start: Expr, count: Expr) -> None:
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

            def added(at: Expr, total: Expr) -> Expr:
                return total + (
                    self.product.load(at, columns) if mask is None else self.product.load_masked(at, mask, 0)
                )

            def write(values: Sequence[Expr]) -> None:
                for place, value in zip(places, values, strict=True):
                    self.product.store(value, place, mask)

            self.code.when(is_first, lambda: write(sums), lambda: write(list(map(added, places, sums))))

        self.code.when(self.width.equals(columns), lambda: store(True), lambda: store(False))

    def _sums(self, starts: Sequence[Expr], count: Expr) -> list[Expr]:
        """Starting each slab from zero keeps the rounding error of a long sum small."""
        columns = self.kernel.columns

        def left(row: int, step: Expr) -> Expr:
            return self.left.load(starts[row] + (step * self.m if self.kernel.left_layout == "columns" else step))

        zeros = [self.code.constant(0, self.slab.element, columns)] * TILE_ROWS
        return add_products(zeros, count, left, lambda step: self.slab.load(step * columns, columns))

    def _prefetch_slab(self, tile: Expr, start: Expr) -> None:
        """Each tile fetches a little of the next slab, whose rows are too far apart for the processor to foresee."""
        if self.kernel.right_layout == "columns":
            at = self._right_at(start, self.column + tile)
            self.code.when(tile < self.kernel.columns, lambda: self.right.prefetch(at, self.depth + 1, level=2))
            return
        first = tile * _SLAB_ROWS_FETCHED_PER_TILE

        def fetch() -> None:
            for row in range(_SLAB_ROWS_FETCHED_PER_TILE):
                self.right.prefetch(self._right_at(start + first + row, self.column), self.kernel.columns + 1, level=2)

        self.code.when(first < (self.k - start).minimum(self.depth), fetch)
