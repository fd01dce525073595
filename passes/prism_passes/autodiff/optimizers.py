"""The update of the weights, as part of the graph. Each state NAME is an input, and `NAME.updated` an output."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes

from prism_passes.autodiff import options as option_handling
from prism_passes.autodiff.emission import Emitter, Ports
from prism_passes.autodiff.options import require_fraction
from prism_passes.dialect import types
from prism_passes.dialect.annotations import UPDATED
from prism_passes.dialect.program import Program, Value
from prism_passes.dialect.types import TensorType
from prism_passes.errors import ModelError, UsageError
from prism_passes.rewrite import Tensor, constant, op

LEARNING_RATE, STEP, SKIPPED = "learning_rate", "optimizer.step", "optimizer.skipped"
MASTER = "master"

_Update = Callable[..., Sequence[Tensor]]
"""From the learning rate, the step's number, a weight, its gradient and its state to the new weight and state."""
_Optimizer = tuple[Sequence[str], _Update]
"""With the names of the state that it keeps for each weight, which starts as zeros."""


def sgd(*, momentum: float = 0.0, weight_decay: float = 0.0, nesterov: bool = False) -> _Optimizer:
    require_fraction("momentum", momentum)
    if nesterov and not momentum:
        raise UsageError("nesterov needs a momentum")

    def update(rate: Tensor, step: Tensor, weight: Tensor, gradient: Tensor, *state: Tensor) -> Sequence[Tensor]:
        gradient = gradient + weight_decay * weight if weight_decay else gradient
        if not momentum:
            return [weight - rate * gradient]
        velocity = momentum * state[0] + gradient
        return weight - rate * (gradient + momentum * velocity if nesterov else velocity), velocity

    return ["momentum"] if momentum else [], update


def adamw(*, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8, weight_decay: float = 0.01) -> _Optimizer:
    require_fraction("beta1", beta1)
    require_fraction("beta2", beta2)

    def update(
        rate: Tensor, step: Tensor, weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor
    ) -> Sequence[Tensor]:
        mean = beta1 * mean + (1 - beta1) * gradient
        square = beta2 * square + (1 - beta2) * (gradient * gradient)
        root = op.Sqrt(_bias(beta2, step))
        change = mean / (op.Sqrt(square) + eps * root) * (rate * root / _bias(beta1, step))
        return (weight * (1 - rate * weight_decay) if weight_decay else weight) - change, mean, square

    return ("exp_avg", "exp_avg_sq"), update


def _bias(beta: float, step: Tensor) -> Tensor:
    """1 - beta ** step, written with tanh because that difference loses four digits for 0.999."""
    half = op.Tanh(step * (-math.log(max(beta, 1e-30)) / 2))
    return 2 * half / (1 + half)


_OPTIMIZERS: dict[str, Callable[..., _Optimizer]] = {"sgd": sgd, "adamw": adamw}


def configured(kind: str, options: Mapping[str, Any]) -> _Optimizer:
    make = option_handling.chosen(_OPTIMIZERS, kind, "optimizer")
    if {"lr", LEARNING_RATE} & options.keys():
        raise UsageError(f"the learning rate is no option, but the input '{LEARNING_RATE}', so that it can change")
    if None in options.values():
        raise UsageError("an optimizer's options must be numbers")
    return make(**option_handling.with_defaults(make, options, f"the optimizer '{kind}'"))


def as_input(program: Program, value: Value) -> Value:
    """Turn an initializer into an input of the same name."""
    if (node := program.producer(value)) is None:
        program.frozen_inputs.append(program.names[value])  # it loses its default, which `compile` would fix it at
        return value
    if not node.is_initializer:
        raise ModelError(node.diagnostic("an optimizer cannot update its result; give --wrt initializers or inputs"))
    argument = program.main.add_argument(program.spelling(value), program.names[value])
    node.replace_with([argument])
    return argument


def add_updates(emitter: Emitter, optimizer: _Optimizer, gradients: Mapping[Value, Value], loss: Value | None) -> None:
    """A step that is not finite returns all of its state as it was given."""
    program, (slots, update) = emitter.program, optimizer
    ports, main = Ports(program), program.main
    outputs = {
        name.removesuffix(UPDATED): index for index, name in enumerate(main.result_names) if name.endswith(UPDATED)
    }
    carried = {old: outputs[program.names[old]] for old in main.body.arguments if program.names[old] in outputs}
    changes = [(old, main.body.results[index]) for old, index in carried.items()]
    rate = ports.add_input(LEARNING_RATE, TensorType(types.FLOAT32, ()))
    count = ports.add_input(STEP, TensorType(types.INT64, ()))
    (step,) = emitter.apply(lambda count: count + 1, [count], STEP)
    updates = {STEP: (count, step)}
    for weight, gradient in gradients.items():
        name, tensor = program.names[weight], program.tensor_type(weight)
        assert tensor is not None
        wide = TensorType(types.widened(tensor.dtype), tensor.shape)
        names = [f"{name}.{slot}" for slot in ([*slots, MASTER] if tensor.dtype in types.HALVES else slots)]
        state = [ports.add_input(each, wide, main.dim_names.get(name)) for each in names]
        formula = functools.partial(_in_full_precision, update)
        results = emitter.apply(formula, [rate, step, weight, gradient, *state], f"{name}_update")
        updates |= zip([name, *names], zip([weight, *state], results, strict=True), strict=True)
        changes += [(weight, results[0])] if tensor.dtype in types.HALVES else []

    checks = [emitter.apply(_check_of_gradient, [gradient, rate], SKIPPED)[0] for gradient in gradients.values()]
    checks += [emitter.apply(_check_of_change, pair, SKIPPED)[0] for pair in changes]
    checks += [] if loss is None else emitter.apply(lambda loss: op.Abs(loss.cast(types.FLOAT32)), [loss], SKIPPED)
    (skipped,) = emitter.apply(lambda *checks: ~(op.Sum(*checks) < math.inf), checks, SKIPPED)
    for old, index in carried.items():
        (kept,) = emitter.apply(_unless, [skipped, old, main.body.results[index]], SKIPPED)
        if program.names.get(main.body.results[index]) == main.result_names[index]:
            program.names[kept] = program.names.pop(main.body.results[index])
        assert main.body.terminator is not None
        main.body.terminator.set_operand(index, kept)
    for name, (old, new) in updates.items():
        (kept,) = emitter.apply(_unless, [skipped, old, new], SKIPPED)
        ports.add_output(name + UPDATED, kept, main.dim_names.get(name))
    ports.add_output(SKIPPED, skipped)


def _in_full_precision(update: _Update, rate: Tensor, step: Tensor, weight: Tensor, *rest: Tensor) -> Sequence[Tensor]:
    """The last state of a half-precision weight is its master copy, which counts for as long as it rounds to it."""
    rate, step, wide, *state = (x.cast(types.widened(weight.dtype)) for x in (rate, step, weight, *rest))
    if weight.dtype not in types.HALVES:
        return update(rate, step, wide, *state)
    # onnxruntime may drop a Cast there and back, so the distance tells.
    master, limits = state.pop(), ml_dtypes.finfo(weight.dtype)  # type: ignore[no-untyped-call]
    is_current = op.Abs(master - wide) < float(limits.eps) * op.Abs(wide) + float(limits.smallest_subnormal)
    master, *state = update(rate, step, op.Where(is_current, master, wide), *state)
    return master.cast(weight.dtype), *state, master


def _check_of_gradient(gradient: Tensor, rate: Tensor) -> Tensor:
    """Finite if the squares of the gradient and of the change are."""
    wide = gradient.cast(types.widened(gradient.dtype))
    return (op.ReduceSumSquare(wide, keepdims=0) * (rate * rate).cast(wide.dtype)).cast(types.FLOAT32)


def _check_of_change(old: Tensor, new: Tensor) -> Tensor:
    """Infinite if an element stops being finite, and else 0. A mask may hold infinities all along."""
    if old.dtype not in types.FLOATS:
        return constant(0, types.FLOAT32)
    largest = float(ml_dtypes.finfo(old.dtype).max)  # type: ignore[no-untyped-call]
    old, new = (op.Abs(x.cast(types.widened(x.dtype))) <= largest for x in (old, new))
    return op.Where(old & ~new, constant(math.inf, types.FLOAT32), 0).sum(keepdims=False)


def _unless(is_skipped: Tensor, old: Tensor, new: Tensor) -> Tensor:
    return op.Where(is_skipped, old, new)


def batch_statistics(program: Program) -> dict[str, Value | None]:
    """The running statistics of BatchNormalization, which are not weights, with their new values in training mode."""
    statistics: dict[str, Value | None] = {}
    for node in program.main.body.nodes():
        if node.is_a("BatchNormalization"):
            for old, new in zip(node.operands[3:], [*node.outputs[1:], None, None], strict=False):
                if old in program.names:
                    statistics[program.names[old]] = new
    return statistics
