"""A product with a DequantizeLinear of stored codes runs on the codes, whichever way round it reads them."""

from contextlib import suppress
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from prism_passes.analysis import Constraints, Shaped
from prism_passes.analysis.propagation import analyze
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels.low_bit_matmul import SMALLEST_BLOCK, product_with_codes
from prism_passes.backend.kernels.strides import untransposed
from prism_passes.backend.selection import DevicePass, Packing, sizes_of
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import FLOAT32, Array, DType
from prism_passes.errors import Refusal
from prism_passes.rewrite import constant, require
from prism_passes.transforms.formulas import formula_at

_BITS = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}


@dataclass(frozen=True)
class KeepWeightsQuantized(DevicePass, name="keep-weights-quantized"):
    """Have a product read the codes of a weight, where it reads their DequantizeLinear."""

    def apply(self, program: Program) -> None:
        if self.hardware.processor and any(node.is_a("DequantizeLinear") for node in program.walk()):
            analyze(program)
            for node in [node for node in program.walk() if node.is_a("Gemm", "MatMul")]:
                with suppress(Refusal):
                    _on_codes(node, self.hardware)


def _stored(program: Program, value: Value) -> Value:
    """Scales may come as a vector."""
    node = program.producer(value)
    value = node.operands[0] if node and node.is_a("Reshape") else value
    require(program.loader(value), "it is not stored")
    return value


def _lowest(dtype: DType) -> int:
    return int(ml_dtypes.iinfo(dtype).min)  # type: ignore[no-untyped-call]


def _on_codes(product: Node, device: Device) -> None:
    program, (a, weights, *bias) = product.program, product.inputs
    assert a is not None and weights is not None
    weights, axes = untransposed(program, weights)
    node, settings = program.producer(weights), map(product.attribute, ("alpha", "beta", "transA"))
    if not (node and node.is_a("DequantizeLinear") and len(axes) == 2 and program.loader(node.operands[0])):
        return
    require([*settings] in ([None] * 3, [1, 1, 0]), "it is not a plain product")
    with formula_at(product) as x:
        codes, scales, *zeros = (x(_stored(program, each)) for each in node.inputs if each is not None)
        require(
            codes.dtype.name in _BITS and x(a).dtype == scales.dtype == FLOAT32 and x(a).rank > 1, "it has no kernel"
        )
        size, axis, shape = node.attribute("block_size"), node.attribute("axis") % 2, program.shape(node.operands[1])
        along = axis if size else 1 - axis  # the axis of the blocks
        depth, width = (sizes_of(codes)[each] or 0 for each in (along, 1 - along))
        size = size or (2 * SMALLEST_BLOCK if depth % (2 * SMALLEST_BLOCK) == 0 else SMALLEST_BLOCK)
        fitting = [(), (1,), (width,), (width, depth // size)[:: 1 if along else -1]]
        require(depth * width and depth % size == 0 and shape in fitting, "its blocks are not whole")
        bits, rows = _BITS[codes.dtype.name], 1 if shape in fitting[:2] else width
        by_block = ByBlock(width, depth // size, rows, along)
        points = zeros or [constant(0, codes.dtype)] * (not _lowest(codes.dtype))  # or else they are in the middle
        operands = PackedCodes(bits, along)(codes), by_block(scales), by_block(*points) if points else None
        is_transposed = axes[product.attribute("transB") or 0] != along
        y = product_with_codes(device, x(a), *operands, None, bits, size, depth, width, is_transposed=is_transposed)
        product.supersede(*x.write([y + x(bias[0]) if bias and bias[0] is not None else y]))


@dataclass(frozen=True)
class PackedCodes(Packing, name="packed_codes"):
    """As MatMulNBits has them: counted from the lowest, in bytes along this axis, which comes last."""

    bits: int
    along: int

    def infer(self, c: Constraints, codes: Shaped) -> Shaped:
        return Shaped(np.dtype(np.uint8), [codes.shape[1 - self.along], codes.shape[self.along] * self.bits // 8])

    def pack(self, codes: Array) -> Array:
        fields = np.moveaxis(codes, self.along, 1).view(np.uint8) + np.uint8(-_lowest(codes.dtype))
        return fields if self.bits == 8 else fields[:, ::2] & 15 | fields[:, 1::2] << 4


@dataclass(frozen=True)
class ByBlock(Packing, name="by_block"):
    """Scales or zero points as [width, blocks], from so many rows of them."""

    width: int
    blocks: int
    rows: int
    along: int

    def infer(self, c: Constraints, x: Shaped) -> Shaped:
        return Shaped(FLOAT32, [self.width, self.blocks])

    def pack(self, x: Array) -> Array:
        rows = min(self.rows, x.size)
        table = x.reshape(rows, -1) if self.along else x.reshape(-1, rows).T
        shift = 0 if x.dtype == FLOAT32 else _lowest(x.dtype)
        return np.broadcast_to(table.astype(FLOAT32) - shift, (self.width, self.blocks))
