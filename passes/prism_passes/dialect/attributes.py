"""Attributes: between AttributeProto, MLIR and plain Python values."""

import json
import math
import re
from typing import Any

import numpy as np
from iree.compiler import ir
from onnx import AttributeProto, SparseTensorProto, TensorProto, helper, numpy_helper
from onnx.checker import ValidationError

from prism_passes import limits
from prism_passes.dialect import types
from prism_passes.dialect.types import Array, TensorType
from prism_passes.errors import Refusal

# What MLIR has no spelling for (such as references inside functions) is kept as a serialised AttributeProto.
_OPAQUE = "onnx.proto"
_LISTS = {
    AttributeProto.INT: AttributeProto.INTS,
    AttributeProto.FLOAT: AttributeProto.FLOATS,
    AttributeProto.STRING: AttributeProto.STRINGS,
}
_COMPLEX = (TensorProto.COMPLEX64, TensorProto.COMPLEX128)  # the bindings raise on reading such an attribute


def python_value(proto: AttributeProto) -> Any:
    match proto.type:
        case AttributeProto.STRING:
            return proto.s.decode(errors="replace")
        case AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in proto.strings]
        case AttributeProto.TENSOR:
            return numpy_helper.to_array(proto.t)
    return helper.get_attribute_value(proto)


def from_python(name: str, value: Any, kind: int) -> AttributeProto:
    if kind == AttributeProto.TENSOR:
        value = numpy_helper.from_array(np.asarray(value))
    elif kind == AttributeProto.FLOAT:
        value = float(value)
    return helper.make_attribute(name, value, attr_type=kind)


def constant_value(proto: AttributeProto) -> Array | None:
    """The array that a Constant with this attribute holds."""
    if proto.ref_attr_name:
        return None
    if proto.type == AttributeProto.TENSOR:
        return numpy_helper.to_array(proto.t)
    dtype = {"value_int": np.int64, "value_float": np.float32, "value_string": object}.get(proto.name.removesuffix("s"))
    return None if dtype is None else np.array(python_value(proto), dtype)


def to_mlir(proto: AttributeProto, operator_kind: str, context: ir.Context) -> ir.Attribute:
    attribute = None if proto.ref_attr_name else _spelled(proto, operator_kind, context)
    if attribute is not None:
        return attribute
    return ir.DictAttr.get({_OPAQUE: ir.StringAttr.get(proto.SerializeToString(), context)}, context)


def _spelled(proto: AttributeProto, operator_kind: str, context: ir.Context) -> ir.Attribute | None:
    match proto.type:
        case AttributeProto.INT if (operator_kind, proto.name) == ("Cast", "to") and types.spell_element(proto.i):
            return ir.TypeAttr.get(ir.Type.parse(types.spell_element(proto.i), context), context)
        case AttributeProto.INT:
            return ir.IntegerAttr.get(ir.IntegerType.get_signed(64, context), proto.i)
        case AttributeProto.FLOAT:
            return ir.FloatAttr.get_f32(proto.f, context)
        case AttributeProto.STRING:
            return ir.StringAttr.get(proto.s, context)
        case AttributeProto.INTS:
            i64 = ir.IntegerType.get_signless(64, context)
            return ir.ArrayAttr.get([ir.IntegerAttr.get(i64, number) for number in proto.ints], context)
        case AttributeProto.FLOATS if proto.floats:
            return ir.ArrayAttr.get([ir.FloatAttr.get_f32(number, context) for number in proto.floats], context)
        case AttributeProto.STRINGS if proto.strings:
            return ir.ArrayAttr.get([ir.StringAttr.get(text, context) for text in proto.strings], context)
        case AttributeProto.TENSOR if proto.t.data_type not in _COMPLEX:
            return _dense(numpy_helper.to_array(proto.t), context)
        case AttributeProto.SPARSE_TENSOR:
            return _sparse(proto.sparse_tensor, context)
        case AttributeProto.TYPE_PROTO:
            return ir.TypeAttr.get(ir.Type.parse(types.spell(proto.tp), context), context)
    return None


def _sparse(sparse: SparseTensorProto, context: ir.Context) -> ir.Attribute | None:
    """None for what MLIR would not read back as it is."""
    try:
        values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
        rows = np.transpose(np.unravel_index(indices, sparse.dims)) if indices.ndim == 1 else indices
        if values.dtype.kind not in "biuf" or rows.size == 0:
            return None
        listed = str(_dense(values, context)).removeprefix("dense<").rpartition("> : ")[0]
        tensor = TensorType(values.dtype, tuple(sparse.dims))
        return ir.Attribute.parse(f"sparse<{rows.tolist()}, {listed}> : {tensor}", context)
    except (ir.MLIRError, OSError, TypeError, ValueError, ValidationError):
        return None


def _dense(array: Array, context: ir.Context) -> ir.Attribute:
    tensor_type = ir.Type.parse(str(TensorType.of_array(array)), context)
    if array.size == 0:
        return ir.Attribute.parse(f"dense<> : {tensor_type}", context)
    if array.dtype == object:
        with context:
            texts = [ir.StringAttr.get_typed(tensor_type.element_type, text) for text in array.flat]
        return ir.DenseElementsAttr.get(texts, tensor_type, context)
    bits = np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")
    if (width := tensor_type.element_type.width) < 8:
        bits = bits & (2**width - 1)
    return ir.DenseElementsAttr.get(bits, type=tensor_type, context=context)


def to_proto(name: str, attribute: ir.Attribute, expected: int | None) -> AttributeProto:
    """`expected` is the schema's kind, which only an empty list needs."""
    if isinstance(attribute, ir.DictAttr) and _OPAQUE in attribute:
        proto = AttributeProto.FromString(attribute[_OPAQUE].value_bytes)
        proto.name = name
        return proto
    if _is_dense(attribute):
        return from_python(name, _array(attribute), AttributeProto.TENSOR)
    if type(attribute) is ir.Attribute and str(attribute).startswith("sparse<"):
        return helper.make_attribute(name, _read_sparse(attribute))
    if type(attribute) in (ir.Attribute, ir.DenseResourceElementsAttr) and str(attribute).startswith("dense_resource"):
        raise Refusal(f"the data of attribute '{name}' is elided or in a resource", "print the model with it inline")
    if isinstance(attribute, ir.TypeAttr):
        spelling = str(attribute.value)
        if (value := types.read_element(spelling) or types.read(spelling)) is not None:
            return helper.make_attribute(name, value)
    elif isinstance(attribute, ir.ArrayAttr):
        items = [_scalar(item) for item in attribute]
        kinds = {item[0] if item else None for item in items}
        if not items:
            return from_python(name, [], expected if expected and expected in _LISTS.values() else AttributeProto.INTS)
        if len(kinds) == 1 and (kind := kinds.pop()) is not None:
            return from_python(name, [item[1] for item in items if item], _LISTS[kind])
    elif scalar := _scalar(attribute):
        return from_python(name, scalar[1], scalar[0])
    raise Refusal(f"attribute '{name}' is not a number, string, tensor, type or list that ONNX can hold")


def _is_dense(attribute: ir.Attribute) -> bool:
    is_strings = type(attribute) is ir.Attribute and str(attribute).startswith("dense<")
    return is_strings or isinstance(attribute, ir.DenseElementsAttr)


def splat_bytes(attribute: ir.Attribute) -> int:
    """What one value that stands for a whole tensor takes when it is written out; 0 for any other attribute."""
    if not _is_dense(attribute) or (tensor := types.read_tensor(str(attribute.type))) is None:
        return 0
    count = math.prod(attribute.type.shape)
    if isinstance(attribute, ir.DenseElementsAttr):
        return int(count * tensor.dtype.itemsize) if attribute.is_splat else 0
    text = str(attribute)
    return 0 if text.startswith("dense<[") else int(count * len(text))


def _read_sparse(attribute: ir.Attribute) -> SparseTensorProto:
    """The bindings give only its text."""
    shape, element, text = attribute.type.shape, attribute.type.element_type, str(attribute)
    parts = re.fullmatch(r"sparse<(?:(\d+|\[\[.*?\]\]|\[[\d, ]*\]), (.*))?> : .*", text)
    if parts is None or not shape:
        raise Refusal("ONNX has no sparse tensor of rank 0")
    listed = json.loads(parts[1] or "[]")
    indices = np.array([listed] * len(shape) if isinstance(listed, int) else listed, np.int64).reshape(-1, len(shape))
    values = ir.Attribute.parse(f"dense<{parts[2] or ''}> : tensor<{len(indices)}x{element}>", attribute.context)
    indices, first = np.unique(indices, axis=0, return_index=True)  # ONNX wants them in order
    ordered = numpy_helper.from_array(_array(values)[first])
    return helper.make_sparse_tensor(ordered, numpy_helper.from_array(indices), shape)


def _scalar(attribute: ir.Attribute) -> tuple[AttributeProto.AttributeType, Any] | None:
    if isinstance(attribute, ir.IntegerAttr) and -(2**63) <= attribute.value < 2**63:
        return AttributeProto.INT, attribute.value
    if isinstance(attribute, ir.FloatAttr):
        return AttributeProto.FLOAT, attribute.value
    if isinstance(attribute, ir.StringAttr):
        return AttributeProto.STRING, attribute.value_bytes
    return None


def _array(attribute: ir.Attribute) -> Array:
    tensor = types.read_tensor(str(attribute.type))
    if tensor is None:
        raise Refusal(f"{attribute.type} is not an ONNX type")
    shape = tuple(attribute.type.shape)
    if math.prod(shape) * tensor.dtype.itemsize >= limits.LARGEST_CONSTANT_BYTES:
        raise Refusal(f"a constant of {tensor} passes ONNX's limit of 2 GB", "build it with ConstantOfShape")
    if len(shape) > limits.HIGHEST_RANK or math.prod(size or 1 for size in shape) >= 2**59:
        raise Refusal(f"a constant of rank {len(shape)} passes the limit of {limits.HIGHEST_RANK} axes, or is too wide")
    if 0 in shape:
        return np.empty(shape, tensor.dtype)
    if tensor.dtype.isbuiltin == 1 and tensor.dtype.kind in "biuf":
        return np.array(memoryview(attribute)).reshape(shape)
    elements = _elements_from_text(str(attribute), tensor.dtype, attribute.context)
    return np.full(shape, elements[0], tensor.dtype) if elements.size == 1 else elements.reshape(shape)


def _elements_from_text(text: str, dtype: types.DType, context: ir.Context) -> Array:
    """The bindings give no buffer for strings or for ml_dtypes' types."""
    body = text[len("dense<") : text.rindex("> : ")]
    if dtype.kind == "O":
        literals = re.findall(r'"(?:[^"\\]|\\.)*"', body)
        return np.array([ir.Attribute.parse(literal, context).value_bytes for literal in literals], object)
    if body.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(body[3:-1]), dtype)
    numbers = [
        np.array(int(token, 16), f"u{dtype.itemsize}").view(dtype) if token.startswith("0x") else float(token)
        for token in re.findall(r"[\w.+-]+", body)
    ]
    return np.array(numbers, dtype)
