"""The optimizers of ai.onnx.preview.training. Each updates several tensors, whose inputs come grouped by role."""

from collections.abc import Callable, Sequence

from prism_passes.dialect.types import FLOAT64
from prism_passes.rewrite import Tensor, decomposition, op, require


def _for_each_tensor(update: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], roles: int) -> list[Tensor]:
    count, rest = divmod(len(inputs), roles)
    require(count and not rest, f"it needs {roles} inputs for each tensor")
    updated = [update(*inputs[index::count]) for index in range(count)]
    return [result for role in zip(*updated, strict=True) for result in role]


@decomposition("Adagrad")
def scaled_by_summed_squares(
    rate: Tensor, step: Tensor, *inputs: Tensor, decay_factor: float, epsilon: float, norm_coefficient: float
) -> list[Tensor]:
    decayed = rate / (1 + step.cast(rate.dtype) * decay_factor)

    def update(x: Tensor, gradient: Tensor, squares: Tensor) -> list[Tensor]:
        gradient = norm_coefficient * x + gradient
        squares = squares + gradient * gradient
        return [x - decayed.cast(x.dtype) * gradient / (op.Sqrt(squares) + epsilon), squares]

    return _for_each_tensor(update, inputs, 3)


@decomposition("Momentum")
def along_velocity(
    rate: Tensor, step: Tensor, *inputs: Tensor, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Tensor]:
    require(mode in ("standard", "nesterov"), f"'{mode}' is not a mode that it has")

    def update(x: Tensor, gradient: Tensor, velocity: Tensor) -> list[Tensor]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + op.Where(step > 0, beta * gradient, gradient)
        direction = gradient + alpha * velocity if mode == "nesterov" else velocity
        return [x - rate.cast(x.dtype) * direction, velocity]

    return _for_each_tensor(update, inputs, 3)


@decomposition("Adam")
def scaled_by_moments(
    rate: Tensor,
    step: Tensor,
    *inputs: Tensor,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> list[Tensor]:
    steps = step.cast(FLOAT64)  # 1 - beta ** step cancels
    correction = op.Where(step > 0, op.Sqrt(1 - op.Pow(beta, steps)) / (1 - op.Pow(alpha, steps)), 1)

    def update(x: Tensor, gradient: Tensor, mean: Tensor, square: Tensor) -> list[Tensor]:
        gradient = norm_coefficient * x + gradient
        mean = alpha * mean + (1 - alpha) * gradient
        square = beta * square + (1 - beta) * (gradient * gradient)
        moved = x - rate.cast(x.dtype) * correction.cast(x.dtype) * (mean / (op.Sqrt(square) + epsilon))
        return [(1 - norm_coefficient_post) * moved, mean, square]

    return _for_each_tensor(update, inputs, 4)
