"""From ONNX to the `onnx` dialect. Each node remembers its source, and weights stay where they are."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    OperatorSetIdProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from onnx_prism.io.model import Model, subgraphs
from prism_passes.dialect import operators, types
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.caching import Memo
from prism_passes.dialect.program import LARGEST_INLINE_CONSTANT, OVERLOAD, Graph, Node, Program, Value, Weight
from prism_passes.dialect.types import TensorType
from prism_passes.errors import ModelError, Refusal


class _Scope(dict[str, Value]):
    """The values that one graph defines. Looking up any other asks the graph around it."""

    def __init__(self, outer: "_Scope | None" = None) -> None:
        self._outer = outer

    def __missing__(self, name: str) -> Value:
        if self._outer is None:
            raise _Undefined(name)
        return self._outer[name]


class _Undefined(Exception):
    """A name is read before anything defines it."""


def import_model(model: Model, *, freeze_defaults: bool = False) -> Program:
    try:
        try:
            return _Importer(model, freeze_defaults, sorts=False).run()
        except _Undefined:
            return _Importer(model, freeze_defaults, sorts=True).run()
    except (KeyError, RuntimeError, TypeError, UnicodeError):  # protobuf hands over bytes for text that is not UTF-8
        raise ModelError.about(model.file, "a name or a type in it is malformed; get the file again") from None
    except Refusal as refusal:
        raise ModelError.about(model.file, str(refusal)) from None


def _opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {operators.canonical_domain(entry.domain): entry.version for entry in imports}


def _readable(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode(errors="replace")


def _declared_types(infos: Iterable[ValueInfoProto]) -> dict[str, str]:
    """Where a name is declared twice, the later declaration counts, unless it says nothing."""
    return {info.name: spelling for info in infos if (spelling := types.spell(info.type)) != types.UNKNOWN}


class _Importer:
    def __init__(self, model: Model, freeze_defaults: bool, *, sorts: bool) -> None:
        self._sorts = sorts
        self._model = model
        self._freeze_defaults = freeze_defaults
        self._in_function = False
        in_functions = [entry for function in model.proto.functions for entry in function.opset_import]
        opsets = _opsets([*in_functions, *model.proto.opset_import])
        self._program = Program(model.file, opsets)
        self._program.ir_version = model.proto.ir_version
        self._operators = Memo[tuple[str, str], operators.Operator](
            lambda key: self._program.operator(key[0], operators.canonical_domain(key[1]))
        )

    def run(self) -> Program:
        program, proto = self._program, self._model.proto
        if not proto.HasField("graph") or not program.opsets:
            raise self._error("it has no graph or no opset, so it is not a whole ONNX model; get the file again")
        if not all(isinstance(domain, str) for domain in program.opsets):
            raise UnicodeError
        operators.check_is_known(program.opsets.get("", 1), program.file)
        graph = proto.graph
        program.metadata = {entry.key: entry.value for entry in proto.metadata_props}
        at_hand = filter(self._model.is_at_hand, graph.initializer)
        program.loaders = {tensor.name: functools.partial(self._model.array, tensor) for tensor in at_hand}
        freezes = self._freeze_defaults or proto.ir_version < 4
        defaults = {tensor.name for tensor in graph.initializer if freezes}
        inputs = [info for info in graph.input if info.name not in defaults]
        program.frozen_inputs = [info.name for info in graph.input if info.name in defaults]
        main = program.add_function("main_graph", [types.spell(info.type) for info in inputs])
        main.result_names = [info.name for info in graph.output]
        for info in (*graph.output, *inputs):
            sizes = enumerate(info.type.tensor_type.shape.dim)
            main.dim_names[info.name] = {axis: dim.dim_param for axis, dim in sizes if dim.dim_param not in ("", "?")}
        self._graph(graph, main.body, inputs, None, "onnx.Return")
        self._in_function = True
        for function in proto.functions:
            self._function(function)
        return program

    def _error(self, message: str) -> ModelError:
        return ModelError.about(self._model.file, message)

    def _function(self, proto: FunctionProto) -> None:
        self._check_opsets_agree(proto)
        symbol = ":".join(filter(None, [proto.domain, proto.name, proto.overload, f"{len(self._program.functions)}"]))
        function = self._program.add_function(symbol, [types.UNKNOWN] * len(proto.input))
        function.result_names = list(proto.output)
        function.defines = FunctionProto()
        function.defines.CopyFrom(proto)
        del function.defines.node[:]
        scope, builder = _Scope(), Builder(function.body)
        self._define(scope, proto.input, function.body.arguments)
        self._nodes(proto.node, builder, scope, _declared_types(proto.value_info))
        builder.terminate("onnx.Return", self._look_up(scope, proto.output, f"function '{proto.name}'"))

    def _check_opsets_agree(self, function: FunctionProto) -> None:
        own = _opsets(function.opset_import)
        for node in function.node:
            domain = operators.canonical_domain(node.domain)
            in_function = operators.operator(node.op_type, domain, own.get(domain, self._program.opsets.get(domain, 1)))
            if in_function.schema is not self._program.operator(node.op_type, domain).schema:
                problem = f"{node.op_type} is not what it is in the model's opset; give both the same opset"
                raise self._error(f"function '{function.name}' imports opset {in_function.opset}, where {problem}")

    def _graph(
        self, proto: GraphProto, graph: Graph, inputs: Sequence[ValueInfoProto], outer: _Scope | None, terminator: str
    ) -> None:
        graph.source = proto
        scope, builder = _Scope(outer), Builder(graph)
        self._define(scope, [info.name for info in inputs], graph.arguments)
        overridable = {info.name for info in inputs}
        constants = {t.name: self._tensor(t, builder) for t in proto.initializer if t.name not in overridable}
        for default in (tensor for tensor in proto.initializer if tensor.name in overridable):
            self._check_tensor(default)
            self._model.check_data(default)
        for sparse in proto.sparse_initializer:
            if sparse.values.name not in overridable:
                spelling = types.spell(helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims))
                attribute = helper.make_attribute("sparse_value", sparse)
                constants[sparse.values.name] = builder.add(self._constant, [], [spelling], [attribute])
        for name, node in constants.items():
            node.is_initializer = True
            self._define(scope, [name], node.results)
        self._nodes(proto.node, builder, scope, _declared_types((*proto.value_info, *proto.output)))
        builder.terminate(terminator, self._look_up(scope, [info.name for info in proto.output], "the graph's output"))

    @property
    def _constant(self) -> operators.Operator:
        return self._program.operator("Constant")

    def _check_tensor(self, tensor: TensorProto) -> None:
        if types.spell_element(tensor.data_type) is None or any(size < 0 for size in tensor.dims):
            raise self._error(f"tensor '{tensor.name}' has an unknown element type or a negative size")

    def _tensor(self, tensor: TensorProto, builder: Builder) -> Node:
        self._check_tensor(tensor)
        tensor_type = TensorType(types.dtype_of(tensor.data_type), tuple(tensor.dims))
        # Shape inference cannot see a weight from inside a function.
        is_large = math.prod(tensor.dims) > LARGEST_INLINE_CONSTANT and not self._in_function
        if is_large or not self._model.is_at_hand(tensor):
            self._model.check_data(tensor)
            return builder.weight(Weight(tensor_type, functools.partial(self._model.array, tensor)))
        return builder.add(self._constant, [], [str(tensor_type)], [self._tensor_attribute("value", tensor)])

    def _tensor_attribute(self, name: str, tensor: TensorProto) -> AttributeProto:
        return helper.make_attribute(name, numpy_helper.from_array(self._model.array(tensor)))

    def _nodes(self, protos: Sequence[NodeProto], builder: Builder, scope: _Scope, declared: Mapping[str, str]) -> None:
        for proto in in_order(protos) if self._sorts else protos:
            outputs = proto.output[:]  # a slice is the fastest way to read a repeated field
            result_types = [declared.get(name, types.UNKNOWN) if name else types.NONE for name in outputs]
            node = self._node(proto, result_types, builder, scope)
            node.source = node.origin = proto
            self._define(scope, outputs, node.results)

    def _node(self, proto: NodeProto, result_types: Sequence[str], builder: Builder, scope: _Scope) -> Node:
        operator = self._operators[proto.op_type, proto.domain]
        if not (isinstance(operator.kind, str) and isinstance(operator.domain, str)):
            raise UnicodeError
        plain: list[AttributeProto] = []
        graphs: dict[str, GraphProto] = {}
        for attribute in proto.attribute[:]:
            if attribute.HasField("g"):
                graphs[attribute.name] = attribute.g
            elif not attribute.HasField("t"):
                plain.append(attribute)
            elif operator == self._constant and len(proto.attribute) == len(proto.output) == 1 and not proto.input:
                node = self._tensor(attribute.t, builder)
                node.name = _readable(proto.name)
                return node
            else:
                plain.append(self._tensor_attribute(attribute.name, attribute.t))
        try:
            inputs = [scope[name] if name else None for name in proto.input[:]]
        except _Undefined as undefined:
            reader = f"node '{proto.name or next(iter(proto.output), '')}' ({proto.op_type})"
            raise self._explained(undefined, reader) from None
        regions = {name: [types.spell(x.type) for x in graph.input] for name, graph in graphs.items()} if graphs else {}
        node = builder.add(operator, inputs, result_types, plain, name=_readable(proto.name), regions=regions)
        if proto.overload:
            node.set_text(OVERLOAD, proto.overload)
        for name, graph in graphs.items():
            self._graph(graph, node.regions[name], graph.input, scope, "onnx.Yield")
        return node

    def _define(self, scope: _Scope, names: Iterable[str], values: Sequence[Value]) -> None:
        for name, value in zip(names, values, strict=False):
            if name in scope:
                raise self._error(f"'{name}' is defined twice; give each value a name of its own")
            if name:
                scope[name] = value
                self._program.names[value] = name

    def _look_up(self, scope: _Scope, names: Iterable[str], reader: str) -> list[Value]:
        try:
            return [scope[name] for name in names]
        except _Undefined as undefined:
            raise self._explained(undefined, reader) from None

    def _explained(self, undefined: _Undefined, reader: str) -> Exception:
        """Until the nodes have been sorted, it need not be an error."""
        problem = f"{reader} reads '{undefined}', which nothing defines; correct that name"
        return self._error(problem) if self._sorts else undefined


_MOST_NAMES_SHOWN = 6


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """A node moves only to get in front of its first reader. Refuses a cycle."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    placed: dict[int, NodeProto] = {}
    for root in range(len(nodes)):
        waiting = {root: read_by(nodes[root])}  # a stack, in which each node waits for the next
        stack = [root]
        while stack:
            needed = (producers[name] for name in waiting[stack[-1]] if name in producers)
            if (first := next((index for index in needed if index not in placed), None)) is None:
                del waiting[stack[-1]]
                placed.setdefault(stack[-1], nodes[stack.pop()])
            elif first in waiting:
                raise _cycle([nodes[index] for index in stack[stack.index(first) :]])
            else:
                waiting[first] = read_by(nodes[first])
                stack.append(first)
    return list(placed.values())


def read_by(node: NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs take from outside."""
    yield from node.input
    for graph in subgraphs(node):
        own = {name for inner in graph.node for name in inner.output}
        own |= {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        own |= {sparse.values.name for sparse in graph.sparse_initializer}
        read = [*(name for inner in graph.node for name in read_by(inner)), *(info.name for info in graph.output)]
        yield from (name for name in read if name not in own)


def _cycle(nodes: Sequence[NodeProto]) -> Refusal:
    names = [f"'{node.name or next(filter(None, node.output))}' ({node.op_type})" for node in nodes]
    if len(names) > _MOST_NAMES_SHOWN:
        names[_MOST_NAMES_SHOWN:] = ["..."]
    return Refusal(f"its nodes form a cycle: {' needs '.join([*names, names[0]])}; break it, or write it as a Loop")
