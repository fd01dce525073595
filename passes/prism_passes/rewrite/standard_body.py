"""The standard's own function bodies, as the fallback for operators that have no rule."""

import dataclasses

from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto

from prism_passes.dialect import attributes
from prism_passes.dialect.operators import Operator
from prism_passes.errors import Refusal, first_line
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.tensor import Tensor, widened
from prism_passes.rewrite.trace import Trace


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
