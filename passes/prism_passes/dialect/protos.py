"""Writing the dialect's graphs as ONNX's, for shape inference and for export."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, ValueInfoProto, helper

from prism_passes.dialect import types
from prism_passes.dialect.program import OVERLOAD, Function, Graph, Node, Program, Value


def opset_imports(program: Program) -> list[OperatorSetIdProto]:
    return [helper.make_opsetid(domain, opset) for domain, opset in ({"": 1} | program.opsets).items()]


class ProtoWriter(ABC):
    def __init__(self, program: Program) -> None:
        self.program = program

    @abstractmethod
    def name(self, value: Value) -> str: ...

    @abstractmethod
    def node_name(self, node: Node) -> str: ...

    @abstractmethod
    def subgraph(self, graph: Graph, attribute_name: str) -> GraphProto: ...

    def names(self, values: Sequence[Value | None]) -> list[str]:
        return ["" if value is None else self.name(value) for value in values]

    def value_info(self, value: Value, name: str | None = None) -> ValueInfoProto:
        return ValueInfoProto(name=name or self.name(value), type=types.read(self.program.spelling(value)))

    def add_nodes(self, graph: Graph, owner: GraphProto | FunctionProto) -> None:
        for node in graph.nodes():
            self.add_node(node, owner)

    def add_node(self, node: Node, owner: GraphProto | FunctionProto) -> NodeProto:
        """In place: a message of its own would be copied, which takes as long again."""
        operator = node.operator
        proto = owner.node.add(op_type=operator.kind, input=self.names(node.inputs), output=self.names(node.outputs))
        if node.region_count and operator.schema:  # a Loop lists its condition even if it has none
            proto.input.extend([""] * (operator.schema.min_input - len(proto.input)))
        if name := self.node_name(node):
            proto.name = name
        if operator.domain:
            proto.domain = operator.domain
        if not operator.is_standard and (overload := node.text(OVERLOAD)):
            proto.overload = overload
        for attribute in node.attributes.values() if node.attribute_key else ():
            proto.attribute.add().CopyFrom(attribute)
        for name, graph in node.regions.items():
            proto.attribute.add(name=name, type=AttributeProto.GRAPH, g=self.subgraph(graph, name))
        return proto

    def returning(self, results: Sequence[Value], names: Sequence[str]) -> list[NodeProto]:
        """The Identity nodes that give results the names they must have."""
        renamed = {name: self.name(value) for value, name in zip(results, names, strict=True)}
        return [helper.make_node("Identity", [old], [new]) for new, old in renamed.items() if old != new]

    def function(self, function: Function) -> FunctionProto:
        assert function.defines is not None
        proto = FunctionProto()
        proto.CopyFrom(function.defines)
        proto.input[:] = self.names(function.body.arguments)
        proto.output[:] = function.result_names
        self.add_nodes(function.body, proto)
        proto.node.extend(self.returning(function.body.results, function.result_names))
        return proto
