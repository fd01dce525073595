"""The update of the weights, as part of the graph. Each state NAME is an input, and `NAME.updated` an output."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes

from prism_passes.autodiff import options as option_handling
from prism_passes.autodiff.emission import Emitter, Ports
from prism_passes.autodiff.options import require_count, require_fraction
from prism_passes.dialect import types
from prism_passes.dialect.annotations import UPDATED
from prism_passes.dialect.program import Program, Value
from prism_passes.dialect.types import TensorType
from prism_passes.errors import ModelError, UsageError
from prism_passes.rewrite import Tensor, constant, op

LEARNING_RATE, STEP, SKIPPED = "learning_rate", "optimizer.step", "optimizer.skipped"
MASTER, _ACCUMULATED = "master", "accumulated"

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


def _of_a_step(*, max_grad_norm: float = math.inf, accumulate: int = 1) -> None: ...
def _of_a_group(*, lr_scale: float = 1.0) -> None: ...


@dataclass(frozen=True)
class Settings:
    kind: str
    options: Mapping[str, Any]
    groups: Sequence[Mapping[str, Any]]
    max_grad_norm: float
    accumulate: int

    def of_weight(self, groups: Iterable[Mapping[str, Any]]) -> tuple[_Optimizer, float]:
        """And the factor for its learning rate. A later group overrides an earlier one."""
        make, merged = option_handling.chosen(_OPTIMIZERS, self.kind, "optimizer"), dict(self.options)
        for group in groups:
            merged |= group
        if {"lr", LEARNING_RATE} & merged.keys():
            problem = f"the learning rate is no option, but the input '{LEARNING_RATE}', so that it can change"
            raise UsageError(f"{problem}; a group may scale it with lr_scale")
        if None in merged.values():
            raise UsageError("an optimizer's options must be numbers")
        factor = _taken(_of_a_group, merged)["lr_scale"]
        return make(**option_handling.with_defaults(make, merged, f"the optimizer '{self.kind}'")), factor


def _taken(function: Callable[..., None], options: dict[str, Any]) -> dict[str, Any]:
    """The function's own options, which leave the others."""
    own = {name: options.pop(name) for name in function.__kwdefaults__ or () if options.get(name) is not None}
    return option_handling.with_defaults(function, own, "the optimizer")


def configured(kind: str, options: Mapping[str, Any], groups: Mapping[str, Mapping[str, Any]]) -> Settings:
    if not all(isinstance(group, Mapping) for group in groups.values()):
        raise UsageError("each of optimizer_groups must be a dict of options")
    own = dict(options)
    settings = Settings(kind, own, [*groups.values()], **_taken(_of_a_step, own))
    require_count("accumulate", settings.accumulate)
    if not settings.max_grad_norm > 0:
        raise UsageError(f"max_grad_norm is {settings.max_grad_norm!r}, but must be above 0")
    for group in {}, *settings.groups:
        settings.of_weight([group])
    return settings


def as_input(program: Program, value: Value) -> Value:
    """Turn an initializer into an input of the same name."""
    if (node := program.producer(value)) is None:
        program.frozen_inputs.append(program.names[value])  # it loses its default, which `compile` would fix it at
        return value
    if not node.is_initializer:
        raise ModelError(node.diagnostic("an optimizer cannot update its result; give --wrt initializers or inputs"))
    if load := program.loader(value):
        program.loaders[program.names[value]] = load
    argument = program.main.add_argument(program.spelling(value), program.names[value])
    node.replace_with([argument])
    return argument


def add_updates(
    emitter: Emitter,
    settings: Settings,
    gradients: Mapping[Value, Value],
    loss: Value | None,
    members: Sequence[Collection[str]],
) -> None:
    """`members` has the weights of each group. A step that is not finite returns all of its state as it was given."""
    program, period = emitter.program, settings.accumulate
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

    def add_state(weight: Value, slot: str) -> Value:
        name, tensor = program.names[weight], program.tensor_type(weight)
        assert tensor is not None
        wide = TensorType(types.widened(tensor.dtype), tensor.shape)
        return ports.add_input(f"{name}.{slot}", wide, main.dim_names.get(name))

    gradients, waits = dict(gradients), list[Value]()
    if period > 1:
        step, *waits = emitter.apply(lambda x: [(x + (period - 1)) // period, op.Mod(x, period) > 0], [step], STEP)
        for weight, gradient in gradients.items():
            given = [*waits, so_far := add_state(weight, _ACCUMULATED), gradient]
            gradients[weight], rest = emitter.apply(functools.partial(_accumulated, period), given, _ACCUMULATED)
            updates[program.names[so_far]] = so_far, rest
    squares = [emitter.apply(_sum_of_squares, [gradient], "gradient_norm")[0] for gradient in gradients.values()]
    (square,) = emitter.apply(op.Sum, squares, "gradient_norm")
    if settings.max_grad_norm < math.inf:
        (share,) = emitter.apply(lambda x: op.Min(settings.max_grad_norm / (op.Sqrt(x) + 1e-6), 1), [square], "clip")
        gradients = {x: emitter.apply(_clipped, [gradient, share], "clip")[0] for x, gradient in gradients.items()}
    for weight, gradient in gradients.items():
        name, is_half = program.names[weight], program.tensor_type(weight).dtype in types.HALVES  # type: ignore[union-attr]
        (slots, update), factor = settings.of_weight(
            x for x, y in zip(settings.groups, members, strict=True) if name in y
        )
        old = [weight, *(add_state(weight, slot) for slot in ([*slots, MASTER] if is_half else slots))]
        (own_rate,) = [rate] if factor == 1 else emitter.apply(functools.partial(operator.mul, factor), [rate], name)
        formula = functools.partial(_in_full_precision, update)
        new = emitter.apply(formula, [own_rate, step, weight, gradient, *old[1:]], f"{name}_update")
        if waits:
            new = [emitter.apply(_unless, [*waits, *pair], _ACCUMULATED)[0] for pair in zip(old, new, strict=True)]
        updates |= {program.names[pair[0]]: pair for pair in zip(old, new, strict=True)}
        changes += [(weight, new[0])] if is_half else []

    checks = emitter.apply(lambda square, rate: square * (rate * rate), [square, rate], SKIPPED)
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


def _accumulated(period: int, waits: Tensor, so_far: Tensor, gradient: Tensor) -> list[Tensor]:
    """The mean gradient, and what is kept of it for the next step."""
    total = so_far + gradient.cast(so_far.dtype) / period
    return [total, op.Where(waits, total, 0)]


def _sum_of_squares(gradient: Tensor) -> Tensor:
    return op.ReduceSumSquare(gradient.cast(types.widened(gradient.dtype)), keepdims=0).cast(types.FLOAT32)


def _clipped(gradient: Tensor, share: Tensor) -> Tensor:
    wide = types.widened(gradient.dtype)
    return gradient.cast(wide) * share.cast(wide)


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
