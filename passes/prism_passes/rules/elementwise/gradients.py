"""Gradients of arithmetic and activations. At a kink they are PyTorch's.

An activation has its own rule even where it has a decomposition, whose Abs and Where would be wrong at 0.
"""

import math
from collections.abc import Callable

from prism_passes.errors import Refusal
from prism_passes.rewrite import Gradients, Tensor, gradient, op
from prism_passes.rules.elementwise.activation import GELU_CUBIC, GELU_SLOPE
from prism_passes.rules.idioms import unbroadcast

SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Abs": lambda y, x: op.Where(x > 0, 1.0, op.Where(x < 0, -1.0, x * 0)),
    "Acos": lambda y, x: -1 / op.Sqrt((1 - x) * (1 + x)),
    "Acosh": lambda y, x: 1 / (op.Sqrt(x - 1) * op.Sqrt(x + 1)),
    "Asin": lambda y, x: 1 / op.Sqrt((1 - x) * (1 + x)),
    "Asinh": lambda y, x: 1 / op.Sqrt(x * x + 1),
    "Atan": lambda y, x: 1 / (1 + x * x),
    "Atanh": lambda y, x: 1 / ((1 - x) * (1 + x)),
    "Cos": lambda y, x: -op.Sin(x),
    "Cosh": lambda y, x: op.Sinh(x),
    "Erf": lambda y, x: 2 / math.sqrt(math.pi) * op.Exp(-x * x),
    "Exp": lambda y, x: y,
    "Expm1": lambda y, x: op.Exp(x),
    "HardSwish": lambda y, x: op.Where(x > -3, op.Where(x < 3, x / 3 + 0.5, 1), 0),
    "Log": lambda y, x: 1 / x,
    "Log1p": lambda y, x: 1 / (1 + x),
    "Reciprocal": lambda y, x: -y * y,
    "Sigmoid": lambda y, x: y * (1 - y),
    "Sin": lambda y, x: op.Cos(x),
    "Sinh": lambda y, x: op.Cosh(x),
    "Softplus": lambda y, x: op.Sigmoid(x),
    "Softsign": lambda y, x: 1 / ((1 + op.Abs(x)) * (1 + op.Abs(x))),
    "Sqrt": lambda y, x: 0.5 / y,
    "Tan": lambda y, x: 1 + y * y,
    "Tanh": lambda y, x: 1 - y * y,
}


_UNBOUNDED = ("Acos", "Acosh", "Asin", "Atanh", "Cosh", "Exp", "Expm1", "Log", "Log1p", "Reciprocal", "Sinh", "Sqrt")


def unless_unused(dy: Tensor, product: Tensor) -> Tensor:
    """What a Where, a Max or a Clip leaves out gets no gradient, even if its slope is infinite."""
    return op.Where(op.Equal(dy, 0), 0, product)


def _register_slope(kind: str) -> None:
    @gradient(kind, widen=True)
    def times_slope(dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
        product = dy * SLOPES[kind](y, x)
        return unless_unused(dy, product) if kind in _UNBOUNDED else product


for _kind in SLOPES:
    _register_slope(_kind)


@gradient("Ceil", "Floor", "Round", "Sign")
def flat_between_steps(dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
    return [None]


@gradient("Identity")
def passed_on(dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy


@gradient("Cast")
def cast_back(dy: Tensor, y: Tensor, x: Tensor, *, to: int, saturate: int, round_mode: str) -> Tensor:
    return dy


@gradient("Neg")
def negated(dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return -dy


@gradient("Add", widen=True)
def to_both_terms(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
    return unbroadcast(dy, a, y), unbroadcast(dy, b, y)


@gradient("Sub", widen=True)
def to_both_with_signs(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
    return unbroadcast(dy, a, y), -unbroadcast(dy, b, y)


@gradient("Mul", widen=True)
def times_the_other(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
    return unbroadcast(dy * b, a, y), unbroadcast(dy * a, b, y)


@gradient("Div", widen=True)
def of_quotient(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
    to_a = dy / b if b.constant is not None and b.constant.all() else unless_unused(dy, dy / b)
    return unbroadcast(to_a, a, y), -unbroadcast(unless_unused(dy, to_a * y), b, y)


@gradient("Mod", widen=True)
def of_remainder(dy: Tensor, y: Tensor, a: Tensor, b: Tensor, *, fmod: int) -> Gradients:
    return unbroadcast(dy, a, y), -unbroadcast(dy * op.Round((a - y) / b), b, y)


@gradient("Pow", widen=True)
def of_power(dy: Tensor, y: Tensor, base: Tensor, exponent: Tensor) -> tuple[Tensor, Tensor]:
    power = exponent.cast(y.dtype)
    known = None if exponent.constant is None else exponent.constant.ravel().tolist()
    if known == [2]:
        to_base = dy * (2 * base)
    elif known == [3]:
        to_base = dy * (3 * base * base)
    else:  # x^0 is constant, also at 0
        to_base = unless_unused(dy, dy * (power * op.Pow(base, op.Where(op.Equal(power, 0), 0, power - 1))))
    logarithm = op.Log(op.Where(op.Equal(base, 0), 1, base))
    return unbroadcast(to_base, base, y), unbroadcast(unless_unused(dy, dy * y * logarithm), exponent, y)


@gradient("Max", "Min", since=8, widen=True)
def shared_by_the_winners(dy: Tensor, y: Tensor, *terms: Tensor) -> Gradients:
    wins = [op.Equal(term, y) for term in terms]
    share = dy / op.Sum(*(won.cast(dy.dtype) for won in wins))
    return [unbroadcast(op.Where(won, share, 0), term, y) for won, term in zip(wins, terms, strict=True)]


@gradient("Where", widen=True)
def to_the_chosen(dy: Tensor, y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Gradients:
    return None, unbroadcast(op.Where(condition, dy, 0), a, y), unbroadcast(op.Where(condition, 0, dy), b, y)


@gradient("Clip", widen=True)
def to_what_is_returned(dy: Tensor, y: Tensor, x: Tensor, low: Tensor | None, high: Tensor | None) -> Gradients:
    is_free = op.Equal(y, x)
    clipped = op.Where(is_free, 0, dy)
    to_high = None if high is None else op.Where(op.Equal(y, high.cast(y.dtype)), clipped, 0)
    to_low = clipped if to_high is None else clipped - to_high
    return (
        op.Where(is_free, dy, 0),
        None if low is None else unbroadcast(to_low, low, y),
        None if high is None or to_high is None else unbroadcast(to_high, high, y),
    )


@gradient("Relu")
def where_positive(dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return op.Where(y > 0, dy, 0)


@gradient("ThresholdedRelu")
def above_threshold(dy: Tensor, y: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return op.Where(x > alpha, dy, 0)


@gradient("LeakyRelu")
def leaking(dy: Tensor, y: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return op.Where(x > 0, dy, dy * alpha)


@gradient("PRelu", widen=True)
def leaking_by_slope(dy: Tensor, y: Tensor, x: Tensor, slope: Tensor) -> Gradients:
    return op.Where(x > 0, dy, dy * slope), unbroadcast(op.Where(x > 0, 0, dy * x), slope, y)


@gradient("Elu", widen=True)
def exponential_below_zero(dy: Tensor, y: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return op.Where(x > 0, dy, dy * alpha * op.Exp(x))


@gradient("Selu", widen=True)
def scaled_exponential_below_zero(dy: Tensor, y: Tensor, x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return gamma * exponential_below_zero(dy, y, x, alpha=alpha)


@gradient("Celu", widen=True)
def stretched_exponential_below_zero(dy: Tensor, y: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return op.Where(x > 0, dy, dy * op.Exp(x / alpha))


@gradient("HardSigmoid")
def on_the_ramp(dy: Tensor, y: Tensor, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return op.Where((y > 0) & (y < 1), dy * alpha, 0)


@gradient("Gelu", widen=True)
def of_gaussian_gate(dy: Tensor, y: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    if approximate == "tanh":
        scale = 2 * GELU_SLOPE
        gate = op.Sigmoid(scale * (x + GELU_CUBIC * (x * x * x)))
        return dy * (gate + x * gate * (1 - gate) * (scale + 3 * GELU_CUBIC * scale * x * x))
    return dy * (0.5 * (1 + op.Erf(x / math.sqrt(2))) + x * op.Exp(-0.5 * x * x) / math.sqrt(2 * math.pi))


def masked_and_rescaled(dy: Tensor, mask: Tensor, ratio: Tensor | None) -> Tensor:
    kept_share = 0.5 if ratio is None else 1 - ratio.cast(dy.dtype)
    return op.Where(mask, dy / kept_share, 0)


@gradient("Dropout", since=12, widen=True, outputs=2)
def through_the_mask(
    dy: Gradients, y: Gradients, x: Tensor, ratio: Tensor | None, training_mode: Tensor | None, *, seed: int | None
) -> Gradients:
    if dy[0] is None or y[1] is None:
        raise Refusal("it needs its mask")
    if training_mode is None:
        return [dy[0]]
    return [op.Where(training_mode, masked_and_rescaled(dy[0], y[1], ratio), dy[0])]
