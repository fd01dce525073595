"""Running a rule on symbolic tensors records what it emits. The IR is not touched, so a refusal leaves no trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from onnx import AttributeProto
from onnx.defs import OpSchema

from prism_passes.dialect import attributes, operators, types
from prism_passes.dialect.operators import Operator
from prism_passes.dialect.program import without_trailing_none
from prism_passes.dialect.types import Array, DType, TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite.call import Call, Operand

Axes: TypeAlias = "int | Sequence[int] | None"
Like: TypeAlias = "Tensor | float"


@dataclass(frozen=True, eq=False)
class Step:
    call: Call
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor | None]


class Trace:
    def __init__(self, opset: int, operands: Sequence[Operand | None]) -> None:
        self.opset = opset
        self.inputs = [Tensor(self, operand.type, operand.constant) if operand else None for operand in operands]
        self.outputs: list[Tensor | None] = []
        self._steps: dict[tuple[Call, tuple[Tensor | None, ...]], Step] = {}

    def finish(
        self, results: Sequence[Tensor | None], result_types: Sequence[TensorType | None], wanted: Sequence[bool]
    ) -> None:
        """Take the wanted results as the outputs, cast to the types that the operator returns."""
        for index, is_wanted in enumerate(wanted):
            result = results[index] if is_wanted and index < len(results) else None
            if is_wanted and result is None:
                raise Refusal(f"its output {index} is not computed")
            expected = result_types[index]
            self.outputs.append(result if result is None or expected is None else result.cast(expected.dtype))

    def live_steps(self) -> list[Step]:
        needed, steps = set(self.outputs), []
        for step in reversed(self._steps.values()):
            if any(output in needed for output in step.outputs if output is not None):
                needed.update(step.inputs)
                steps.append(step)
        return steps[::-1]

    def constant(self, array: Array) -> Tensor:
        (tensor,) = self.emit("Constant", [], {"value": array})
        assert tensor is not None
        tensor.constant = array
        return tensor

    def emit(
        self, kind: str, arguments: Sequence[Any], keywords: Mapping[str, Any], wanted: Sequence[bool] = (True,)
    ) -> Sequence[Tensor | None]:
        """Record an operator, written as in the newest opset. Python values become constants or attributes."""
        operator = operators.operator(kind, "", self.opset)
        if operator.schema is None:
            raise Refusal(f"opset {self.opset} has no {kind}")
        given, protos = _sort_arguments(operator, arguments, keywords)
        inputs = tuple(self._tensor(operator.schema, given, index) for index in range(len(given)))
        operands = (None if tensor is None else Operand.of(tensor.type, tensor.constant) for tensor in inputs)
        call = Call.of(operator, protos, operands, wanted)
        if (call, inputs) not in self._steps:
            results = call.result_types()
            if [result is not None for result in results] != list(wanted):
                raise Refusal(f"the result of {kind} is not a tensor of a known type")
            outputs = [Tensor(self, result) if result else None for result in results]
            step = self._steps[call, inputs] = Step(call, inputs, outputs)
            for output in outputs:
                if output is not None:
                    output.step = step
        return self._steps[call, inputs].outputs

    def _tensor(self, schema: OpSchema, given: Sequence[Any], index: int) -> Tensor | None:
        value = given[index]
        if value is None or isinstance(value, Tensor):
            return value
        parameters = [operators.parameter_at(schema.inputs, position) for position in range(len(given))]
        groups = [parameter.type_str if parameter else None for parameter in parameters]
        siblings = [x for x, group in zip(given, groups, strict=True) if group == groups[index] and hasattr(x, "dtype")]
        return self.constant(np.array(value, siblings[0].dtype if siblings else None))


def _sort_arguments(
    operator: Operator, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[list[Any], list[AttributeProto]]:
    """Place each argument where this opset wants it: among the inputs, or among the attributes."""
    assert operator.schema is not None
    newest = operators.history(operator.kind)[-1]
    names = [parameter.name for parameter in operator.schema.inputs]
    count = len(arguments) if operators.is_variadic(operator.schema.inputs) else len(names)
    inputs = [*arguments[:count], *[None] * (count - len(arguments))]
    named = {newest.inputs[index].name: arguments[index] for index in range(count, len(arguments))} | dict(keywords)
    protos = []
    for name, value in named.items():
        if value is None:
            continue
        if name in names:
            inputs[names.index(name)] = attributes.python_value(value) if isinstance(value, AttributeProto) else value
            continue
        schema = operator.attribute_schemas.get(name) or newest.attributes.get(name)
        if schema is None:
            raise Refusal(f"{operator} has no '{name}' in opset {operator.opset}")
        if isinstance(value, Tensor):
            value = value.known(f"{operator}'s {name} in opset {operator.opset}")
        proto = (
            value
            if isinstance(value, AttributeProto)
            else attributes.from_python(name, value, operators.kind_of(schema))
        )
        if name in operator.attribute_schemas:
            protos.append(proto)
        elif not operator.is_later_default(proto):
            raise Refusal(f"{operator} has no '{name}' in opset {operator.opset}")
    return without_trailing_none(inputs), protos


def widened(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.cast(types.widened(tensor.dtype)) for tensor in tensors]


class _Operators:
    """`op.Gather(data, indices, axis=0)` records an operator with one output."""

    def __getattr__(self, kind: str) -> Callable[..., Tensor]:
        def emit(*arguments: Any, **keywords: Any) -> Tensor:
            trace = next(argument.trace for argument in arguments if isinstance(argument, Tensor))
            (output,) = trace.emit(kind, arguments, keywords)
            assert output is not None
            return output

        return emit


op = _Operators()


def _binary(kind: str, *, swapped: bool = False) -> Callable[[Tensor, Like], Tensor]:
    return lambda this, other: getattr(op, kind)(*((other, this) if swapped else (this, other)))


class Tensor:
    """A value inside a rule. A rule may branch on its type, but not on what is known only at run time."""

    def __init__(self, trace: Trace, tensor_type: TensorType, constant: Array | None = None) -> None:
        self.trace = trace
        self.type = tensor_type
        self.constant = constant
        self.step: Step | None = None

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        if self.type.rank is None:
            raise Refusal("the rank of its input is unknown; declare a shape in the graph's inputs or value_info")
        return self.type.rank

    def known(self, what: str) -> Any:
        if self.constant is None:
            raise Refusal(f"{what} must be a constant")
        return self.constant.tolist()

    def size(self, axis: int) -> Tensor:
        """The length of an axis, as an int64 scalar: a constant if it is static."""
        static = self.type.size(axis)
        return op.Gather(op.Shape(self), axis) if static is None else self.trace.constant(np.array(static, np.int64))

    def cast(self, dtype: DType) -> Tensor:
        return self if dtype == self.dtype else op.Cast(self, to=types.code_of(dtype))

    def sum(self, axes: Axes = None, *, keepdims: bool = True) -> Tensor:
        return self._reduce("ReduceSum", axes, keepdims)

    def mean(self, axes: Axes = None, *, keepdims: bool = True) -> Tensor:
        return self._reduce("ReduceMean", axes, keepdims)

    def max(self, axes: Axes = None, *, keepdims: bool = True) -> Tensor:
        return self._reduce("ReduceMax", axes, keepdims)

    def _reduce(self, kind: str, axes: Axes, keepdims: bool) -> Tensor:
        result: Tensor = getattr(op, kind)(self, axes=[axes] if isinstance(axes, int) else axes, keepdims=int(keepdims))
        return result

    def log_softmax(self, axis: int) -> Tensor:
        if self.trace.opset >= 13 or axis in (-1, self.rank - 1):
            return op.LogSoftmax(self, axis=axis)
        # Before opset 13, LogSoftmax also spans every later axis.
        swap = list(range(self.rank))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        return op.Transpose(op.LogSoftmax(op.Transpose(self, perm=swap), axis=self.rank - 1), perm=swap)

    def __neg__(self) -> Tensor:
        return op.Neg(self)

    def __invert__(self) -> Tensor:
        return op.Not(self)

    def __bool__(self) -> bool:
        raise Refusal("the rule branches on a value that is known only at run time")

    __add__, __radd__ = _binary("Add"), _binary("Add", swapped=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swapped=True)
    __lt__, __gt__, __and__, __or__ = _binary("Less"), _binary("Greater"), _binary("And"), _binary("Or")
