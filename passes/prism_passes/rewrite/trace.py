"""Running a rule on symbolic tensors records what it emits. The IR is not touched, so a refusal leaves no trace."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from onnx.defs import OpSchema

from prism_passes import limits
from prism_passes.dialect import operators, types
from prism_passes.dialect.types import BOOL, INT64, Array, TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite import folding
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.tensor import ACTIVE_TRACE, Size, Step, Tensor, concat, constant, full, op, vector
from prism_passes.rewrite.versions import Invocation

_ONLY_TYPES: dict[str | None, types.DType] = {"tensor(float)": types.FLOAT32, "tensor(int64)": types.INT64}


@dataclass(frozen=True, eq=False)
class LoopStep(Step):
    body: Trace
    """What it reads from outside comes last, among both its inputs and the step's."""


class Trace:
    """Operators are recorded in the trace's opset, or else in the newest, from which the planner has to route them."""

    def __init__(self, opset: int, operands: Sequence[Operand | None]) -> None:
        self.opset = opset
        self.inputs = [_tensor_of(x) if x else None for x in operands]
        self.outputs: list[Tensor | None] = []
        self._steps: dict[tuple[Call, tuple[Tensor | None, ...]], Step] = {}

    @classmethod
    def of_formula(
        cls, formula: Callable[..., Tensor | Sequence[Tensor]], operands: Sequence[Operand | None], opset: int
    ) -> Trace:
        with cls(opset, operands).active() as trace:
            returned = formula(*trace.inputs)
            trace.outputs = [returned] if isinstance(returned, Tensor) else list(returned)
        return trace

    @contextmanager
    def active(self) -> Iterator[Trace]:
        token = ACTIVE_TRACE.set(self)
        try:
            yield self
        finally:
            ACTIVE_TRACE.reset(token)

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
        call = Call.of_constant(array, self.opset)
        if (call, ()) not in self._steps:
            self._record(call, (), [Tensor(TensorType.of_array(array), array)])
        (tensor,) = self._steps[call, ()].outputs
        assert tensor is not None
        return tensor

    def emit(
        self,
        kind: str,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        wanted: Sequence[bool] = (True,),
        *,
        folds: bool = True,
    ) -> Sequence[Tensor | None]:
        """Record an operator, written as in the newest opset, or its value if that is known and small."""
        invocation = Invocation.of(kind, arguments, keywords, wanted)
        try:
            call, inputs = self.spell(invocation, self.opset)
        except Refusal:
            call, inputs = self.spell(invocation, operators.NEWEST_OPSET)
        if folds and (folded := self._folded(call, inputs)) is not None:
            return [self.constant(folded)]
        return self.record(call, inputs)

    def record(self, call: Call, inputs: tuple[Tensor | None, ...]) -> Sequence[Tensor | None]:
        if (call, inputs) not in self._steps:
            results = call.result_types()
            if [result is not None for result in results] != list(call.wanted):
                raise Refusal(f"the result of {call.operator} is not a tensor of a known type")
            self._record(call, inputs, [Tensor(result) if result else None for result in results])
        return self._steps[call, inputs].outputs

    def add(self, step: Step) -> None:
        """One whose results are told, not inferred. Equal inputs say too little to share it."""
        self._steps[step.call, tuple(step.outputs)] = step
        for output in step.outputs:
            if output is not None:
                output.step = step

    def _record(self, call: Call, inputs: tuple[Tensor | None, ...], outputs: Sequence[Tensor | None]) -> None:
        if len(self._steps) >= limits.MOST_OPERATORS_OF_A_RULE:
            raise Refusal(f"its rule passes the limit of {limits.MOST_OPERATORS_OF_A_RULE:,} operators")
        step = self._steps[call, inputs] = Step(call, inputs, outputs)
        for output in outputs:
            if output is not None:
                output.step = step

    def spell(self, invocation: Invocation, opset: int) -> tuple[Call, tuple[Tensor | None, ...]]:
        """Python values become constants or attributes. Refuses what the opset cannot say."""
        operator = operators.operator(invocation.kind, "", opset)
        given, protos = invocation.in_opset(operator)
        assert operator.schema is not None
        inputs = tuple(self._tensor(operator.schema, given, index) for index in range(len(given)))
        operands = (None if x is None else _operand_of(x) for x in inputs)
        call = Call.of(operator, protos, operands, invocation.wanted)
        call.result_types()
        return call, inputs

    def _folded(self, call: Call, inputs: Sequence[Tensor | None]) -> Array | None:
        # A fusion finds the constant that a rule was given only behind the Cast that widens it.
        if call.operator.kind == "Cast" and (x := inputs[0]) is not None and x.step is None and x.dtype in types.HALVES:
            return None
        arrays = [None if x is None else x.constant for x in inputs]
        return folding.evaluate(call, arrays, limits.LARGEST_FOLDED_IN_A_RULE)

    def _tensor(self, schema: OpSchema, given: Sequence[Any], index: int) -> Tensor | None:
        """A Python value takes the type of the inputs that it must agree with."""
        value = given[index]
        if value is None or isinstance(value, Tensor):
            return value
        parameters = [operators.parameter_at(schema.inputs, position) for position in range(len(given))]
        groups = [parameter.type_str if parameter else None for parameter in parameters]
        siblings = [x for x, group in zip(given, groups, strict=True) if group == groups[index] and hasattr(x, "dtype")]
        siblings.sort(key=lambda sibling: not isinstance(sibling, Tensor))
        written = np.array(value)
        dtype = siblings[0].dtype if siblings else _ONLY_TYPES.get(groups[index], written.dtype)
        with np.errstate(all="ignore"):
            array = written.astype(dtype)
        if dtype.kind in "biu" and not np.array_equal(array, written):
            raise Refusal(f"{value} is not a value of {dtype}")
        return self.constant(array)


def _tensor_of(operand: Operand) -> Tensor:
    tensor = Tensor(operand.type, operand.constant, is_constant=operand.is_constant)
    tensor.repeats_along = operand.repeats_along
    return tensor


def _operand_of(x: Tensor) -> Operand:
    operand = Operand.of(x.type, x.constant, is_constant=x.is_constant)
    if x.step is not None and x.step.call.operator.kind == "Expand" and (source := x.step.inputs[0]) is not None:
        return operand.expanded_from(source.type)
    return replace(operand, repeats_along=x.repeats_along) if x.repeats_along else operand


Turn: TypeAlias = Callable[[Size, Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
"""From the index of a turn and the state, to the next state and what the turn yields."""


def recur(
    count: Size, state: Sequence[Tensor], turn: Turn, shapes: Sequence[Sequence[Size]]
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The last state, and what the turns yielded, stacked along a new first axis.

    The state keeps its shapes. What is yielded has these `shapes`, and the element type of the state.
    """
    if isinstance(count, Tensor) or count > limits.MOST_UNROLLED_TURNS:
        last, stacks = _looped(count if isinstance(count, Tensor) else constant(count), state, turn)
        # After no turn at all, a runtime cannot know the dynamic sizes of what would have been yielded.
        stacked = [[count, *shape] for shape in shapes]
        return last, [op.Reshape(x, vector(sizes)).sized(sizes) for x, sizes in zip(stacks, stacked, strict=True)]
    if count == 0:
        return state, [full([0, *shape], 0, state[0].dtype) for shape in shapes]
    rows = []
    for index in range(count):
        state, yielded = turn(index, state)
        rows.append([x.unsqueeze(0) for x in yielded])
    return state, [concat(column, 0) for column in zip(*rows, strict=True)]


def _looped(count: Tensor, state: Sequence[Tensor], turn: Turn) -> tuple[list[Tensor], list[Tensor]]:
    outer = ACTIVE_TRACE.get()
    index, goes_on, before = (
        Tensor(TensorType(INT64, ())),
        Tensor(TensorType(BOOL, ())),
        [Tensor(x.type) for x in state],
    )
    with Trace(outer.opset, ()).active() as body:
        after, yielded = turn(index, before)
    body.outputs = [goes_on, *after, *yielded]
    own = {index, goes_on, *before, *(output for step in body.live_steps() for output in step.outputs)}
    used = [*(x for step in body.live_steps() for x in step.inputs), *body.outputs]
    captured = [x for x in dict.fromkeys(used) if x is not None and x not in own]
    body.inputs = [index, goes_on, *before, *captured]

    inputs = [count, constant(True), *state]
    last = [Tensor(x.type) for x in state]
    stacks = [Tensor(TensorType(x.dtype, (None,) * (x.rank + 1))) for x in yielded]
    operands = [Operand.of(x.type, x.constant) for x in inputs]
    call = Call.of(operators.operator("Loop", "", outer.opset), [], operands, [True] * len([*last, *stacks]))
    outer.add(LoopStep(call, (*inputs, *captured), [*last, *stacks], body))
    return last, stacks
