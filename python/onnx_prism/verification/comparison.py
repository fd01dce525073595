"""Comparing one output of two models."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import Array

# Relative tolerance, and the floor of the absolute one. Other types must be equal.
_DEFAULTS = {
    types.FLOAT64: (1e-9, 1e-12),
    types.FLOAT32: (5e-5, 1e-6),
    types.FLOAT16: (2e-3, 1e-4),
    types.BFLOAT16: (1.6e-2, 1e-3),
}
_NOISE_MARGIN = 3
_WIDEST_NOISE = 5e-2


def coarsest(dtypes: Iterable[types.DType | None]) -> types.DType | None:
    """The least precise of the float types among them."""
    floats = [dtype for dtype in dtypes if dtype is not None and dtype in _DEFAULTS]
    return max(floats, key=_DEFAULTS.__getitem__, default=None)


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None
    precisions: Mapping[str, types.DType] = field(default_factory=dict)
    """The type whose defaults apply to a float value of that name, if it is coarser than the value's own."""
    precision: types.DType | None = None

    def of(self, name: str) -> "Tolerance":
        return replace(self, precision=self.precisions.get(name))

    def allowed(self, expected: Array, dtype: types.DType) -> Array:
        default_rtol, floor = 0.0, 0.0
        if dtype in _DEFAULTS:
            default_rtol, floor = max(_DEFAULTS[each] for each in (dtype, self.precision) if each is not None)
        rtol = default_rtol if self.rtol is None else self.rtol
        atol = _default_atol(expected, rtol, floor) if self.atol is None else self.atol
        allowed: Array = atol + rtol * np.abs(expected)
        return allowed


def _default_atol(expected: Array, rtol: float, floor: float) -> float:
    """An element near zero may be off by as much as a typical element of its tensor."""
    magnitudes = np.unique(np.abs(expected[expected != 0]))
    if not magnitudes.size or not floor:
        return floor
    # For normal values both are the median, but the huge values of a mask cannot raise the first.
    typical = min(5 * magnitudes[magnitudes.size // 10], magnitudes[(magnitudes.size - 1) // 2])
    # The floor must not swallow a tensor whose values are all small.
    return float(max(rtol * typical, min(floor, magnitudes[-1] / 50)))


@dataclass(frozen=True)
class Difference:
    largest_error: float = 0.0
    problem: str | None = None
    elements: int = 0
    numbers: int = 0
    """How many of the elements were not NaN."""
    excess: float = 0.0
    """The most that an element is off, in multiples of its tolerance."""

    @classmethod
    def total(cls, problem: str) -> "Difference":
        return cls(np.inf, problem, excess=np.inf)

    def __or__(self, other: "Difference") -> "Difference":
        return Difference(
            max(self.largest_error, other.largest_error),
            self.problem or other.problem,
            self.elements + other.elements,
            self.numbers + other.numbers,
            max(self.excess, other.excess),
        )


def compare(expected: Any, actual: Any, tolerance: Tolerance) -> Difference:
    """Tensors; or sequences, maps and optionals of them."""
    if isinstance(expected, Mapping) and isinstance(actual, Mapping) and expected.keys() == actual.keys():
        return compare(list(expected.values()), [actual[key] for key in expected], tolerance)
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        difference = Difference()
        for pair in zip(expected, actual, strict=True):
            difference |= compare(*pair, tolerance)
        return difference
    if any(value is None or isinstance(value, list | Mapping) for value in (expected, actual)):
        return Difference() if expected is actual else Difference.total("its structure differs")
    return _compare_tensors(np.asarray(expected), np.asarray(actual), tolerance)


def is_rounding_noise(expected: Any, second_opinion: Any, actual: Any, tolerance: Tolerance) -> bool:
    """Whether a float16 result is about as near to one runtime's as another runtime's is.

    onnxruntime computes a chain of float16 operators in float32. Others round at each, which adds up in a deep model.
    """
    is_default = tolerance.rtol is None and tolerance.atol is None
    if not is_default or tolerance.precision is None or tolerance.precision != types.FLOAT16:
        return False
    widest = Tolerance(rtol=_WIDEST_NOISE)
    noise, difference = compare(expected, second_opinion, widest), compare(expected, actual, widest)
    return not (noise.problem or difference.problem) and difference.largest_error <= _NOISE_MARGIN * noise.largest_error


def _compare_tensors(expected: Array, actual: Array, tolerance: Tolerance) -> Difference:
    if expected.dtype.kind in "OSU":
        expected, actual = expected.astype(object), actual.astype(object)
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return Difference.total(f"it was {expected.dtype} {[*expected.shape]} and is {actual.dtype} {[*actual.shape]}")
    dtype, shape = expected.dtype, expected.shape
    expected, actual = expected.ravel(), actual.ravel()
    if dtype.kind == "O":
        errors = np.where(expected == actual, 0, np.inf)
        return _summary(expected, actual, errors, np.zeros(errors.shape), shape)
    wide = np.complex128 if dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        first, second = expected.astype(wide), actual.astype(wide)
        agree = (expected == actual) | (np.isnan(first) & np.isnan(second))
        distances = np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf)
        least = 1 if dtype.kind in "iu" else 0  # two int64 may differ and still be the same float64
        errors = np.where(agree, 0, distances.clip(least))
    allowed, finite = np.zeros(errors.shape), np.isfinite(first)
    if errors.any():
        allowed[finite] = tolerance.allowed(first[finite], np.finfo(dtype).dtype if dtype.kind == "c" else dtype)
    return _summary(first, second, errors, allowed, shape)


def _summary(expected: Array, actual: Array, errors: Array, allowed: Array, shape: tuple[int, ...]) -> Difference:
    problem, wrong = None, errors > allowed
    if wrong.any():
        worst = int(np.argmax(np.where(wrong, errors, -1)))
        where = f" at {[*map(int, np.unravel_index(worst, shape))]}" if shape else ""
        problem = f"it was {expected[worst]} and is {actual[worst]}{where}"
    with np.errstate(all="ignore"):
        excess = float(np.max(errors / allowed, where=errors > 0, initial=0))
    numbers = int(np.count_nonzero(expected == expected))
    return Difference(float(errors.max(initial=0)), problem, expected.size, numbers, excess)
