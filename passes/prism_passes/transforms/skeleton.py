"""A copy of a function without its weights, for ONNX's inference, and the way back from its names."""

import re
from collections.abc import Iterator

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from prism_passes.dialect import ceil_mode, protos, types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.caching import Memo
from prism_passes.dialect.graph import Function, Graph
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.errors import ModelError, first_line

_FAILURE = re.compile(r"node name: n(\d+)\): (?:\[\w+\] )?((?:(?!node name: ).)*)$", re.MULTILINE)


class SkeletonWriter(protos.ProtoWriter):
    def __init__(self, program: Program, *, corrects: bool = True) -> None:
        """If it `corrects`, the nodes that onnx's inference misreads are written so that it finds their real sizes."""
        super().__init__(program)
        self._corrects = corrects
        self.values: dict[str, Value] = {}
        self._names: dict[Value, str] = {}
        self._nodes: list[Node] = []
        self._weights: list[ValueInfoProto] = []
        self._types = Memo(types.read)

    def model(self, function: Function) -> ModelProto:
        graph = self.subgraph(function.body, function.symbol)
        graph.input.extend(self._weights)
        model = ModelProto(ir_version=onnx.IR_VERSION, opset_import=protos.opset_imports(self.program), graph=graph)
        library, written = self.program.library(), set[Function]()
        for node in self._nodes:  # which grows with each function that is written
            if (callee := library.callee(node)) and callee not in written:
                written.add(callee)
                model.functions.append(self.function(callee))
        return model

    def name(self, value: Value) -> str:
        name = self._names.get(value)
        if name is None:
            # The space keeps these apart from a local function's own output names.
            name = self._names[value] = f" {len(self._names)}"
            self.values[name] = value
        return name

    def node_name(self, node: Node) -> str:
        self._nodes.append(node)
        return f"n{len(self._nodes) - 1}"

    def add_node(self, node: Node, owner: GraphProto | FunctionProto) -> NodeProto:
        if not self._corrects:
            return super().add_node(node, owner)
        stand_in = f"input of {len(self._nodes)}"
        before = _stand_in_for_input(node, self.name(node.operands[0]), stand_in) if node.operands else []
        owner.node.extend(before)
        proto = super().add_node(node, owner)
        if before:
            proto.input[0] = stand_in
        if ceil_mode.is_miscounted(node.operator):
            ceil_mode.spell_as_padding(proto)
        return proto

    def subgraph(self, graph: Graph, attribute_name: str) -> GraphProto:
        proto = GraphProto(name=attribute_name, input=[self.value_info(value) for value in graph.arguments])
        spelling = self.program.spelling
        for node in graph.nodes():
            if node.weight:
                self._weights.append(self.value_info(node.results[0]))
                continue
            self.add_node(node, proto)
            for value in node.results:
                if spelling(value) not in (types.UNKNOWN, types.NONE):
                    proto.value_info.add(name=self.name(value), type=self._types[spelling(value)])
        # Results pass through Identity, because inference cannot return a value of an outer graph.
        results = [value for value in graph.results if self.program.spelling(value) != types.NONE]
        names = [f"result {len(self._nodes)} {index}" for index in range(len(results))]
        proto.node.extend(self.returning(results, names))
        proto.output.extend(ValueInfoProto(name=name) for name in names)
        return proto

    def culprit(self, error: Exception) -> Node | None:
        return self._nodes[int(failure[1])] if (failure := _FAILURE.search(str(error))) else None

    def explain(self, error: Exception) -> ModelError:
        if failure := _FAILURE.search(str(error)):
            return ModelError(self._nodes[int(failure[1])].diagnostic(failure[2].strip()))
        return ModelError.about(self.program.file, f"shape inference failed: {first_line(error)}")


def _stand_in_for_input(node: Node, x: str, name: str) -> list[NodeProto]:
    if node.is_a("ConvTranspose") and "output_shape" in node.attributes:  # onnx drops the axes that would shrink
        return [helper.make_node("GlobalMaxPool", [x], [name])]
    if node.is_a("STFT"):  # PyTorch leaves out the axis of the parts
        shape = helper.make_node("Constant", [], [f"shape of {name}"], value_ints=[0, 0, -1])
        return [shape, helper.make_node("Reshape", [x, *shape.output], [name])]
    return []


def value_infos(graph: GraphProto, *, has_subgraphs: bool = True) -> Iterator[ValueInfoProto]:
    yield from graph.input
    yield from graph.value_info
    for node in graph.node if has_subgraphs else ():
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from value_infos(attribute.g)
