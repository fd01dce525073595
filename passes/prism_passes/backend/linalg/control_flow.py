"""If, Loop and Scan."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from prism_passes.analysis import Dim
from prism_passes.analysis.shaped import checked_axis
from prism_passes.backend.emit import regions, views
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, lowers
from prism_passes.dialect.types import BOOL, INT64
from prism_passes.errors import Misfit

_Subgraph: TypeAlias = Callable[..., Sequence[TensorValue]]
_Turned: TypeAlias = tuple[Dim, Sequence[TensorValue], Sequence[TensorValue]]


@lowers("If")
def if_(
    f: FunctionBuilder, condition: TensorValue, *, then_branch: _Subgraph, else_branch: _Subgraph
) -> Sequence[TensorValue]:
    return regions.branch(f, f.integer(condition, "its condition"), then_branch, else_branch)


@lowers("Loop")
def loop(
    f: FunctionBuilder,
    count: TensorValue | None = None,
    condition: TensorValue | None = None,
    *state: TensorValue,
    body: _Subgraph,
) -> list[TensorValue]:
    """As in onnxruntime, the body's condition ends the loop even if the loop was given none."""

    def turn(index: Dim, before: Sequence[TensorValue]) -> _Turned:
        still_true = f.known(np.ones([1] * (condition.rank if condition else 0), BOOL))
        goes_on, *results = body(f.known(np.array(index, object), INT64), still_true, *before)
        return f.integer(goes_on, "its body's condition"), results[: len(state)], results[len(state) :]

    limit = None if count is None else f.integer(count, "its trip count")
    starts = 1 if condition is None else f.integer(condition, "its condition")
    last, stacks = regions.repeat(f, limit, starts, state, turn)
    return [*last, *stacks]


@lowers("Scan")
def scan(
    f: FunctionBuilder,
    *inputs: TensorValue,
    body: _Subgraph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None,
    scan_input_directions: list[int] | None,
    scan_output_axes: list[int] | None,
    scan_output_directions: list[int] | None,
) -> list[TensorValue]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise Misfit(f"num_scan_inputs is {num_scan_inputs}, and it has {len(inputs)} inputs")
    state = inputs[:-num_scan_inputs]
    sequences = [
        _directed(f, views.transpose(f, x, [axis, *range(axis), *range(axis + 1, x.rank)]), is_reversed)
        for x, axis, is_reversed in _laid_out(inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions)
    ]
    length = sequences[0].shape[0]
    for x in sequences:
        length = f.require_equal(length, x.shape[0], "its scanned inputs differ in length")

    def turn(index: Dim, before: Sequence[TensorValue]) -> _Turned:
        results = body(*before, *(views.entry(f, x, 0, index) for x in sequences))
        return 1, results[: len(state)], results[len(state) :]

    last, stacks = regions.repeat(f, length, 1, state, turn)
    return last + [
        views.transpose(f, _directed(f, x, is_reversed), [*range(1, axis + 1), 0, *range(axis + 1, x.rank)])
        for x, axis, is_reversed in _laid_out(stacks, scan_output_axes, scan_output_directions)
    ]


def _laid_out(
    tensors: Sequence[TensorValue], axes: list[int] | None, directions: list[int] | None
) -> list[tuple[TensorValue, int, int]]:
    axes, directions = axes or [0] * len(tensors), directions or [0] * len(tensors)
    if not len(tensors) == len(axes) == len(directions):
        raise Misfit("it needs one axis and one direction for each scanned tensor")
    return [(x, checked_axis(axis, x.rank), way) for x, axis, way in zip(tensors, axes, directions, strict=True)]


def _directed(f: FunctionBuilder, x: TensorValue, is_reversed: int) -> TensorValue:
    return views.flipped(f, x, 0) if is_reversed else x
