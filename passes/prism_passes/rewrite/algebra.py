"""Reading arithmetic from a graph, whichever way its author spelled it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.annotations import is_annotated
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import Array, DType

_DEEPEST_PRODUCT, _MOST_FACTORS = 5, 4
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

    def __init__(
        self, program: Program, constants: Mapping[Value, Array], sizes: Callable[[Value], tuple[Any, ...] | None]
    ) -> None:
        """With what the shape analysis knows. `sizes` gives a symbolic shape."""
        self.program, self._constants, self.sizes = program, constants, sizes
        self._factorings: dict[tuple[Value, float, int], list[Factoring]] = {}

    def float_type(self, value: Value) -> DType | None:
        tensor = self.program.tensor_type(value)
        return tensor.dtype if tensor and tensor.dtype in types.FLOATS else None

    def shape(self, value: Value) -> tuple[int | None, ...] | None:
        return self.program.shape(value)

    def have_same_shape(self, first: Value, second: Value) -> bool:
        """Whatever the inputs."""
        return self.sizes(first) is not None and self.sizes(first) == self.sizes(second)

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

    def constant(self, value: Value) -> Array | None:
        return self._constants[value] if value in self._constants else self.program.constant(value)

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
