"""ONNX's inference of a whole graph, which runtimes apply as they load a model. It runs on a copy without weights."""

import re

import onnx
from onnx import GraphProto, ModelProto, ValueInfoProto, numpy_helper, shape_inference

from prism_passes.dialect import protos, types
from prism_passes.dialect.program import Function, Graph, Node, Program, Value
from prism_passes.errors import ModelError, first_line
from prism_passes.rewrite.call import INFERENCE_ERRORS

_FAILURE = re.compile(r"node name: n(\d+)\): (?:\[\w+\] )?((?:(?!node name: ).)*)$", re.MULTILINE)


def check_as_runtimes_do(function: Function) -> None:
    """Refuse a function that onnx's inference rejects as it is written."""
    writer = _SkeletonWriter(function.program)
    try:
        shape_inference.infer_shapes(writer.model(function), check_type=True, strict_mode=True)
    except INFERENCE_ERRORS as error:
        raise writer.explain(error) from None


class _SkeletonWriter(protos.ProtoWriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._names: dict[Value, str] = {}
        self._nodes: list[Node] = []
        self._weights: list[ValueInfoProto] = []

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
        """The space keeps these apart from a local function's own output names."""
        return self._names.setdefault(value, f" {len(self._names)}")

    def node_name(self, node: Node) -> str:
        self._nodes.append(node)
        return f"n{len(self._nodes) - 1}"

    def subgraph(self, graph: Graph, attribute_name: str) -> GraphProto:
        proto = GraphProto(name=attribute_name, input=[self.value_info(value) for value in graph.arguments])
        for node in graph.nodes():
            if node.weight:
                self._weights.append(self.value_info(node.results[0]))
            elif node.constant is not None:  # before opset 9, only an initializer may have any type
                proto.initializer.append(numpy_helper.from_array(node.constant, self.name(node.results[0])))
            else:
                self.add_node(node, proto)
        # Results pass through Identity, because inference cannot return a value of an outer graph.
        results = [value for value in graph.results if _passes_identity(self.program.spelling(value))]
        names = [f"result {len(self._nodes)} {index}" for index in range(len(results))]
        proto.node.extend(self.returning(results, names))
        proto.output.extend(ValueInfoProto(name=name) for name in names)
        return proto

    def explain(self, error: Exception) -> ModelError:
        if failure := _FAILURE.search(str(error)):
            return ModelError(self._nodes[int(failure[1])].diagnostic(failure[2].strip()))
        return ModelError.about(self.program.file, f"shape inference failed: {first_line(error)}")


def _passes_identity(spelling: str) -> bool:
    proto = types.read(spelling) or onnx.TypeProto()
    return spelling != types.NONE and not any(x.HasField("map_type") for x in (proto, proto.sequence_type.elem_type))
