"""A module in the `onnx` dialect, behind handles that are safe to hold.

The bindings crash rather than raise: on erasing an operation that is still used, on any handle to an erased one, and
on a child that outlives its module. So passes edit the IR only through `Program`, `Graph` and `Node`, and the program
keeps one `Node` per operation.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from iree.compiler import ir
from onnx import AttributeProto, helper

from prism_passes.dialect import operators, types
from prism_passes.dialect.bindings import Value, address, new_context
from prism_passes.dialect.caching import Memo
from prism_passes.dialect.graph import Function, Graph
from prism_passes.dialect.library import Library
from prism_passes.dialect.node import Node, Weight
from prism_passes.dialect.operators import Operator, without_trailing_none
from prism_passes.dialect.types import Array, TensorType
from prism_passes.errors import Diagnostic, ModelError, Place


class Program:
    def __init__(self, file: str, opsets: Mapping[str, int], module: ir.Operation | None = None) -> None:
        self.file = file
        self.opsets = dict(opsets)
        self.context = new_context() if module is None else module.context
        self.module = ir.Operation.parse("module {}", context=self.context) if module is None else module
        self.functions: list[Function] = []
        self.weights: list[Weight] = []
        self.names: dict[Value, str] = {}
        self.entry_point = "main_graph"
        self.frozen_inputs: list[str] = []
        self.has_corrected_sizes = False
        """Whether the model declared sizes that no runtime computes; see ceil_mode.py."""
        self.ir_version = 0
        """Of the model, if it was read as ONNX."""
        self.is_retargeted = False
        """Whether the opset was chosen, so that the IR version and the imports should follow it."""
        self.warnings: list[Diagnostic] = []
        self._nodes: dict[Value | int, Node] = {}
        """By each of their results, or by the address of an operation that has none."""
        self.revision = 0
        """Grows with every edit."""
        self.layout_revision = 0
        """The revision at which a node last came, went or moved."""
        self.read_attributes: dict[Hashable, dict[str, AttributeProto]] = {}
        """Shared by the nodes that have the same operator and attributes."""
        self._spellings_of_types = Memo[ir.Type, str](str)
        self._spellings = Memo[Value, str](lambda value: self._spellings_of_types[value.type])
        self.spelling: Callable[[Value], str] = self._spellings.__getitem__
        self.mlir_type: Callable[[str], ir.Type] = Memo[str, ir.Type](self._parse_type).__getitem__
        self.mlir_attributes: dict[tuple[str, bytes], ir.Attribute] = {}
        """By the kind of operator and the serialised AttributeProto."""

    @property
    def main(self) -> Function:
        entries = [function for function in self.functions if function.defines is None]
        chosen = [function for function in entries if function.symbol == self.entry_point] or entries
        if not entries:
            raise ModelError.about(self.file, "it holds no function, so it is not a model")
        if len(chosen) != 1:
            raise ModelError.about(self.file, f"found {len(entries)} functions; name the model's own @main_graph")
        return chosen[0]

    def is_too_new_for(self, opset: int) -> bool:
        """Whether a runtime that knows no later opset may refuse the file for its IR version."""
        return self.ir_version > helper.find_min_ir_version_for([helper.make_opsetid("", opset)])

    def library(self) -> Library:
        return Library(self.functions)

    def warn(self, message: str) -> None:
        self.warnings.append(Diagnostic(Place(self.file), message, "warning"))

    def walk(self) -> Iterator[Node]:
        return itertools.chain.from_iterable(function.body.walk() for function in list(self.functions))

    def operator(self, kind: str, domain: str = "") -> Operator:
        return operators.operator(kind, domain, self.opsets.get(domain, 1))

    def node(self, operation: ir.Operation) -> Node:
        results = operation.results
        known = self._nodes.get(results[0] if results else address(operation.operation))
        return known or self._add_node(operation.operation, list(results))

    def adopt(self, operation: ir.Operation, operands: list[Value], result_types: Sequence[str]) -> Node:
        """The node of an operation that was just created."""
        results = [operation.result] if len(result_types) == 1 else list(operation.results)
        for index, spelling in enumerate(result_types):
            self._spellings[results[index]] = spelling
        node = self._add_node(operation, results)
        node.operands = operands
        self.layout_changed()
        return node

    def layout_changed(self) -> None:
        self.revision = self.layout_revision = self.revision + 1

    def _add_node(self, operation: ir.Operation, results: list[Value]) -> Node:
        node = Node(self, operation, results)
        for key in results or [address(operation)]:
            self._nodes[key] = node
        return node

    def _parse_type(self, spelling: str) -> ir.Type:
        return ir.Type.parse(spelling, self.context)

    def tensor_type(self, value: Value) -> TensorType | None:
        return types.read_tensor(self.spelling(value))

    def shape(self, value: Value) -> tuple[int | None, ...] | None:
        """None unless the value is a tensor of a known rank."""
        return tensor.shape if (tensor := self.tensor_type(value)) else None

    def described_type(self, value: Value) -> str:
        tensor = self.tensor_type(value)
        return tensor.described(self.main.dim_names.get(self.names.get(value, ""))) if tensor else self.spelling(value)

    def set_type(self, value: Value, spelling: str) -> None:
        if spelling != self.spelling(value):
            value.set_type(self.mlir_type(spelling))
            self._spellings[value] = spelling
            self.revision += 1

    def present(self, values: list[Value]) -> list[Value | None]:
        if types.NONE not in map(self.spelling, values):
            return values
        return without_trailing_none(None if self.spelling(value) == types.NONE else value for value in values)

    def producer(self, value: Value) -> Node | None:
        return self._nodes.get(value) or (self.node(value.owner) if isinstance(value, ir.OpResult) else None)

    def users(self, value: Value) -> list[Node]:
        return [self.node(use.owner) for use in value.uses]

    def is_used(self, value: Value) -> bool:
        return next(iter(value.uses), None) is not None

    def constant(self, value: Value) -> Array | None:
        """The value's contents, if it is a constant in the IR. Weights are not loaded."""
        producer = self.producer(value)
        return producer.constant if producer else None

    def replace(self, old: Value, new: Value) -> None:
        for user in self.users(old):
            user.changed("operands")
        old.replace_all_uses_with(new)
        if old in self.names and new not in self.names:
            self.names[new] = self.names.pop(old)

    def forget(self, values: Iterable[Value | int]) -> None:
        """The memory of an erased value is reused, so nothing may stay known about it."""
        for value in values:
            for known in self.names, self._spellings, self._nodes:
                known.pop(value, None)
        self.layout_changed()

    def add_function(self, symbol: str, argument_types: Sequence[str]) -> Function:
        location = ir.Location.unknown(self.context)
        operation = ir.Operation.create(
            "func.func",
            attributes={"sym_name": ir.StringAttr.get(symbol, self.context)},
            regions=1,
            loc=location,
            ip=ir.InsertionPoint(self.module.regions[0].blocks[0]),
        )
        Graph.fill(self, operation.regions[0], argument_types)
        self.functions.append(Function(self, operation.operation))
        return self.functions[-1]

    def erase_function(self, function: Function) -> None:
        self.functions.remove(function)
        function.body.forget()
        function.operation.erase()
