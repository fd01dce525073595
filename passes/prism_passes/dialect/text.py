"""Reading and printing .mlir text."""

from google.protobuf.message import DecodeError
from iree.compiler import ir
from onnx import AttributeProto, FunctionProto

from prism_passes.dialect import attributes, operators, syntax, types
from prism_passes.dialect.program import WEIGHT, Function, Program, new_context, place_of
from prism_passes.errors import Diagnostic, ModelError

FORMAT_VERSION = 1
_FORMAT, _OPSETS, _DEFINES = "prism.format", "prism.opsets", "prism.function"
_NAME, _DIM_NAMES = "onnx.name", "onnx.dim_params"
_ENTRY_POINT = "onnx.EntryPoint"
_DEFAULT_DOMAIN = "ai.onnx"
_ONNX_MLIR_OPSET = 22
"""onnx-mlir stores no opset, and its unversioned names have the schemas of this one."""


def parse(text: str, file: str) -> Program:
    context = new_context()
    try:
        parsed = ir.Module.parse(syntax.to_generic(text, file), context)
    except ir.MLIRError as error:
        diagnostics = [Diagnostic(place_of(found.location, file), found.message) for found in error.error_diagnostics]
        raise ModelError(*diagnostics) from None
    # The clone owns its operations, which the parsed module's handle does not.
    program = Program(file, {}, parsed.operation.clone(ip=False).operation)
    try:
        _read_module(program)
    except (AttributeError, DecodeError, TypeError, ValueError) as error:
        raise ModelError.about(file, f"an onnx.* or prism.* attribute is malformed: {error}") from None
    return program


def _read_module(program: Program) -> None:
    module_attributes = program.module.attributes
    if _FORMAT in module_attributes and (version := module_attributes[_FORMAT].value) > FORMAT_VERSION:
        raise ModelError.about(program.file, f"this is format {version}, from a newer onnx-prism; upgrade to read it")
    for operation in program.module.regions[0].blocks[0].operations:
        if operation.operation.name == "func.func" and len(operation.regions[0].blocks) == 1:
            program.functions.append(_read_function(program, operation.operation))
        elif operation.operation.name != _ENTRY_POINT:
            place = place_of(operation.location, program.file)
            raise ModelError(Diagnostic(place, "expected a func.func with one block"))
    program.opsets = _implied_opsets(program)
    for entry in module_attributes.get(_OPSETS, ()):
        program.opsets[operators.canonical_domain(entry.name)] = int(entry.attr.value)


def _read_function(program: Program, operation: ir.Operation) -> Function:
    function = Function(program, operation)
    if function.body.terminator is None:
        raise ModelError(Diagnostic(place_of(operation.location, program.file), "must end in onnx.Return or return"))
    if _DEFINES in operation.attributes:
        function.defines = FunctionProto.FromString(operation.attributes[_DEFINES].value_bytes)

    def read_names(key: str, stem: str, count: int) -> list[str]:
        listed = list(operation.attributes.get(key, ()))
        names = []
        for index in range(count):
            given = {entry.name: entry.attr for entry in listed[index]} if index < len(listed) else {}
            names.append(given[_NAME].value if _NAME in given else f"{stem}_{index}")
            if _DIM_NAMES in given:
                pairs = (pair.partition(":") for pair in given[_DIM_NAMES].value.split(","))
                function.dim_names[names[-1]] = {int(axis): name for axis, _, name in pairs if axis.isdigit()}
        return names

    arguments, results = function.body.arguments, function.body.results
    program.names.update(zip(arguments, read_names("arg_attrs", "input", len(arguments)), strict=True))
    function.result_names = read_names("res_attrs", "output", len(results))
    for result, name in zip(results, function.result_names, strict=True):
        program.names.setdefault(result, name)
    return function


def _implied_opsets(program: Program) -> dict[str, int]:
    """The opsets that the operators' names allow, as near to onnx-mlir's as they can be."""
    opsets: dict[str, int] = {}
    first, last = 1, operators.NEWEST_OPSET

    def visit(operation: ir.Operation) -> ir.WalkResult:
        nonlocal first, last
        kind, allowed = operators.read_name(operation.name)
        domain = operators.standard_domains().get(kind)
        if operation.name == operators.CUSTOM:
            opsets.setdefault(program.node(operation).text("domain_name"), 1)
        elif domain:
            opsets[domain] = operators.history(kind, domain)[-1].since_version
        elif domain == "":
            first, last = max(first, allowed[0], operators.history(kind)[0].since_version), min(last, allowed[-1])
        return ir.WalkResult.ADVANCE

    program.module.walk(visit)
    return opsets | {"": max(first, min(last, _ONNX_MLIR_OPSET))}


def print_program(program: Program) -> str:
    """The program as text that `parse` and onnx-mlir read. This brings the weights into the IR."""
    for node in program.walk():
        if weight := node.weight:
            node.set_attribute("value", attributes.from_python("value", weight.load(), AttributeProto.TENSOR))
            del node.operation.attributes[WEIGHT]
    with program.context, ir.Location.unknown():
        for function in program.functions:
            _write_signature(function)
        i64 = ir.IntegerType.get_signless(64)
        program.module.attributes[_FORMAT] = ir.IntegerAttr.get(i64, FORMAT_VERSION)
        program.module.attributes[_OPSETS] = ir.DictAttr.get(
            {domain or _DEFAULT_DOMAIN: ir.IntegerAttr.get(i64, opset) for domain, opset in program.opsets.items()}
        )
        body = program.module.regions[0].blocks[0]
        has_entry_point = any(operation.operation.name == _ENTRY_POINT for operation in body.operations)
        if not has_entry_point and any(function.symbol == "main_graph" for function in program.functions):
            entry = {"func": ir.FlatSymbolRefAttr.get("main_graph")}
            ir.Operation.create(_ENTRY_POINT, attributes=entry, ip=ir.InsertionPoint(body))
    return syntax.to_custom(program.module.get_asm())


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
            entries[_DIM_NAMES] = ",".join(f"{axis}:{dim.replace(',', ';')}" for axis, dim in dims.items())
        return ir.DictAttr.get({key: ir.StringAttr.get(text) for key, text in entries.items()})

    named["arg_attrs"] = ir.ArrayAttr.get([describe(program.names[v], program.spelling(v)) for v in arguments])
    named["res_attrs"] = ir.ArrayAttr.get(list(map(describe, function.result_names, map(program.spelling, results))))
    if function.defines is not None:
        named["sym_visibility"] = ir.StringAttr.get("private")
        named[_DEFINES] = ir.StringAttr.get(function.defines.SerializeToString())
