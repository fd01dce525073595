"""Functions of one element, which a kernel can apply as it stores its result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from prism_passes.analysis import Shaped
from prism_passes.backend.codegen import functions
from prism_passes.backend.codegen.expressions import F32, Expr
from prism_passes.backend.emit.broadcasting import elementwise
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels.vector_math import exp
from prism_passes.backend.selection import Kernel, selects
from prism_passes.dialect import types
from prism_passes.dialect.operators import KERNELS
from prism_passes.dialect.program import Node, Value
from prism_passes.rewrite import Tensor, pattern, require
from prism_passes.rewrite.algebra import Reader
from prism_passes.rewrite.fusion import Fused, fusion
from prism_passes.rewrite.pattern import Capture, Found, either
from prism_passes.rules.elementwise.activation import GELU_CUBIC, GELU_SLOPE

_LOG_OF_THE_TAIL = (
    *(-0.693147166, -0.797885686, -0.318296594, -0.0363936934, 0.00490431595),
    *(-0.000101088042, -0.000126541623, 2.67719262e-05, -1.92162208e-06),
)
"""A polynomial whose exp is the normal distribution's share beyond t, within 1e-8. From 10 on, that exp is 0."""


def _clip(x: Expr, low: float, high: float) -> Expr:
    """Unlike a maximum, a choice keeps NaN in one instruction."""
    x = x if low == -math.inf else (x < low).select(low, x)
    return x if high == math.inf else (x > high).select(high, x)


def _gelu(x: Expr) -> Expr:
    size = _clip(abs(x), -math.inf, 10)
    tail = exp(functions.polynomial(size, _LOG_OF_THE_TAIL, fused=True), is_at_most_zero=True)
    return _clip(x, 0, math.inf) - size * tail


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return _clip(x * alpha + beta, 0, 1)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "clip": _clip,
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * functions.sigmoid(x * (x * x * (2 * GELU_SLOPE * GELU_CUBIC) + 2 * GELU_SLOPE)),
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda x, alpha, beta: x * _hard_sigmoid(x, alpha, beta),
    "leaky_relu": lambda x, alpha: (x < 0).select(x * alpha, x),
    "over": lambda x, divisor: x / divisor,
    "plus": lambda x, term: x + term,
    "sigmoid": functions.sigmoid,
    "swish": lambda x: x * functions.sigmoid(x),
    "tanh": functions.tanh,
    "times": lambda x, factor: x * factor,
}


def applied(function: str, x: Expr, numbers: list[float]) -> Expr:
    """Takes from the list as many numbers as the function needs."""
    require(function in _FUNCTIONS, f"'{function}' is not a step that it has")
    count = _FUNCTIONS[function].__code__.co_argcount - 1
    require(len(numbers) >= count, f"its step '{function}' lacks a number")
    return _FUNCTIONS[function](x, *(numbers.pop(0) for _ in range(count)))


@dataclass(frozen=True)
class Activation(Kernel, name="activation"):
    """It is computed in float32, and by IREE's loops unless it becomes an epilogue."""

    function: str
    numbers: tuple[float, ...] = ()

    def launch(self, f: FunctionBuilder, result: Shaped, x: TensorValue) -> TensorValue:
        return elementwise(f, x.dtype, lambda value: applied(self.function, value.to(F32), [*self.numbers]), x)


def _activated(device: Device, x: Tensor, function: str, *numbers: float) -> Tensor:
    require(device.cpu and types.widened(x.dtype) == types.FLOAT32, "its kernel computes in float32")
    return Activation(function, numbers)(x)


@selects("Gelu", cost=0.5)
def gelu(device: Device, x: Tensor, *, approximate: str) -> Tensor:
    require(approximate in ("none", "tanh"), f"'{approximate}' is not an approximation that it has")
    return _activated(device, x, "gelu" if approximate == "none" else "gelu_tanh")


@selects("LeakyRelu", cost=0.5)
def leaky_relu(device: Device, x: Tensor, *, alpha: float) -> Tensor:
    return _activated(device, x, "leaky_relu", alpha)


@selects("HardSigmoid", cost=0.5)
def hard_sigmoid(device: Device, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return _activated(device, x, "hard_sigmoid", alpha, beta)


_x = Capture("x")


@fusion(
    "activation",
    pattern.op.Mul(_x, either(*(pattern.op[gate](_x).named("gate") for gate in ("Sigmoid", "HardSigmoid")))),
    domain=KERNELS,
    literal=True,
)
def gated(found: Found) -> Fused:
    gate, dtype = found.node("gate"), found.reader.float_type(found[_x])
    require(dtype == types.FLOAT32 and gate.only_user, "its gate is needed, or is not in float32")
    if gate.is_a("Sigmoid"):
        return Fused("activation", [_x], {"function": "swish"})
    numbers = [gate.attribute("alpha"), gate.attribute("beta")]
    return Fused("activation", [_x], {"function": "hard_swish", "numbers": numbers})


class Step(NamedTuple):
    function: str
    numbers: Sequence[float] = ()


def exact_number(value: Value | None, reader: Reader, rank: int) -> float | None:
    """A constant of one element that adds no axes, if an attribute can hold it."""
    array: Any = None if value is None else reader.constant(value)
    if array is None or array.size != 1 or array.ndim > rank:
        return None
    with np.errstate(over="ignore"):
        return float(array.item()) if array.astype(np.float32) == array else None


def step_of(node: Node, x: Value, reader: Reader) -> Step | None:
    """What the node does to each element of its operand x, if that is all that it does."""
    rank, (first, *others) = len(reader.shape(x) or ()), node.inputs
    if node.is_a("Add", "Max", "Min", "Mul") and len(others) == 1 and others[0] == x:
        first, others = x, [first]
    numbers = [exact_number(each, reader, rank) for each in others]
    if first != x or reader.float_type(x) is None or numbers.count(None) > sum(each is None for each in others):
        return None
    if node.is_a("prism.activation"):
        return Step(node.attribute("function"), node.attribute("numbers") or ())
    if node.is_a("Relu", "Clip"):
        low, high = (0.0, None) if node.is_a("Relu") else (*numbers, None, None)[:2]
        return Step("clip", (-math.inf if low is None else low, math.inf if high is None else high))
    if node.is_a("Sigmoid", "Tanh"):
        return Step(node.operator.kind.lower()) if reader.float_type(x) == types.FLOAT32 else None
    if len(numbers) != 1 or (number := numbers[0]) is None:
        return None
    steps = {
        "Add": Step("plus", [number]),
        "Div": Step("over", [number]),
        "Max": Step("clip", [number, math.inf]),
        "Min": Step("clip", [-math.inf, number]),
        "Mul": Step("times", [number]),
        "Sub": Step("plus", [-number]),
    }
    return steps[node.operator.kind] if node.is_a(*steps) else None
