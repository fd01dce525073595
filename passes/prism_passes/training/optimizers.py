"""The update of the weights, as part of the graph. Each state NAME is an input, and `NAME.updated` an output."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from prism_passes.dialect import types
from prism_passes.dialect.annotations import UPDATED
from prism_passes.dialect.bindings import Value
from prism_passes.dialect.program import Program
from prism_passes.dialect.types import TensorType
from prism_passes.errors import ModelError, UsageError
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.training import options as option_handling
from prism_passes.training.emission import Emitter
from prism_passes.training.options import require_fraction
from prism_passes.training.ports import Ports

LEARNING_RATE, STEP = "learning_rate", "optimizer.step"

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
        return value
    if not node.is_initializer:
        raise ModelError(node.diagnostic("an optimizer cannot update its result; give --wrt initializers or inputs"))
    argument = program.main.add_argument(program.spelling(value), program.names[value])
    node.replace_with([argument])
    return argument


def add_updates(emitter: Emitter, optimizer: _Optimizer, gradients: Mapping[Value, Value]) -> None:
    program, (slots, update) = emitter.program, optimizer
    ports = Ports(program)
    rate = ports.add_input(LEARNING_RATE, TensorType(types.FLOAT32, ()))
    (step,) = emitter.apply(lambda count: count + 1, [ports.add_input(STEP, TensorType(types.INT64, ()))], STEP)
    ports.add_output(STEP + UPDATED, step)
    for weight, gradient in gradients.items():
        name, tensor = program.names[weight], program.tensor_type(weight)
        assert tensor is not None
        dim_names, names = program.main.dim_names.get(name), [f"{name}.{slot}" for slot in slots]
        state = [
            ports.add_input(each, TensorType(types.widened(tensor.dtype), tensor.shape), dim_names) for each in names
        ]
        results = emitter.apply(
            functools.partial(_widened, update), [rate, step, weight, gradient, *state], f"{name}_update"
        )
        for each, result in zip([name, *names], results, strict=True):
            ports.add_output(each + UPDATED, result, dim_names)


def _widened(update: _Update, rate: Tensor, step: Tensor, weight: Tensor, *rest: Tensor) -> Sequence[Tensor]:
    new_weight, *state = update(*(x.cast(types.widened(weight.dtype)) for x in (rate, step, weight, *rest)))
    return new_weight.cast(weight.dtype), *state


def batch_statistics(program: Program) -> dict[str, Value | None]:
    """The running statistics of BatchNormalization, which are not weights, with their new values in training mode."""
    statistics: dict[str, Value | None] = {}
    for node in program.main.body.nodes():
        if node.is_a("BatchNormalization"):
            for old, new in zip(node.operands[3:], [*node.outputs[1:], None, None], strict=False):
                if old in program.names:
                    statistics[program.names[old]] = new
    return statistics
