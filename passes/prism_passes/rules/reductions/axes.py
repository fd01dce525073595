"""The axes of a Reduce operator, which its rules and its gradient read alike."""

from collections.abc import Callable

import numpy as np

from prism_passes.rewrite.tensor import Size, Tensor, op
from prism_passes.rules.idioms.optional import given
from prism_passes.rules.idioms.sizes import product


class Reduction:
    """The axes may be absent, constant, or known only at run time."""

    def __init__(self, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int) -> None:
        self.axes = given(axes)
        self.keepdims = keepdims
        self._noop_with_empty_axes = noop_with_empty_axes

    @property
    def is_noop(self) -> bool:
        return self.axes is None and bool(self._noop_with_empty_axes)

    def listed_axes(self, x: Tensor) -> list[int]:
        """In order, from the front, and none twice."""
        if self.axes is None:
            return [] if self.is_noop else list(range(x.rank))
        return sorted({axis % x.rank for axis in np.ravel(self.axes.known("its axes")).tolist()})

    def apply(self, kind: str, x: Tensor) -> Tensor:
        """Another Reduce operator, over the same axes."""
        return self._emit(kind, x, self.keepdims)

    def apply_keeping_axes(self, kind: str, x: Tensor) -> Tensor:
        return self._emit(kind, x, 1)

    def with_axes_back(self, result: Tensor) -> Tensor:
        """A result, or its gradient, in a shape that broadcasts against the input."""
        return result if self.keepdims or self.axes is None else op.Unsqueeze(result, self.axes)

    def count(self, x: Tensor, result: Tensor) -> Size:
        """How many elements of x go into each of the result."""
        if x.type.rank is not None and (self.axes is None or self.axes.constant is not None):
            return product(x.shape[axis] for axis in self.listed_axes(x))
        return op.Size(x) // op.Max(op.Size(result), 1)

    def _emit(self, kind: str, x: Tensor, keepdims: int) -> Tensor:
        emit: Callable[..., Tensor] = getattr(op, kind)
        if self.is_noop:
            return x
        if self.axes is None or self.axes.constant is None or x.type.rank is None:
            return emit(x, self.axes, keepdims=keepdims, noop_with_empty_axes=self._noop_with_empty_axes)
        # onnxruntime leaves an empty tensor unreduced along a negative axis.
        return emit(x, self.listed_axes(x), keepdims=keepdims)
