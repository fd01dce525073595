"""From the `onnx` dialect to ONNX. What no pass touched is copied from the model that was read."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from prism_passes.dialect import ceil_mode, operators, protos, types
from prism_passes.dialect.annotations import TRAINING
from prism_passes.dialect.program import Function, Graph, Node, Program, Value
from prism_passes.errors import ModelError

_IR_VERSION_OF_PLAIN_INITIALIZERS, _IR_VERSION_OF_FUNCTIONS, _IR_VERSION_OF_OVERLOADS = 4, 8, 10
_FIRST_OPSET_WITH_INTEGER_CONSTANTS = 9


def export_program(program: Program, source: ModelProto | None) -> ModelProto:
    writer, main, model = _Writer(program, source), program.main, ModelProto()
    for node in main.body.walk() if program.opsets.get("", 1) < _FIRST_OPSET_WITH_INTEGER_CONSTANTS else ():
        node.is_initializer |= node.source is None and node.constant is not None and node.constant.dtype.kind != "f"
    if source is None:
        model.producer_name = "onnx-prism"
        model.opset_import.extend(protos.opset_imports(program))
        model.graph.CopyFrom(writer.new_graph(main.body, main.symbol, main.result_names))
        _name_dimensions([*model.graph.input, *model.graph.output], main)
    else:
        model.CopyFrom(source)
        _update_ports(model.graph, main, writer)
        writer.update_graph(model.graph, main.body)
    if not program.keeps_value_info:  # but for what inference cannot see past
        custom = _outputs_of(node for node in model.graph.node if not operators.history(node.op_type, node.domain))
        _drop(model.graph.value_info, {info.name for info in model.graph.value_info} - custom)
    if TRAINING in program.metadata:
        helper.set_model_props(model, program.metadata)
    del model.functions[:]
    for function in program.functions:
        if function.defines is not None:
            model.functions.append(writer.function(function))
            # New nodes are of the model's opset.
            if program.is_retargeted or any(node.source is None for node in function.body.walk()):
                for entry in model.functions[-1].opset_import:
                    entry.version = program.opsets.get(operators.canonical_domain(entry.domain), entry.version)
    _update_versions(model, program, is_new=source is None)
    return model


def _update_versions(model: ModelProto, program: Program, *, is_new: bool) -> None:
    imported = {operators.canonical_domain(entry.domain): entry.version for entry in model.opset_import}
    if program.is_retargeted:  # an old runtime refuses even an unused import that is too new for it
        used = {"", *(node.operator.domain for node in program.walk())}
        del model.opset_import[:]
        model.opset_import.extend(entry for entry in protos.opset_imports(program) if entry.domain in used)
    elif not is_new:
        added = program.opsets.keys() - imported.keys() - {e.domain for f in model.functions for e in f.opset_import}
        model.opset_import.extend(helper.make_opsetid(domain, program.opsets[domain]) for domain in sorted(added))
    if is_new or program.is_retargeted:
        model.ir_version = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
        if model.functions:
            has_overloads = is_new or any(function.overload for function in model.functions)
            needed = _IR_VERSION_OF_OVERLOADS if has_overloads else _IR_VERSION_OF_FUNCTIONS
            model.ir_version = max(model.ir_version, needed)
    if not {tensor.name for tensor in model.graph.initializer} <= {info.name for info in model.graph.input}:
        model.ir_version = max(model.ir_version, _IR_VERSION_OF_PLAIN_INITIALIZERS)


def _update_ports(graph: GraphProto, main: Function, writer: "_Writer") -> None:
    """Follow the passes in the inputs and outputs, and in the sizes that they fixed."""
    program = main.program
    arguments = {program.names[argument]: argument for argument in main.body.arguments}
    for entries in graph.input, graph.initializer:
        _drop(entries, main.dropped_inputs)
    _drop(graph.input, set(program.frozen_inputs) - set(program.names.values()) if main.dropped_inputs else ())
    declared = {info.name: types.spell(info.type) for info in graph.input}
    # While such a pool remains, a runtime's own inference insists on the wrong sizes.
    corrects = program.has_corrected_sizes and not any(map(ceil_mode.drops_a_window, program.walk()))
    is_fixed = bool(main.dropped_inputs) or any(
        name in declared and declared[name] != program.spelling(x) for name, x in arguments.items()
    )
    if corrects or is_fixed:
        values = {name: value for value, name in program.names.items()} | arguments
        values |= zip(main.result_names, main.body.results, strict=True)
        for info in (*graph.input, *graph.output, *graph.value_info):
            if info.name in values and (tensor := program.tensor_type(values[info.name])):
                _fix_sizes(info, tensor)
    inputs = [writer.value_info(argument) for name, argument in arguments.items() if name not in declared]
    outputs = list(map(writer.value_info, main.body.results, main.result_names))
    _name_dimensions([*inputs, *outputs], main)
    graph.input.extend(inputs)
    old = {
        info.name: info for info in graph.output if not _is_zipped(info, main) and info.name not in main.retyped_results
    }
    outputs = [ValueInfoProto.FromString(old.get(info.name, info).SerializeToString()) for info in outputs]
    graph.ClearField("output")
    graph.output.extend(outputs)
    _drop(graph.value_info, set(main.result_names) - old.keys())
    _drop(graph.initializer, {info.name for info in inputs} | (arguments.keys() & program.frozen_inputs))


def _is_zipped(info: ValueInfoProto, main: Function) -> bool:
    """Whether it is declared as the maps that a ZipMap gave, which is gone."""
    is_maps = info.type.sequence_type.elem_type.HasField("map_type") and info.name in main.result_names
    return is_maps and bool(main.program.tensor_type(main.body.results[main.result_names.index(info.name)]))


def _fix_sizes(info: ValueInfoProto, tensor: types.TensorType) -> None:
    if not info.type.tensor_type.HasField("shape"):
        info.type.CopyFrom(tensor.to_proto())
    for dim, size in zip(info.type.tensor_type.shape.dim, tensor.shape or (), strict=False):
        if size is not None:
            dim.dim_value = size


def _name_dimensions(infos: Iterable[ValueInfoProto], main: Function) -> None:
    for info in infos:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value") and (name := main.dim_names.get(info.name, {}).get(axis)):
                dim.dim_param = name


def _drop(entries: Any, names: Collection[str]) -> None:
    if names:
        entries.sort(key=lambda entry: entry.name in names)  # deleting from the middle takes linear time
        del entries[sum(entry.name not in names for entry in entries) :]


def _names_in(node: NodeProto) -> list[str]:
    return node.input[:] + node.output[:]


def _outputs_of(nodes: Iterable[NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.output[:]}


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
        self._given: dict[Value, str] = program.names.copy()
        declared = [] if source is None else [info.name for info in source.graph.value_info]
        results = [name for function in program.functions for name in function.result_names]
        self._value_names = _Names([*self._given.values(), *declared, *results])
        self._node_names = _Names(node.name for node in program.walk() if node.source is not None)

    def name(self, value: Value) -> str:
        name = self._given.get(value)
        if name is None:
            producer = self.program.producer(value)
            stem = f"{producer.name or producer.operator.kind}_output" if producer else "argument"
            name = self._given[value] = self._value_names.new(stem)
        return name

    def add_nodes(self, graph: Graph, owner: GraphProto | FunctionProto) -> None:
        add = owner.node.add
        for node in graph.nodes():
            if node.is_initializer:
                continue
            if node.source is None:
                self._add_new_node(node, owner)
                continue
            (proto := add()).CopyFrom(node.source)
            if node.region_count or [*map(self._given.get, node.operands + node.results)] != _names_in(node.source):
                self._update_node(proto, node)

    def node_name(self, node: Node) -> str:
        return node.name and self._node_names.new(node.name)

    def _add_new_node(self, node: Node, owner: GraphProto | FunctionProto) -> None:
        if not node.operands and (weight := node.weight):
            value = owner.node.add(op_type="Constant", output=self.names(node.outputs)).attribute.add(name="value")
            value.type = AttributeProto.TENSOR
            value.t.CopyFrom(numpy_helper.from_array(weight.load()))
            return
        model_operator = self.program.operator(node.operator.kind, node.operator.domain)
        if model_operator.schema is not node.operator.schema:
            problem = f"is of opset {node.operator.opset}, but other operators need {model_operator.opset}"
            raise ModelError(node.diagnostic(f"{problem}; use one opset"))
        proto = self.add_node(node, owner)
        if node.doc_string:
            proto.doc_string = node.doc_string
        if node.origin is not None and node.origin.metadata_props:
            proto.metadata_props.extend(node.origin.metadata_props)

    def _update_node(self, proto: NodeProto, node: Node) -> None:
        for names, values in (proto.input, node.inputs), (proto.output, node.outputs):
            names[:] = [*self.names(values), *[""] * (len(names) - len(values))]
        for attribute in proto.attribute if node.regions else ():
            if attribute.name in node.regions:
                self.update_graph(attribute.g, node.regions[attribute.name])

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
        proto = GraphProto(name=name, input=[self.value_info(argument) for argument in graph.arguments])
        self.add_nodes(graph, proto)
        proto.node.extend(self.returning(graph.results, result_names))
        proto.output.extend(map(self.value_info, graph.results, result_names))
        # Inference cannot see past an unknown operator, so keep what the text says about its results.
        custom = [node for node in graph.nodes() if not node.operator.is_standard]
        results = set(graph.results)
        declared = [self.value_info(v) for node in custom for v in node.outputs if v is not None and v not in results]
        proto.value_info.extend(declared)
        proto.initializer.extend(self._initializers(graph, ()))
        return proto

    def _initializers(self, graph: Graph, present: Collection[str]) -> list[TensorProto]:
        tensors = []
        for node in graph.nodes():
            if node.is_initializer and (name := self.name(node.results[0])) not in present:
                tensor = TensorProto()
                if node.source is not None and node.source.attribute[0].HasField("t"):
                    tensor.CopyFrom(node.source.attribute[0].t)
                else:
                    array = node.weight.load() if node.weight else node.constant
                    assert array is not None
                    tensor = numpy_helper.from_array(array)
                tensor.name = name
                tensors.append(tensor)
        return tensors

    def update_graph(self, proto: GraphProto, graph: Graph) -> None:
        """Replace the nodes in a copy of the graph's source."""
        computed = _outputs_of(proto.node) if proto.value_info else set()
        proto.ClearField("node")
        self.add_nodes(graph, proto)
        proto.node.extend(self.returning(graph.results, [info.name for info in proto.output]))
        gone = computed and computed - _outputs_of(proto.node)
        present = {tensor.name for tensor in proto.initializer}
        alive = {self.name(node.results[0]) for node in graph.nodes() if node.is_initializer}
        unused = present - alive - {info.name for info in proto.input}
        _drop(proto.initializer, unused)
        proto.initializer.extend(self._initializers(graph, present | {x.values.name for x in proto.sparse_initializer}))
        _drop(proto.value_info, gone | unused)
