"""The routes that need no rule: an operator in another opset or another type, or its body in the standard."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, helper

from prism_passes.dialect import attributes, operators, types
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.types import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType
from prism_passes.errors import Inapplicable, Refusal, first_line
from prism_passes.rewrite import folding, ranges
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.tensor import Tensor, widened
from prism_passes.rewrite.trace import Trace
from prism_passes.rewrite.versions import Invocation

# These only move or compare elements, so any type that holds the values will do.
_EXACT_IN_ANY_TYPE = folding.MOVING | {
    *("ArgMax", "ArgMin", "Clip", "Compress", "Concat", "DepthToSpace", "Equal", "GatherElements", "GatherND"),
    *("Greater", "GreaterOrEqual", "Identity", "Less", "LessOrEqual", "Max", "MaxPool", "Min", "NonZero", "OneHot"),
    *("Pad", "Relu", "ReverseSequence", "Shape", "Sign", "Size", "SpaceToDepth", "Split", "TopK", "Trilu", "Where"),
}  # fmt: skip
# Narrowing a wider integer result wraps just as the narrow operator does.
_EXACT_IN_WIDER_INTEGERS = {
    *("Abs", "Add", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "CumSum", "Div", "Einsum", "MatMul", "Mod"),
    *("Mul", "Neg", "Range", "ReduceSum", "ScatterElements", "ScatterND", "Sub"),
}  # fmt: skip
EXACT_IN_FLOATS = _EXACT_IN_ANY_TYPE | {
    *("Abs", "Add", "CumSum", "MatMul", "Mul", "Neg", "ReduceMax", "ReduceMin", "ReduceSum", "Sub"),
}  # fmt: skip
"""On whole numbers, as long as the type holds them all."""
SETTINGS = {"axes", "axis", "depth", "ends", "K", "k", "pads", "repeats", "shape", "sizes", "split", "starts", "steps"}
"""Inputs that hold no data, and keep their type: `ends` is often the largest int64."""
_TYPE_IS_THE_MEANING = {"BitCast", "Cast", "CastLike", "DequantizeLinear", "QuantizeLinear"}


@dataclass(frozen=True)
class Restatement:
    opset: int
    retyping: tuple[DType, DType] | None = None
    error: str | None = None
    """If the other type may not hold the values."""

    def trace(self, call: Call, opset: int) -> Trace:
        with Trace(opset, call.operands).active() as trace:
            inputs = [self._retyped(call, index, x) for index, x in enumerate(trace.inputs)]
            invocation = Invocation.of_call(call, inputs)
            if self.retyping and invocation.named.get("to") == types.code_of(self.retyping[0]):
                invocation.named["to"] = types.code_of(self.retyping[1])
            results = trace.record(*trace.spell(invocation, self.opset))
            trace.finish(results, call.result_types(), call.wanted)
        return trace

    def _retyped(self, call: Call, index: int, x: Tensor | None) -> Tensor | None:
        return (
            x.cast(self.retyping[1]) if x is not None and self.retyping and _changes(call, index, *self.retyping) else x
        )

    def __str__(self) -> str:
        return f"in {self.retyping[1]}" if self.retyping else f"as in opset {self.opset}"


def with_defaults(call: Call) -> Call:
    schemas, first = call.operator.attribute_schemas, next(iter(call.operands), None)
    protos = [x.default_value for x in schemas.values() if x.default_value.type != AttributeProto.UNDEFINED]
    if "strides" in schemas and first and first.type.rank:
        ones = [1] * (first.type.rank - 2)
        protos += [helper.make_attribute(name, ones) for name in ("strides", "dilations") if name in schemas]
    return Call.of(call.operator, ({x.name: x for x in protos} | call.attributes).values(), call.operands, call.wanted)


class WithDefaults:
    """For targets that know only what a node says."""

    def trace(self, call: Call, opset: int) -> Trace:
        if (whole := with_defaults(call)).attributes == call.attributes:
            raise Inapplicable("it omits no attribute")
        with Trace(opset, call.operands).active() as trace:
            trace.outputs = list(trace.record(whole, tuple(trace.inputs)))
        return trace

    def __str__(self) -> str:
        return "with its defaults written out"


def _changes(call: Call, index: int, old: DType, new: DType) -> bool:
    operand, parameter = (
        call.operands[index],
        operators.parameter_at(operators.history(call.operator.kind)[-1].inputs, index),
    )
    if not (operand and parameter and operand.type.dtype == old) or parameter.name in SETTINGS:
        return False
    return types.schema_name(str(types.TensorType(new))) in parameter.types


def narrowings(call: Call, opset: int, precision: DType) -> Iterator[Restatement]:
    """For a target that lacks a type. It computes float32 in `precision`."""
    kind, (result, *_) = call.operator.kind, call.result_types()
    if kind in _TYPE_IS_THE_MEANING - {"Cast"} or result is None:
        return
    present = [operand.type.dtype for operand in call.operands if operand] + [result.dtype] * (kind == "Cast")
    for old in dict.fromkeys(present):
        if narrower := {FLOAT64: FLOAT32, FLOAT32: FLOAT16}.get(old):
            yield Restatement(opset, (old, narrower), f"computes {old} in {narrower}")
        elif old.kind in "iu" and old.itemsize >= 4:
            whole = 2 ** (np.finfo(precision).nmant + 1)
            choices = {INT32: (-(2**31), 2**31 - 1)} if old != INT32 else {}
            choices |= {FLOAT32: (-whole, whole)} if kind in EXACT_IN_FLOATS else {}
            for new, limits in choices.items():
                changed = [index for index in range(len(call.operands)) if _changes(call, index, old, new)]
                changed += [len(call.operands)] * (result.dtype == old and kind not in _EXACT_IN_ANY_TYPE)
                if call.bounds and all(ranges.is_within(call.bounds[index], limits) for index in changed):
                    yield Restatement(opset, (old, new))
                elif new == INT32:
                    yield Restatement(opset, (old, new), f"computes {old} in int32, though its values may not fit")


def retypings(call: Call) -> Iterator[tuple[DType, DType]]:
    kind = call.operator.kind
    for dtype in dict.fromkeys(operand.type.dtype for operand in call.operands if operand):
        if dtype in types.HALVES and kind not in _TYPE_IS_THE_MEANING:
            yield dtype, FLOAT32
        elif dtype.kind in "biu" and dtype.isbuiltin == 1 and dtype.itemsize < 8:
            is_arithmetic = kind in _EXACT_IN_WIDER_INTEGERS and dtype != types.BOOL
            wider = [INT32, INT64] if is_arithmetic or kind in _EXACT_IN_ANY_TYPE else []
            wider += [FLOAT32, FLOAT64] if kind in _EXACT_IN_ANY_TYPE else []
            yield from ((dtype, other) for other in wider if other != dtype and np.can_cast(dtype, other))


def has_standard_body(operator: Operator) -> bool:
    return _body_version(operator) is not None


def _body_version(operator: Operator) -> int | None:
    schema = operator.schema
    if schema is None or operator.domain:
        return None
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]
    return max((version for version in versions if version <= operator.opset), default=None)


class StandardBody:
    """Half precision is widened: the bodies round after every step."""

    def trace(self, call: Call, opset: int) -> Trace:
        with Trace(opset, call.operands).active() as trace:
            self._expand(call, trace)
        return trace

    def __str__(self) -> str:
        return "the standard's body"

    def _expand(self, call: Call, trace: Trace) -> None:
        result_types = call.result_types()
        wide = widened(trace.inputs)
        body = _body(dataclasses.replace(call, operands=tuple(None if x is None else Operand(x.type) for x in wide)))
        values: dict[str, Tensor | None] = dict(zip(body.input, wide, strict=False))
        for node in body.node:
            protos = _attributes(node, call)
            if any(proto.type == AttributeProto.GRAPH for proto in protos.values()):
                raise Refusal("the standard defines it with a subgraph")
            if node.op_type == "Constant" and (array := attributes.constant_value(*protos.values())) is not None:
                values[node.output[0]] = trace.constant(array)
                continue
            inputs = [values.get(name) for name in node.input]
            outputs = trace.emit(node.op_type, inputs, protos, [bool(name) for name in node.output])
            values.update(zip(node.output, outputs, strict=True))
        trace.finish([values.get(name) for name in body.output], result_types, call.wanted)


def _body(call: Call) -> FunctionProto:
    schema, version = call.operator.schema, _body_version(call.operator)
    assert schema is not None and version is not None
    if version in schema.function_opset_versions:  # type: ignore[attr-defined]
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))  # type: ignore[attr-defined]
    operand_types = [(x.type.to_proto() if x else TypeProto()).SerializeToString() for x in call.operands]
    try:
        serialized = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, call.node_proto().SerializeToString(), operand_types
        )
    except (RuntimeError, ValueError) as error:
        raise Refusal(f"the standard has no definition for this case: {first_line(error)}") from None
    return FunctionProto.FromString(serialized)


def _attributes(node: NodeProto, call: Call) -> dict[str, AttributeProto]:
    protos = {}
    for proto in node.attribute:
        if not proto.ref_attr_name:
            protos[proto.name] = proto
            continue
        schema = call.operator.attribute_schemas[proto.ref_attr_name]
        given = call.attributes.get(proto.ref_attr_name, schema.default_value)
        if given.type != AttributeProto.UNDEFINED:
            protos[proto.name] = AttributeProto.FromString(given.SerializeToString())
            protos[proto.name].name = proto.name
    return protos
