"""Formulas that find themselves in a graph.

A sum matches in either order, a product in any order and grouping, and casts between floating-point types are looked
through. To explain a miss, a search may put up with some flaws, such as a wrong constant, and names them.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from prism_passes.dialect.bindings import Value
from prism_passes.dialect.node import Node
from prism_passes.matching.spelling import Factoring, Reader

TOLERANCE_OF_A_NEAR_MISS = 2
"""Two wrong details, or one wrong operator."""


@dataclass(frozen=True)
class Found:
    """What a search has found so far."""

    reader: Reader
    tolerance: int = 0
    values: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)
    """For each operand its exact copies, the original last."""
    settings: Mapping[str, float] = field(default_factory=dict)
    axes: tuple[int, ...] | None = None
    """Those of every reduction in the formula."""
    constant_rank: int = 0
    nodes: tuple[Node, ...] = ()
    """The one that gives the result comes first."""
    flaws: tuple[str, ...] = ()

    def shape(self, operand: Operand) -> tuple[int | None, ...] | None:
        return self.reader.shape(self.values[operand.name][-1])

    def including(self, *nodes: Node, rank: int = 0) -> Found:
        return replace(self, nodes=self.nodes + nodes, constant_rank=max(self.constant_rank, rank))

    def despite(self, flaw: str, weight: int = 1) -> Iterator[Found]:
        if flaw in self.flaws:
            yield self
        elif weight <= self.tolerance:
            yield replace(self, tolerance=self.tolerance - weight, flaws=(*self.flaws, flaw))

    def expecting(self, factoring: Factoring, coefficient: float, what: str) -> Iterator[Found]:
        found = self.including(*factoring.nodes, rank=factoring.rank)
        if factoring.is_about(coefficient):
            yield found
        else:
            yield from found.despite(f"{what} is {factoring.coefficient:.7g}, not {coefficient:.7g}")

    def entering(self, value: Value, kind: str, lookalikes: Sequence[str]) -> Iterator[tuple[Node, Found]]:
        node, passed = self.reader.source(value)
        if node and node.is_a(kind):
            yield node, self.including(*passed, node)
        elif node and self.tolerance and node.is_a(*lookalikes):
            flaw = f"it has {node.operator} in place of {kind}"
            yield from ((node, each) for each in self.including(*passed, node).despite(flaw, TOLERANCE_OF_A_NEAR_MISS))


class Pattern(ABC):
    @abstractmethod
    def match(self, value: Value, found: Found) -> Iterator[Found]:
        """Each way in which the value is this formula."""

    def sum(self) -> Pattern:
        return _Reduction("ReduceSum", self)

    def mean(self) -> Pattern:
        return either(_Reduction("ReduceMean", self), _SumOverCount(self))

    def __add__(self, other: Pattern | float) -> Pattern:
        return _Binary("Add", self, other if isinstance(other, Pattern) else _Number(other))

    def __sub__(self, other: Pattern) -> Pattern:
        return _Binary("Sub", self, other)

    def __mul__(self, other: Pattern | float) -> Pattern:
        first, second = _Product.of(self), _Product.of(other)
        return _Product(first.factors + second.factors, first.coefficient * second.coefficient)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        divisor = _Product.of(other)
        return self * _Product(tuple((factor, -power) for factor, power in divisor.factors), 1 / divisor.coefficient)

    __radd__, __rmul__ = __add__, __mul__


def either(*spellings: Pattern) -> Pattern:
    return _Either(spellings)


def sqrt(operand: Pattern) -> Pattern:
    return _Product(((operand, 0.5),), 1)


def apply(kind: str, operand: Pattern) -> Pattern:
    return _Unary(kind, operand)


@dataclass(frozen=True)
class Operand(Pattern):
    """Any floating-point tensor, but the same one wherever it appears."""

    name: str

    def match(self, value: Value, found: Found) -> Iterator[Found]:
        if found.reader.float_type(value) is None:
            return
        copies, known = tuple(found.reader.copies(value)), found.values.get(self.name, ())
        if not known or known[-1] == copies[-1]:
            yield replace(found, values={**found.values, self.name: copies + known})
        else:
            yield from found.despite(f"two different values stand for {self.name}")


@dataclass(frozen=True)
class Setting(Pattern):
    """Any constant of one element."""

    name: str

    def match(self, value: Value, found: Found) -> Iterator[Found]:
        if number := found.reader.number(value):
            yield replace(found.including(rank=number.rank), settings={**found.settings, self.name: number.coefficient})
        else:
            yield from found.despite(f"{self.name} is not a constant of one element")


@dataclass(frozen=True)
class _Number(Pattern):
    number: float

    def match(self, value: Value, found: Found) -> Iterator[Found]:
        if number := found.reader.number(value):
            yield from found.expecting(number, self.number, "a term")


@dataclass(frozen=True)
class _Either(Pattern):
    spellings: Sequence[Pattern]

    def match(self, value: Value, found: Found) -> Iterator[Found]:
        for spelling in self.spellings:
            yield from spelling.match(value, found)


@dataclass(frozen=True)
class _Unary(Pattern):
    kind: str
    operand: Pattern

    def match(self, value: Value, found: Found) -> Iterator[Found]:
        for node, entered in found.entering(value, self.kind, ("Erf", "Exp", "Log", "Sigmoid", "Tanh")):
            yield from self.operand.match(node.operands[0], entered)


@dataclass(frozen=True)
class _Binary(Pattern):
    kind: str
    left: Pattern
    right: Pattern

    def match(self, value: Value, found: Found) -> Iterator[Found]:
        for node, entered in found.entering(value, self.kind, ("Add", "Sub")):
            swapped = [entered] if self.kind == "Add" else entered.despite("the operands of its Sub are reversed")
            for (left, right), start in (node.operands, entered), *((node.operands[::-1], each) for each in swapped):
                for partial in self.left.match(left, start):
                    yield from self.right.match(right, partial)


@dataclass(frozen=True)
class _Product(Pattern):
    factors: tuple[tuple[Pattern, float], ...]
    coefficient: float

    @classmethod
    def of(cls, term: Pattern | float) -> _Product:
        if isinstance(term, Pattern):
            return term if isinstance(term, _Product) else cls(((term, 1),), 1)
        return cls((), term)

    def match(self, value: Value, found: Found) -> Iterator[Found]:
        # An operand matches anything, so the other factors go first.
        wanted = sorted(self.factors, key=lambda factor: isinstance(factor[0], Operand))
        for factoring in found.reader.factorings(value):
            if len(factoring.factors) == len(wanted):
                for start in found.expecting(factoring, self.coefficient, "a factor"):
                    yield from _assign(wanted, factoring.factors, start)


def _assign(
    wanted: Sequence[tuple[Pattern, float]], given: tuple[tuple[Value, float], ...], found: Found
) -> Iterator[Found]:
    if not wanted:
        yield found
        return
    (pattern, power), *rest = wanted
    for index in map(given.index, dict.fromkeys(given)):
        if given[index][1] == power:
            for partial in pattern.match(given[index][0], found):
                yield from _assign(rest, given[:index] + given[index + 1 :], partial)


@dataclass(frozen=True)
class _Reduction(Pattern):
    kind: str
    operand: Pattern

    def match(self, value: Value, found: Found) -> Iterator[Found]:
        for node, entered in found.entering(value, self.kind, ("ReduceMax", "ReduceMean", "ReduceSum")):
            for start in self._over_the_same_axes(node, entered):
                yield from self.operand.match(node.operands[0], start)

    def _over_the_same_axes(self, node: Node, found: Found) -> Iterator[Found]:
        axes, shape = found.reader.axes(node), found.reader.shape(node.operands[0])
        if not node.attribute("keepdims"):
            yield from found.despite(f"its {node.operator} has keepdims=0")
        elif axes is None:
            yield from found.despite(f"the axes of its {node.operator} are not known")
        else:
            from_the_end = tuple(sorted({axis - len(shape) if shape and axis >= 0 else axis for axis in axes}))
            if found.axes in (None, from_the_end):
                yield replace(found, axes=from_the_end)
            else:
                yield from found.despite("its reductions are over different axes")


@dataclass(frozen=True)
class _SumOverCount(Pattern):
    operand: Pattern

    def match(self, value: Value, found: Found) -> Iterator[Found]:
        for factoring in found.reader.factorings(value):
            if not factoring.nodes or [power for _, power in factoring.factors] != [1]:
                continue
            total = factoring.factors[0][0]
            node = found.reader.source(total)[0]
            for summed in self.operand.sum().match(total, found):
                assert node is not None
                shape = found.reader.shape(node.operands[0])
                if shape and summed.axes and (count := math.prod(shape[axis] or 0 for axis in summed.axes)):
                    yield from summed.expecting(factoring, 1 / count, "the factor of a mean")
