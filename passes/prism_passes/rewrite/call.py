"""A call: one use of an operator, reduced to what a rule may depend on, so that equal calls are planned once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper, shape_inference

from prism_passes.dialect import ceil_mode, operators, types
from prism_passes.dialect.caching import cached
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.program import Node, Value
from prism_passes.dialect.types import Array, TensorType
from prism_passes.dialect.verifier import type_problems
from prism_passes.errors import Refusal, Untyped, first_line

_LARGEST_VISIBLE_CONSTANT = 64
_INDEX_TYPES = (types.INT32, types.INT64)
LOOK_UPS = "Gather", "GatherND"

Bounds: TypeAlias = tuple[int, int]
"""The least and the greatest value."""


@dataclass(frozen=True)
class Operand:
    type: TensorType
    contents: bytes | None = None
    is_constant: bool = False
    """Also true of a constant that is too large for its contents to be part of the call."""
    repeats_along: tuple[int, ...] = ()
    """For indices that an Expand made: the axes along which they do not change."""
    is_dequantized_constant: bool = False
    is_shared_table: bool = False
    """It is computed, and another node too looks it up at computed indices."""

    @classmethod
    def of(cls, tensor_type: TensorType, constant: Array | None, *, is_constant: bool = False) -> Operand:
        if constant is None or constant.size > _LARGEST_VISIBLE_CONSTANT or constant.dtype == object:
            return cls(tensor_type, None, is_constant or constant is not None)
        return cls(TensorType.of_array(constant), constant.tobytes(), True)

    def __hash__(self) -> int:
        return hash((str(self.type), self.contents))

    def expanded_from(self, source: TensorType | None) -> Operand:
        if self.type.dtype not in _INDEX_TYPES or self.type.rank is None or source is None or source.shape is None:
            return self
        sizes = (1,) * (self.type.rank - len(source.shape)) + source.shape
        return replace(self, repeats_along=tuple(axis for axis, size in enumerate(sizes) if size == 1))

    @property
    def constant(self) -> Array | None:
        if self.contents is None:
            return None
        return np.frombuffer(self.contents, self.type.dtype).reshape([size or 0 for size in self.type.shape or ()])


@dataclass(frozen=True)
class Call:
    operator: Operator
    serialized_attributes: tuple[bytes, ...]
    operands: tuple[Operand | None, ...]
    wanted: tuple[bool, ...]
    """Which outputs exist."""
    declared: tuple[TensorType | None, ...] = ()
    """Without a schema: the types that the model states for the outputs."""
    unused: tuple[int, ...] = ()
    """Only while it is planned: outputs that exist, but that nothing reads."""
    bounds: tuple[Bounds | None, ...] = ()
    """Only while it is planned: of each operand and then each result that holds integers."""

    @classmethod
    def of(
        cls,
        operator: Operator,
        attributes: Iterable[AttributeProto],
        operands: Iterable[Operand | None],
        wanted: Iterable[bool],
    ) -> Call:
        serialized = tuple(sorted(proto.SerializeToString() for proto in attributes))
        return cls(operator.standardized, serialized, tuple(operands), tuple(wanted))

    @classmethod
    def of_node(cls, node: Node, known: Mapping[Value, Array] | None = None) -> Call:
        """Values in `known` count as constants."""
        if node.regions:
            raise Refusal("it has subgraphs")
        operands = [None if x is None else _operand(node, index, x, known or {}) for index, x in enumerate(node.inputs)]
        if node.is_a(*LOOK_UPS) and (table := operands[0]) and _shares_its_table(node):
            operands[0] = replace(table, is_shared_table=True)
        call = cls.of(node.operator, node.attributes.values(), operands, [out is not None for out in node.outputs])
        if call.operator.schema:
            return call
        return replace(call, declared=tuple(None if y is None else node.program.tensor_type(y) for y in node.outputs))

    @classmethod
    def of_constant(cls, array: Array, opset: int) -> Call:
        value = helper.make_attribute("value", numpy_helper.from_array(array))
        return cls.of(operators.operator("Constant", "", opset), [value], [], [True])

    def __hash__(self) -> int:
        return self._hash

    @cached
    def _hash(self) -> int:
        return hash((self.operator.kind, self.operator.opset, self.serialized_attributes, self.operands, self.bounds))

    @cached
    def attributes(self) -> dict[str, AttributeProto]:
        return {proto.name: proto for proto in map(AttributeProto.FromString, self.serialized_attributes)}

    def node_proto(self) -> onnx.NodeProto:
        inputs = [f"input{index}" if operand else "" for index, operand in enumerate(self.operands)]
        outputs = [f"output{index}" if wanted else "" for index, wanted in enumerate(self.wanted)]
        proto = helper.make_node(self.operator.kind, inputs, outputs, domain=self.operator.domain)
        proto.attribute.extend(self.attributes.values())
        return proto

    def result_types(self) -> list[TensorType | None]:
        """The type of each output that exists. Refuses a call that is not valid ONNX."""
        inferred = result_types_or_problem(self)
        if isinstance(inferred, str):
            raise Refusal(inferred)
        return list(inferred)


def _shares_its_table(node: Node) -> bool:
    program = node.program

    def is_computed(value: Value) -> bool:
        return not ((producer := program.producer(value)) and producer.is_a("Constant"))

    if not all(map(is_computed, node.operands)):
        return False
    users = (program.node(use.owner) for use in node.operands[0].uses)
    return any(x is not node and x.is_a(*LOOK_UPS) and all(map(is_computed, x.operands)) for x in users)


def _operand(node: Node, index: int, value: Value, known: Mapping[Value, Array]) -> Operand:
    program = node.program
    tensor_type = program.tensor_type(value)
    if tensor_type is None and program.spelling(value) == types.UNKNOWN:
        tensor_type = _type_from_siblings(node, index)
    if tensor_type is None:
        name = f"'{program.names[value]}'" if value in program.names else str(index)
        if program.spelling(value) != types.UNKNOWN:
            raise Refusal(f"input {name} is a sequence, a map or an optional, and rules take only tensors")
        raise Untyped(f"input {name} is not known to be a tensor of some type", "declare it in the graph's value_info")
    producer = program.producer(value)
    if producer is not None and producer.is_a("Constant"):
        return Operand.of(tensor_type, producer.constant, is_constant=True)
    operand = Operand.of(tensor_type, known[value]) if known and value in known else _variable(tensor_type)
    if producer is not None and producer.operator.kind == "DequantizeLinear":
        sources = (program.producer(x) for x in producer.inputs if x is not None)
        return replace(operand, is_dequantized_constant=all(x and x.is_a("Constant") for x in sources))
    if producer is not None and producer.is_a("Expand"):
        return operand.expanded_from(program.tensor_type(producer.operands[0]))
    return operand


@lru_cache(maxsize=4096)
def _variable(tensor_type: TensorType) -> Operand:
    """A shared instance, so that equal calls compare quickly."""
    return Operand(tensor_type)


def _type_from_siblings(node: Node, index: int) -> TensorType | None:
    """After an unknown operator, the schema may still tie an input's element type to one that is declared."""
    schema = node.operator.schema
    if schema is None or (parameter := operators.parameter_at(schema.inputs, index)) is None:
        return None
    sides: Sequence[tuple[Sequence[onnx.defs.OpSchema.FormalParameter], list[Value]]]
    sides = (schema.inputs, node.operands), (schema.outputs, node.results)
    for parameters, values in sides:
        for sibling, value in zip(parameters, values, strict=False):
            if sibling.type_str == parameter.type_str and (known := node.program.tensor_type(value)):
                return TensorType(known.dtype)
    return None


_Types: TypeAlias = list[TensorType | None]

# onnx raises ValueError for a type that is left empty, as in a sequence of unknown elements.
INFERENCE_ERRORS = (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)


@lru_cache(maxsize=16384)
def result_types_or_problem(call: Call) -> _Types | str:
    """The problem is returned and not raised, so that it is cached too."""
    try:
        return _result_types(call)
    except Refusal as refusal:
        return str(refusal)


def _result_types(call: Call) -> _Types:
    _check_types(call, [None] * len(call.wanted))
    if known := _where_onnx_fails(call):
        return known
    proto = call.node_proto()
    if ceil_mode.is_miscounted(call.operator):
        ceil_mode.spell_as_padding(proto)
    results = _by_onnx(call, proto)
    _check_types(call, results)
    return results


def _check_types(call: Call, results: _Types) -> None:
    operator = call.operator
    if operator.schema is None:
        raise Refusal(f"opset {operator.opset} has no {operator}")
    inputs = [str(operand.type) if operand else None for operand in call.operands]
    outputs = [str(x or types.UNKNOWN) if wanted else None for x, wanted in zip(results, call.wanted, strict=True)]
    # The list of allowed types says nothing of use in the middle of a route.
    if problem := next(type_problems(operator.schema, inputs, outputs, lists_types=False), None):
        raise Refusal(f"{operator} in opset {operator.opset}: {problem}")


def _where_onnx_fails(call: Call) -> _Types | None:
    operator, first = call.operator, next(iter(call.operands), None)
    if first is None or operator.schema is None:
        return None
    dtype, shape = first.type.dtype, first.type.shape or ()
    if operator.schema.deprecated:  # onnx will not infer these
        return [first.type if operator.kind == "GroupNormalization" else TensorType(dtype)]
    if operator.kind in ("GreaterOrEqual", "LessOrEqual") and operator.opset < 16:  # onnx infers no shape for these
        return _result_types(replace(call, operator=operators.operator(operator.kind, "", 16)))
    if operator.kind == "STFT" and len(shape) == 2:  # PyTorch leaves out the axis of the parts
        real = replace(first, type=TensorType(dtype, (*shape, 1)))
        return _result_types(replace(call, operands=(real, *call.operands[1:])))
    if operator.kind == "ConvTranspose" and "output_shape" in call.attributes and set(shape[2:]) - {1}:
        # onnx drops the axes on which output_shape is smaller than the input
        point = replace(first, type=TensorType(dtype, (*shape[:2], *[1] * len(shape[2:]))))
        return _result_types(replace(call, operands=(point, *call.operands[1:])))
    if operator.kind == "MaxUnpool" and len(call.operands) > 2:  # onnx does not read output_shape
        told = call.operands[2].constant if call.operands[2] else None
        if told is not None and told.ndim == 1 and told.min(initial=0) >= 0:
            return [TensorType(dtype, tuple(told.tolist()))]
    return None


def may_be_misread(operator: Operator) -> bool:
    return str(operator) in ("ConvTranspose", "STFT") or ceil_mode.is_miscounted(operator)


def is_misread(call: Call) -> bool:
    """Whether onnx's inference, which runtimes apply as they load a model, contradicts the sizes that they compute."""
    if not may_be_misread(call.operator) or isinstance(results := result_types_or_problem(call), str):
        return False
    try:
        inferred = _by_onnx(call, call.node_proto())
    except Refusal:
        return True
    return any(ours and theirs and not ours.merged(theirs) for ours, theirs in zip(results, inferred, strict=False))


def _by_onnx(call: Call, proto: onnx.NodeProto) -> _Types:
    operator = call.operator
    assert operator.schema is not None
    named = {name: operand for name, operand in zip(proto.input, call.operands, strict=True) if operand}
    known = {name: array for name, x in named.items() if (array := x.constant) is not None}
    if operator.kind == "Pad" and "input3" in known:  # its axes may be int32, which onnx's inference cannot read
        known["input3"] = known["input3"].astype(types.INT64)
    try:
        inferred = shape_inference.infer_node_outputs(
            operator.schema,
            proto,
            {name: operand.type.to_proto() for name, operand in named.items()},
            {name: numpy_helper.from_array(array) for name, array in known.items()},
            opset_imports=[helper.make_opsetid(operator.domain, operator.opset)],
        )
    except INFERENCE_ERRORS as error:
        raise Refusal(f"{operator}: {first_line(error).split('Error] ')[-1]}") from None
    return [types.tensor_type_of(inferred[name]) if name and name in inferred else None for name in proto.output]
