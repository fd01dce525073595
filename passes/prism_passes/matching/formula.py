"""Fusions that are written as a formula, and what the engine checks for all of them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prism_passes.dialect import types
from prism_passes.dialect.node import Node
from prism_passes.dialect.types import Array, DType
from prism_passes.errors import Refusal
from prism_passes.matching.pattern import TOLERANCE_OF_A_NEAR_MISS, Found, Operand, Pattern
from prism_passes.matching.spelling import Reader, holds


@dataclass(frozen=True)
class Fused:
    """The operator that computes a formula. Its first input has the shape of its result."""

    kind: str
    inputs: Sequence[Operand | Array]
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Occurrence:
    root: Node
    found: Found
    domain: str
    fused: Fused
    dtype: DType
    """The type in which the fused operator takes its inputs."""


@dataclass(frozen=True)
class Miss:
    kind: str
    reasons: Sequence[str]
    nodes: Collection[Node]


@dataclass(frozen=True)
class Formula:
    kind: str
    domain: str
    pattern: Pattern
    fuse: Callable[[Found], Fused]

    def match(self, node: Node, reader: Reader) -> Occurrence | None:
        return next((each for each in self._search(node, Found(reader)) if isinstance(each, Occurrence)), None)

    def misses(self, node: Node, reader: Reader) -> Iterator[Miss]:
        outcomes = self._search(node, Found(reader, TOLERANCE_OF_A_NEAR_MISS))
        return (each for each in outcomes if isinstance(each, Miss))

    def _search(self, root: Node, start: Found) -> Iterator[Occurrence | Miss]:
        for found in self.pattern.match(root.results[0], start) if _may_end_a_formula(root, start.reader) else ():
            if found.flaws:
                yield Miss(self.kind, found.flaws, found.nodes)
                continue
            try:
                fused = self.fuse(found)
                _check_is_self_contained(root, found, fused)
                yield Occurrence(root, found, self.domain, fused, _common_type(root, found))
            except Refusal as refusal:
                yield Miss(self.kind, [str(refusal)], found.nodes)


FORMULAS: list[Formula] = []
_Fuse = Callable[[Found], Fused]


def formula(kind: str, pattern: Pattern, *, domain: str = "") -> Callable[[_Fuse], _Fuse]:
    """Register a function that says which operator computes the pattern where it was found, or else refuses."""

    def register(fuse: _Fuse) -> _Fuse:
        FORMULAS.append(Formula(kind, domain, pattern, fuse))
        return fuse

    return register


def _may_end_a_formula(node: Node, reader: Reader) -> bool:
    """A cast belongs to the formula only if it undoes a widening."""
    if not node.is_a("Add", "Cast", "Div", "Mul", "Sub") or (dtype := reader.float_type(node.results[0])) is None:
        return False
    return not node.is_a("Cast") or not holds(dtype, reader.float_type(node.operands[0]) or dtype)


def _check_is_self_contained(root: Node, found: Found, fused: Fused) -> None:
    first = fused.inputs[0]
    assert isinstance(first, Operand)
    if found.constant_rank > len(found.shape(first) or ()):
        raise Refusal(f"a constant of rank {found.constant_rank} may add axes to {first.name}")
    for node in found.nodes:
        for user in [] if node is root else root.program.users(node.results[0]):
            if user not in found.nodes:
                use = "is an output of the graph" if user.is_structural else f"is also used by {user}"
                raise Refusal(f"the result of its {node.operator} {use}")


def _common_type(root: Node, found: Found) -> DType:
    """The narrowest type that holds the operands and the result."""
    reader = found.reader
    ends = {reader.float_type(x) for x in (root.results[0], *(copies[-1] for copies in found.values.values()))}
    outer = [dtype for dtype in ends if dtype is not None]
    for node in found.nodes:
        inner = reader.float_type(node.results[0])
        if inner is None or not any(holds(inner, dtype) for dtype in outer):
            raise Refusal(f"its {node.operator} has less precision than its operands and its result")
    return next(wide for wide in types.FLOATS if all(holds(wide, dtype) for dtype in outer))
