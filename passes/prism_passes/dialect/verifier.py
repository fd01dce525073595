"""The dialect's verifier, driven by `onnx.defs`."""

from collections.abc import Iterator, Mapping, Sequence

from onnx import AttributeProto
from onnx.defs import OpSchema

from prism_passes.dialect import operators, types
from prism_passes.dialect.constraints import CONSTRAINTS
from prism_passes.dialect.program import Graph, Node, Program, Value
from prism_passes.errors import Diagnostic, ModelError, Refusal, suggestion


def verify(program: Program) -> None:
    """Raise one error that lists every faulty node."""
    if diagnostics := [found for function in program.functions for found in _check_graph(function.body, set())]:
        raise ModelError(*diagnostics)


def _check_graph(graph: Graph, defined: set[Value]) -> Iterator[Diagnostic]:
    defined.update(graph.arguments)
    for node in graph.nodes(structural=True):
        try:
            problem = next(_problems(node, defined), None)
        except Refusal as refusal:
            problem = str(refusal)
        if problem:
            yield node.diagnostic(problem)
        for region in node.regions.values():
            yield from _check_graph(region, defined)
        defined.update(node.results)


def _problems(node: Node, defined: set[Value]) -> Iterator[str]:
    program, operator = node.program, node.operator
    # MLIR checks no dominance inside the regions of unregistered operations.
    if any(operand not in defined for operand in node.operands):
        yield "uses a value before its definition"
    if node.is_structural:
        return
    if not node.dialect_name.startswith("onnx."):
        yield "is not in the onnx dialect"
    for result in node.results:
        spelling = program.spelling(result)
        if spelling != types.NONE and not types.read_tensor(spelling) and types.read(spelling) is None:
            yield f"{spelling} is not an ONNX type"
    if len(node.regions) != len(node.operation.regions) or any(not body.terminator for body in node.regions.values()):
        yield "has a region that is not one of its subgraphs, as a single block that ends in onnx.Yield"
    attributes = node.attributes
    if node.dialect_name == operators.CUSTOM:
        if not operator.kind:
            yield "needs the attribute 'function_name'"
    elif operator.schema is not None:
        if not node.is_a("Constant"):  # it also stands for initializers, which may have any type
            yield from type_problems(operator.schema, _spellings(node, node.inputs), _spellings(node, node.outputs))
        yield from _attribute_problems(node, attributes)
        if constraint := CONSTRAINTS.get(str(operator)):
            yield from constraint(node)
    elif versions := operators.history(operator.kind, operator.domain):
        yield f"needs opset {versions[0].since_version} or newer, but the model has {operator.opset}"
    else:
        yield f"is not an ONNX operator{suggestion(operator.kind, operators.standard_domains())}"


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
                if parameter.option == OpSchema.FormalParameterOption.Single or index >= len(given):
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
