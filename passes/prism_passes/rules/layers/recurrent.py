"""RNN, GRU and LSTM. The inputs' share of every gate is one product ahead of the recurrence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from prism_passes.dialect.types import INT64
from prism_passes.rewrite import Size, Tensor, concat, decomposition, full, op, outputs_of, require
from prism_passes.rewrite.trace import recur
from prism_passes.rules.idioms import consecutive_parts, flipped, plus

_Activation: TypeAlias = Callable[[Tensor], Tensor]
_Cell: TypeAlias = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]
"""From one step's projected input and the state, to the next state, of which the first is the output."""

_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_INPUT_GATE, _OUTPUT_GATE, _FORGET_GATE = range(3)
_PARAMETER_DEFAULTS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    "Affine": (1, 0),
    "Elu": (1,),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "ScaledTanh": (1, 1),
    "ThresholdedRelu": (1,),
}


def _activation(kind: str, parameters: dict[str, float]) -> _Activation:
    if kind == "Affine":
        return lambda x: parameters["alpha"] * x + parameters["beta"]
    if kind == "ScaledTanh":
        return lambda x: parameters["alpha"] * op.Tanh(parameters["beta"] * x)
    return lambda x: outputs_of(kind, 1, x, **parameters)[0]


@dataclass(frozen=True)
class _Layer:
    """The attributes that all three operators have."""

    activations: list[str] | None
    activation_alpha: list[float] | None
    activation_beta: list[float] | None
    clip: float | None
    direction: str
    hidden_size: int | None
    layout: int

    def state_size(self, recurrence: Tensor) -> Size:
        return self.hidden_size or recurrence.shape[2]

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else op.Clip(x, -self.clip, self.clip)

    def functions(self, direction: int, usual: list[str]) -> list[_Activation]:
        """A direction's activations. Each takes the next alpha and the next beta only if it has a use for them."""
        kinds = {kind.lower(): kind for kind in _PARAMETER_DEFAULTS}
        unused = {"alpha": iter(self.activation_alpha or ()), "beta": iter(self.activation_beta or ())}
        functions = []
        for name in self.activations or usual * 2:
            require(name.lower() in kinds, f"its activation {name} is not one of the standard's")
            kind = kinds[name.lower()]
            defaults = zip(unused, _PARAMETER_DEFAULTS[kind], strict=False)
            functions.append(_activation(kind, {key: next(unused[key], default) for key, default in defaults}))
        count = len(usual)
        is_complete = len(functions) % count == 0 and len(functions) > direction * count
        require(is_complete, f"it needs {count} activations for each direction")
        return functions[direction * count : (direction + 1) * count]

    def run(
        self,
        prepare: Callable[[Tensor, int], tuple[Tensor, _Cell]],
        x: Tensor,
        sequence_lens: Tensor | None,
        initial: Sequence[Tensor | None],
        size: Size,
        *,
        keeps_outputs: bool,
    ) -> list[Tensor | None]:
        """The operator's results. `prepare` gives a direction's projected inputs and its cell."""
        require(
            self.direction in _IS_REVERSED, f"its direction '{self.direction}' is not forward, reverse or bidirectional"
        )
        x = x.swap(0, 1) if self.layout else x
        lengths = None if sequence_lens is None else sequence_lens.cast(INT64).unsqueeze(1)
        zeros = full([x.shape[1], size], 0, x.dtype)
        last_states = []
        outputs: list[Tensor] = []
        for direction, is_reversed in enumerate(_IS_REVERSED[self.direction]):
            first = [zeros if each is None else op.Gather(each, direction, axis=self.layout) for each in initial]
            projected, cell = prepare(x, direction)
            last, kept = _sweep(projected, cell, first, lengths, is_reversed=is_reversed, keeps_outputs=keeps_outputs)
            last_states.append(last)
            outputs += kept
        states = [_stacked(each, self.layout) for each in zip(*last_states, strict=True)]
        if not keeps_outputs:
            return [None, *states]
        return [_stacked(outputs, 2).swap(0, 1) if self.layout else _stacked(outputs, 1), *states]


def _stacked(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([part.unsqueeze(axis) for part in parts], axis)


def _sweep(
    projected: Tensor,
    cell: _Cell,
    first: Sequence[Tensor],
    lengths: Tensor | None,
    *,
    is_reversed: bool,
    keeps_outputs: bool,
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The last state, and the outputs of all steps if they are kept. A sample stands still beyond its length."""
    steps = projected.shape[0]

    def turn(index: Size, state: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        time = steps - 1 - index if is_reversed else index
        following = cell(op.Gather(projected, time), state)
        output = following[0]
        if lengths is not None:
            is_running = time < lengths
            following = [op.Where(is_running, new, old) for new, old in zip(following, state, strict=True)]
            output = op.Where(is_running, output, 0)
        return following, [output] if keeps_outputs else []

    last, outputs = recur(steps, first, turn, [first[0].shape] if keeps_outputs else [])
    if lengths is not None:  # as in onnxruntime; the standard is silent on empty sequences
        last = [op.Where(lengths > 0, each, 0) for each in last]
    return last, [flipped(each, 0) if is_reversed else each for each in outputs]


def _matrix(both: Tensor, direction: int) -> Tensor:
    return op.Gather(both, direction).swap(0, 1)


def _biases(both: Tensor | None, direction: int) -> Sequence[Tensor | None]:
    """Of the input's product, and of the state's."""
    return [None, None] if both is None else consecutive_parts(op.Gather(both, direction), [both.shape[1] // 2] * 2)


def _projected(x: Tensor, weights: Tensor, bias: Tensor | None, direction: int) -> Tensor:
    """The inputs' share of every gate, with both biases."""
    of_input, of_state = _biases(bias, direction)
    return plus(x @ _matrix(weights, direction), None if of_input is None else plus(of_input, of_state))


@decomposition("RNN", widen=True)
def simple_recurrence(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    *,
    wanted: Sequence[bool],
    **attributes: Any,
) -> list[Tensor | None]:
    """h = f(x W' + h R' + b)"""
    layer = _Layer(**attributes)

    def prepare(x: Tensor, direction: int) -> tuple[Tensor, _Cell]:
        (f,) = layer.functions(direction, ["Tanh"])
        r = _matrix(recurrence, direction)

        def cell(projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            (h,) = state
            return [f(layer.clipped(projected + h @ r))]

        return _projected(x, weights, bias, direction), cell

    return layer.run(prepare, x, sequence_lens, [initial_h], layer.state_size(recurrence), keeps_outputs=wanted[0])


@decomposition("GRU", widen=True)
def gated_recurrence(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    *,
    linear_before_reset: int,
    wanted: Sequence[bool],
    **attributes: Any,
) -> list[Tensor | None]:
    """An update gate mixes the state with a candidate, which sees the state through a reset gate."""
    layer = _Layer(**attributes)
    size = layer.state_size(recurrence)

    def of_gates(x: Tensor) -> Tensor:
        return x.slice(1, 0, 2 * size)

    def of_candidate(x: Tensor) -> Tensor:
        return x.slice(1, 2 * size)

    def prepare(x: Tensor, direction: int) -> tuple[Tensor, _Cell]:
        f, g = layer.functions(direction, ["Sigmoid", "Tanh"])
        r = _matrix(recurrence, direction)
        r_gates, r_candidate = of_gates(r), of_candidate(r)
        input_bias, state_bias = _biases(bias, direction)

        def cell(projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            (h,) = state
            recurrent = plus(h @ r, state_bias) if linear_before_reset else h @ r_gates
            gates = f(layer.clipped(of_gates(projected) + of_gates(recurrent)))
            update, reset = consecutive_parts(gates, [size] * 2)
            seen = reset * of_candidate(recurrent) if linear_before_reset else (reset * h) @ r_candidate
            candidate = g(layer.clipped(of_candidate(projected) + seen))
            return [(1 - update) * candidate + update * h]

        if linear_before_reset:
            return plus(x @ _matrix(weights, direction), input_bias), cell
        return _projected(x, weights, bias, direction), cell

    return layer.run(prepare, x, sequence_lens, [initial_h], size, keeps_outputs=wanted[0])


@decomposition("LSTM", widen=True)
def recurrence_with_memory(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    *,
    input_forget: int,
    wanted: Sequence[bool],
    **attributes: Any,
) -> list[Tensor | None]:
    """Gates decide what enters the memory, what stays in it, and what is shown of it."""
    layer = _Layer(**attributes)
    size = layer.state_size(recurrence)

    def prepare(x: Tensor, direction: int) -> tuple[Tensor, _Cell]:
        f, g, h = layer.functions(direction, ["Sigmoid", "Tanh", "Tanh"])
        r = _matrix(recurrence, direction)
        peeks = [] if peepholes is None else consecutive_parts(op.Gather(peepholes, direction), [size] * 3)

        def cell(projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            output, memory = state
            *sums, candidate = consecutive_parts(projected + output @ r, [size] * 4)

            def gate(which: int, seen: Tensor) -> Tensor:
                return f(layer.clipped(sums[which] + peeks[which] * seen if peeks else sums[which]))

            enters = gate(_INPUT_GATE, memory)
            stays = 1 - enters if input_forget else gate(_FORGET_GATE, memory)
            memory = stays * memory + enters * g(layer.clipped(candidate))
            return [gate(_OUTPUT_GATE, memory) * h(memory), memory]

        return _projected(x, weights, bias, direction), cell

    return layer.run(prepare, x, sequence_lens, [initial_h, initial_c], size, keeps_outputs=wanted[0])
