"""Shape inference: ONNX's own, with data propagation, on a copy of the graph that holds no weights."""

import re
from collections.abc import Iterator

import onnx
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, shape_inference

from prism_passes.dialect import ceil_mode, protos, types
from prism_passes.dialect.program import Function, Graph, Node, Program, Value
from prism_passes.errors import ModelError, Refusal, first_line
from prism_passes.rewrite.call import Call

_FAILURE = re.compile(r"node name: n(\d+)\): (?:\[\w+\] )?((?:(?!node name: ).)*)$", re.MULTILINE)


def infer_shapes(program: Program, *, strict: bool = False) -> None:
    """Refine the type of every value outside local functions, whose types depend on the call."""
    for function in program.functions:
        if function.defines is None:
            infer_function(function, strict=strict)


def infer_function(function: Function, *, strict: bool = False) -> None:
    """With `strict`, a node whose shapes cannot be right is an error; otherwise its types stay as they are."""
    program = function.program
    for node in filter(_is_declared_too_large, function.body.walk()):
        _forget_sizes_after(node)
    writer = _SkeletonWriter(program)
    skeleton = writer.model(function)
    try:
        inferred = shape_inference.infer_shapes(skeleton, strict_mode=strict, data_prop=True)
    except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        if strict:
            raise writer.explain(error) from None
        try:  # Data propagation raises even when inference is told not to.
            inferred = shape_inference.infer_shapes(skeleton)
        except (shape_inference.InferenceError, onnx.checker.ValidationError) as second_error:
            raise writer.explain(second_error) from None
    for info in _value_infos(inferred.graph):
        if info.name in writer.values and (spelling := types.spell(info.type)) != types.UNKNOWN:
            program.set_type(writer.values[info.name], spelling)


def _is_declared_too_large(node: Node) -> bool:
    """Exporters copy what onnx's inference says of a pool into the model."""
    if not ceil_mode.is_miscounted(node.operator) or not node.attribute("ceil_mode"):
        return False
    try:
        found, declared = Call.of_node(node).result_types()[0], node.program.tensor_type(node.results[0])
    except Refusal:
        return False
    sizes = zip(found.shape or (), declared.shape or (), strict=False) if found and declared else ()
    return any(size is not None and told == size + 1 for size, told in sizes)


def _forget_sizes_after(pool: Node) -> None:
    program, pending, seen = pool.program, list(pool.results), set()
    program.has_corrected_sizes = True
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if (old := program.tensor_type(value)) and old.rank:
                program.set_type(value, str(types.TensorType(old.dtype, (None,) * old.rank)))
            pending += [result for user in program.users(value) for result in user.results]


def size_names(function: Function) -> dict[Value, tuple[str, ...]]:
    """A name for each size of each value; sizes with one name are equal at run time.

    The model's own names for its inputs' sizes are not trusted: runtimes do not enforce them.
    """
    writer = _SkeletonWriter(function.program)
    skeleton = writer.model(function)
    for info in skeleton.graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value"):
                dim.dim_param = f"{info.name} {axis}"
    try:
        inferred = shape_inference.infer_shapes(skeleton, data_prop=True)
    except (shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    return {
        writer.values[info.name]: tuple(
            dim.dim_param or f"{info.name} {axis}" for axis, dim in enumerate(info.type.tensor_type.shape.dim)
        )
        for info in _value_infos(inferred.graph)
        if info.name in writer.values
    }


def _value_infos(graph: GraphProto) -> Iterator[ValueInfoProto]:
    yield from graph.input
    yield from graph.value_info
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _value_infos(attribute.g)


class _SkeletonWriter(protos.ProtoWriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.values: dict[str, Value] = {}
        self._names: dict[Value, str] = {}
        self._nodes: list[Node] = []
        self._weights: list[ValueInfoProto] = []

    def model(self, function: Function) -> ModelProto:
        graph = self.subgraph(function.body, function.symbol)
        graph.input.extend(self._weights)
        model = ModelProto(ir_version=onnx.IR_VERSION, opset_import=protos.opset_imports(self.program), graph=graph)
        for local in self.program.functions:
            if local.defines is not None and local is not function:
                model.functions.append(self.function(local, [self.node(node) for node in local.body.nodes()]))
        return model

    def name(self, value: Value) -> str:
        if value not in self._names:
            # The space keeps these apart from a local function's own output names.
            self._names[value] = f" {len(self._names)}"
            self.values[self._names[value]] = value
        return self._names[value]

    def node(self, node: Node) -> NodeProto:
        proto = super().node(node)
        if ceil_mode.is_miscounted(node.operator):
            ceil_mode.spell_as_padding(proto)
        proto.name = f"n{len(self._nodes)}"
        self._nodes.append(node)
        return proto

    def subgraph(self, graph: Graph, attribute_name: str) -> GraphProto:
        proto = GraphProto(name=attribute_name, input=[self.value_info(value) for value in graph.arguments])
        for node in graph.nodes():
            outputs = [value for value in node.outputs if value is not None]
            if node.weight:
                self._weights.append(self.value_info(outputs[0]))
                continue
            proto.node.append(self.node(node))
            proto.value_info.extend(
                self.value_info(value) for value in outputs if self.program.spelling(value) != types.UNKNOWN
            )
        # Results pass through Identity, because inference cannot return a value of an outer graph.
        results = [value for value in graph.results if self.program.spelling(value) != types.NONE]
        names = [f"result {len(self._nodes)} {index}" for index in range(len(results))]
        proto.node.extend(self.returning(results, names))
        proto.output.extend(ValueInfoProto(name=name) for name in names)
        return proto

    def explain(self, error: Exception) -> ModelError:
        if failure := _FAILURE.search(str(error)):
            return ModelError(self._nodes[int(failure[1])].diagnostic(failure[2].strip()))
        return ModelError.about(self.program.file, f"shape inference failed: {first_line(error)}")
