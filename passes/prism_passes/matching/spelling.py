"""Reading arithmetic from a graph, whichever way its author spelled it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.annotations import is_annotated
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import Array, DType
from prism_passes.errors import Refusal
from prism_passes.rewrite import evaluation
from prism_passes.rewrite.call import Call

_DEEPEST_CONSTANT, _DEEPEST_PRODUCT, _MOST_FACTORS, _MOST_AXES = 3, 5, 4, 64
# People write constants to six digits, and the standard's own function bodies hold theirs as float32.
_ROUNDING = {types.BFLOAT16: 2**-8, types.FLOAT16: 2**-11, types.FLOAT32: 5e-6, types.FLOAT64: 2**-23}


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one floating-point type is a value of the other."""
    return wide == narrow or wide.itemsize > narrow.itemsize


@dataclass(frozen=True)
class Factoring:
    """A value as a number times powers of other values."""

    factors: tuple[tuple[Value, float], ...] = ()
    coefficient: float = 1
    rounding: float = 0
    """The relative error that the coefficient may have."""
    rank: int = 0
    """Of the constants in the coefficient, which broadcast."""
    nodes: tuple[Node, ...] = ()

    def __mul__(self, other: Factoring) -> Factoring:
        return Factoring(
            self.factors + other.factors,
            self.coefficient * other.coefficient,
            self.rounding + other.rounding,
            max(self.rank, other.rank),
            self.nodes + other.nodes,
        )

    def is_about(self, coefficient: float) -> bool:
        return abs(self.coefficient - coefficient) <= self.rounding * abs(coefficient)


class Reader:
    """Remembers its answers, so it is good only until the program changes."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._factorings: dict[tuple[Value, float, int], list[Factoring]] = {}

    def float_type(self, value: Value) -> DType | None:
        tensor = self.program.tensor_type(value)
        return tensor.dtype if tensor and tensor.dtype in types.FLOATS else None

    def shape(self, value: Value) -> tuple[int | None, ...] | None:
        return self.program.shape(value)

    def is_conversion(self, node: Node) -> bool:
        """Whether the node changes at most the precision of its operand."""
        is_cast = node.is_a("Cast", "CastLike")
        is_copy = node.is_a("Identity") and not is_annotated(node)
        return is_copy or (is_cast and all(map(self.float_type, (node.operands[0], *node.results))))

    def source(self, value: Value) -> tuple[Node | None, tuple[Node, ...]]:
        """The node that computes a value, and the conversions after it."""
        passed: tuple[Node, ...] = ()
        while (node := self.program.producer(value)) and self.is_conversion(node):
            value, passed = node.operands[0], (*passed, node)
        return node, passed

    def copies(self, value: Value) -> list[Value]:
        """The value, and then those that it was converted from without loss."""
        chain = [value]
        for node in self.source(value)[1]:
            wide, narrow = self.float_type(chain[-1]), self.float_type(node.operands[0])
            if wide is None or narrow is None or not holds(wide, narrow):
                break
            chain.append(node.operands[0])
        return chain

    def constant(self, value: Value, depth: int = _DEEPEST_CONSTANT) -> Array | None:
        """Also where an exporter left a little arithmetic on constants unfolded."""
        node = self.program.producer(value)
        if node is None or not node.operands or not depth:
            return node.constant if node else None
        if (first := self.constant(node.operands[0], depth - 1)) is None:
            return None
        if node.is_a("CastLike"):
            return first.astype(dtype) if (dtype := self.float_type(value)) else None
        arrays = [first, *(None if x is None else self.constant(x, depth - 1) for x in node.inputs[1:])]
        known = {x: array for x, array in zip(node.inputs, arrays, strict=True) if x is not None and array is not None}
        try:
            return evaluation.evaluate(Call.of_node(node, known), arrays, _MOST_AXES)
        except Refusal:
            return None

    def number(self, value: Value) -> Factoring | None:
        """A constant of one element."""
        if (array := self.constant(value)) is None or array.size != 1 or array.dtype.kind not in "fiuV":
            return None
        stored = self.float_type(self.copies(value)[-1])
        return Factoring((), float(array.item()), 0 if stored is None else _ROUNDING[stored], array.ndim)

    def axes(self, reduction: Node) -> list[int] | None:
        """None if they are not constant, or if they mean every axis of an unknown rank."""
        given = reduction.inputs[1:]
        listed = reduction.attribute("axes") or [] if not given or given[0] is None else self.constant(given[0])
        if listed is None:
            return None
        if np.size(listed) or reduction.attribute("noop_with_empty_axes"):
            return [int(axis) for axis in np.ravel(listed)]
        shape = self.shape(reduction.operands[0])
        return None if shape is None else list(range(len(shape)))

    def factorings(self, value: Value, power: float = 1, depth: int = _DEEPEST_PRODUCT) -> list[Factoring]:
        """Every way to read a value as a product, from the one that looks least far into it."""
        key = value, power, depth
        if key not in self._factorings:
            self._factorings[key] = list(self._factor(value, power, depth))
        return self._factorings[key]

    def _factor(self, value: Value, power: float, depth: int) -> Iterator[Factoring]:
        # The root of a product is not the product of the roots, which may not exist.
        is_whole = abs(power) == 1
        if is_whole and (number := self.number(value)) and number.coefficient:
            yield Factoring((), number.coefficient**power, number.rounding, number.rank)
            return
        yield Factoring(((value, power),))
        node, passed = self.source(value)
        if node is None or not depth or not is_whole or self.float_type(node.results[0]) is None:
            return
        parts, rank = self._parts(node)
        products = [Factoring(rank=rank, nodes=(*passed, node))] if parts else []
        for part, exponent in parts:
            choices = self.factorings(part, power * exponent, depth - 1)
            products = [a * b for a in products for b in choices if len(a.factors + b.factors) <= _MOST_FACTORS]
        yield from products

    def _parts(self, node: Node) -> tuple[list[tuple[Value, float]], int]:
        """The operands with their exponents, and the rank of the constant that gives one."""
        if node.is_a("Pow") and (exponent := self.number(node.operands[1])):
            power = exponent.coefficient
            powers = [1.0] * int(power) if power in (1, 2, 3) else [power] if power in (-1, -0.5, 0.5) else []
            return [(node.operands[0], each) for each in powers], exponent.rank
        exponents = {"Mul": (1, 1), "Div": (1, -1), "Reciprocal": (-1,), "Sqrt": (0.5,)}
        known = exponents[node.operator.kind] if node.is_a(*exponents) else ()
        return list(zip(node.operands, known, strict=False)), 0
