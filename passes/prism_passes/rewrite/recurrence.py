"""Repetition in a rule: written out if the count is static and modest, and else a Loop with a trace of its own."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from prism_passes import limits
from prism_passes.dialect import operators
from prism_passes.dialect.types import BOOL, INT64, TensorType
from prism_passes.rewrite.call import Call, Operand
from prism_passes.rewrite.tensor import ACTIVE_TRACE, Size, Tensor, concat, constant, full, op, vector
from prism_passes.rewrite.trace import Trace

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
    outer.record_loop(call, (*inputs, *captured), [*last, *stacks], body)
    return last, stacks
