"""MatMulNBits. The weights stay packed in memory, a word for each column, and the arithmetic is float32's.

For many rows, each slab is dequantised to the stack. For a few, the codes go from the word straight into the products.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from prism_passes.analysis import Constraints, Dim, Shaped, dims
from prism_passes.backend.codegen.expressions import F32, I32, Expr
from prism_passes.backend.codegen.workgroup import Buffer, Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels import products
from prism_passes.backend.kernels.epilogue import Finishing
from prism_passes.backend.kernels.tile import add_products, fused, tile_columns
from prism_passes.backend.kernels.transpose import transposed
from prism_passes.backend.selection import Packing, selects, sizes_of
from prism_passes.dialect import types
from prism_passes.dialect.types import FLOAT32, INT32, Array
from prism_passes.rewrite import MICROSOFT, Tensor, require, widened

_MOST_ROWS_WITHOUT_SLABS = 2
SMALLEST_BLOCK = 16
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
    stored = [x for x in (b, scales, zero_points) if x is not None]
    require(all(x.is_constant and all(sizes_of(x)) for x in stored), "its kernel needs constant weights")
    require(bits in (2, 4, 8) and not weight_prepacked and block_of_row is None, "its kernel needs the plain layout")
    require(types.widened(a.dtype) == FLOAT32 and a.rank >= 2, "its kernel is for matrices in float32")
    left, added = a.cast(FLOAT32), *widened([bias])
    return product_with_codes(device, left, b, scales, zero_points, added, bits, block_size, K, N).cast(a.dtype)


def product_with_codes(
    device: Device,
    a: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    bits: int,
    block_size: int,
    depth: int,
    width: int,
    *,
    is_transposed: bool = False,
) -> Tensor:
    columns = tile_columns(device.cpu, FLOAT32)
    fits = block_size % SMALLEST_BLOCK == 0 and 0 < block_size <= products.SLAB_BYTES // columns
    require(fits and depth % block_size == 0, "its kernel needs whole blocks")
    require((blocks := depth // block_size) * 4 <= products.SLAB_BYTES, "it has too many blocks for its kernel")
    panels = [CodePanels(columns, width, depth * bits // 32)(codes), BlockPanels(columns, width, blocks)(scales)]
    panels += [] if zeros is None else [BlockPanels(columns, width, blocks, bits)(zeros)]
    flags, epilogue = (int(zeros is not None), int(is_transposed)), ("bias",) * (bias is not None)
    return LowBitMatMul(bits, block_size, width, *flags, epilogue=epilogue)(a, *panels, bias)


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
    is_transposed: int = 0
    """Then it sums over the panels' columns, as the gradient of the plain product does."""

    def _sizes(self, codes: Shaped) -> tuple[int, int]:
        """Of a row on the left, and of one of the result."""
        depth = codes.shape[1] * 32 // self.bits
        return (self.width, depth) if self.is_transposed else (depth, self.width)

    def infer(self, c: Constraints, a: Shaped, codes: Shaped, *others: Shaped) -> Shaped:
        c.require_equal(a.shape[-1], self._sizes(codes)[0], "the inner sizes of its inputs differ")
        return self.finished(c, a.with_shape([*a.shape[:-1], self._sizes(codes)[1]]), others)

    def work(self, result: Shaped, a: Shaped, codes: Shaped, *_: Shaped) -> Dim:
        return a.count * self._sizes(codes)[1]

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> TensorValue:
        m, (k, n), columns = dims.product(inputs[0].shape[:-1]), self._sizes(inputs[1]), inputs[1].shape[2]
        most_rows, panel_bytes = products.MOST_ROWS_PER_WORKGROUP, k * columns * self.bits // 8
        groups, sizes = products.shared_out(m, n, k, columns, most_rows, panel_bytes)
        return dispatch(f, self, groups, sizes, self.buffers(inputs), [result], columns, f.device.cpu.lanes(FLOAT32))[0]

    def write(self, workgroup: Workgroup, columns: int, lanes: int) -> None:
        if self.is_transposed:
            turned = _TransposedBlock(self, workgroup, columns, lanes)
            turned.write(turned.k.like(turned.depth))
            return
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
        self.depth = products.SLAB_BYTES // (columns * 4) // SMALLEST_BLOCK * SMALLEST_BLOCK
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
            parts = [self.left.load(start + block * size + at, SMALLEST_BLOCK) for at in range(0, size, SMALLEST_BLOCK)]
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


class _TransposedBlock(_Block):
    def __init__(self, kernel: LowBitMatMul, workgroup: Workgroup, columns: int, lanes: int) -> None:
        super().__init__(kernel, workgroup, columns)
        self.lanes = lanes

    def prepare(self, column: Expr, start: Expr, count: Expr) -> None:
        """A square at a time, which lies within one block of each of its rows."""
        bits, lanes, columns = self.kernel.bits, self.lanes, self.columns

        def dequantize(step: Expr, offset: Expr) -> None:
            within, first = start + step & columns - 1, (column + offset).minimum(self.n - lanes)

            def load(buffer: Buffer, place: Expr, each: int) -> Expr:
                at = (start + step - within) * (self.n / each) + place / each * columns + within
                buffer.prefetch(at + self.n / each * (4 * columns), 1)
                return buffer.load(at, lanes)

            scale, size = load(self.scales, first, self.kernel.block_size), self.kernel.block_size
            zero = scale.like(2 ** (bits - 1)) if self.zeros is None else load(self.zeros, first, size).to(F32)
            words = [load(self.codes, first + n, self.per_word) for n in range(0, lanes, self.per_word)]
            shift = (first & self.per_word - 1).to(I32) * bits if lanes < self.per_word else 0
            codes = [words[n // self.per_word] >> shift + n % self.per_word * bits & 2**bits - 1 for n in range(lanes)]
            for lane, row in enumerate(transposed([(each.to(F32) - zero) * scale for each in codes])):
                self.slab.store(row, (step + lane) * columns + offset)

        self.code.each(
            (0, count, lanes), lambda step: self.code.each((0, columns, lanes), functools.partial(dequantize, step))
        )
