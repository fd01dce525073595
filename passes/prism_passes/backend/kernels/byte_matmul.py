"""MatMulInteger with constant weights, by the processor's own dot product of small integers. It is always exact.

A step takes as many neighbouring terms as that instruction packs into 32 bits. Zero points are made up for afterwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from prism_passes.analysis import Constraints, Dim, Shaped, dims
from prism_passes.backend.codegen.expressions import F32, I32, Element, Expr, joined
from prism_passes.backend.codegen.workgroup import Workgroup, first_lanes
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch, shared_out
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels import products
from prism_passes.backend.kernels.epilogue import EPILOGUE, Finishing
from prism_passes.backend.kernels.quantizing import quantized
from prism_passes.backend.kernels.tile import add_products, prefetcher, tile_columns
from prism_passes.backend.selection import Kernel, Packing, selects, sizes_of
from prism_passes.dialect.operators import KERNELS
from prism_passes.dialect.types import FLOAT32, INT32, Array
from prism_passes.rewrite import Tensor, constant, require
from prism_passes.rewrite.fusion import Fused, fusion
from prism_passes.rewrite.pattern import Capture, Found, op

_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
_TERMS_AT_ONCE = 32
"""A row of the left factor is filled up to a multiple of this."""


class _Instruction(NamedTuple):
    terms: int
    lanes: int = 0
    intrinsic: str = ""
    left: np.dtype | None = None
    """The bytes that it takes on the left, unless it takes wider numbers."""

    @property
    def term(self) -> Element:
        return Element(f"i{32 // self.terms}", 32 // self.terms)


# By the extension that has it, from the fastest down. x86's other product of bytes saturates.
_INSTRUCTIONS = {
    "avx512vnni": _Instruction(4, 16, "llvm.x86.avx512.vpdpbusd.512", _UINT8),
    "avx512bw": _Instruction(2, 16, "llvm.x86.avx512.pmaddw.d.512"),
    "avx2": _Instruction(2, 8, "llvm.x86.avx2.pmadd.wd"),
    "sse3": _Instruction(2, 4, "llvm.x86.sse2.pmadd.wd"),
    "dotprod": _Instruction(4, 4, "llvm.aarch64.neon.sdot", _INT8),
    "plain": _Instruction(1),
}


def _instruction(name: str) -> _Instruction:
    require(name in _INSTRUCTIONS, f"'{name}' is not an instruction that it has")
    return _INSTRUCTIONS[name]


@selects("MatMulInteger", cost=0.4)
def with_weights(device: Device, a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    require(b.is_constant and b.rank == 2 and a.rank >= 2 and all(sizes_of(b)), "its kernel needs a matrix of weights")
    require(b_zero is None or (b_zero.is_constant and b_zero.rank <= 1), "its kernel needs constant zero points")
    require(a_zero is None or set(sizes_of(a_zero)) <= {1}, "its kernel needs one zero point on the left")
    name = next((each for each in _INSTRUCTIONS if each in device.instructions), "plain")
    rows = ByteRows(name, sizes_of(b)[0] or 0)(a, constant(0, a.dtype) if a_zero is None else a_zero)
    panels = BytePanels(name, tile_columns(device.cpu, FLOAT32))(b)
    return ByteMatMul(name)(rows, panels, ByteColumns()(b, b_zero))


def _steps(depth: int, name: str) -> int:
    return -(-depth // _TERMS_AT_ONCE) * _TERMS_AT_ONCE // _instruction(name).terms


def _signed(b: Array) -> Array:
    return (b ^ 0x80).view(_INT8) if b.dtype == _UINT8 else b


@dataclass(frozen=True)
class BytePanels(Packing, name="byte_panels"):
    """[panels, steps, columns, terms], as signed bytes."""

    instruction: str
    columns: int

    def infer(self, c: Constraints, b: Shaped) -> Shaped:
        steps, terms = _steps(b.shape[0], self.instruction), _instruction(self.instruction).terms
        return Shaped(_INT8, [-(-b.shape[1] // self.columns), steps, self.columns, terms])

    def pack(self, b: Array) -> Array:
        filled = np.pad(_signed(b), [(0, -len(b) % _TERMS_AT_ONCE), (0, 0)])
        by_step = filled.reshape(_steps(len(b), self.instruction), -1, b.shape[1])
        return products.in_panels(by_step.swapaxes(1, 2), self.columns)


@dataclass(frozen=True)
class ByteColumns(Packing, name="byte_columns"):
    """For each column of the signed bytes its zero point, and below that its sum less the zero points."""

    def infer(self, c: Constraints, b: Shaped, *zero: Shaped) -> Shaped:
        c.broadcast(b.shape[1:], *(x.shape for x in zero))
        return Shaped(INT32, [2, b.shape[1]])

    def pack(self, b: Array, zero: Array | None = None) -> Array:
        given = np.zeros(1, b.dtype) if zero is None else zero.ravel()
        zeros = np.broadcast_to(_signed(given).astype(INT32), b.shape[1])
        return np.stack([zeros, _signed(b).sum(0, INT32) - zeros * np.int32(len(b))])


@dataclass(frozen=True)
class ByteRows(Kernel, name="byte_rows"):
    """A word for each step of a row; then its zero point, and its sum. With a scale, it first quantises floats."""

    instruction: str
    depth: int

    def infer(self, c: Constraints, a: Shaped, zero: Shaped, *scale: Shaped) -> Shaped:
        c.require_equal(a.shape[-1], self.depth, "the inner sizes of its inputs differ")
        return Shaped(INT32, [*a.shape[:-1], _steps(self.depth, self.instruction) + 2])

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> TensorValue:
        groups, each = shared_out(rows := dims.product(result.shape[:-1]), self.depth)
        return dispatch(f, self, groups, [rows, each], inputs, [result], inputs[1].dtype)[0]

    def write(self, workgroup: Workgroup, dtype: np.dtype) -> None:
        code, (a, zeros, *scales), (words,) = workgroup.code, workgroup.inputs, workgroup.results
        instruction, steps, lanes = _instruction(self.instruction), _steps(self.depth, self.instruction), _TERMS_AT_ONCE
        shift = 0 if instruction.left is None else int(np.iinfo(instruction.left).min - np.iinfo(dtype).min)
        zero, scale = zeros.load(code.constant(0)), [each.load(code.constant(0)) for each in scales]

        def write_row(row: Expr) -> None:
            def write_terms(at: Expr, total: Expr) -> list[Expr]:
                count = self.depth - at if self.depth % lanes else at.like(lanes)
                values = a.load_first(row * self.depth + at, count, lanes)
                values = (quantized(values, scale[0], zero.to(F32)) if scale else values).to(I32) + shift
                words.store(values.to(instruction.term).regrouped(I32), row * (steps + 2) + at / instruction.terms)
                return [total + first_lanes(code, count, lanes).select(values, 0)]

            (total,) = code.loop((0, self.depth, lanes), [code.constant(0, I32, lanes)], write_terms)
            words.store(zero.to(I32) + shift, row * (steps + 2) + steps)
            words.store(total.across_lanes("add"), row * (steps + 2) + steps + 1)

        code.each(workgroup.share_of(*workgroup.sizes), write_row)


_x, _scale, _zero = map(Capture, ("x", "scale", "zero"))


@fusion(EPILOGUE, op["prism.byte_rows"](op["prism.quantize"](_x, _scale, _zero), _zero), domain=KERNELS, literal=True)
def quantizing(found: Found) -> Fused:
    node = found.nodes[0]
    return Fused("byte_rows", [_x, _zero, _scale], {name: node.attribute(name) for name in node.attributes})


@dataclass(frozen=True)
class ByteMatMul(Finishing, name="byte_matmul"):
    """Of the three that come before it here."""

    instruction: str
    right_layout: str = field(default="panels", compare=False)

    def infer(self, c: Constraints, rows: Shaped, panels: Shaped, columns: Shaped, *operands: Shaped) -> Shaped:
        c.require_equal(rows.shape[-1], panels.shape[1] + 2, "the inner sizes of its inputs differ")
        return self.finished(c, Shaped(INT32, [*rows.shape[:-1], columns.shape[1]]), operands)

    def work(self, result: Shaped, rows: Shaped, panels: Shaped, *_: Shaped) -> Dim:
        return result.count * panels.shape[1]

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> TensorValue:
        (_, steps, columns, terms), m, n = inputs[1].shape, dims.product(inputs[0].shape[:-1]), inputs[2].shape[1]
        most_rows = products.rows_in_cache(steps * INT32.itemsize)
        groups, sizes = products.shared_out(m, n, steps, columns, most_rows, steps * columns * terms)
        return dispatch(f, self, groups, sizes, self.buffers(inputs), [result], columns)[0]

    def write(self, workgroup: Workgroup, columns: int) -> None:
        block = _Block(self, workgroup, columns)
        block.write(block.k)


class _Block(products.Block):
    def __init__(self, kernel: ByteMatMul, workgroup: Workgroup, columns: int) -> None:
        super().__init__(kernel, workgroup, I32, columns)
        self.instruction = _instruction(kernel.instruction)
        self.words, self.panels, self.about_columns, *_ = workgroup.inputs

    def sums(self, zeros: list[Expr], rows: Sequence[Expr], column: Expr, start: Expr, count: Expr) -> Sequence[Expr]:
        length = self.columns * self.instruction.terms
        panel = column * self.k * self.instruction.terms
        return add_products(
            zeros,
            count,
            lambda row, step: self.words.load(rows[row] * (self.k + 2) + step),
            lambda step: self.panels.load(panel + step * length, length).to(self.instruction.term),
            prefetcher(self.panels, panel + count * length, length, count, self.tile_number(rows[0]), self.tiles),
            self._multiply_add,
        )

    def _multiply_add(self, weights: Expr, word: Expr, totals: Expr) -> Expr:
        terms, lanes, intrinsic, left = self.instruction
        if not intrinsic:
            return totals + weights * word

        def call(*operands: Expr) -> Expr:
            names, spellings = (", ".join(each) for each in zip(*((x.name, x.type) for x in operands), strict=True))
            text = f'llvm.call_intrinsic "{intrinsic}"({names}) : ({spellings}) -> vector<{lanes}xi32>'
            return self.code.value(text, I32, lanes)

        numbers, registers = word.spread(lanes).regrouped(self.instruction.term), weights.pieces(lanes * terms)
        if left is None:
            return totals + joined([call(numbers, each) for each in registers])
        return joined([call(total, numbers, each) for total, each in zip(totals.pieces(lanes), registers, strict=True)])

    def finish(self, total: Expr, row: Expr, column: Expr, start: Expr, count: Expr) -> None:
        zero, row_sum = (self.words.load(row * (self.k + 2) + self.k + n) for n in range(2))
        width = self.n - column
        zeros, sums = (self.about_columns.load_first(self.n * n + column, width, self.columns) for n in range(2))
        self.output.store(total - sums * zero - zeros * row_sum, self.place(row, column), column, width)
