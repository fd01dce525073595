"""Shape inference: ONNX's own, with data propagation, on a copy of the graph that holds no weights."""

import re
from collections.abc import Hashable, Iterator

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, shape_inference

from prism_passes.dialect import ceil_mode, protos, types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.caching import Memo
from prism_passes.dialect.graph import Function, Graph, Inference
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.errors import ModelError, Refusal, first_line
from prism_passes.rewrite.call import Call

_INFERENCE_ERRORS = (shape_inference.InferenceError, onnx.checker.ValidationError)
_FAILURE = re.compile(r"node name: n(\d+)\): (?:\[\w+\] )?((?:(?!node name: ).)*)$", re.MULTILINE)


def infer_shapes(program: Program, *, strict: bool = False) -> None:
    """Refine the type of every value outside local functions, whose types depend on the call."""
    for function in program.functions:
        if function.defines is None:
            infer_function(function, strict=strict)


def infer_function(function: Function, *, strict: bool = False) -> Inference:
    """With `strict`, a node whose shapes cannot be right is an error; otherwise its types stay as they are."""
    if strict or function.inferred_at != function.program.revision:
        is_complete = not strict and _infer_node_by_node(function)
        function.inference = Inference.COMPLETE if is_complete else _infer_as_a_whole(function, strict)
        function.inferred_at = function.program.revision
    return function.inference


def check_shapes(function: Function) -> None:
    """Refuse a node that cannot take what the model's inputs lead to. Stale declarations and dead branches pass."""
    if infer_function(function) is not Inference.CONFLICTING:
        return
    writer = _SkeletonWriter(function.program)
    skeleton = writer.model(function)
    del skeleton.graph.value_info[:]
    try:
        shape_inference.infer_shapes(skeleton, check_type=True, strict_mode=True)
    except _INFERENCE_ERRORS as error:
        node = writer.culprit(error)
        if node and node in function.body.nodes() and _is_refused(node):
            raise writer.explain(error) from None


def _is_refused(node: Node) -> bool:
    """A call knows where onnx's inference is wrong."""
    try:
        call = Call.of_node(node)
    except Refusal:
        return False
    try:
        call.result_types()
    except Refusal:
        return True
    return False


def _infer_node_by_node(function: Function) -> bool:
    """Much faster, as nodes of one signature are inferred once. Gives up at the first node that needs more."""
    program, solved = function.program, dict[Hashable, list[str] | None]()
    constants = dict[Value, Hashable]()
    for node in function.body.nodes():
        if node.dialect_name == "onnx.Constant" and program.tensor_type(node.results[0]):
            constants[node.results[0]] = node.attribute_key
            continue
        key = (node.signature, *map(constants.get, node.operands)) if constants else node.signature
        if (spellings := solved.get(key) or solved.setdefault(key, _plain_result_types(node))) is None:
            return False
        for result, spelling in zip(node.results, spellings, strict=False):
            program.set_type(result, spelling)
    return True


def _plain_result_types(node: Node) -> list[str] | None:
    """None unless they follow from the operands' types and small constants, and agree with what is declared."""
    try:
        call = Call.of_node(node)
        inferred = call.result_types()
    except Refusal:
        return None
    if any(x and x.is_constant and x.contents is None and _may_be_sizes(x.type) for x in call.operands):
        return None
    spellings = []
    for result, found in zip(node.results, inferred, strict=False):
        if (spelling := node.program.spelling(result)) != types.NONE:
            if found is None or found.shape is None or _may_be_sizes(found):
                return None
            declared = found if spelling == types.UNKNOWN else types.read_tensor(spelling)
            if declared is None or (merged := found.merged(declared)) is None:
                return None
            spelling = str(merged)
        spellings.append(spelling)
    return spellings


def _may_be_sizes(tensor: types.TensorType) -> bool:
    """ONNX's inference follows the values in such a tensor from node to node."""
    return tensor.dtype.kind in "iu" and tensor.rank in (0, 1)


def _infer_as_a_whole(function: Function, strict: bool) -> Inference:
    program = function.program
    for node in filter(_is_declared_too_large, function.body.walk()):
        _forget_sizes_after(node)
    writer = _SkeletonWriter(program)
    skeleton = writer.model(function)
    # Data propagation raises even when inference is told not to.
    attempts = [(True, True)] if strict else [(True, True), (False, True), (False, False)]
    for is_strict, follows_values in attempts:
        checks_types = is_strict and not strict
        try:
            inferred = shape_inference.infer_shapes(skeleton, checks_types, is_strict, follows_values)
        except _INFERENCE_ERRORS as error:
            failure = writer.explain(error)
            continue
        for info in _value_infos(inferred.graph, has_subgraphs=any(node.regions for node in function.body.nodes())):
            if (value := writer.values.get(info.name)) and (spelling := types.spell(info.type)) != types.UNKNOWN:
                program.set_type(value, spelling)
        return Inference.CONSISTENT if is_strict else Inference.CONFLICTING
    raise failure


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
    except _INFERENCE_ERRORS:
        return {}
    return {
        writer.values[info.name]: tuple(
            dim.dim_param or f"{info.name} {axis}" for axis, dim in enumerate(info.type.tensor_type.shape.dim)
        )
        for info in _value_infos(inferred.graph)
        if info.name in writer.values
    }


def _value_infos(graph: GraphProto, *, has_subgraphs: bool = True) -> Iterator[ValueInfoProto]:
    yield from graph.input
    yield from graph.value_info
    for node in graph.node if has_subgraphs else ():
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
        proto = super().add_node(node, owner)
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
