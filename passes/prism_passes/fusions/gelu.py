"""Gelu, exact and in its tanh form."""

import math

from prism_passes.matching.formula import Fused, formula
from prism_passes.matching.pattern import Found, Operand, Pattern, apply, either

x = Operand("x")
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


@formula("Gelu", _gated_by(apply("Erf", x / math.sqrt(2))))
def exact(_: Found) -> Fused:
    return Fused("Gelu", [x])


@formula("Gelu", either(_gated_by(apply("Tanh", _cubic(_SLOPE))), x * apply("Sigmoid", _cubic(2 * _SLOPE))))
def with_tanh(_: Found) -> Fused:
    return Fused("Gelu", [x], {"approximate": "tanh"})
