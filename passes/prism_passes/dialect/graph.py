"""Graphs and functions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING

from iree.compiler import ir
from onnx import FunctionProto, GraphProto

from prism_passes.dialect.bindings import Value

if TYPE_CHECKING:
    from prism_passes.dialect.node import Node
    from prism_passes.dialect.program import Program

TERMINATORS = ("onnx.Return", "onnx.Yield", "func.return")


class Graph:
    """One block: the body of a function or of a subgraph."""

    def __init__(self, program: Program, block: ir.Block) -> None:
        self.program = program
        self.block = block
        self.source: GraphProto | None = None
        self._terminator: Node | None = None
        self._listed_at = -1
        self._nodes: list[Node] = []
        self._operators: list[Node] = []

    @classmethod
    def fill(cls, program: Program, region: ir.Region, argument_types: Sequence[str]) -> None:
        locations = [ir.Location.unknown(program.context)] * len(argument_types)
        ir.Block.create_at_start(region, [program.mlir_type(spelling) for spelling in argument_types], locations)

    @property
    def arguments(self) -> list[Value]:
        return list(self.block.arguments)

    @property
    def terminator(self) -> Node | None:
        if self._terminator is None or self._terminator.erased:  # finding it takes a walk through the block
            last = self.block.operations[-1] if len(self.block.operations) else None
            self._terminator = self.program.node(last) if last is not None and last.name in TERMINATORS else None
        return self._terminator

    @property
    def results(self) -> list[Value]:
        terminator = self.terminator
        return terminator.operands if terminator else []

    def nodes(self, *, structural: bool = False) -> list[Node]:
        """The operators in order; with `structural`, NoValue and the terminator too."""
        if self._listed_at != self.program.layout_revision:
            self._nodes = list(map(self.program.node, self.block.operations))
            self._operators = [node for node in self._nodes if not node.is_structural]
            self._listed_at = self.program.layout_revision
        return list(self._nodes if structural else self._operators)

    def walk(self, *, structural: bool = False) -> Iterator[Node]:
        for node in self.nodes(structural=structural):
            yield node
            if node.region_count and not node.erased:
                for region in node.regions.values():
                    yield from region.walk(structural=structural)

    def forget(self) -> None:
        for node in self.nodes(structural=True):
            node.forget()
        self.program.forget(self.arguments)


class Inference(Enum):
    """What came of shape inference."""

    CONFLICTING = auto()
    CONSISTENT = auto()
    COMPLETE = auto()
    """No size depends on a value that is computed, so nothing more can be learnt about the types."""


class Function:
    """A model's graph, or (when it `defines` an operator) a model-local function."""

    def __init__(self, program: Program, operation: ir.Operation) -> None:
        self.program = program
        self.operation = operation
        self.body = Graph(program, operation.regions[0].blocks[0])
        self.defines: FunctionProto | None = None
        """The local function's name and attributes, without its nodes."""
        self.result_names: list[str] = []
        self.dim_names: dict[str, dict[int, str]] = {}
        """Symbolic dimensions, by the name of an input or output and by axis."""
        self.inferred_at: int | None = None
        """The program's revision after shape inference."""
        self.inference = Inference.CONFLICTING

    def add_argument(self, spelling: str, name: str) -> Value:
        argument = self.body.block.add_argument(self.program.mlir_type(spelling), self.operation.location)
        self.program.names[argument] = name
        return argument

    def add_result(self, value: Value, name: str) -> None:
        old = self.body.terminator
        assert old is not None
        point = ir.InsertionPoint(old.operation)
        operands = [*old.operands, value]
        new = ir.Operation.create(old.dialect_name, operands=operands, loc=old.operation.location, ip=point)
        self.body._terminator = self.program.adopt(new, operands, [])
        old.erase()
        self.result_names = [*self.result_names, name]
        self.program.names.setdefault(value, name)

    @property
    def symbol(self) -> str:
        return str(self.operation.attributes["sym_name"].value)
