"""The routes that need no rule: an operator in another opset or a wider type, or its body in the standard."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto

from prism_passes.dialect import attributes, operators, types
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.types import FLOAT32, FLOAT64, INT32, INT64, DType
from prism_passes.errors import Refusal, first_line
from prism_passes.rewrite import folding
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
_TYPE_IS_THE_MEANING = {"BitCast", "Cast", "CastLike", "DequantizeLinear", "QuantizeLinear"}


@dataclass(frozen=True)
class Restatement:
    opset: int
    retyping: tuple[DType, DType] | None = None

    def trace(self, call: Call, opset: int) -> Trace:
        with Trace(opset, call.operands).active() as trace:
            inputs = [self._retyped(call, index, x) for index, x in enumerate(trace.inputs)]
            results = trace.record(*trace.spell(Invocation.of_call(call, inputs), self.opset))
            trace.finish(results, call.result_types(), call.wanted)
        return trace

    def _retyped(self, call: Call, index: int, x: Tensor | None) -> Tensor | None:
        if x is None or self.retyping is None or x.dtype != self.retyping[0]:
            return x
        parameter = operators.parameter_at(operators.history(call.operator.kind)[-1].inputs, index)
        is_allowed = parameter and types.schema_name(str(types.TensorType(self.retyping[1]))) in parameter.types
        return x.cast(self.retyping[1]) if is_allowed else x

    def __str__(self) -> str:
        return f"in {self.retyping[1]}" if self.retyping else f"as in opset {self.opset}"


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
