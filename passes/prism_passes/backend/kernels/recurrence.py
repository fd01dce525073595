"""A whole RNN, GRU or LSTM in one dispatch. The inputs' share of every gate is one product ahead of it.

A workgroup takes one direction and a tile of samples through all steps. The state stays in the results.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prism_passes.analysis import Constraints, Dim, Shaped, dims
from prism_passes.backend.codegen import functions
from prism_passes.backend.codegen.expressions import F32, INDEX, Expr
from prism_passes.backend.codegen.workgroup import Buffer, Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels.products import in_panels
from prism_passes.backend.kernels.tile import TILE_ROWS, Tile, add_products, tile_columns, tile_rows
from prism_passes.backend.selection import Kernel, Packing, selects, sizes_of
from prism_passes.dialect.types import FLOAT32, Array
from prism_passes.rewrite import Tensor, full, require
from prism_passes.rules.idioms import consecutive_parts, plus

_ACTIVATIONS = {"rnn": ["tanh"], "gru": ["sigmoid", "tanh"], "lstm": ["sigmoid", "tanh", "tanh"]}
_GATES = {"rnn": 1, "gru": 3, "gru_linear": 3, "lstm": 4}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
_MOST_WEIGHTS = 2**22
"""Of a direction. Beyond that it pays to spread each step over the cores."""


@selects("RNN", cost=0.5)
def simple(device: Device, *inputs: Tensor | None, **attributes: Any) -> list[Tensor]:
    return _recurrence(device, "rnn", *inputs, **attributes)


@selects("GRU", cost=0.5)
def gated(device: Device, *inputs: Tensor | None, linear_before_reset: int, **attributes: Any) -> list[Tensor]:
    return _recurrence(device, "gru_linear" if linear_before_reset else "gru", *inputs, **attributes)


@selects("LSTM", cost=0.5)
def with_memory(device: Device, *inputs: Tensor | None, input_forget: int, **attributes: Any) -> list[Tensor]:
    require(inputs[-1] is None and not input_forget, "its kernel has no peepholes, and no coupled gates")
    return _recurrence(device, "lstm", *inputs[:-1], **attributes)


def _recurrence(
    device: Device,
    cell: str,
    *inputs: Any,
    activations: list[str] | None,
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    layout: int,
    **_: Any,
) -> list[Tensor]:
    x, weights, recurrence, biases, lengths, *initial = inputs
    count, usual = _DIRECTIONS.get(direction), _ACTIVATIONS[cell.removesuffix("_linear")]
    require(device.cpu and x.dtype == FLOAT32 and count, "its kernel is for float32")
    assert count is not None
    is_usual = [name.lower() for name in activations or usual * count][: len(usual) * count] == usual * count
    require(is_usual and clip is None, "its kernel has only the usual activations")
    require(recurrence.is_constant and weights.type.is_static, "its kernel needs constant weights")
    size, rows = recurrence.shape[2], recurrence.shape[1]
    is_sized = sizes_of(recurrence)[:2] == sizes_of(weights)[:2] == (count, _GATES[cell] * size)
    require(is_sized and hidden_size in (None, size), "its weights do not fit its gates")
    require(0 < size * rows <= _MOST_WEIGHTS, "its weights are too large for its kernel")
    x = x.swap(0, 1) if layout else x
    bias, late_bias = (
        consecutive_parts(biases, [rows] * 2) if biases is not None else (None, full([count, rows], 0, FLOAT32))
    )
    projected = plus(
        x @ weights.reshape([count * rows, weights.shape[2]]).swap(0, 1),
        None if bias is None else bias.reshape([count * rows]),
    )
    states = [
        full([count, x.shape[1], size], 0, FLOAT32) if each is None else each.swap(0, 1) if layout else each
        for each in initial
    ]
    panels = GatePanels(tile_columns(device.cpu, FLOAT32), _GATES[cell])(recurrence)
    y, *last = Recurrence(cell, direction, size).outputs(projected, panels, late_bias, *states, lengths)
    return [y.transpose([2, 0, 1, 3]), *(each.swap(0, 1) for each in last)] if layout else [y, *last]


@dataclass(frozen=True)
class GatePanels(Packing, name="gate_panels"):
    """[directions, panels, size, columns], where each gate has panels of its own."""

    columns: int
    gates: int

    def infer(self, c: Constraints, weights: Shaped) -> Shaped:
        count, _, size = weights.shape
        return weights.with_shape([count, self.gates * -(-size // self.columns), size, self.columns])

    def pack(self, weights: Array) -> Array:
        gates = weights.reshape(-1, weights.shape[2], weights.shape[2])
        panels = np.stack([in_panels(gate.T, self.columns) for gate in gates])
        return panels.reshape(len(weights), -1, len(gates[0]), self.columns)


@dataclass(frozen=True)
class Recurrence(Kernel, name="recurrence"):
    """Of the projected inputs, the panels, the state's bias, the first state, and perhaps the samples' lengths."""

    cell: str
    direction: str
    size: int

    @property
    def _state_count(self) -> int:
        return 1 + (self.cell == "lstm")

    def infer(self, c: Constraints, projected: Shaped, panels: Shaped, bias: Shaped, *others: Shaped) -> list[Shaped]:
        require(self.cell in _GATES and self.direction in _DIRECTIONS, "it has no such cell or direction")
        (steps, batch, _), count = projected.shape, _DIRECTIONS[self.direction]
        state = projected.with_shape([count, batch, self.size])
        c.require_shape(bias.shape, [count, _GATES[self.cell] * self.size], "its biases do not fit its weights")
        for first in others[: self._state_count]:
            c.require_shape(first.shape, state.shape, "its first state does not fit its input and its weights")
        for lengths in others[self._state_count :]:
            c.require_shape(lengths.shape, [batch], "it needs a length for each sample")
        return [projected.with_shape([steps, *state.shape]), *[state] * self._state_count]

    def work(self, result: Shaped, projected: Shaped, *_: Shaped) -> Dim:
        return projected.count * self.size

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> list[TensorValue]:
        (steps, count, batch, _), (_, panels, _, columns) = result.shape, inputs[1].shape
        groups, lanes = count * dims.steps_within(batch, TILE_ROWS), f.device.cpu.lanes(FLOAT32)
        # For each sample, the state's products and one more gate.
        gates = _GATES[self.cell]
        results = (
            *self.infer(f, *inputs),
            result.with_shape([groups, TILE_ROWS, panels // gates * (gates + 1) * columns]),
        )
        return dispatch(f, self, groups, [steps, batch], inputs, results, columns, lanes)[:-1]

    def write(self, workgroup: Workgroup, columns: int, lanes: int) -> None:
        _Samples(self, workgroup, columns, lanes).write()


class _Samples:
    def __init__(self, kernel: Recurrence, workgroup: Workgroup, columns: int, lanes: int) -> None:
        self.kernel, self.code, self.columns, self.lanes = kernel, workgroup.code, columns, lanes
        self.size, self.gates, self.count = kernel.size, _GATES[kernel.cell], _DIRECTIONS[kernel.direction]
        (self.steps, self.batch), (self.y, *self.states, self.scratch) = workgroup.sizes, workgroup.results
        self.projected, self.panels, self.bias, *others = workgroup.inputs
        self.first_states, self.lengths = others[: len(self.states)], others[len(self.states) :]
        block, self.direction = workgroup.number.unraveled([0, self.count])
        self.first, self.padded = block * TILE_ROWS, math.ceil(self.size / columns) * columns
        self.rows = (self.batch - self.first).minimum(TILE_ROWS)
        self.tile, self._scratch_start = Tile(workgroup, F32, columns), workgroup.number * TILE_ROWS

    def write(self) -> None:
        def start(row: Expr, unit: Expr) -> None:
            for first, state in zip(self.first_states, self.states, strict=True):
                self._store(state, self._load(first, self._in_state(row), unit), self._in_state(row), unit)

        def clear_if_empty(row: Expr, unit: Expr) -> None:
            """As in onnxruntime; the standard is silent on empty sequences."""
            for state in self.states:
                kept = (self._length(row) > 0).select(self._load(state, self._in_state(row), unit), 0)
                self._store(state, kept, self._in_state(row), unit)

        self._each_unit(start)
        self.code.each((0, self.steps, 1), self._step)
        if self.lengths:
            self._each_unit(clear_if_empty)

    def _step(self, turn: Expr) -> None:
        is_reversed = self.direction.equals(int(self.kernel.direction != "reverse"))
        time, size = is_reversed.select(self.steps - 1 - turn, turn), self.size

        def shares(row: Expr, unit: Expr, gate: int) -> tuple[Expr, Expr]:
            """Of the input, and of the state."""
            own = (self.direction * self.gates + gate) * size
            start = (time * self.batch + self.first + row) * (self.count * self.gates * size) + own
            of_state = self.scratch.load(self._in_scratch(row, gate) + unit, self.lanes)
            return self._load(self.projected, start, unit), of_state + self._load(self.bias, own, unit)

        def reset(row: Expr, unit: Expr) -> None:
            seen = functions.sigmoid(_sum(shares(row, unit, 1))) * self._load(self.states[0], self._in_state(row), unit)
            self.scratch.store(seen, self._in_scratch(row, self.gates) + unit)

        def update(row: Expr, unit: Expr) -> None:
            old = [self._load(state, self._in_state(row), unit) for state in self.states]
            new = _next_state(self.kernel.cell, [shares(row, unit, gate) for gate in range(self.gates)], old)
            is_running = time < self._length(row)
            for state, value, kept in zip(self.states, new, old, strict=True):
                self._store(state, is_running.select(value, kept), self._in_state(row), unit)
            start = time * self.batch * (self.count * size) + self._in_state(row)
            self._store(self.y, is_running.select(new[0], 0), start, unit)

        late = int(self.kernel.cell == "gru")  # its candidate sees the state only through the reset gate
        self._multiply(turn, range(self.gates - late), self.states[0], self._in_state)
        if late:
            self._each_unit(reset)
            self._multiply(
                turn, range(self.gates - late, self.gates), self.scratch, lambda row: self._in_scratch(row, self.gates)
            )
        self._each_unit(update)

    def _multiply(self, turn: Expr, gates: range, source: Buffer, start_of: Callable[[Expr], Expr]) -> None:
        first, end, columns = gates.start * self.padded, gates.stop * self.padded, self.columns

        def write_panel(column: Expr) -> None:
            # Every other step goes backwards, and so starts on the weights that are still in the cache.
            column = (turn & 1).equals(0).select(column, (first + end - columns) - column)
            panel = (self.direction * (self.gates * self.padded) + column) * self.size

            def sums(zeros: list[Expr]) -> list[Expr]:
                starts = list(map(start_of, tile_rows(turn.like(0), self.rows, len(zeros))))
                return add_products(
                    zeros,
                    turn.like(self.size),
                    lambda row, step: source.load(starts[row] + step),
                    lambda step: self.panels.load(panel + step * columns, columns),
                )

            self.tile.fill(self.rows, sums)
            self.code.each(
                (0, self.rows, 1), lambda row: self.scratch.store(self.tile.row(row), self._in_scratch(row, 0) + column)
            )

        self.code.each((first, end, columns), write_panel)

    def _length(self, row: Expr) -> Expr:
        return self.lengths[0].load(self.first + row).to(INDEX) if self.lengths else self.steps

    def _each_unit(self, body: Callable[[Expr, Expr], None]) -> None:
        self.code.each(
            (0, self.rows, 1), lambda row: self.code.each((0, self.size, self.lanes), lambda unit: body(row, unit))
        )

    def _in_state(self, row: Expr) -> Expr:
        return (self.direction * self.batch + self.first + row) * self.size

    def _in_scratch(self, row: Expr, gate: int) -> Expr:
        return ((self._scratch_start + row) * (self.gates + 1) + gate) * self.padded

    def _units_from(self, unit: Expr) -> Expr:
        return self.size - unit if self.size % self.lanes else unit.like(self.lanes)

    def _load(self, buffer: Buffer, start: Expr, unit: Expr) -> Expr:
        return buffer.load_first(start + unit, self._units_from(unit), self.lanes)

    def _store(self, buffer: Buffer, values: Expr, start: Expr, unit: Expr) -> None:
        buffer.store_first(values, start + unit, self._units_from(unit))


def _sum(shares: tuple[Expr, Expr]) -> Expr:
    return shares[0] + shares[1]


def _next_state(cell: str, gates: Sequence[tuple[Expr, Expr]], state: Sequence[Expr]) -> list[Expr]:
    *opened, candidate = gates
    opens = [functions.sigmoid(_sum(gate)) for gate in opened]
    if cell == "lstm":
        enters, shows, stays = opens
        memory = stays * state[1] + enters * functions.tanh(_sum(candidate))
        return [shows * functions.tanh(memory), memory]
    proposed = functions.tanh(candidate[0] + opens[1] * candidate[1] if cell == "gru_linear" else _sum(candidate))
    return [(1 - opens[0]) * proposed + opens[0] * state[0] if opens else proposed]
