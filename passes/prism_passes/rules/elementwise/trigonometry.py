"""Trigonometric functions."""

import math

from prism_passes.dialect.types import FLOAT64
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.elementwise.exponential import polynomial, sign_and_magnitude


@decomposition("Tan", widen=True)
def sine_over_cosine(x: Tensor) -> Tensor:
    return op.Sin(x) / op.Cos(x)


@decomposition("Asin", widen=True)
def atan_of_legs(x: Tensor) -> Tensor:
    """1 - x * x would cancel near 1."""
    return op.Atan(x / op.Sqrt((1 - x) * (1 + x)))


@decomposition("Acos", widen=True)
def twice_the_half_angle(x: Tensor) -> Tensor:
    """pi / 2 - asin(x) would cancel near 1."""
    return 2 * op.Atan(op.Sqrt((1 - x) / (1 + x)))


@decomposition("Atan", widen=True)
def series_of_quarter_angle(x: Tensor) -> Tensor:
    """Below pi / 16, a few terms of Taylor's series reach the precision of the type."""
    sign, magnitude = sign_and_magnitude(x)
    is_steep = magnitude > 1
    tangent = op.Where(is_steep, 1 / op.Where(is_steep, magnitude, 1), magnitude)
    for _ in range(2):
        tangent = tangent / (1 + op.Sqrt(1 + tangent * tangent))
    terms = range(11 if x.dtype == FLOAT64 else 5)
    angle = tangent * polynomial(tangent * tangent, [4 * (-1) ** n / (2 * n + 1) for n in terms])
    return sign * op.Where(is_steep, math.pi / 2 - angle, angle)
