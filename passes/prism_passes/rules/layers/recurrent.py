"""RNN, GRU and LSTM. The inputs' share of every gate is one product ahead of the recurrence."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from prism_passes.dialect.types import INT64
from prism_passes.rewrite.recurrence import recur
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Size, Tensor, concat, full, op, outputs_of
from prism_passes.rules.idioms.axes import flipped
from prism_passes.rules.idioms.refusals import require

_Activation: TypeAlias = Callable[[Tensor], Tensor]
_Cell: TypeAlias = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]
"""From one step's projected input and the state, to the next state, of which the first is the output."""

_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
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


def _activations(
    names: Sequence[str] | None, usual: list[str], alphas: Sequence[float] | None, betas: Sequence[float] | None
) -> list[list[_Activation]]:
    """For each direction. An activation takes the next alpha and the next beta only if it has a use for them."""
    kinds, functions = {kind.lower(): kind for kind in _PARAMETER_DEFAULTS}, []
    given = {"alpha": iter(alphas or ()), "beta": iter(betas or ())}
    for name in names or usual * 2:
        require(name.lower() in kinds, f"its activation {name} is not one of the standard's")
        defaults = zip(given, _PARAMETER_DEFAULTS[kinds[name.lower()]], strict=False)
        functions.append(_activation(kinds[name.lower()], {key: next(given[key], value) for key, value in defaults}))
    require(len(functions) % len(usual) == 0, f"it needs {len(usual)} activations for each direction")
    return [functions[start : start + len(usual)] for start in range(0, len(functions), len(usual))]


def _clipped(x: Tensor, clip: float | None) -> Tensor:
    return x if clip is None else op.Clip(x, -clip, clip)


def _parts(x: Tensor, count: int, size: Size) -> list[Tensor]:
    return [x.slice(-1, index * size, (index + 1) * size) for index in range(count)]


def _projected(x: Tensor, weights: Tensor, biases: Sequence[Tensor]) -> Tensor:
    product = x @ weights.swap(0, 1)
    return product + sum(biases[1:], biases[0]) if biases else product


def _biases(both: Tensor | None, direction: int) -> list[Tensor]:
    """Of the input's product, and of the state's."""
    return [] if both is None else _parts(op.Gather(both, direction), 2, both.shape[1] // 2)


def _sweep(
    projected: Tensor, cell: _Cell, first: Sequence[Tensor], lengths: Tensor | None, *, is_reversed: bool, keeps: bool
) -> list[Tensor]:
    """The last state, and then every output if it `keeps` them. A sample stands still beyond its length."""
    steps = projected.shape[0]

    def turn(index: Size, state: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        time = steps - 1 - index if is_reversed else index
        following = cell(op.Gather(projected, time), state)
        output = following[0]
        if lengths is not None:
            is_running = time < lengths
            following = [op.Where(is_running, new, old) for new, old in zip(following, state, strict=True)]
            output = op.Where(is_running, output, 0)
        return following, [output] * keeps

    last, outputs = recur(steps, first, turn, [first[0].shape] * keeps)
    if lengths is not None:  # as in onnxruntime; the standard is silent on empty sequences
        last = [op.Where(lengths > 0, each, 0) for each in last]
    return [*last, *(flipped(each, 0) if is_reversed else each for each in outputs)]


def _in_each_direction(
    prepare: Callable[[Tensor, int, Sequence[_Activation]], tuple[Tensor, _Cell]],
    x: Tensor,
    sequence_lens: Tensor | None,
    initial: Sequence[Tensor | None],
    size: Size,
    functions: Sequence[Sequence[_Activation]],
    direction: str,
    layout: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """`prepare` gives a direction's projected inputs and its cell."""
    require(direction in _IS_REVERSED, f"its direction '{direction}' is not forward, reverse or bidirectional")
    require(len(functions) >= len(_IS_REVERSED[direction]), "it needs activations for both directions")
    x = x.swap(0, 1) if layout else x
    lengths = None if sequence_lens is None else sequence_lens.cast(INT64).unsqueeze(1)
    zeros, sweeps = full([x.shape[1], size], 0, x.dtype), []
    for index, is_reversed in enumerate(_IS_REVERSED[direction]):
        first = [zeros if each is None else op.Gather(each, index, axis=layout) for each in initial]
        projected, cell = prepare(x, index, functions[index])
        sweeps.append(_sweep(projected, cell, first, lengths, is_reversed=is_reversed, keeps=wanted[0]))
    axes = [layout] * len(initial) + [1 + layout] * wanted[0]
    by_result = zip(axes, zip(*sweeps, strict=True), strict=True)
    joined = [concat([each.unsqueeze(axis) for each in results], axis) for axis, results in by_result]
    return [(joined[-1].swap(0, 1) if layout else joined[-1]) if wanted[0] else None, *joined[: len(initial)]]


@decomposition("RNN", widen=True)
def simple_recurrence(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    *,
    activations: list[str] | None,
    activation_alpha: list[float] | None,
    activation_beta: list[float] | None,
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    layout: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """h = f(x W' + h R' + b)"""

    def prepare(x: Tensor, index: int, functions: Sequence[_Activation]) -> tuple[Tensor, _Cell]:
        (f,), r = functions, op.Gather(recurrence, index).swap(0, 1)
        projected = _projected(x, op.Gather(weights, index), _biases(bias, index))
        return projected, lambda given, state: [f(_clipped(given + state[0] @ r, clip))]

    size = hidden_size or recurrence.shape[2]
    functions = _activations(activations, ["Tanh"], activation_alpha, activation_beta)
    return _in_each_direction(prepare, x, sequence_lens, [initial_h], size, functions, direction, layout, wanted)


@decomposition("GRU", widen=True)
def gated_recurrence(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    *,
    activations: list[str] | None,
    activation_alpha: list[float] | None,
    activation_beta: list[float] | None,
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    layout: int,
    linear_before_reset: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """An update gate mixes the state with a candidate, which sees the state through a reset gate."""
    size = hidden_size or recurrence.shape[2]

    def prepare(x: Tensor, index: int, functions: Sequence[_Activation]) -> tuple[Tensor, _Cell]:
        (f, g), r, biases = functions, op.Gather(recurrence, index).swap(0, 1), _biases(bias, index)
        r_gates, r_candidate = r.slice(1, 0, 2 * size), r.slice(1, 2 * size)

        def cell(given: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            (h,) = state
            recurrent = h @ (r if linear_before_reset else r_gates)
            if linear_before_reset and biases:
                recurrent += biases[1]
            gates = f(_clipped(given.slice(1, 0, 2 * size) + recurrent.slice(1, 0, 2 * size), clip))
            update, reset = _parts(gates, 2, size)
            seen = reset * recurrent.slice(1, 2 * size) if linear_before_reset else (reset * h) @ r_candidate
            candidate = g(_clipped(given.slice(1, 2 * size) + seen, clip))
            return [(1 - update) * candidate + update * h]

        return _projected(x, op.Gather(weights, index), biases[:1] if linear_before_reset else biases), cell

    functions = _activations(activations, ["Sigmoid", "Tanh"], activation_alpha, activation_beta)
    return _in_each_direction(prepare, x, sequence_lens, [initial_h], size, functions, direction, layout, wanted)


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
    activations: list[str] | None,
    activation_alpha: list[float] | None,
    activation_beta: list[float] | None,
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    input_forget: int,
    layout: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Gates decide what enters the memory, what stays in it, and what is shown of it."""
    size = hidden_size or recurrence.shape[2]

    def prepare(x: Tensor, index: int, functions: Sequence[_Activation]) -> tuple[Tensor, _Cell]:
        (f, g, h), r = functions, op.Gather(recurrence, index).swap(0, 1)
        peeks = [] if peepholes is None else _parts(op.Gather(peepholes, index), 3, size)

        def cell(given: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            *sums, candidate = _parts(given + state[0] @ r, 4, size)

            def gate(which: int, memory: Tensor) -> Tensor:
                return f(_clipped(sums[which] + peeks[which] * memory if peeks else sums[which], clip))

            enters = gate(0, state[1])
            stays = 1 - enters if input_forget else gate(2, state[1])
            memory = stays * state[1] + enters * g(_clipped(candidate, clip))
            return [gate(1, memory) * h(memory), memory]

        return _projected(x, op.Gather(weights, index), _biases(bias, index)), cell

    functions = _activations(activations, ["Sigmoid", "Tanh", "Tanh"], activation_alpha, activation_beta)
    initial = [initial_h, initial_c]
    return _in_each_direction(prepare, x, sequence_lens, initial, size, functions, direction, layout, wanted)
