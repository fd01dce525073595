"""Telling a difference that rounding explains from a fault, by how far the original's results move under jitter."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnx_prism.verification.comparison import Difference, Tolerance, compare, distances, tensors_in, widened
from prism_passes.dialect import types
from prism_passes.dialect.types import Array

_MARGINS: Mapping[object, float] = dict.fromkeys(types.HALVES, 1.5)
_MARGIN, _MARGIN_OF_A_PROBE = 3, 8
_WIDEST_RTOL: Mapping[object, float] = {**dict.fromkeys(types.HALVES, 5e-2), types.FLOAT32: 1e-3, types.FLOAT64: 1e-6}
_SHARE_OF_TIES = 0.01
_UNSTABLE = 0.1
"""An element that moves by this share of itself has no value to speak of."""


@dataclass
class _Tensor:
    expected: Array
    actual: Array
    tolerance: Tolerance

    def __post_init__(self) -> None:
        self.errors, self.allowed = distances(self.expected, self.actual), self.tolerance.allowed(self.expected)
        self.spread = np.zeros(self.expected.shape)
        self.was_met = np.zeros(self.expected.shape, bool)
        """Whether jitter has given the candidate's very value, as at a tie."""

    def add(self, jittered: Array) -> None:
        self.spread = np.maximum(self.spread, distances(self.expected, jittered))
        self.was_met |= distances(jittered, self.actual) <= self.allowed

    def explained(self) -> Array:
        margin = _MARGINS.get(self.tolerance.type_for(self.expected.dtype), _MARGIN)
        return np.asarray(self.was_met | (self.errors <= self.allowed + margin * self.spread))

    def excused(self, *, is_probe: bool) -> Array:
        if self.expected.dtype.kind in "OSU":
            return self.was_met
        if is_probe:
            magnitudes = abs(widened(self.expected))
            is_unstable = self.spread > np.maximum(_UNSTABLE * magnitudes, self.allowed)
            is_near = self.errors <= self.allowed + _MARGIN_OF_A_PROBE * self.spread
            return np.asarray(self.was_met | is_near | is_unstable | ~np.isfinite(magnitudes))
        # Ordinary inputs must show that the models agree, so noise that drowns the results is no excuse.
        widest = _WIDEST_RTOL.get(self.tolerance.type_for(self.expected.dtype), 0)
        limit = np.maximum(replace(self.tolerance, rtol=widest).allowed(self.expected), widest / 1000)
        is_small = self.explained() & (self.errors <= limit)
        ties = self.was_met & ~is_small & (self.errors > self.allowed)
        return np.asarray(is_small | (ties & (np.count_nonzero(ties) <= _SHARE_OF_TIES * ties.size)))


class Noise:
    """Of one output that differs."""

    def __init__(self, expected: Any, actual: Any, tolerance: Tolerance, *, is_probe: bool) -> None:
        self._pair, self._tolerance, self._is_probe = (expected, actual), tolerance, is_probe
        before, after = tensors_in(expected), tensors_in(actual)
        self._shapes = _shapes(expected)
        self._tensors = {
            place: _Tensor(x, after[place], tolerance)
            for place, x in before.items()
            if place in after and (x.dtype, x.shape) == (after[place].dtype, after[place].shape)
        }
        self._changes_shape = False

    def add(self, jittered: Any) -> None:
        if _shapes(jittered) != self._shapes:
            self._changes_shape = True
            return
        tensors = tensors_in(jittered)
        for place, tensor in self._tensors.items():
            tensor.add(tensors[place])

    def difference(self) -> Difference:
        """What is left of it."""
        if self._changes_shape and self._is_probe:
            return Difference()
        with np.errstate(all="ignore"):
            excused = {place: tensor.excused(is_probe=self._is_probe) for place, tensor in self._tensors.items()}
        return compare(*self._pair, self._tolerance, excused)

    def as_large_as_the_difference(self) -> float | None:
        """How far the original's result moves, if that explains it all."""
        tensors = self._tensors.values()
        if len(tensors) == len(self._shapes) and all(tensor.explained().all() for tensor in tensors):
            return max(float(tensor.spread.max(initial=0)) for tensor in tensors)
        return None


def _shapes(value: Any) -> dict[object, tuple[int, ...]]:
    return {place: tensor.shape for place, tensor in tensors_in(value).items()}
