"""Writing the dialect's graphs as ONNX's, for shape inference and for export."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, ValueInfoProto, helper

from prism_passes.dialect import types
from prism_passes.dialect.program import Function, Graph, Node, Program, Value

OVERLOAD = "prism.overload"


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

    def node(self, node: Node) -> NodeProto:
        operator = node.operator
        proto = NodeProto(op_type=operator.kind, input=self.names(node.inputs), output=self.names(node.outputs))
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

    def function(self, function: Function, nodes: Sequence[NodeProto]) -> FunctionProto:
        assert function.defines is not None
        proto = FunctionProto()
        proto.CopyFrom(function.defines)
        proto.input[:] = self.names(function.body.arguments)
        proto.output[:] = function.result_names
        proto.node.extend([*nodes, *self.returning(function.body.results, function.result_names)])
        return proto
