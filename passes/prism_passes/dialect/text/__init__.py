"""Reading and printing .mlir text."""

import math
import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from iree.compiler import ir
from onnx import AttributeProto, FunctionProto

from prism_passes.dialect import attributes, operators, types
from prism_passes.dialect.program import (
    NODE_NAME,
    WEIGHT,
    Function,
    Graph,
    Program,
    Value,
    address,
    new_context,
    place_of,
)
from prism_passes.dialect.text import conventions, syntax
from prism_passes.dialect.verifier import MALFORMED
from prism_passes.errors import Diagnostic, ModelError, Place, first_line, suggestion

FORMAT_VERSION = 1
_FORMAT, _OPSETS, _DEFINES = "prism.format", "prism.opsets", "prism.function"
_NAME, _DIM_NAMES = "onnx.name", "onnx.dim_params"
_VALUE_NAMES, _INITIALIZER = "prism.names", "prism.initializer"
_ENTRY_POINT = "onnx.EntryPoint"
_DEFAULT_DOMAIN = "ai.onnx"


def parse(text: str, file: str) -> Program:
    context, generic = new_context(), syntax.to_generic(text, file)
    try:
        parsed = ir.Module.parse(generic.text, context)
    except ir.MLIRError as error:
        found = [(place_of(each.location, file), each.message) for each in error.error_diagnostics[:1]]
        raise ModelError(_syntax_error(generic, *found[0]) if found else Diagnostic(Place(file), str(error))) from None
    except (RuntimeError, UnicodeError):  # MLIR's message quotes an escape that is not UTF-8
        raise ModelError.about(file, "a name or a string in it is malformed") from None
    # The clone owns its operations, which the parsed module's handle does not.
    program = Program(file, {}, parsed.operation.clone(ip=False).operation)
    try:
        _read_module(program)
    except MALFORMED as error:
        raise ModelError.about(file, f"a name or an attribute is malformed: {first_line(error)}") from None
    return program


def _syntax_error(generic: syntax.Generic, place: Place, message: str) -> Diagnostic:
    if unknown := re.match(r"(?:custom op|Dialect `\w+' not found for custom op) '(.*?)'", message):
        name = unknown[1]
        is_near = name.lower() in map(str.lower, syntax.CUSTOM_SYNTAX)
        generic_form = f'; write an operator as "{name}"(%operand) : (type) -> type'
        remedy = suggestion(name, syntax.CUSTOM_SYNTAX) if is_near else generic_form
        message = f"'{name}' has no syntax of its own{remedy}"
    elif place.line and "dense<__elided__>" in generic.text.split("\n", place.line)[place.line - 1]:
        message = "the data of this constant is elided; print the model with it inline"
    return Diagnostic(generic.original_place(place), first_line(message))


def _read_module(program: Program) -> None:
    module_attributes = program.module.attributes
    if _FORMAT in module_attributes and (version := module_attributes[_FORMAT].value) > FORMAT_VERSION:
        raise ModelError.about(program.file, f"this is format {version}, from a newer onnx-prism; upgrade to read it")
    entry_points = []
    for operation in program.module.regions[0].blocks[0].operations:
        if operation.operation.name == "func.func" and len(operation.regions[0].blocks) == 1:
            program.functions.append(_read_function(program, operation.operation))
        elif operation.operation.name == _ENTRY_POINT:
            entry_points.append(operation.attributes.get("func"))
        else:
            place = place_of(operation.location, program.file)
            raise ModelError.at(place, "expected a func.func with one block")
    if len(entry_points) == 1:
        program.entry_point = entry_points[0].value
    program.opsets = conventions.implied_opsets(program)
    for entry in module_attributes.get(_OPSETS, ()):
        program.opsets[operators.canonical_domain(entry.name)] = int(entry.attr.value)
    if not all(0 <= opset < 2**31 for opset in program.opsets.values()):
        raise ValueError(f"{_OPSETS} holds a number that is no opset")
    operators.check_is_known(program.opsets[""], program.file)
    for function in program.functions:
        ports = [*map(program.names.__getitem__, function.body.arguments), *function.result_names]
        _read_value_names(function.body, ChainMap(dict.fromkeys(ports)))
    conventions.respell(program)


def _read_value_names(graph: Graph, taken: ChainMap[str, None]) -> None:
    """A name that is taken is passed over, since someone has copied a line."""

    def assign(values: Sequence[Value], names: Iterator[str], scope: ChainMap[str, None]) -> None:
        for value, name in zip(values, names, strict=False):
            if name and name not in scope and value not in graph.program.names:
                graph.program.names[value], scope[name] = name, None

    for node in graph.nodes():
        named, listed = node.operation.attributes, list[str]()
        for key in filter(named.__contains__, (_VALUE_NAMES, _INITIALIZER)):
            listed = [str(name.value) for name in named[key]]
            node.is_initializer = key == _INITIALIZER and node.dialect_name == "onnx.Constant" and "value" in named
            del named[key]
            node.changed("attribute_key")
        assign(node.results, names := iter(listed), taken)
        for region in node.regions.values():
            assign(region.arguments, names, inner := taken.new_child())
            _read_value_names(region, inner)


def _read_function(program: Program, operation: ir.Operation) -> Function:
    function = Function(program, operation)
    if function.body.terminator is None:
        raise ModelError.at(place_of(operation.location, program.file), "must end in onnx.Return or return")
    if _DEFINES in operation.attributes:
        function.defines = FunctionProto.FromString(operation.attributes[_DEFINES].value_bytes)

    def read_names(key: str, stem: str, count: int) -> list[str]:
        listed = list(operation.attributes.get(key, ()))
        names = []
        for index in range(count):
            given = {entry.name: entry.attr for entry in listed[index]} if index < len(listed) else {}
            names.append(str(given[_NAME].value) if _NAME in given else f"{stem}_{index}")
            if _DIM_NAMES in given:
                pairs = (pair.partition(":") for pair in given[_DIM_NAMES].value.split(","))
                function.dim_names[names[-1]] = {int(axis): name for axis, _, name in pairs if axis.isdecimal()}
        return names

    arguments, results = function.body.arguments, function.body.results
    _check_signature(function)
    program.names.update(zip(arguments, read_names("arg_attrs", "input", len(arguments)), strict=True))
    function.result_names = read_names("res_attrs", "output", len(results))
    for result, name in zip(results, function.result_names, strict=True):
        program.names.setdefault(result, name)
    if function.defines is None:
        _check_names(function)
    return function


def _check_signature(function: Function) -> None:
    """onnx.Return may know a shape better than the signature does, but must not contradict the rest."""
    terminator = function.body.terminator
    assert terminator is not None
    declared = list(map(str, function.operation.attributes["function_type"].value.results))
    returned = list(map(function.program.spelling, terminator.operands))
    names = [(types.schema_name(a), types.schema_name(b)) for a, b in zip(declared, returned, strict=False)]
    if len(declared) != len(returned) or any(a and b and a != b for a, b in names):
        problem = f"returns ({', '.join(returned)}), but the function declares ({', '.join(declared)})"
        raise ModelError.at(terminator.place, first_line(problem))


def _check_names(function: Function) -> None:
    body, values = function.body, dict[str, ir.Value]()
    inputs = [(function.program.names[argument], argument) for argument in body.arguments]
    for name, value in (*inputs, *zip(function.result_names, body.results, strict=True)):
        if not name or values.setdefault(name, value) != value:
            place = place_of(function.operation.location, function.program.file)
            raise ModelError.at(place, f"{_NAME} '{name}' is empty or taken; give each value a name of its own")


@dataclass(frozen=True)
class Style:
    """MLIR's printing flags."""

    is_generic: bool = False
    has_locations: bool = False
    largest_constant: int | None = None
    """Elements. The data of a larger one is left out."""
    has_names: bool = False
    """Whether each operation lists the names of its results, and of its regions' arguments."""


def print_program(program: Program, style: Style | None = None) -> str:
    """The program as text that `parse` and onnx-mlir read."""
    style = style or Style()
    with program.context, ir.Location.unknown():
        for function in program.functions:
            _write_signature(function)
        for node in program.walk():
            if node.name:
                node.operation.attributes[NODE_NAME] = ir.StringAttr.get(node.name)
        module = program.module.clone(ip=False).operation  # passes may go on with the program itself
        if style.has_names:
            _write_value_names(program, module)
        for operation in conventions.operations_in(module):
            if program.weights and WEIGHT in operation.attributes:
                _write_weight(program, operation, style)
            elif operation.name in conventions.LATER_OPERANDS:
                conventions.add_later_operands(operation, program.opsets.get("", 1))
        i64 = ir.IntegerType.get_signless(64)
        module.attributes[_FORMAT] = ir.IntegerAttr.get(i64, FORMAT_VERSION)
        module.attributes[_OPSETS] = ir.DictAttr.get(
            {domain or _DEFAULT_DOMAIN: ir.IntegerAttr.get(i64, opset) for domain, opset in program.opsets.items()}
        )
        body = module.regions[0].blocks[0]
        has_entry_point = any(operation.operation.name == _ENTRY_POINT for operation in body.operations)
        if not has_entry_point and any(function.symbol == "main_graph" for function in program.functions):
            entry = {"func": ir.FlatSymbolRefAttr.get("main_graph")}
            ir.Operation.create(_ENTRY_POINT, attributes=entry, ip=ir.InsertionPoint(body))
    text = syntax.with_bools_as_lists(
        module.get_asm(
            large_elements_limit=style.largest_constant,
            enable_debug_info=style.has_locations,
            print_generic_op_form=style.is_generic,
        )
    )
    return text if style.is_generic else syntax.to_custom(text)


def _write_value_names(program: Program, clone: ir.Operation) -> None:
    nodes = {address(node.operation): node for node in program.walk()}
    for original, copy in zip(conventions.operations_in(program.module), conventions.operations_in(clone), strict=True):
        if node := nodes.get(address(original)):
            values = [*node.results, *(x for region in node.regions.values() for x in region.arguments)]
            if any(names := [program.names.get(value, "") for value in values]):
                key = _INITIALIZER if node.is_initializer else _VALUE_NAMES
                copy.attributes[key] = ir.ArrayAttr.get([ir.StringAttr.get(name) for name in names])


def _write_weight(program: Program, operation: ir.Operation, style: Style) -> None:
    weight = program.weights[operation.attributes[WEIGHT].value]
    del operation.attributes[WEIGHT]
    if style.largest_constant is not None and math.prod(operation.result.type.shape) > style.largest_constant:
        operation.attributes["value"] = ir.Attribute.parse(f"dense_resource<__elided__> : {weight.type}")
    else:
        proto = attributes.from_python("value", weight.load(), AttributeProto.TENSOR)
        operation.attributes["value"] = attributes.to_mlir(proto, "Constant", program.context)


def _write_signature(function: Function) -> None:
    program, named = function.program, function.operation.attributes
    arguments, results = function.body.arguments, function.body.results
    signature = ir.FunctionType.get([value.type for value in arguments], [value.type for value in results])
    old = named["function_type"].value if "function_type" in named else None
    named["function_type"] = ir.TypeAttr.get(signature)
    if old is not None and (len(old.inputs), len(old.results)) == (len(arguments), len(results)):
        return

    def describe(name: str, spelling: str) -> ir.Attribute:
        entries = {_NAME: name}
        if (dims := function.dim_names.get(name)) and types.read_tensor(spelling):
            entries[_DIM_NAMES] = ",".join(f"{axis}:{str(dim).replace(',', ';')}" for axis, dim in dims.items())
        return ir.DictAttr.get({key: ir.StringAttr.get(text) for key, text in entries.items()})

    named["arg_attrs"] = ir.ArrayAttr.get([describe(program.names[v], program.spelling(v)) for v in arguments])
    named["res_attrs"] = ir.ArrayAttr.get(list(map(describe, function.result_names, map(program.spelling, results))))
    if function.defines is not None:
        named["sym_visibility"] = ir.StringAttr.get("private")
        named[_DEFINES] = ir.StringAttr.get(function.defines.SerializeToString())
