"""The dialect's verifier, driven by `onnx.defs`."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from google.protobuf.message import DecodeError
from onnx import AttributeProto
from onnx.defs import OpSchema

from prism_passes import limits
from prism_passes.dialect import operators, types
from prism_passes.dialect.bindings import Value, place_of
from prism_passes.dialect.constraints import prose_problems
from prism_passes.dialect.graph import Graph
from prism_passes.dialect.node import NO_VALUE, Node
from prism_passes.dialect.program import Program
from prism_passes.dialect.size import check_size
from prism_passes.errors import Diagnostic, ModelError, Refusal, first_line, suggestion

MALFORMED = (AttributeError, DecodeError, KeyError, RuntimeError, TypeError, ValueError)
"""What the bindings raise on an attribute of the wrong kind, or a name that is not UTF-8."""
_OPTION = OpSchema.FormalParameterOption


def verify(program: Program) -> None:
    """Raise one error that lists every faulty node."""
    check_size(program)
    sound: set[Hashable] = set()
    if diagnostics := [found for each in program.functions for found in _check_graph(each.body, set(), sound)]:
        raise ModelError(*diagnostics)


def verify_types(nodes: Iterable[Node]) -> None:
    """Of nodes that were verified before their types were inferred."""
    sound: set[Hashable] = set()
    if diagnostics := [node.diagnostic(problem) for node in nodes if (problem := _own_problem(node, sound))]:
        raise ModelError(*diagnostics)


def _check_graph(graph: Graph, defined: set[Value], sound: set[Hashable]) -> Iterator[Diagnostic]:
    """`sound` holds the signatures of the nodes that have passed."""
    defined.update(graph.arguments)
    for argument in graph.arguments:
        for fault in _type_problems(graph.program.spelling(argument)):
            yield Diagnostic(place_of(graph.block.owner.location, graph.program.file), fault)
    for node in graph.nodes(structural=True):
        try:
            # MLIR checks no dominance inside the regions of unregistered operations.
            is_dominated = defined.issuperset(node.operands)
            problem = _own_problem(node, sound) if is_dominated else "uses a value before its definition"
        except Refusal as refusal:
            problem = str(refusal)
        except MALFORMED as error:
            yield Diagnostic(node.place, f"a name or an attribute is malformed: {first_line(error)}")
            continue
        if problem:
            yield node.diagnostic(problem)
        for region in node.regions.values() if node.region_count else ():
            yield from _check_graph(region, defined, sound)
        defined.update(node.results)


def _own_problem(node: Node, sound: set[Hashable]) -> str | None:
    if node.is_structural or node.region_count:
        return next(_problems(node), None)
    if (signature := node.signature) not in sound:
        if problem := next(_problems(node), None):
            return problem
        sound.add(signature)
    return None


def _problems(node: Node) -> Iterator[str]:
    program, operator = node.program, node.operator
    if node.is_structural:
        yield from _structural_problems(node)
        return
    if not node.dialect_name.startswith("onnx."):
        yield "is not in the onnx dialect"
    for result in node.results:
        yield from _type_problems(program.spelling(result))
    if len(node.regions) != node.region_count or any(not body.terminator for body in node.regions.values()):
        yield "has a region that is not one of its subgraphs, as a single block that ends in onnx.Yield"
    attributes = node.attributes
    if node.dialect_name == operators.CUSTOM and operator.schema is None:
        if not operator.kind:
            yield "needs the attribute 'function_name'"
    elif node.dialect_name in operators.EXTRAS:
        return
    elif operator.schema is not None:
        if not node.is_a("Constant"):  # it also stands for initializers, which may have any type
            yield from type_problems(operator.schema, _spellings(node, node.inputs), _spellings(node, node.outputs))
        yield from _attribute_problems(node, attributes)
        yield from prose_problems(node)
    elif versions := operators.history(operator.kind, operator.domain):
        yield f"needs opset {versions[0].since_version} or newer, but the model has {operator.opset}"
    else:
        yield f"is not an ONNX operator{suggestion(operator.kind, operators.standard_domains())}"


def _structural_problems(node: Node) -> Iterator[str]:
    spellings = list(map(node.program.spelling, node.results))
    if node.dialect_name == NO_VALUE:
        if node.operands or spellings != [types.NONE] or node.region_count:
            yield "must have no operands, and one result of type none"
    elif spellings or node.region_count or Graph(node.program, node.operation.block).terminator is not node:
        yield "must come last in its block, and have no results"


def _type_problems(spelling: str) -> Iterator[str]:
    if spelling == types.NONE or types.read_tensor(spelling):
        return
    if spelling.count("<") > limits.DEEPEST_TYPE:
        yield f"a type nests deeper than the limit of {limits.DEEPEST_TYPE}"
    elif types.read(types.without_layout(spelling)) is None:
        yield f"{first_line(spelling)} is not an ONNX type"


def _spellings(node: Node, values: Sequence[Value | None]) -> list[str | None]:
    return [None if value is None else node.program.spelling(value) for value in values]


def type_problems(schema: OpSchema, inputs: Sequence[str | None], outputs: Sequence[str | None]) -> Iterator[str]:
    bound: dict[str, tuple[str, str]] = {}
    for role, given, parameters, least, most in (
        ("input", inputs, schema.inputs, schema.min_input, schema.max_input),
        ("output", outputs, schema.outputs, schema.min_output, schema.max_output),
    ):
        if len(given) > most:
            yield f"takes at most {most} {role}s, but has {len(given)}"
        for index in range(max(len(given), least)):
            parameter = parameters[min(index, len(parameters) - 1)]
            spelling = given[index] if index < len(given) else None
            if spelling is None:
                is_optional = parameter.option == _OPTION.Optional
                if parameter.option == _OPTION.Single or (index >= len(given) and not is_optional):
                    yield f"lacks its {role} '{parameter.name}'"
            elif actual := types.schema_name(spelling):
                if actual not in parameter.types:
                    allowed = ", ".join(sorted(parameter.types))
                    yield f"{role} '{parameter.name}' is {actual}, but must be one of {allowed}"
                elif parameter.is_homogeneous:
                    first_name, first = bound.setdefault(parameter.type_str, (parameter.name, actual))
                    if first != actual:
                        yield f"{role} '{parameter.name}' is {actual}, but '{first_name}' is {first}; they must agree"


def _attribute_problems(node: Node, attributes: Mapping[str, AttributeProto]) -> Iterator[str]:
    schemas = node.operator.attribute_schemas
    for name, proto in attributes.items():
        if name not in schemas:
            if not name.startswith("__"):  # the standard leaves these to tools
                yield f"has no attribute '{name}' in opset {node.operator.opset}{suggestion(name, schemas)}"
        elif proto.type != (kind := operators.kind_of(schemas[name])):
            expected, actual = map(AttributeProto.AttributeType.Name, (kind, proto.type))
            yield f"attribute '{name}' must be {expected}, not {actual}"
    for name, schema in schemas.items():
        if schema.required and name not in attributes and name not in node.regions and node.weight is None:
            yield f"needs the attribute '{name}'"
