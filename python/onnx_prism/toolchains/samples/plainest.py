"""The plainest call of each operator that takes any rank."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_prism.toolchains.samples.operands import (
    Fixed,
    Sample,
    Shape,
    bits,
    call,
    codes,
    flags,
    indices,
    other_flags,
    other_steps,
    positive,
    sprinkled,
    steps,
    weight,
    x,
    y,
)
from prism_passes.dialect.types import Array


def _last(shape: Shape) -> int:
    return range(len(shape))[-1]


def _unary(kind: str, low: float = -3, high: float = 3) -> Callable[[Shape], Sample]:
    return lambda s: call(kind, x(*s, low=low, high=high))


def _binary(
    kind: str, first: Callable[..., Array], second: Callable[..., Array], **given: Any
) -> Callable[[Shape], Sample]:
    return lambda s: call(kind, first(*s), second(*s), **given)


def _on_last_axis(kind: str) -> Callable[[Shape], Sample]:
    return lambda s: call(kind, x(*s[:-1], s[-1]), axis=-1)


def _reduction(kind: str) -> Callable[[Shape], Sample]:
    low, high = {"ReduceLogSum": (0.5, 1.5), "ReduceLogSumExp": (90, 99), "ReduceProd": (0.5, 1.5)}.get(kind, (-3, 3))
    return lambda s: call(kind, x(*s, low=low, high=high), [_last(s)])


_UNARY = (
    *("Abs", "Asinh", "Atan", "Ceil", "Celu", "Cos", "Cosh", "Dropout", "Elu", "Erf", "Exp", "Floor", "Gelu"),
    *("HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Mish", "Neg", "Relu", "Selu", "Shape", "Shrink"),
    *("Sigmoid", "Sign", "Sin", "Sinh", "Size", "Softplus", "Softsign", "Swish", "Tanh", "ThresholdedRelu"),
)
_COMPARISONS = "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"
BROADCASTING = {
    **{kind: _binary(kind, x, y) for kind in ("Add", "Max", "Mean", "Min", "Mul", "Sub", "Sum")},
    **{kind: _binary(kind, steps, other_steps) for kind in _COMPARISONS},
    **{kind: _binary(kind, flags, other_flags) for kind in ("And", "Or", "Xor")},
    **{
        f"Bitwise{kind}": _binary(f"Bitwise{kind}", bits, lambda *s: y(*s).astype("i4"))
        for kind in ("And", "Or", "Xor")
    },
    "Div": _binary("Div", x, positive),
    "Mod": _binary("Mod", x, positive, fmod=1),
    "Pow": _binary("Pow", positive, lambda *s: positive(*s) / 2),
}
REDUCTIONS = [
    f"Reduce{x}" for x in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
]
OF_ANY_RANK: dict[str, Callable[[Shape], Sample]] = {
    "Reshape": lambda s: call("Reshape", x(*s), [*s[:0:-1], -1]),
    "Transpose": lambda s: call("Transpose", x(*s), perm=[*range(1, _last(s) + 1, 2), *range(0, len(s), 2)]),
    "Cast": lambda s: call("Cast", x(*s, low=0, high=5), to=6),
    "Concat": lambda s: call("Concat", x(*s), y(*s), axis=len(s) // 3),
    "Gather": lambda s: call("Gather", x(*s), indices(s[0], 4)),
    "Slice": lambda s: call("Slice", x(*s), [1], [3], [_last(s)]),
    "Expand": lambda s: call("Expand", x(*s[:-1], 1), list(s)),
    "Unsqueeze": lambda s: call("Unsqueeze", x(*s[1:]), [len(s) // 2]),
    "Squeeze": lambda s: call("Squeeze", x(*s[:-1], 1), [_last(s)]),
    "Where": lambda s: call("Where", other_flags(*s), x(*s), y(*s)),
    **BROADCASTING,
    **{kind: _unary(kind) for kind in _UNARY},
    **{kind: _unary(kind, -0.9, 0.9) for kind in ("Acos", "Asin", "Atanh", "Tan")},
    **{kind: _unary(kind, 1.1, 4) for kind in ("Acosh", "Log", "Reciprocal", "Sqrt")},
    **{kind: _reduction(kind) for kind in REDUCTIONS},
    **{kind: _on_last_axis(kind) for kind in ("Hardmax", "LogSoftmax", "LpNormalization", "Softmax")},
    "ArgMax": lambda s: call("ArgMax", x(*s), axis=_last(s)),
    "ArgMin": lambda s: call("ArgMin", x(*s), axis=_last(s)),
    "BatchNormalization": lambda s: call("BatchNormalization", x(*s), *[weight(s[1])] * 3, Fixed(positive(s[1]))),
    "BitShift": lambda s: call("BitShift", codes(*s), codes(*s) % 3, direction="RIGHT"),
    "BitwiseNot": lambda s: call("BitwiseNot", bits(*s)),
    "CastLike": lambda s: call("CastLike", x(*s), bits(1)),
    "Clip": lambda s: call("Clip", x(*s), 1, 2),
    "CumSum": lambda s: call("CumSum", x(*s), _last(s)),
    "Flatten": lambda s: call("Flatten", x(s[0], *s[1:])),
    "GatherElements": lambda s: call("GatherElements", x(*s), indices(s[-1], *s[:-1], 2), axis=_last(s)),
    "GatherND": lambda s: call("GatherND", x(*s), indices(2, 3, min(len(s), 2))),
    "IsInf": lambda s: call("IsInf", sprinkled(np.inf, *s)),
    "IsNaN": lambda s: call("IsNaN", sprinkled(np.nan, *s)),
    "LayerNormalization": lambda s: call("LayerNormalization", x(*s), weight(s[-1]), Fixed(y(s[-1]))),
    "MatMul": lambda s: call("MatMul", x(*s), y(*s[:-2], s[-1], 3)),
    "NonZero": lambda s: call("NonZero", steps(s[0], *s[1:])),
    "Not": lambda s: call("Not", flags(*s)),
    "OneHot": lambda s: call("OneHot", indices(4, *s[1:]), 4, Fixed(np.array([0, 1], "f4"))),
    "PRelu": lambda s: call("PRelu", x(*s), weight(s[1], *[1] * (len(s) - 2))),
    "Pad": lambda s: call("Pad", x(*s), [*[0] * _last(s), 1, *[0] * _last(s), 2]),
    "RMSNormalization": lambda s: call("RMSNormalization", x(*s), weight(s[-1])),
    "Round": lambda s: call("Round", np.asarray(np.round(2 * x(*s)) / 2)),
    "ScatterElements": lambda s: call("ScatterElements", x(*s), indices(s[-1], *s[:-1], 1), y(*s[:-1], 1), axis=-1),
    "ScatterND": lambda s: call("ScatterND", x(s[0], *s[1:]), np.array([[1], [0]]), y(2, *s[1:])),
    "Split": lambda s: call("Split", x(*s), [1, s[-1] - 1], axis=_last(s), outputs=2),
    "Tile": lambda s: call("Tile", x(*s), [*[1] * _last(s), 2]),
    "TopK": lambda s: call("TopK", x(*s), [2], outputs=2),
    "Trilu": lambda s: call("Trilu", x(*s[:-2], s[-2], s[-1])),
}
"""From a shape to the plainest call. It raises an IndexError, or is not valid, at a rank that the operator lacks."""
