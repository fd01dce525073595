"""A call: one use of an operator, reduced to what a rule may depend on, so that equal calls are planned once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from prism_passes.dialect import operators, types
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.caching import cached
from prism_passes.dialect.node import Node
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.types import Array, TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite.inference import result_types_or_problem

UNTYPED = "is not known to be a tensor of some type; declare it in the graph's value_info"
_LARGEST_VISIBLE_CONSTANT = 64
_INDEX_TYPES = (types.INT32, types.INT64)


@dataclass(frozen=True)
class Operand:
    type: TensorType
    contents: bytes | None = None
    is_constant: bool = False
    """Also true of a constant that is too large for its contents to be part of the call."""
    repeats_along: tuple[int, ...] = ()
    """For indices that an Expand made: the axes along which they do not change."""

    @classmethod
    def of(cls, tensor_type: TensorType, constant: Array | None, *, is_constant: bool = False) -> "Operand":
        if constant is None or constant.size > _LARGEST_VISIBLE_CONSTANT or constant.dtype == object:
            return cls(tensor_type, None, is_constant or constant is not None)
        return cls(TensorType.of_array(constant), constant.tobytes(), True)

    def __hash__(self) -> int:
        return hash((str(self.type), self.contents))

    def expanded_from(self, source: TensorType | None) -> "Operand":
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

    @classmethod
    def of(
        cls,
        operator: Operator,
        attributes: Iterable[AttributeProto],
        operands: Iterable[Operand | None],
        wanted: Iterable[bool],
    ) -> "Call":
        serialized = tuple(sorted(proto.SerializeToString() for proto in attributes))
        return cls(operator.standardized, serialized, tuple(operands), tuple(wanted))

    @classmethod
    def of_node(cls, node: Node, known: Mapping[Value, Array] | None = None) -> "Call":
        """Values in `known` count as constants."""
        if node.regions:
            raise Refusal("it has subgraphs")
        operands = [None if x is None else _operand(node, index, x, known or {}) for index, x in enumerate(node.inputs)]
        call = cls.of(node.operator, node.attributes.values(), operands, [out is not None for out in node.outputs])
        if call.operator.schema:
            return call
        return replace(call, declared=tuple(None if y is None else node.program.tensor_type(y) for y in node.outputs))

    @classmethod
    def of_constant(cls, array: Array, opset: int) -> "Call":
        value = helper.make_attribute("value", numpy_helper.from_array(array))
        return cls.of(operators.operator("Constant", "", opset), [value], [], [True])

    def __hash__(self) -> int:
        return self._hash

    @cached
    def _hash(self) -> int:
        return hash((self.operator.kind, self.operator.opset, self.serialized_attributes, self.operands))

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


def _operand(node: Node, index: int, value: Value, known: Mapping[Value, Array]) -> Operand:
    program = node.program
    tensor_type = program.tensor_type(value)
    if tensor_type is None and program.spelling(value) == types.UNKNOWN:
        tensor_type = _type_from_siblings(node, index)
    if tensor_type is None:
        name = f"'{program.names[value]}'" if value in program.names else str(index)
        if program.spelling(value) != types.UNKNOWN:
            raise Refusal(f"input {name} is a sequence, a map or an optional, and rules take only tensors")
        raise Refusal(f"input {name} {UNTYPED}")
    producer = program.producer(value)
    if producer is not None and producer.is_a("Constant"):
        return Operand.of(tensor_type, producer.constant, is_constant=True)
    operand = Operand.of(tensor_type, known[value]) if known and value in known else _variable(tensor_type)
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
