"""Model-local functions: specialising them for their calls, and inlining them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable

from onnx import FunctionProto

from prism_passes.dialect import types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.builder import Builder, copy_graph
from prism_passes.dialect.graph import Function
from prism_passes.dialect.node import Node
from prism_passes.dialect.program import Program
from prism_passes.errors import ModelError
from prism_passes.transforms.shape_inference import infer_function


def inline_functions(program: Program) -> None:
    library = program.library()
    pending = [node for function in program.functions if function.defines is None for node in function.body.walk()]
    while pending:
        call = pending.pop()
        if (callee := library.callee(call)) is None:
            continue
        builder = Builder(call)
        values = dict(zip(callee.body.arguments, _arguments(call, callee, builder.no_value), strict=True))
        copies = [builder.copy(node, values) for node in callee.body.nodes(structural=True)[:-1]]
        nodes = [*copies, *(node for copy in copies for body in copy.regions.values() for node in body.walk())]
        _resolve_references(nodes, call, callee)
        for node in nodes:
            node.name = f"{call.name or call.operator.kind}/{node.name or node.operator.kind}"
            for result in node.results:
                program.names.pop(result, None)
        call.replace_with([values[result] for result in callee.body.results])
        pending += nodes
    for function in library.functions:
        program.erase_function(function)


def _arguments(call: Node, callee: Function, absent: Callable[[], Value]) -> list[Value]:
    given, wanted = call.operands, len(callee.body.arguments)
    if len(given) > wanted or len(call.results) > len(callee.body.results):
        raise ModelError(call.diagnostic("has more inputs or outputs than the function it calls"))
    return [*given, *(absent() for _ in range(wanted - len(given)))]


def _resolve_references(nodes: Iterable[Node], call: Node, callee: Function) -> None:
    assert callee.defines is not None
    given = {default.name: default for default in callee.defines.attribute_proto} | call.attributes
    for node in nodes:
        for name, proto in () if node.is_structural else node.attributes.items():
            if proto.ref_attr_name:
                node.set_attribute(name, given.get(proto.ref_attr_name))


def specialize_functions(program: Program, needs_types: Callable[[Node], bool]) -> None:
    """Give each function that holds such a node one typed copy for each different way it is called.

    The first copy keeps the function's name. A function that holds such a node and is never called is dropped.
    """
    library = program.library()
    verdicts: dict[Function, bool] = {}

    def is_affected(function: Function) -> bool:
        if function not in verdicts:
            callees = [(node, library.callee(node)) for node in function.body.walk()]
            verdicts[function] = any(is_affected(callee) if callee else needs_types(node) for node, callee in callees)
        return verdicts[function]

    affected = [function for function in library.functions if is_affected(function)]
    copies: dict[Hashable, Function] = {}
    names = set(library.names)
    copy_counts: Counter[Function] = Counter()
    # Until every call has its copy, inference must still find the originals; so the copies are named afterwards.
    definitions: dict[Function, FunctionProto] = {}
    callers = [function for function in program.functions if function.defines is None]
    calls: list[tuple[Node, Function]] = []
    while affected and callers:
        for call in callers.pop(0).body.walk():
            if (callee := library.callee(call)) is None or not is_affected(callee):
                continue
            key = callee, tuple(map(program.spelling, call.operands)), tuple(call.mlir_attributes.items())
            if key not in copies:
                copy_counts[callee] += 1
                definition = _definition_of_copy(callee, copy_counts[callee], names)
                copies[key] = _typed_copy(call, callee, f"{callee.symbol}.{copy_counts[callee]}")
                definitions[copies[key]] = definition
                callers.append(copies[key])
            calls.append((call, copies[key]))
    for function in affected:
        program.erase_function(function)
    for call, copy in calls:
        copy.defines = definitions[copy]
        if call.operator.kind != copy.defines.name:
            call.set_text("function_name", copy.defines.name)
            call.source = None


def _definition_of_copy(original: Function, number: int, names: set[str]) -> FunctionProto:
    assert original.defines is not None
    definition = FunctionProto()
    definition.CopyFrom(original.defines)
    while number > 1 and definition.name in names:
        definition.name = f"{original.defines.name}_{number}"
        number += 1
    names.add(definition.name)
    return definition


def _typed_copy(call: Node, callee: Function, symbol: str) -> Function:
    program = call.program
    arguments = _arguments(call, callee, lambda: None)
    copy = program.add_function(symbol, [types.NONE if v is None else program.spelling(v) for v in arguments])
    copy.result_names = callee.result_names
    copy_graph(callee.body, copy.body, {})
    _resolve_references(copy.body.walk(), call, callee)
    infer_function(copy)
    return copy
