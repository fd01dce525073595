"""Where onnx-mlir's text parts from ONNX: it stores no opset, and gives an operator one signature for most opsets."""

import numpy as np
from iree.compiler import ir
from onnx import helper

from prism_passes import limits
from prism_passes.dialect import attributes, operators, types
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import NO_VALUE, Node, Program
from prism_passes.dialect.types import TensorType
from prism_passes.dialect.verifier import type_problems
from prism_passes.errors import ModelError, Refusal

_ONNX_MLIR_OPSET = 22
"""Its unversioned names have the schemas of this one."""
LATER_OPERANDS = {
    "onnx.Dropout": (12, ("", "")),
    "onnx.Slice": (10, ("starts", "ends", "axes", "")),
    "onnx.TopK": (10, ("k",)),
}
"""The opset that added operands, which onnx-mlir always wants, and the attributes that they took over from."""
_BROADCASTING = ("Add", "And", "Div", "Equal", "Gemm", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")
_SCALAR_OPERANDS = {"Dropout": (1, 2), "Pad": (2,), "Range": (0, 1, 2)}
_SMALL_SPLAT_BYTES = 2**13


def operations_in(module: ir.Operation) -> list[ir.Operation]:
    found = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        found.append(operation)
        return ir.WalkResult.ADVANCE

    module.walk(visit)
    return found


def implied_opsets(program: Program) -> dict[str, int]:
    """The opsets that the operators' names allow, as near to onnx-mlir's as they can be."""
    opsets: dict[str, int] = {}
    first, last, unversioned = 1, _ONNX_MLIR_OPSET, []
    for operation in operations_in(program.module):
        kind, allowed = operators.read_name(operation.name)
        domain = operators.standard_domains().get(kind)
        if operation.name == operators.CUSTOM:
            kind, domain = (program.node(operation).text(key) for key in ("function_name", "domain_name"))
            opsets.setdefault(domain, 1)
        if not (history := operators.history(kind, domain or "")):
            continue
        if domain:
            opsets[domain] = max(opsets.get(domain, 1), history[-1].since_version)
        else:
            first, last = max(first, allowed[0], history[0].since_version), min(last, allowed[-1])
            last = min(last, history[-1].since_version - 1) if history[-1].deprecated else last
            unversioned += [(operation, kind)] if _ONNX_MLIR_OPSET in allowed else []
    opset = max(first, last)
    while opset < _ONNX_MLIR_OPSET and any(_is_newer(program, *each, opset) for each in unversioned):
        opset += 1
    return opsets | {"": opset}


def _is_newer(program: Program, operation: ir.Operation, kind: str, opset: int) -> bool:
    """Whether it has an attribute, an operand or a type that the opset lacks, and onnx-mlir's has."""
    old, new = operators.operator(kind, "", opset), operators.operator(kind, "", _ONNX_MLIR_OPSET)
    if old.schema is new.schema or old.schema is None or new.schema is None or kind == "Constant":
        return False
    for name in new.attribute_schemas.keys() - old.attribute_schemas.keys():
        try:
            if name in operation.attributes:
                proto = attributes.to_proto(name, operation.attributes[name], None)
                if not old.is_later_default(proto):
                    return True
        except Refusal:
            return False
    ports = [
        [None if value is None else program.spelling(value) for value in program.present(values)]
        for values in (operation.operands, operation.results)
    ]
    return any(type_problems(old.schema, *ports)) and not any(type_problems(new.schema, *ports))


def respell(program: Program) -> None:
    """Write as ONNX does what onnx-mlir writes in its own way, and keep splats from filling the memory."""
    splat_bytes = 0
    for node in list(program.walk()):
        if node.erased:
            continue
        try:
            size = sum(map(attributes.splat_bytes, node.mlir_attributes.values()))
            if size >= limits.LARGEST_CONSTANT_BYTES:
                raise Refusal("this constant passes ONNX's limit of 2 GB", "build it with ConstantOfShape")
            if size > _SMALL_SPLAT_BYTES and splat_bytes + size > limits.MOST_SPLAT_BYTES:
                _splat_as_operator(node)
                continue
            splat_bytes += size if size > _SMALL_SPLAT_BYTES else 0
            if node.operator.schema is not None:
                _without_retired_attributes(node)
                _with_true_scalars(node)
                if node.is_a("Split"):
                    _with_part_count(node)
                _without_later_operands(node)
        except Refusal as refusal:
            raise ModelError(node.diagnostic(refusal)) from None


def _splat_as_operator(node: Node) -> None:
    program, splat = node.program, node.mlir_attributes.get("value")
    if not node.is_a("Constant") or not isinstance(splat, ir.DenseElementsAttr) or len(node.results) != 1:
        raise Refusal(f"splats pass the limit of {limits.MOST_SPLAT_BYTES:,} bytes", "build this with Expand")
    shape = Builder(node).constant(np.array(splat.type.shape, np.int64)).results[0]
    filled = Builder(node).add(program.operator("ConstantOfShape"), [shape], [str(splat.type)], name=node.name)
    with node.operation.location:
        one = ir.RankedTensorType.get([1], splat.type.element_type)
    filled.operation.attributes["value"] = ir.DenseElementsAttr.get_splat(one, splat.get_splat_value())
    filled.changed("attribute_key")
    node.replace_with(filled.results)


def _without_retired_attributes(node: Node) -> None:
    """onnx-mlir's importer leaves an old opset's attributes on the new opset's operator."""
    given = node.mlir_attributes.keys() - node.operator.attribute_schemas.keys()
    retired = {"consumed_inputs"}
    if node.is_a("Dropout"):
        retired |= {"is_test", "ratio"}
    elif node.is_a("BatchNormalization") and given:
        retired |= {"is_test"} | ({"spatial"} if node.attribute("spatial") == 1 else set())
    elif node.is_a(*_BROADCASTING) and "broadcast" in given:
        retired |= {"broadcast", "axis"}
        if "axis" in given and node.attribute("broadcast"):
            _align_at_axis(node)
    for name in given & retired:
        node.set_attribute(name, None)


def _align_at_axis(node: Node) -> None:
    """Before opset 7, `axis` said where the second operand's axes start among the first's."""
    program, axis = node.program, node.attribute("axis")
    a, b = map(program.tensor_type, node.operands)
    if a is None or b is None or a.rank is None or b.shape is None or axis not in range(a.rank - len(b.shape) + 1):
        raise Refusal("to broadcast at an axis, both operands need ranks that fit it")
    if axes := list(range(len(b.shape), a.rank - axis)):
        operator, result = program.operator("Unsqueeze"), str(TensorType(b.dtype, b.shape + (1,) * len(axes)))
        protos = [helper.make_attribute("axes", axes)] if "axes" in operator.attribute_schemas else []
        inputs = [node.operands[1], *([] if protos else [Builder(node).constant(np.array(axes, np.int64)).results[0]])]
        node.set_operand(1, Builder(node).add(operator, inputs, [result], protos).results[0])


def _without_later_operands(node: Node) -> None:
    since, names = LATER_OPERANDS.get(node.dialect_name, (0, ()))
    if node.operator.opset >= since or len(node.operands) != 1 + len(names):
        return
    program, later = node.program, node.operands[1:]
    given = [name for x, name in zip(later, names, strict=True) if program.spelling(x) != types.NONE]
    if not node.attributes.keys() >= set(given):
        return
    spellings = list(map(program.spelling, node.results))
    new = Builder(node).add(node.operator, node.operands[:1], spellings, node.attributes.values(), name=node.name)
    node.replace_with(new.results)
    for producer in dict.fromkeys(map(program.producer, later)):
        if producer and producer.dialect_name in (NO_VALUE, "onnx.Constant") and not producer.is_used:
            producer.erase()


def add_later_operands(operation: ir.Operation, opset: int) -> None:
    """For printing only. The attributes stay, and reading takes the operands away again."""
    since, names = LATER_OPERANDS[operation.name]
    if opset >= since or len(operation.operands) != 1:
        return
    operands, named = list(operation.operands), dict(operation.attributes.items())
    with ir.InsertionPoint(operation), operation.location:
        for name in names:
            if isinstance(given := named.get(name), ir.IntegerAttr | ir.ArrayAttr):
                numbers = [given.value] if isinstance(given, ir.IntegerAttr) else [item.value for item in given]
                value = ir.DenseElementsAttr.get(np.array(numbers, np.int64))
                operands.append(ir.Operation.create("onnx.Constant", [value.type], [], {"value": value}).result)
            else:
                absent = ir.Operation.create(NO_VALUE, [ir.NoneType.get()], [], {"value": ir.UnitAttr.get()})
                operands.append(absent.result)
        new = ir.Operation.create(operation.name, [result.type for result in operation.results], operands, named)
    for old, result in zip(operation.results, new.results, strict=True):
        old.replace_all_uses_with(result)
    operation.erase()


def _with_true_scalars(node: Node) -> None:
    """onnx-mlir takes a shape of [1] for a scalar, and its importer makes such constants."""
    for index in _SCALAR_OPERANDS.get(str(node.operator), ()):
        producer = node.program.producer(node.operands[index]) if index < len(node.operands) else None
        if producer and producer.constant is not None and producer.constant.shape == (1,):
            node.set_operand(index, Builder(node).constant(producer.constant.reshape(())).results[0])
            if not producer.is_used:
                producer.erase()


def _with_part_count(split: Node) -> None:
    """onnx-mlir counts the results."""
    is_sized = len(split.inputs) > 1 or "num_outputs" in split.attributes
    if not is_sized and "num_outputs" in split.operator.attribute_schemas:
        split.set_attribute("num_outputs", helper.make_attribute("num_outputs", len(split.results)))
