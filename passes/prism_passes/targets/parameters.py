"""The inputs, outputs and attributes that a condition names, wherever an opset keeps them."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from onnx import AttributeProto
from onnx.defs import OpSchema

from prism_passes.dialect import attributes, operators, types
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.types import TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite.call import Call

Side: TypeAlias = Literal["input", "output", "attribute"]

BY_POSITION = re.compile(r"(input|output)(\d{1,4})")
_INDEX_TYPES = {"tensor(int32)", "tensor(int64)"}


@dataclass(frozen=True)
class Argument:
    """What one call has for a parameter."""

    call: Call
    side: Side
    key: Any
    """A position, or an attribute's name."""

    @property
    def type(self) -> TensorType | None:
        if self.side == "output":
            return _result_types(self.call)[int(self.key)]
        if self.side == "input":
            operand = self.call.operands[self.key]
            return operand.type if operand else None
        return None

    @property
    def is_constant(self) -> bool:
        operand = self.call.operands[self.key] if self.side == "input" else None
        return self.side == "attribute" or bool(operand and (operand.is_constant or operand.is_dequantized_constant))

    @property
    def value(self) -> Any:
        """A number, a string or a flat list; None if it is known only at run time, or is too large to see."""
        if self.side == "attribute":
            proto = self.call.attributes.get(self.key) or _default(self.call.operator, self.key)
            value = attributes.python_value(proto) if proto and not proto.ref_attr_name else None
        else:
            operand = self.call.operands[self.key] if self.side == "input" else None
            value = operand.constant if operand else None
        return value.ravel().tolist() if isinstance(value, np.ndarray) else value


def given(call: Call, name: str) -> list[Argument]:
    """Empty if the call omits the parameter, and longer than one if that is variadic."""
    side, key = _locate(call.operator, name)
    if side == "attribute":
        return [Argument(call, side, key)] if key in call.attributes else []
    slots: Sequence[object] = call.operands if side == "input" else call.wanted
    return [Argument(call, side, index) for index in range(len(slots))[key] if slots[index]]


def given_or_default(call: Call, name: str) -> list[Argument]:
    side, key = _locate(call.operator, name)
    if side == "attribute" and _default(call.operator, key):
        return [Argument(call, side, key)]
    return given(call, name)


def default_value(operator: Operator, name: str) -> Any:
    proto = _default(operator, name)
    return proto and attributes.python_value(proto)


def inputs(call: Call) -> list[Argument]:
    return [Argument(call, "input", index) for index, operand in enumerate(call.operands) if operand]


def data(call: Call) -> list[Argument]:
    """The inputs and outputs whose type is a choice: not conditions, indices, axes or shapes."""
    if call.operator.schema is None:
        return inputs(call)
    return [argument for name in _data_names(call.operator) for argument in given(call, name)]


def known_names(kind: str, domain: str, sides: Sequence[Side]) -> set[str]:
    return {name for schema in operators.history(kind, domain) for side in sides for name in _names(schema, side)}


def _names(schema: OpSchema, side: Side) -> list[str]:
    if side == "attribute":
        return list(schema.attributes)
    return [parameter.name for parameter in (schema.inputs if side == "input" else schema.outputs)]


@functools.cache
def _data_names(operator: Operator) -> tuple[str, ...]:
    schema = operator.schema
    assert schema is not None
    by_group: dict[str, str] = {}
    for parameter in (*schema.inputs, *schema.outputs):
        if len(parameter.types) > 1 and not parameter.types <= _INDEX_TYPES:
            is_optional = parameter.option == OpSchema.FormalParameterOption.Optional
            if parameter.type_str not in by_group:
                by_group[parameter.name if is_optional else parameter.type_str] = parameter.name
    return tuple(by_group.values())


@functools.cache
def _locate(operator: Operator, name: str) -> tuple[Side, Any]:
    """An attribute's name, or a slice of the inputs or outputs."""
    if match := BY_POSITION.fullmatch(name):
        return "input" if match[1] == "input" else "output", slice(int(match[2]), int(match[2]) + 1)
    if schema := operator.schema:
        for spelling in _spellings(schema, name):
            sides: dict[Side, Sequence[OpSchema.FormalParameter]] = {"input": schema.inputs, "output": schema.outputs}
            for side, parameters in sides.items():
                if spelling in (names := _names(schema, side)):
                    index = names.index(spelling)
                    is_rest = operators.is_variadic(parameters[index : index + 1])
                    return side, slice(index, None if is_rest else index + 1)
            if spelling in operator.attribute_schemas:
                return "attribute", spelling
    return "attribute", name


def _spellings(schema: OpSchema, name: str) -> Iterator[str]:
    """The name, and then what this schema may call the parameter that another opset calls so."""
    yield name
    if name in (synonyms := operators.RENAMED_ATTRIBUTES.get(schema.name, ())):
        yield from synonyms
    for other in operators.history(schema.name, schema.domain):
        for side in ("input", "output"):
            theirs = _names(other, side)
            for their_name, our_name in zip(theirs, _names(schema, side), strict=False):
                if their_name == name and our_name not in theirs:
                    yield our_name


@functools.cache
def _default(operator: Operator, name: str) -> AttributeProto | None:
    """Before an attribute joined its operator, the operator behaved as the attribute's first default says."""
    later = [s for s in operators.history(operator.kind, operator.domain) if s.since_version > operator.opset]
    for schemas in (operator.attribute_schemas, *(schema.attributes for schema in later)):
        if name in schemas:
            default: AttributeProto = schemas[name].default_value
            return default if default.type != AttributeProto.UNDEFINED else None
    return None


@functools.lru_cache(maxsize=1024)
def _result_types(call: Call) -> Sequence[TensorType | None]:
    first = call.operands[0] if call.operands else None
    if call.operator.kind == "Cast" and first and "to" in call.attributes:  # the common case, without inference
        return [TensorType(types.dtype_of(call.attributes["to"].i), first.type.shape)]
    try:
        return call.result_types()
    except Refusal:
        return [None] * len(call.wanted)
