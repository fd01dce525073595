"""MatMulNBits. The weights stay packed in memory, a word for each column, and the arithmetic is float32's.

For many rows, each slab is dequantised to the stack. For a few, the codes go from the word straight into the products.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from prism_passes.analysis import Constraints, Dim, Shaped, dims
from prism_passes.backend.codegen.expressions import F32, Expr
from prism_passes.backend.codegen.workgroup import Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels import products
from prism_passes.backend.kernels.epilogue import Finishing
from prism_passes.backend.kernels.tile import add_products, fused, tile_columns
from prism_passes.backend.selection import Packing, selects, sizes_of
from prism_passes.dialect import types
from prism_passes.dialect.types import FLOAT32, INT32, Array
from prism_passes.rewrite import MICROSOFT, Tensor, require, widened

_MOST_ROWS_WITHOUT_SLABS = 2
_SMALLEST_BLOCK = 16
_WORDS_AHEAD = 1024


@selects(f"{MICROSOFT}.MatMulNBits", cost=0.5)
def packed(
    device: Device,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    block_of_row: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    stored, columns = [x for x in (b, scales, zero_points) if x is not None], tile_columns(device.cpu, FLOAT32)
    require(all(x.is_constant and all(sizes_of(x)) for x in stored), "its kernel needs constant weights")
    require(bits in (2, 4, 8) and not weight_prepacked and block_of_row is None, "its kernel needs the plain layout")
    fits = block_size % _SMALLEST_BLOCK == 0 and 0 < block_size <= products.SLAB_BYTES // (columns * 4) * 4
    require(fits and K % block_size == 0, "its kernel needs whole blocks")
    require(K // block_size * 4 <= products.SLAB_BYTES, "it has too many blocks for its kernel")
    require(types.widened(a.dtype) == FLOAT32 and a.rank >= 2, "its kernel is for matrices in float32")
    panels = [CodePanels(columns, N, K * bits // 32)(b), BlockPanels(columns, N, K // block_size)(scales)]
    if zero_points is not None:
        panels.append(BlockPanels(columns, N, K // block_size, bits)(zero_points))
    kernel = LowBitMatMul(bits, block_size, N, int(zero_points is not None), epilogue=("bias",) * (bias is not None))
    left, added = widened([a, bias])
    return kernel(left, *panels, added).cast(a.dtype)


@dataclass(frozen=True)
class CodePanels(Packing, name="code_panels"):
    """[panels, words, columns]"""

    columns: int
    width: int
    words: int

    def infer(self, c: Constraints, codes: Shaped) -> Shaped:
        c.require_equal(codes.count, self.width * self.words * 4, "its weights do not fit its K and N")
        return Shaped(INT32, [-(-self.width // self.columns), self.words, self.columns])

    def pack(self, codes: Array) -> Array:
        return products.in_panels(np.ascontiguousarray(codes).reshape(self.width, -1).view("<i4").T, self.columns)


@dataclass(frozen=True)
class BlockPanels(Packing, name="block_panels"):
    """Scales or zero points as [panels, blocks, columns]. Those in bytes have `bits` each, and get a byte each."""

    columns: int
    width: int
    blocks: int
    bits: int = 8

    def infer(self, c: Constraints, x: Shaped) -> Shaped:
        per_column = -(-self.blocks * self.bits // 8) if x.dtype == np.uint8 else self.blocks
        c.require_equal(x.count, self.width * per_column, "its scales or zero points do not fit its blocks")
        shape = -(-self.width // self.columns), self.blocks, self.columns
        return Shaped(x.dtype if x.dtype == np.uint8 else FLOAT32, shape)

    def pack(self, x: Array) -> Array:
        if x.dtype == np.uint8:
            x = x[..., None] >> np.arange(0, 8, self.bits, dtype=np.uint8) & np.uint8(2**self.bits - 1)
        by_column = x.reshape(self.width, -1)[:, : self.blocks]
        return products.in_panels(by_column.T.astype(x.dtype if x.dtype == np.uint8 else FLOAT32), self.columns)


@dataclass(frozen=True)
class LowBitMatMul(Finishing, name="low_bit_matmul"):
    """Of rows, and panels of codes, of scales, and perhaps of zero points."""

    bits: int
    block_size: int
    width: int = field(compare=False)
    has_zeros: int

    def infer(self, c: Constraints, a: Shaped, codes: Shaped, *others: Shaped) -> Shaped:
        c.require_equal(a.shape[-1], codes.shape[1] * 32 // self.bits, "the inner sizes of its inputs differ")
        return self.finished(c, a.with_shape([*a.shape[:-1], self.width]), others)

    def work(self, result: Shaped, a: Shaped, *_: Shaped) -> Dim:
        return a.count * self.width

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> TensorValue:
        (*batch, k), (_, words, columns) = inputs[0].shape, inputs[1].shape
        most_rows = products.MOST_ROWS_PER_WORKGROUP
        groups, sizes = products.shared_out(dims.product(batch), self.width, k, columns, most_rows, words * columns * 4)
        return dispatch(f, self, groups, sizes, self.buffers(inputs), [result], columns)[0]

    def write(self, workgroup: Workgroup, columns: int) -> None:
        block = _Block(self, workgroup, columns)
        workgroup.code.when(
            block.m > _MOST_ROWS_WITHOUT_SLABS,
            lambda: block.write(block.k.like(block.depth)),
            lambda: workgroup.code.each((block.first_row, block.end_row, 1), block.write_row),
        )


class _Block(products.Block):
    def __init__(self, kernel: LowBitMatMul, workgroup: Workgroup, columns: int) -> None:
        super().__init__(kernel, workgroup, F32, columns)
        self.kernel, (self.left, self.codes, self.scales, *others) = kernel, workgroup.inputs
        self.zeros, self.per_word = others[0] if kernel.has_zeros else None, 32 // kernel.bits
        self.depth = products.SLAB_BYTES // (columns * 4) // _SMALLEST_BLOCK * _SMALLEST_BLOCK
        self.slab = workgroup.stack_buffer(F32, products.SLAB_BYTES // 4)

    def _word(self, column: Expr, inner: Expr) -> Expr:
        at = column * (self.k / self.per_word) + inner * self.columns / self.per_word
        self.codes.prefetch(at + _WORDS_AHEAD, self.columns, level=2)
        return self.codes.load(at, self.columns)

    def _scale_and_zero(self, column: Expr, block: Expr) -> tuple[Expr, Expr]:
        at = column * (self.k / self.kernel.block_size) + block * self.columns
        self.scales.prefetch(at + _WORDS_AHEAD // 4, self.columns, level=2)
        scale = self.scales.load(at, self.columns)
        if self.zeros is None:
            return scale, scale.like(2 ** (self.kernel.bits - 1))
        return scale, self.zeros.load(at, self.columns).to(F32)

    def prepare(self, column: Expr, start: Expr, count: Expr) -> None:
        def dequantize(step: Expr) -> None:
            word, bits = self._word(column, start + step), self.kernel.bits
            scale, zero = self._scale_and_zero(column, (start + step) / self.kernel.block_size)
            for n in range(self.per_word):
                self.slab.store(((word >> n * bits & 2**bits - 1).to(F32) - zero) * scale, (step + n) * self.columns)

        self.code.each((0, count, self.per_word), dequantize)

    def sums(self, zeros: list[Expr], rows: Sequence[Expr], column: Expr, start: Expr, count: Expr) -> Sequence[Expr]:
        return add_products(
            zeros,
            count,
            lambda row, step: self.left.load(rows[row] * self.k + start + step),
            lambda step: self.slab.load(step * self.columns, self.columns),
        )

    def write_row(self, row: Expr) -> None:
        """A code is masked out but not shifted, so each place in a half word has its own sum, scaled later."""
        code, bits, size, start = self.code, self.kernel.bits, self.kernel.block_size, row * self.k
        places, blocks = min(self.per_word // 2, 4), (0, self.k / size, 1)
        zeros = code.constant(0, F32, self.columns)

        def add_up(block: Expr) -> None:
            parts = [
                self.left.load(start + block * size + at, _SMALLEST_BLOCK) for at in range(0, size, _SMALLEST_BLOCK)
            ]
            self.slab.store(functools.reduce(operator.add, parts).across_lanes("add"), block)

        def add_block(column: Expr, block: Expr, total: Expr) -> list[Expr]:
            def add_words(step: Expr, *before: Expr) -> list[Expr]:
                sums = list(before)
                for first in range(0, min(size, 32), self.per_word):
                    word = self._word(column, inner := block * size + step + first)
                    for n in range(self.per_word):
                        codes = (word >> n // places * places * bits & 2**bits - 1 << n % places * bits).to(F32)
                        sums[n % places] = fused(codes, self.left.load(start + inner + n), sums[n % places])
                return sums

            whole, *scaled = code.loop((0, size, min(size, 32)), [zeros] * places, add_words)
            for place, each in enumerate(scaled, 1):
                whole = fused(each, each.like(2 ** (-place * bits)), whole)
            scale, zero = self._scale_and_zero(column, block)
            return [fused(fused(-zero, self.slab.load(block), whole), scale, total)]

        def write_panel(column: Expr) -> None:
            (total,) = code.loop(blocks, [zeros], functools.partial(add_block, column))
            self.output.store(total, self.place(row, column), column, self.n - column)

        code.each(blocks, add_up)
        code.each((self.first_column, self.end_column, self.columns), write_panel)
