"""Activations."""

import math

from prism_passes.dialect.types import FLOAT64
from prism_passes.rewrite import decomposition, only_if, pattern, require
from prism_passes.rewrite.fusion import Fused, fusion
from prism_passes.rewrite.pattern import Capture, Found, Pattern, either
from prism_passes.rewrite.tensor import Like, Tensor, op
from prism_passes.rules.elementwise.exponential import log1p_of_finite
from prism_passes.rules.idioms import common, is_integral

GELU_SLOPE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
"""The coefficients inside Gelu's tanh."""


@decomposition("Relu")
def max_with_zero(x: Tensor) -> Tensor:
    return op.Max(common(x), 0)


def _leaky(x: Tensor, slope: Like) -> Tensor:
    return op.Where(x < 0, x * slope, x)


@decomposition("LeakyRelu", widen=True)
def scaled_where_negative(x: Tensor, *, alpha: float) -> Tensor:
    return _leaky(x, alpha)


@decomposition("PRelu")
def sloped_where_negative(x: Tensor, slope: Tensor) -> Tensor:
    return x if x.dtype.kind == "u" else _leaky(x, slope)


@decomposition("ThresholdedRelu", widen=True)
def zero_up_to_threshold(x: Tensor, *, alpha: float) -> Tensor:
    return op.Where(x > alpha, x, 0)


@decomposition("Shrink", widen=True)
def moved_towards_zero(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    if is_integral(x) and (bias % 1 or lambd % 1 or x.dtype.kind == "u"):
        x = x.cast(FLOAT64)
    x = common(x)
    return op.Where(x < -lambd, x + bias, op.Where(x > lambd, x - bias, 0))


@decomposition("Elu", widen=True)
def expm1_where_negative(x: Tensor, *, alpha: float) -> Tensor:
    return op.Where(x < 0, alpha * op.Expm1(op.Where(x < 0, x, 0)), x)


@decomposition("Selu", widen=True)
def scaled_elu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return gamma * op.Elu(x, alpha=alpha)


@decomposition("Celu", widen=True)
def stretched_elu(x: Tensor, *, alpha: float) -> Tensor:
    require(alpha, "its alpha is 0")
    if alpha < 0:
        return op.Where(x < 0, alpha * op.Expm1(op.Where(x < 0, x, 0) / alpha), x)
    return op.Elu(x) if alpha == 1 else alpha * op.Elu(x / alpha)


def _decay(x: Tensor) -> Tensor:
    """exp(-|x|), written so that both sides have the right derivative at zero."""
    return op.Exp(op.Where(x < 0, x, -x))


@decomposition("Sigmoid", widen=True)
def logistic(x: Tensor) -> Tensor:
    """exp only sees negative numbers."""
    return op.Where(x < 0, _decay(x), 1) / (1 + _decay(x))


@decomposition("Softplus", widen=True)
def log_one_plus_exp(x: Tensor) -> Tensor:
    """exp only sees negative numbers."""
    return op.Where(x < 0, 0, x) + log1p_of_finite(_decay(x))


@decomposition("Softsign", widen=True)
def over_one_plus_magnitude(x: Tensor) -> Tensor:
    return x / (1 + op.Abs(x))


@decomposition("HardSigmoid", widen=True)
def clipped_line(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return op.Clip(alpha * x + beta, 0, 1)


@decomposition("HardSwish", widen=True)
def hard_sigmoid_gate(x: Tensor) -> Tensor:
    if x.dtype == FLOAT64:  # an attribute holds 1 / 6 only as a float32
        return x * op.Clip(x / 6 + 0.5, 0, 1)
    return x * op.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@decomposition("Mish", widen=True)
def softplus_gate(x: Tensor) -> Tensor:
    return x * op.Tanh(op.Softplus(x))


@decomposition("Swish", widen=True)
def sigmoid_gate(x: Tensor, *, alpha: float) -> Tensor:
    return x * op.Sigmoid(x if alpha == 1 else alpha * x)


@decomposition("Gelu", widen=True)
def gaussian_gate(x: Tensor, *, approximate: str) -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + op.Tanh(GELU_SLOPE * (x + GELU_CUBIC * (x * x * x))))
    require(approximate == "none", f"'{approximate}' is not an approximation that it has")
    return 0.5 * x * (1 + op.Erf(x / math.sqrt(2)))


def _twice_the_gate(x: Tensor, approximate: str) -> Tensor:
    only_if(approximate == "none", "it has no Erf")
    return op.Erf(x / math.sqrt(2)) + 1


@decomposition("Gelu", spelling=True)
def halved_first(x: Tensor, *, approximate: str) -> Tensor:
    return (0.5 * x) * _twice_the_gate(x, approximate)


@decomposition("Gelu", spelling=True)
def halved_gate(x: Tensor, *, approximate: str) -> Tensor:
    """As PyTorch's newer exporter writes it."""
    return x * (0.5 * _twice_the_gate(x, approximate))


@decomposition("Gelu", spelling=True)
def halved_last(x: Tensor, *, approximate: str) -> Tensor:
    """As its older one does."""
    return (x * _twice_the_gate(x, approximate)) * 0.5


@decomposition("SwiGLU", widen=True)
def swish_times_value(gate: Tensor, value: Tensor, *, alpha: float) -> Tensor:
    return op.Swish(gate, alpha=alpha) * value


@decomposition("GeGLU", widen=True)
def gelu_times_value(gate: Tensor, value: Tensor, *, approximate: str) -> Tensor:
    return op.Gelu(gate, approximate=approximate) * value


x = Capture("x")
_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gated_by(odd: Pattern) -> Pattern:
    return either(0.5 * x * (1 + odd), x * (0.5 + 0.5 * odd), 0.5 * (x + x * odd), 0.5 * x + 0.5 * x * odd)


def _cubic(slope: float) -> Pattern:
    return either(
        slope * (x + _CUBIC * x * x * x),
        slope * x * (1 + _CUBIC * x * x),
        x * (slope + slope * _CUBIC * x * x),
        slope * x + slope * _CUBIC * x * x * x,
    )


@fusion("Gelu", _gated_by(pattern.op.Erf(x / math.sqrt(2))))
def exact(_: Found) -> Fused:
    return Fused("Gelu", [x])


@fusion("Gelu", either(_gated_by(pattern.op.Tanh(_cubic(_SLOPE))), x * pattern.op.Sigmoid(_cubic(2 * _SLOPE))))
def with_tanh(_: Found) -> Fused:
    return Fused("Gelu", [x], {"approximate": "tanh"})
