"""The gradient operators of activations, Dropout and Div."""

from prism_passes.rewrite.gradient import Gradients
from prism_passes.rewrite.rule import MICROSOFT, decomposition
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.gradients.elementwise import (
    SLOPES,
    leaking,
    masked_and_rescaled,
    of_gaussian_gate,
    of_quotient,
    where_positive,
)
from prism_passes.rules.idioms.optional import plus


@decomposition("DropoutGrad", domain=MICROSOFT, widen=True)
def kept_and_rescaled(
    dy: Tensor, mask: Tensor, ratio: Tensor | None = None, training_mode: Tensor | None = None, *, seed: int = 0
) -> Tensor:
    return masked_and_rescaled(dy, mask, ratio)


@decomposition("ReluGrad", domain=MICROSOFT)
def relu_gradient(dy: Tensor, x: Tensor) -> Tensor:
    return where_positive(dy, x, x)


@decomposition("LeakyReluGrad", domain=MICROSOFT)
def leaky_relu_gradient(dy: Tensor, y: Tensor, *, alpha: float = 0.01) -> Tensor:
    return leaking(dy, y, y, alpha=alpha)


@decomposition("SigmoidGrad", domain=MICROSOFT, widen=True)
def sigmoid_gradient(dy: Tensor, y: Tensor) -> Tensor:
    return dy * SLOPES["Sigmoid"](y, y)


@decomposition("TanhGrad", domain=MICROSOFT, widen=True)
def tanh_gradient(dy: Tensor, y: Tensor) -> Tensor:
    return dy * SLOPES["Tanh"](y, y)


@decomposition("GeluGrad", domain=MICROSOFT, widen=True)
@decomposition("BiasGeluGrad_dX", domain=MICROSOFT, widen=True)
def gelu_gradient(dy: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return of_gaussian_gate(dy, dy, plus(x, bias), approximate="none")


@decomposition("FastGeluGrad", domain=MICROSOFT, widen=True)
@decomposition("BiasFastGeluGrad_dX", domain=MICROSOFT, widen=True)
def fast_gelu_gradient(dy: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return of_gaussian_gate(dy, dy, plus(x, bias), approximate="tanh")


@decomposition("QuickGeluGrad", domain=MICROSOFT, widen=True)
def quick_gelu_gradient(dy: Tensor, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    gate = op.Sigmoid(alpha * x)
    return dy * gate * (1 + alpha * x * (1 - gate))


@decomposition("DivGrad", domain=MICROSOFT, widen=True)
def division_gradient(dy: Tensor, a: Tensor, b: Tensor) -> Gradients:
    return of_quotient(dy, a / b, a, b)
