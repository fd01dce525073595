"""The matrix product kernel: [batch, M, K] times [batch, K, N], of which either may be stored transposed.

IREE's own is fast only with data tiling, and both of its ways of doing that compute some dynamic shapes wrongly.

Unless the right factor is stored in panels, each slab of it is copied to the stack.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from prism_passes.analysis import Constraints, Dim, Shaped, dims
from prism_passes.analysis.shapes.reductions import matmul
from prism_passes.backend.codegen.expressions import I32, Expr
from prism_passes.backend.codegen.workgroup import Workgroup
from prism_passes.backend.emit import views
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels.epilogue import EPILOGUE, Finishing
from prism_passes.backend.kernels.products import MOST_ROWS_PER_WORKGROUP, SLAB_BYTES, Block, rows_in_cache, shared_out
from prism_passes.backend.kernels.strides import unrepeated
from prism_passes.backend.kernels.tile import add_products, prefetcher, tile_columns
from prism_passes.backend.kernels.transpose import transposed
from prism_passes.backend.linalg.reduction import stacked
from prism_passes.backend.selection import selects
from prism_passes.dialect import types
from prism_passes.dialect.operators import KERNELS
from prism_passes.rewrite import Tensor, require
from prism_passes.rewrite.fusion import Fused, fusion
from prism_passes.rewrite.pattern import ANY, Found, op

_DEEPEST_SLABS = 384, 4096
"""Of a panel: for several rows, and for one."""
_SLAB_ROWS_FETCHED_PER_TILE = 2
_MOST_EXACT_TERMS = 256
"""So many products of bytes add up to less than 2^24, as far as float32 holds every integer."""


@selects("MatMul", cost=0.5)
def of_floats(device: Device, a: Tensor, b: Tensor) -> Tensor:
    require(a.dtype in types.FLOATS, "its kernel is for floats")
    y = _product(device, a.unsqueeze([0] * (a.rank == 1)), b.unsqueeze([1] * (b.rank == 1)))
    return y.squeeze([-2] * (a.rank == 1) + [-1] * (b.rank == 1))


@selects("MatMulInteger", cost=0.6)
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


@fusion(EPILOGUE, op["prism.matmul"](ANY, op.Reshape(op.Expand(...), ...), ...), domain=KERNELS, literal=True)
def grouped_heads(found: Found) -> Fused:
    node, reader = found.nodes[0], found.reader
    (a, b, *others), kept = node.operands, {name: node.attribute(name) for name in node.attributes}
    shared, outer = unrepeated(b, [0, 1], reader), [(reader.sizes(x) or ())[:-2] for x in (a, b)]
    require(shared and outer[0] == outer[1] and kept["left_layout"] == "rows", "its heads are not repeated")
    assert shared is not None
    require("groups" not in kept, "its heads are grouped already")
    return Fused("matmul", [a, shared[0], *others], kept | {"groups": shared[1]})


@dataclass(frozen=True)
class MatMul(Finishing, name="matmul"):
    """If the right factor holds bytes, the left holds differences of bytes in float32, and the product is exact."""

    columns: int
    left_layout: str = "rows"
    """Or "columns", if it is stored transposed."""
    right_layout: str = "rows"
    """Likewise; or "panels", for one matrix of this `width` as [panels, K, columns]."""
    width: int | None = field(default=None, compare=False)
    groups: int | None = field(default=None, compare=False)
    """So many neighbouring heads on the left share one on the right."""

    def infer(self, c: Constraints, a: Shaped, b: Shaped, *operands: Shaped) -> Shaped:
        dtype = types.widened(a.dtype) if b.dtype in types.FLOATS else types.INT32
        return self.finished(c, Shaped(dtype, self._shape(c, a, b)), operands)

    def _shape(self, c: Constraints, a: Shaped, b: Shaped) -> Sequence[Dim]:
        b = b.with_shape([b.shape[0], b.shape[1] * self.groups, *b.shape[2:]]) if self.groups else b
        return matmul(c, self._as_rows(a, self.left_layout), self._as_rows(b, self.right_layout)).shape

    def _as_rows(self, x: Shaped, layout: str) -> Shaped:
        shapes = {"rows": x.shape, "columns": (*x.shape[:-2], *x.shape[:-3:-1]), "panels": (x.shape[1], self.width)}
        require(layout in shapes, f"'{layout}' is not a layout that it has")
        return x.with_shape(shapes[layout])

    def work(self, result: Shaped, a: Shaped, *_: Shaped) -> Dim:
        return result.count * self._as_rows(a, self.left_layout).shape[-1]

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> TensorValue:
        if 0 in result.shape:
            return f.empty(result.dtype, result.shape)
        a, b, *operands = self.buffers(inputs)
        (*batch, m, n), k = self._shape(f, a, b), self._as_rows(a, self.left_layout).shape[-1]
        if self._as_rows(b, self.right_layout).rank == 2 and self.left_layout == "rows":  # all rows make one product
            batch, m = [], dims.product(batch) * m
        elif self.groups:  # their rows make one matrix
            batch, m = [batch[0], b.shape[1]], self.groups * m
            a = views.reshape(f, a, [*batch, m, k])
        left = stacked(f, a, batch, a.shape[-2:]) if batch else a
        right = stacked(f, b, batch, b.shape[-2:]) if batch and self.right_layout != "panels" else b
        in_place = self.right_layout == "panels" and b.dtype == types.widened(a.dtype)
        if in_place:
            row_bytes = b.shape[1] * b.dtype.itemsize
            workgroups, sizes = shared_out(m, n, k, self.columns, rows_in_cache(row_bytes), row_bytes * self.columns)
        else:
            workgroups, sizes = shared_out(m, n, k, self.columns, MOST_ROWS_PER_WORKGROUP, None)
        tensors, lanes = [left, right, *operands], f.device.cpu.lanes(a.dtype)
        return dispatch(f, self, dims.product(batch) * workgroups, sizes, tensors, [result], lanes, in_place)[0]

    def write(self, workgroup: Workgroup, lanes: int, in_place: bool) -> None:
        if in_place:
            block = _InPlace(self, workgroup)
            slabs = (block.m > 1).select(*(block.k.steps_of(depth) for depth in _DEEPEST_SLABS)).maximum(1)
            block.write((block.k + slabs) / slabs + 3 & -4)
        else:
            copying = _Copying(self, workgroup, lanes)
            copying.write(copying.k.like(copying.depth))


class _InPlace(Block):
    def __init__(self, kernel: MatMul, workgroup: Workgroup) -> None:
        self.kernel, (self.left, self.right, *_) = kernel, workgroup.inputs
        super().__init__(kernel, workgroup, self.left.element, kernel.columns)

    def left_of(self, row: Expr, inner: Expr) -> Expr:
        if self.kernel.left_layout == "columns":
            return self.left.load((self.matrix * self.k + inner) * self.m + row)
        return self.left.load((self.matrix * self.m + row) * self.k + inner)

    def right_at(self, inner: Expr, column: Expr) -> Expr:
        if self.kernel.right_layout == "panels":
            return column * self.k + inner * self.columns
        if self.kernel.right_layout == "columns":
            return (self.matrix * self.n + column) * self.k + inner
        return (self.matrix * self.k + inner) * self.n + column

    def sums(self, zeros: list[Expr], rows: Sequence[Expr], column: Expr, start: Expr, count: Expr) -> Sequence[Expr]:
        following = self.right_at(start + count, column)
        return add_products(
            zeros,
            count,
            lambda row, step: self.left_of(rows[row], start + step),
            lambda step: self.right.load(self.right_at(start + step, column), self.columns),
            prefetcher(self.right, following, self.columns, count, self.tile_number(rows[0]), self.tiles),
        )


class _Copying(_InPlace):
    def __init__(self, kernel: MatMul, workgroup: Workgroup, lanes: int) -> None:
        super().__init__(kernel, workgroup)
        self.lanes, self.depth = lanes, SLAB_BYTES // (self.columns * self.left.element.bits // 8) // lanes * lanes
        if not self.right.element.is_float:
            self.depth = min(self.depth, _MOST_EXACT_TERMS)
        self.slab = workgroup.stack_buffer(self.left.element, self.depth * self.columns)

    def prepare(self, column: Expr, start: Expr, count: Expr) -> None:
        lanes, columns, code = self.lanes, self.columns, self.code

        def copy_row(step: Expr) -> None:
            row = self.right.load_first(self.right_at(start + step, column), self.n - column, columns)
            self.slab.store(row, step * columns)

        def copy_square(offset: Expr, step: Expr) -> None:
            # Past the end the last column repeats. Its sums are not stored.
            places = [self.right_at(start + step, (column + offset + n).minimum(self.n - 1)) for n in range(lanes)]
            for lane, row in enumerate(transposed([self.right.load_first(at, count - step, lanes) for at in places])):
                self.slab.store(row, (step + lane) * columns + offset)

        if self.kernel.right_layout == "columns":
            code.each((0, columns, lanes), lambda at: code.each((0, count, lanes), lambda step: copy_square(at, step)))
        else:
            code.each((0, count, 1), copy_row)

    def sums(self, zeros: list[Expr], rows: Sequence[Expr], column: Expr, start: Expr, count: Expr) -> Sequence[Expr]:
        self._prefetch_slab(self.tile_number(rows[0]), column, start + self.depth)
        return add_products(
            zeros,
            count,
            lambda row, step: self.left_of(rows[row], start + step),
            lambda step: self.slab.load(step * self.columns, self.columns),
        )

    def finish(self, total: Expr, row: Expr, column: Expr, start: Expr, count: Expr) -> None:
        super().finish(total if self.right.element.is_float else total.to(I32), row, column, start, count)

    def _prefetch_slab(self, tile: Expr, column: Expr, start: Expr) -> None:
        """Each tile fetches a little of the next slab, whose rows are too far apart for the processor to foresee."""
        if self.kernel.right_layout == "columns":
            at = self.right_at(start, column + tile)
            self.code.when(tile < self.columns, lambda: self.right.prefetch(at, self.depth + 1, level=2))
            return
        first = tile * _SLAB_ROWS_FETCHED_PER_TILE

        def fetch() -> None:
            for row in range(_SLAB_ROWS_FETCHED_PER_TILE):
                self.right.prefetch(self.right_at(start + first + row, column), self.columns + 1, level=2)

        self.code.when(first < (self.k - start).minimum(self.depth), fetch)
