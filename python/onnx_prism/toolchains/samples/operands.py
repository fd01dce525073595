"""A sample, and its operands. An array is computed at run time; a number, a list or a `Fixed` array is a constant."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from prism_passes.dialect.types import Array

Shape: TypeAlias = Sequence[int]
IMAGE = 2, 4, 6, 5
SHAPES = {0: (), 1: (7,), 2: (3, 5), 3: (2, 3, 5), 5: (2, 3, 2, 3, 4), 6: (2, 3, 2, 3, 2, 4)}


@dataclass(frozen=True)
class Fixed:
    array: Array


@dataclass(frozen=True)
class Sample:
    kind: str
    inputs: Sequence[Any]
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: int = 1


def call(kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Sample:
    return Sample(kind, inputs, attributes, outputs)


def x(*shape: int, low: float = -3, high: float = 3, seed: int = 0) -> Array:
    """Evenly spread and shuffled, so that no two are so near that rounding could swap them."""
    values = np.linspace(low, high, int(np.prod(shape)) + 2, dtype="f4")[1:-1] + np.float32((high - low) / 997)
    return np.asarray(np.random.default_rng([seed, *shape]).permutation(values).reshape(shape))


def y(*shape: int) -> Array:
    return x(*shape, low=-2.3, high=2.9, seed=1)


def positive(*shape: int) -> Array:
    return x(*shape, low=0.5, high=3, seed=2)


def weight(*shape: int) -> Fixed:
    return Fixed(x(*shape, low=-0.6, high=0.6, seed=3))


def indices(size: int, *shape: int, low: int = 0) -> Array:
    return np.asarray(np.random.default_rng([size, *shape]).integers(low, size, shape))


def codes(*shape: int, dtype: str = "u1") -> Array:
    limits = np.iinfo(dtype)
    return np.asarray(np.random.default_rng(shape).integers(limits.min // 2, limits.max // 2, shape)).astype(dtype)


def flags(*shape: int) -> Array:
    return np.asarray(x(*shape) > 0)


def other_flags(*shape: int) -> Array:
    return np.asarray(y(*shape) > 0)


def steps(*shape: int) -> Array:
    """With ties."""
    return np.asarray(np.round(x(*shape)) + 0)


def other_steps(*shape: int) -> Array:
    return np.asarray(np.round(y(*shape)) + 0)


def bits(*shape: int) -> Array:
    return np.asarray(positive(*shape) * 9, "i4")


def sprinkled(value: float, *shape: int) -> Array:
    return np.where(flags(*shape), np.float32(value), y(*shape))
