"""Creating and copying operations."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from iree.compiler import ir
from onnx import AttributeProto

from prism_passes.dialect import attributes, operators, types
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.program import NO_VALUE, REGIONS, WEIGHT, Function, Graph, Node, Program, Value, Weight
from prism_passes.dialect.types import Array, TensorType
from prism_passes.errors import ModelError


class Builder:
    """Inserts operations at the end of a graph, or in front of a node whose location and origin they take."""

    def __init__(self, where: Graph | Node) -> None:
        self.program: Program = where.program
        self._context = self.program.context
        self._no_value: Value | None = None
        if isinstance(where, Node):
            self._point = ir.InsertionPoint(where.operation)
            self._location = where.operation.location
            self._origin, self._title = where.origin, where.title
        else:
            self._point = ir.InsertionPoint(where.block)
            self._location = ir.Location.unknown(self._context)
            self._origin, self._title = None, ""

    def add(
        self,
        operator: Operator,
        inputs: Sequence[Value | None],
        result_types: Sequence[str],
        protos: Iterable[AttributeProto] = (),
        *,
        name: str = "",
        regions: Mapping[str, Sequence[str]] | None = None,
    ) -> Node:
        """`regions` gives the argument types of each subgraph, which the caller then fills."""
        dialect_name, operand_count, result_count = operator.layout(len(result_types))
        named = {proto.name: self._attribute(proto, operator.kind) for proto in protos} if protos else {}
        if dialect_name == operators.CUSTOM:
            named |= {"function_name": self._text(operator.kind), "domain_name": self._text(operator.domain)}
        order: tuple[str, ...] = ()
        if regions:
            order = operator.region_names if set(regions) == set(operator.region_names) else tuple(regions)
            if order != operator.region_names:
                named[REGIONS] = ir.ArrayAttr.get([self._text(region) for region in order], self._context)
        operands = [self.no_value() if value is None else value for value in inputs]
        while len(operands) < operand_count:
            operands.append(self.no_value())
        if len(result_types) < result_count:
            result_types = [*result_types, *[types.NONE] * (result_count - len(result_types))]
        node = self._create(dialect_name, operands, result_types, named, len(order), name)
        if operator.opset == self.program.opsets.get(operator.domain, 1):
            node.operator = operator
        if regions:
            for region_name, region in zip(order, node.operation.regions, strict=True):
                Graph.fill(self.program, region, regions[region_name])
        return node

    def constant(self, array: Array) -> Node:
        value = attributes.from_python("value", array, AttributeProto.TENSOR)
        return self.add(self.program.operator("Constant"), [], [str(TensorType.of_array(array))], [value])

    def weight(self, weight: Weight) -> Node:
        index = ir.IntegerAttr.get(ir.IntegerType.get_signless(64, self._context), len(self.program.weights))
        self.program.weights.append(weight)
        return self._create("onnx.Constant", [], [str(weight.type)], {WEIGHT: index})

    def no_value(self) -> Value:
        if self._no_value is None:
            unit = ir.UnitAttr.get(self._context)
            self._no_value = self._create(NO_VALUE, [], [types.NONE], {"value": unit}).results[0]
        return self._no_value

    def terminate(self, dialect_name: str, results: Sequence[Value]) -> None:
        self._create(dialect_name, list(results), [], {})

    def copy(self, node: Node, values: dict[Value, Value]) -> Node:
        """Copy a node with its subgraphs. `values` maps its operands, and gains its results."""
        program = self.program
        spellings = [program.spelling(result) for result in node.results]
        named = dict(node.attribute_key)
        operands = [values[operand] for operand in node.operands]
        copy = self._create(node.dialect_name, operands, spellings, named, len(node.regions), node.name)
        copy.operation.location = node.operation.location
        copy.source, copy.origin, copy.is_initializer = node.source, node.origin, node.is_initializer
        copy.doc_string, copy.title = node.doc_string, node.title
        for graph, region in zip(node.regions.values(), copy.operation.regions, strict=True):
            Graph.fill(program, region, [program.spelling(argument) for argument in graph.arguments])
        for graph, graph_copy in zip(node.regions.values(), copy.regions.values(), strict=True):
            copy_graph(graph, graph_copy, values)
        _map_values(program, node.results, copy.results, values)
        return copy

    def _text(self, text: str) -> ir.Attribute:
        return ir.StringAttr.get(text, self._context)

    def _attribute(self, proto: AttributeProto, operator_kind: str) -> ir.Attribute:
        known, key = self.program.mlir_attributes, (operator_kind, proto.SerializeToString())
        if key not in known:
            known[key] = attributes.to_mlir(proto, operator_kind, self._context)
        return known[key]

    def _create(
        self,
        dialect_name: str,
        operands: list[Value],
        result_types: Sequence[str],
        named: dict[str, ir.Attribute],
        region_count: int = 0,
        name: str = "",
    ) -> Node:
        attribute_key = tuple(sorted(named.items())) if named else ()
        results = list(map(self.program.mlir_type, result_types))
        operation = ir.Operation.create(
            dialect_name, results, operands, named, None, region_count, self._location, self._point
        )
        node = self.program.adopt(operation, operands, result_types)
        node.origin, node.title, node.name, node.attribute_key = self._origin, self._title, name, attribute_key
        return node


def with_outputs(node: Node, result_types: Sequence[str]) -> Node:
    """Put in the node's place one that has further optional outputs."""
    whole = Builder(node).add(node.operator, node.inputs, result_types, node.attributes.values(), name=node.name)
    node.replace_with(whole.results)
    return whole


def copy_graph(graph: Graph, empty: Graph, values: dict[Value, Value]) -> None:
    empty.source = graph.source
    _map_values(graph.program, graph.arguments, empty.arguments, values)
    builder = Builder(empty)
    for node in graph.nodes(structural=True):
        builder.copy(node, values)


def inline_region(region: Graph, arguments: Sequence[Value], builder: Builder) -> list[Value]:
    """Copy a subgraph's nodes, and return its results."""
    values = {operand: operand for inner in region.walk(structural=True) for operand in inner.operands}
    values |= zip(region.arguments, arguments, strict=True)
    for inner in region.nodes(structural=True)[:-1]:
        copy = builder.copy(inner, values)
        copy.is_initializer = False
        for result in copy.results:  # another subgraph may use the same names
            region.program.names.pop(result, None)
    return [values[result] for result in region.results]


def _map_values(program: Program, old: Sequence[Value], new: Sequence[Value], values: dict[Value, Value]) -> None:
    for original, copy in zip(old, new, strict=True):
        values[original] = copy
        if original in program.names:
            program.names[copy] = program.names[original]


def arguments_of(call: Node, callee: Function, absent: Callable[[], Value]) -> list[Value]:
    given, wanted = call.operands, len(callee.body.arguments)
    if len(given) > wanted or len(call.results) > len(callee.body.results):
        raise ModelError(call.diagnostic("has more inputs or outputs than the function it calls"))
    return [*given, *(absent() for _ in range(wanted - len(given)))]


def resolve_references(nodes: Iterable[Node], call: Node, callee: Function) -> None:
    assert callee.defines is not None
    given = {default.name: default for default in callee.defines.attribute_proto} | call.attributes
    for node in nodes:
        for name, proto in () if node.is_structural else node.attributes.items():
            if proto.ref_attr_name:
                node.set_attribute(name, given.get(proto.ref_attr_name))


def instantiate(call: Node, callee: Function, symbol: str) -> Function:
    """A copy of a local function, with the types and the attributes of one call."""
    program = call.program
    arguments = arguments_of(call, callee, lambda: None)
    copy = program.add_function(symbol, [types.NONE if v is None else program.spelling(v) for v in arguments])
    copy.result_names = callee.result_names
    copy_graph(callee.body, copy.body, {})
    resolve_references(copy.body.walk(), call, callee)
    return copy
