"""From the `onnx` dialect to ONNX. What no pass touched is copied from the model that was read."""

from collections import Counter
from collections.abc import Iterable, Sequence

from onnx import GraphProto, ModelProto, NodeProto, helper

from prism_passes.dialect import operators, protos
from prism_passes.dialect.program import Function, Graph, Node, Program, Value
from prism_passes.errors import ModelError

_IR_VERSION_OF_OVERLOADS = 10


def export_program(program: Program, source: ModelProto | None) -> ModelProto:
    writer, main, model = _Writer(program, source), program.main, ModelProto()
    if source is None:
        model.producer_name = "onnx-prism"
        model.opset_import.extend(protos.opset_imports(program))
        model.ir_version = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
        if any(function.defines is not None for function in program.functions):
            model.ir_version = max(model.ir_version, _IR_VERSION_OF_OVERLOADS)
        model.graph.CopyFrom(writer.new_graph(main.body, main.symbol, main.result_names))
        _name_dimensions(model.graph, main)
    else:
        model.CopyFrom(source)
        writer.update_graph(model.graph, main.body)
    del model.functions[:]
    for function in program.functions:
        if function.defines is not None:
            model.functions.append(writer.function(function, writer.nodes(function.body)))
            if any(node.source is None for node in function.body.walk()):  # new nodes are of the model's opset
                for entry in model.functions[-1].opset_import:
                    entry.version = program.opsets.get(operators.canonical_domain(entry.domain), entry.version)
    return model


def _name_dimensions(graph: GraphProto, main: Function) -> None:
    for info in (*graph.input, *graph.output):
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value") and (name := main.dim_names.get(info.name, {}).get(axis)):
                dim.dim_param = name


class _Names:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._attempts: Counter[str] = Counter()

    def new(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._attempts[stem] += 1
            name = f"{stem}_{self._attempts[stem]}"
        self._taken.add(name)
        return name


class _Writer(protos.ProtoWriter):
    def __init__(self, program: Program, source: ModelProto | None) -> None:
        super().__init__(program)
        self._given: dict[Value, str] = dict(program.names)
        declared = [] if source is None else [info.name for info in source.graph.value_info]
        results = [name for function in program.functions for name in function.result_names]
        self._value_names = _Names([*self._given.values(), *declared, *results])
        self._node_names = _Names(node.source.name for node in program.walk() if node.source)

    def name(self, value: Value) -> str:
        if value not in self._given:
            producer = self.program.producer(value)
            stem = f"{producer.name or producer.operator.kind}_output" if producer else "argument"
            self._given[value] = self._value_names.new(stem)
        return self._given[value]

    def nodes(self, graph: Graph) -> list[NodeProto]:
        return [self.node(node) for node in graph.nodes() if not node.is_initializer]

    def node(self, node: Node) -> NodeProto:
        return self._new_node(node) if node.source is None else self._copied_node(node, node.source)

    def _new_node(self, node: Node) -> NodeProto:
        model_operator = self.program.operator(node.operator.kind, node.operator.domain)
        if model_operator.schema is not node.operator.schema:
            problem = (
                f"is of opset {node.operator.opset}, but other operators need {model_operator.opset}; use one opset"
            )
            raise ModelError(node.diagnostic(problem))
        proto = super().node(node)
        if proto.name:
            proto.name = self._node_names.new(proto.name)
        if node.origin is not None:
            proto.metadata_props.extend(node.origin.metadata_props)
        return proto

    def _copied_node(self, node: Node, source: NodeProto) -> NodeProto:
        inputs, outputs = self.names(node.inputs), self.names(node.outputs)
        proto = NodeProto()
        proto.CopyFrom(source)
        proto.input[:] = [*inputs, *[""] * (len(source.input) - len(inputs))]
        proto.output[:] = [*outputs, *[""] * (len(source.output) - len(outputs))]
        for attribute in proto.attribute if node.regions else ():
            if attribute.name in node.regions:
                self.update_graph(attribute.g, node.regions[attribute.name])
        return proto

    def subgraph(self, graph: Graph, attribute_name: str) -> GraphProto:
        if graph.source is None:
            results = graph.results
            own = {result for node in graph.nodes() for result in node.results}
            names = [
                self.name(value) if value in own and results.count(value) == 1 else self._value_names.new("result")
                for value in results
            ]
            return self.new_graph(graph, attribute_name, names)
        proto = GraphProto()
        proto.CopyFrom(graph.source)
        self.update_graph(proto, graph)
        return proto

    def new_graph(self, graph: Graph, name: str, result_names: Sequence[str]) -> GraphProto:
        inputs = [self.value_info(argument) for argument in graph.arguments]
        nodes = [*self.nodes(graph), *self.returning(graph.results, result_names)]
        outputs = list(map(self.value_info, graph.results, result_names))
        # Inference cannot see past an unknown operator, so keep what the text says about its results.
        custom = [node for node in graph.nodes() if not node.operator.is_standard]
        declared = [
            self.value_info(v) for node in custom for v in node.outputs if v is not None and v not in graph.results
        ]
        return helper.make_graph(nodes, name, inputs, outputs, value_info=declared)

    def update_graph(self, proto: GraphProto, graph: Graph) -> None:
        """Replace the nodes in a copy of the graph's source."""
        nodes = [*self.nodes(graph), *self.returning(graph.results, [info.name for info in proto.output])]
        gone = {name for node in proto.node for name in node.output} - {name for node in nodes for name in node.output}
        del proto.node[:]
        proto.node.extend(nodes)
        for index in reversed(range(len(proto.value_info)) if gone else ()):
            if proto.value_info[index].name in gone:
                del proto.value_info[index]
