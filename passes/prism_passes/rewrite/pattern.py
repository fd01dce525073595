"""The matcher: patterns that find themselves in a graph.

`op` says any operator, and arithmetic may be written as such. A sum matches in either order, and a product in any order
and grouping. To explain a miss, a search may put up with some flaws, such as a wrong constant, and names them.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from prism_passes.dialect.attributes import python_value
from prism_passes.dialect.program import Node, Value
from prism_passes.dialect.types import Array
from prism_passes.errors import Refusal
from prism_passes.rewrite.algebra import Factoring, Reader
from prism_passes.rewrite.tensor import Tensor
from prism_passes.rewrite.trace import Trace

TOLERANCE_OF_A_NEAR_MISS = 2
"""Two wrong details, or one wrong operator."""
_COMMUTATIVE = ("Add", "And", "Equal", "Mul", "Or")
_LOOKALIKES = ("Add", "Sub"), ("Erf", "Exp", "Log", "Sigmoid", "Tanh"), ("ReduceMax", "ReduceMean", "ReduceSum")


@dataclass(frozen=True)
class Found:
    """What a search has found so far."""

    reader: Reader
    tolerance: int = 0
    is_literal: bool = False
    """Otherwise casts between floats are looked through."""
    values: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)
    """For each name its exact copies, the original last."""
    settings: Mapping[str, float] = field(default_factory=dict)
    axes: tuple[int, ...] | None = None
    """Those of every reduction in the formula."""
    constant_rank: int = 0
    nodes: tuple[Node, ...] = ()
    """The one that gives the result comes first."""
    flaws: tuple[str, ...] = ()

    def __getitem__(self, key: Capture | str) -> Value:
        return self.values[key if isinstance(key, str) else key.name][-1]

    def get(self, capture: Capture) -> Value | None:
        return self[capture] if capture.name in self.values else None

    def node(self, name: str) -> Node:
        """That of a named pattern."""
        return next(node for node in self.nodes if self[name] in node.results)

    def shape(self, capture: Capture) -> tuple[int | None, ...] | None:
        return self.reader.shape(self[capture])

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

    def require_self_contained(self) -> None:
        for node in self.nodes[1:]:
            for user in node.program.users(node.results[0]):
                if user not in self.nodes or user.operation.block != node.operation.block:
                    use = "is an output of the graph" if user.is_structural else f"is also used by {user}"
                    raise Refusal(f"the result of its {node.operator} {use}")

    def entering(self, value: Value, kind: str) -> Iterator[tuple[Node, Found]]:
        is_literal = self.is_literal or kind == "Cast"
        node, passed = (self.reader.program.producer(value), ()) if is_literal else self.reader.source(value)
        if node and node.is_a(kind):
            yield node, self.including(*passed, node)
        elif node and self.tolerance and any(kind in alike and node.is_a(*alike) for alike in _LOOKALIKES):
            flaw = f"it has {node.operator} in place of {kind}"
            yield from ((node, each) for each in self.including(*passed, node).despite(flaw, TOLERANCE_OF_A_NEAR_MISS))


class Pattern(ABC):
    @abstractmethod
    def match(self, value: Value, found: Found) -> Iterator[Found]:
        """Each way in which the value is this formula."""

    def may_end_in(self, kind: str) -> bool:
        """False only if a node of this kind cannot be its last."""
        return True

    def downstream_of(self, found: Found) -> Value | None:
        """Where the graph computes this from what was found, if it does."""
        return None

    def named(self, name: str) -> Pattern:
        """Its value is captured, and is the same wherever the pattern appears."""
        return _Named(name, self)

    def or_cast(self) -> Pattern:
        return either(op.Cast(self), self)

    def __matmul__(self, other: Pattern) -> Pattern:
        return op.MatMul(self, other)

    def sum(self) -> Pattern:
        return _Reduction("ReduceSum", self)

    def mean(self) -> Pattern:
        return either(_Reduction("ReduceMean", self), _SumOverCount(self))

    def __add__(self, other: Pattern | float) -> Pattern:
        return op.Add(self, other if isinstance(other, Pattern) else _Number(other))

    def __sub__(self, other: Pattern) -> Pattern:
        return op.Sub(self, other)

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


class _Operators:
    """`op.Gather(data, 0, axis=1)`: a number or a list is that constant, and a last `...` any further inputs.

    Only the attributes that are given count.
    """

    def __getattr__(self, kind: str) -> Callable[..., Pattern]:
        def pattern(*operands: Any, **attributes: Any) -> Pattern:
            listed = [x for x in operands if x is not ...]
            patterns = [x if x is None or isinstance(x, Pattern) else _Constant(np.array(x)) for x in listed]
            return _Node(kind, patterns, attributes, takes_more=len(listed) < len(operands))

        return pattern

    __getitem__ = __getattr__


op = _Operators()


@dataclass(frozen=True)
class Capture(Pattern):
    """Any value, but the same one wherever it appears."""

    name: str
    is_optional: bool = False

    def optional(self) -> Capture:
        """For an input that may be absent."""
        return replace(self, is_optional=True)

    def match(self, value: Value, found: Found) -> Iterator[Found]:
        copies = (value,) if found.is_literal else tuple(found.reader.copies(value))
        if not (known := found.values.get(self.name, ())) or known[-1] == copies[-1]:
            yield replace(found, values={**found.values, self.name: copies + known})
        else:
            yield from found.despite(f"two different values stand for {self.name}")

    def downstream_of(self, found: Found) -> Value | None:
        return found.get(self)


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

    def may_end_in(self, kind: str) -> bool:
        return any(spelling.may_end_in(kind) for spelling in self.spellings)


@dataclass(frozen=True)
class _Anything(Pattern):
    def match(self, value: Value, found: Found) -> Iterator[Found]:
        yield found


ANY: Pattern = _Anything()


@dataclass(frozen=True, eq=False)
class _Constant(Pattern):
    array: Array
    is_typed: bool = False

    def match(self, value: Value, found: Found) -> Iterator[Found]:
        given, wanted = found.reader.constant(value), self.array
        if given is None or given.ndim > max(wanted.ndim, 1):
            is_equal = False
        elif self.is_typed:
            is_equal = (given.dtype, given.shape, given.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())
        else:
            is_equal = given.ravel().tolist() == wanted.ravel().tolist()
        yield from [found] if is_equal else found.despite(f"a constant is not {wanted}")


@dataclass(frozen=True, eq=False)
class _Named(Pattern):
    name: str
    inner: Pattern

    def match(self, value: Value, found: Found) -> Iterator[Found]:
        if self.name in found.values:
            yield from Capture(self.name).match(value, found)
        else:
            yield from self.inner.match(value, replace(found, values={**found.values, self.name: (value,)}))

    def may_end_in(self, kind: str) -> bool:
        return self.inner.may_end_in(kind)

    def downstream_of(self, found: Found) -> Value | None:
        if self.name in found.values:
            return found[self.name]
        first = self.inner.operands[0] if isinstance(self.inner, _Node) and self.inner.operands else None
        source = first and first.downstream_of(found)
        results = [] if source is None else [x for user in found.reader.program.users(source) for x in user.results]
        return next((x for x in results if any(not each.flaws for each in self.match(x, found))), None)


@dataclass(frozen=True, eq=False)
class _Node(Pattern):
    kind: str
    operands: Sequence[Pattern | None]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    takes_more: bool = False
    output: int = 0

    def match(self, value: Value, found: Found) -> Iterator[Found]:
        for node, entered in found.entering(value, self.kind):
            inputs = node.inputs[: len(self.operands)] if self.takes_more else node.inputs
            if (found.is_literal and node.results.index(value) != self.output) or len(inputs) > len(self.operands):
                continue
            starts = [(inputs, entered)]
            if self.kind in _COMMUTATIVE and inputs[0] != inputs[-1]:
                starts.append((inputs[::-1], entered))
            elif self.kind == "Sub":
                starts += [(inputs[::-1], each) for each in entered.despite("the operands of its Sub are reversed")]
            for given, start in starts:
                for each in self._with_attributes(node, start):
                    yield from _in_turn(list(itertools.zip_longest(self.operands, given)), each)

    def may_end_in(self, kind: str) -> bool:
        return kind in (self.kind, "Cast", "CastLike", "Identity")

    def _with_attributes(self, node: Node, found: Found) -> Iterator[Found]:
        rank = len(node.program.shape(node.operands[0]) or ()) if node.is_a("LogSoftmax", "Softmax") else 0
        for name, wanted in self.attributes.items():
            if not np.array_equal(given := node.attribute(name), wanted) and not (rank and abs(given - wanted) == rank):
                return found.despite(f"it has {self.kind}<{name}={given}> in place of {self.kind}<{name}={wanted}>")
        return iter([found])


def _in_turn(pairs: Sequence[tuple[Pattern | None, Value | None]], found: Found) -> Iterator[Found]:
    if not pairs:
        yield found
        return
    (pattern, value), *rest = pairs
    if pattern is not None and value is not None:
        for partial in pattern.match(value, found):
            yield from _in_turn(rest, partial)
    elif value is None and (pattern is None or (isinstance(pattern, Capture) and pattern.is_optional)):
        yield from _in_turn(rest, found)


def pattern_of(trace: Trace) -> list[Pattern]:
    """For each output. Its inputs are captured as "input 0" and so on."""
    patterns: dict[Tensor | None, Any] = {x: Capture(f"input {index}") for index, x in enumerate(trace.inputs)}
    patterns[None] = None
    for number, step in enumerate(trace.live_steps()):
        operator = step.call.operator
        protos = {
            name: step.call.attributes.get(name, x.default_value) for name, x in operator.attribute_schemas.items()
        }
        given = {name: python_value(proto) if proto.type else None for name, proto in protos.items()}
        for index, x in enumerate(step.outputs):
            node = _Node(operator.kind, [patterns[each] for each in step.inputs], given, output=index)
            if x is not None:
                patterns[x] = node.named(f"{number}.{index}") if x.constant is None else _Constant(x.constant, True)
    return [patterns[x] for x in trace.outputs]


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
        wanted = sorted(self.factors, key=lambda factor: isinstance(factor[0], Capture))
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
        for node, entered in found.entering(value, self.kind):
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
