"""Quantised weights stay as they are stored, and are floats only for as long as one product needs them."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Node, Program, Value, Weight
from prism_passes.dialect.types import Array, TensorType
from prism_passes.rewrite import MICROSOFT, op
from prism_passes.rules.idioms import plus
from prism_passes.transforms.formulas import formula_at
from prism_passes.transforms.passes import Pass

LOW_BIT_PRODUCT, FIRST_OPSET_WITH_BLOCKS = f"{MICROSOFT}.MatMulNBits", 21


def has_standard_form(node: Node) -> bool:
    if str(node.operator) != LOW_BIT_PRODUCT or node.attribute("weight_prepacked"):
        return False
    program, (_, codes, _, zeros, block_of_row, *_) = node.program, (*node.inputs, None, None)
    packed = [program.tensor_type(x) if program.loader(x) else None for x in (codes, zeros) if x is not None]
    is_stored = all(x and x.dtype == np.uint8 and 0 not in (x.shape or ()) for x in packed)
    return is_stored and block_of_row is None and node.attribute("bits") in (None, 2, 4, 8)


@dataclass(frozen=True)
class StandardizeLowBits(Pass[None], name="standardize-low-bits"):
    """Write MatMulNBits with a DequantizeLinear in blocks. Runtimes would fold its own rule into a matrix of floats."""

    def apply(self, program: Program) -> None:
        for node in list(filter(has_standard_form, program.walk())):
            _standardize(node)


def _standardize(node: Node) -> None:
    (a, codes, scales, zeros, _, bias, *_), bits = (*node.inputs, None, None, None), node.attribute("bits") or 4
    depth, width, size = map(node.attribute, ("K", "N", "block_size"))
    blocks, dtype = -(-depth // size), np.dtype(ml_dtypes.int4 if bits < 8 else np.int8)

    def signed(packed: Value, count: int) -> Value:
        """Less the middle of their range, which is the zero point by default."""
        load: Callable[[], Array] = node.program.loader(packed)  # type: ignore[assignment]

        def unpack() -> Array:
            fields = load().reshape(width, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
            return (fields.reshape(width, -1)[:, :count] - np.uint8(2 ** (bits - 1))).view(np.int8).astype(dtype)

        weight = Builder(node).weight(Weight(TensorType(dtype, (width, count)), unpack))
        weight.is_initializer = True
        return weight.results[0]

    stored = signed(codes, depth), None if zeros is None else signed(zeros, blocks)
    with formula_at(node) as x:
        numbers, points, added = (None if each is None else x(each) for each in (*stored, bias))
        weights = op.DequantizeLinear(numbers, x(scales).reshape([width, blocks]), points, axis=1, block_size=size)
        node.supersede(*x.write([plus(x(a) @ weights.swap(0, 1), added)]))


@dataclass(frozen=True)
class DequantizeForEachUse(Pass[None], name="dequantize-for-each-use"):
    """Give each product its own DequantizeLinear of a weight, so that the floats need not last from one to the next."""

    def apply(self, program: Program) -> None:
        served = set[Node]()
        for node in [node for node in program.walk() if node.is_a("Conv", "ConvTranspose", "Gemm", "MatMul")]:
            chain = _dequantizing(program, node.operands[1])
            if chain and chain[0] in served:
                values = {x: x for x in chain[0].operands}
                for link in chain:
                    copy = Builder(node).copy(link, values)
                    copy.source = None
                    program.names.pop(copy.results[0], None)
                node.set_operand(1, copy.results[0])
                chain[-1].erase_if_dead()
            served.update(chain[:1])


def _dequantizing(program: Program, value: Value) -> list[Node]:
    """A DequantizeLinear of stored codes, and the Transposes that lead from it to the value."""
    if (node := program.producer(value)) and node.is_a("Transpose"):
        return (chain := _dequantizing(program, node.operands[0])) and [*chain, node]
    return [node] if node and node.is_a("DequantizeLinear") and program.loader(node.operands[0]) else []
