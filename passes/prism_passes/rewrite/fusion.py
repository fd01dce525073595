"""Fusions: a pattern, and a function that says which operator computes it where it was found."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from prism_passes.dialect import attributes, operators, types
from prism_passes.dialect.operators import without_trailing_none
from prism_passes.dialect.program import Node, Value
from prism_passes.dialect.types import DType, TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite.algebra import Reader, holds
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.pattern import TOLERANCE_OF_A_NEAR_MISS, Capture, Found, Pattern, pattern_of
from prism_passes.rewrite.rule import rules_for


@dataclass(frozen=True)
class Fused:
    """The operator that computes a pattern. An input is a `Capture`, a value, an array, or None."""

    kind: str
    inputs: Sequence[Any]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    further_outputs: Sequence[Value | None] = ()
    """Where the graph computes those, if it does."""
    named_after: Node | None = None
    """By default the node that gives the result."""


@dataclass(frozen=True)
class Occurrence:
    root: Node
    found: Found
    domain: str
    fused: Fused
    dtype: DType | None
    """The type in which the fused operator takes its inputs, unless it takes them as they are."""

    @property
    def inputs(self) -> list[Any]:
        """With a value in the place of each `Capture`."""
        given = self.fused.inputs
        return without_trailing_none(self.found.get(x) if isinstance(x, Capture) else x for x in given)


class NearMiss(Refusal):
    def __init__(self, reasons: Sequence[str], nodes: Collection[Node]) -> None:
        super().__init__(", and ".join(reasons))
        self.reasons, self.nodes = reasons, nodes


@dataclass(frozen=True)
class Fusion:
    kind: str
    domain: str
    pattern: Pattern
    fuse: Callable[[Found], Fused]
    is_literal: bool

    def match(self, node: Node, reader: Reader) -> Occurrence | None:
        return next((each for each in self._search(node, reader, 0) if isinstance(each, Occurrence)), None)

    def misses(self, node: Node, reader: Reader) -> Iterator[NearMiss]:
        return (each for each in self._search(node, reader, TOLERANCE_OF_A_NEAR_MISS) if isinstance(each, NearMiss))

    def _search(self, root: Node, reader: Reader, tolerance: int) -> Iterator[Occurrence | NearMiss]:
        if not root.results or not root.operands or not (self.is_literal or _may_end_a_formula(root, reader)):
            return
        for found in self.pattern.match(
            root.results[0], Found(reader, 0 if self.is_literal else tolerance, self.is_literal)
        ):
            try:
                if found.flaws:
                    raise NearMiss(found.flaws, found.nodes)
                fused = self.fuse(replace(found, tolerance=tolerance))
                yield Occurrence(root, found, self.domain, fused, None if self.is_literal else _checked_type(found))
            except Refusal as refusal:
                yield refusal if isinstance(refusal, NearMiss) else NearMiss([str(refusal)], found.nodes)


FUSIONS: list[Fusion] = []


def fusion(
    kind: str, pattern: Pattern, *, domain: str = "", literal: bool = False
) -> Callable[[Callable[[Found], Fused]], Fusion]:
    """Register a function that says which operator computes the pattern where it was found, or else refuses.

    A formula is matched through casts between floats, and fused only if nothing else needs its inner values. A
    `literal` pattern is matched node for node, and its inner values stay for as long as something reads them.
    """

    def register(fuse: Callable[[Found], Fused]) -> Fusion:
        FUSIONS.append(Fusion(kind, domain, pattern, fuse, literal))
        return FUSIONS[-1]

    return register


def _may_end_a_formula(node: Node, reader: Reader) -> bool:
    """A cast belongs to the formula only if it undoes a widening."""
    if (dtype := reader.float_type(node.results[0])) is None or node.is_a("CastLike", "Identity"):
        return False
    return not node.is_a("Cast") or not holds(dtype, reader.float_type(node.operands[0]) or dtype)


def _checked_type(found: Found) -> DType:
    """The narrowest type that holds the operands and the result of a formula that stands by itself."""
    reader, (root, *_) = found.reader, found.nodes
    operands = {
        name: copies[-1]
        for name, copies in found.values.items()
        if reader.program.producer(copies[-1]) not in found.nodes
    }
    name = max(operands, key=lambda each: len(reader.shape(operands[each]) or ()))
    if found.constant_rank > len(reader.shape(operands[name]) or ()):
        raise Refusal(f"a constant of rank {found.constant_rank} may add axes to {name}")
    found.require_self_contained()
    outer = [dtype for dtype in map(reader.float_type, (root.results[0], *operands.values())) if dtype is not None]
    for node in found.nodes:
        inner = reader.float_type(node.results[0])
        if inner is None or not any(holds(inner, dtype) for dtype in outer):
            raise Refusal(f"its {node.operator} has less precision than its operands and its result")
    return next(wide for wide in types.FLOATS if all(holds(wide, dtype) for dtype in outer))


def as_its_rule_writes(
    found: Found, kind: str, inputs: Sequence[Capture], given: Mapping[str, Any], *, dynamic_axis: int | None = None
) -> Fused:
    """Run the operator's rules backwards: the graph must be one of their traces for this guess at the call.

    So a wrong guess never changes a result, and the pattern need only find the operands. `dynamic_axis` is an axis of
    the first input for which the rules write other operators when its size is static.
    """
    program, root, miss = found.reader.program, found.nodes[0], Refusal("its inputs have no types")

    def readings(value: Value | None) -> list[Value | None]:
        """A rule may have cast any of its inputs first."""
        producer = None if value is None else program.producer(value)
        return [producer.operands[0], value] if producer and producer.is_a("Cast") else [value]

    for values in map(without_trailing_none, itertools.product(*map(readings, map(found.get, inputs)))):
        bound = {f"input {index}": (value,) for index, value in enumerate(values) if value is not None}
        for call in _calls(found, kind, values, given, dynamic_axis):
            for rule in rules_for(call.operator):
                with suppress(Refusal):
                    first, *others = pattern_of(rule.trace(call, program.opsets.get("", 1)))
                    start = Found(found.reader, found.tolerance, is_literal=True, values=bound)
                    for exact in first.match(root.results[0], start):
                        if not exact.flaws:
                            return Fused(kind, values, given, [each.downstream_of(exact) for each in others])
                        miss = NearMiss(exact.flaws, exact.nodes)
    raise miss


def _calls(
    found: Found, kind: str, inputs: Sequence[Value | None], given: Mapping[str, Any], dynamic_axis: int | None
) -> Iterator[Call]:
    operator = found.reader.program.operator(kind)
    first, *rest = known = [None if value is None else found.reader.program.tensor_type(value) for value in inputs]
    if operator.schema is None or first is None or known.count(None) > sum(value is None for value in inputs):
        return
    kinds = {name: operators.kind_of(schema) for name, schema in operator.attribute_schemas.items()}
    protos = [attributes.from_python(name, value, kinds[name]) for name, value in given.items() if value is not None]
    # The graph may know more about shapes now than it did when the rule ran.
    vaguer = tuple(None if axis == dynamic_axis else size for axis, size in enumerate(first.shape or ()))
    for shape in dict.fromkeys([first.shape, vaguer if first.shape else None, None]):
        operands = [Operand(x) if x else None for x in (TensorType(first.dtype, shape), *rest)]
        yield Call.of(operator, protos, operands, [True] * operator.schema.max_output)
