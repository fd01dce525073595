"""The labels of a loss. Everything is masked with Where and never with Mul: a masked value may be infinite or NaN."""

import math

import numpy as np

from prism_passes.dialect.types import INT64
from prism_passes.rewrite.tensor import Tensor, op

_LETTERS_OF_FURTHER_AXES = "defghijklmopqrstuvwxyz"


class Labels:
    """A graph cannot raise, so a label outside the classes makes its row NaN rather than quietly something else."""

    def __init__(self, labels: Tensor, log_prob: Tensor, ignore_index: int | Tensor | None) -> None:
        labels = labels.cast(INT64)
        self._log_prob = log_prob
        self.ignored = None if ignore_index is None else op.Equal(labels, ignore_index)
        in_range = (labels > -1) & (labels < log_prob.size(1))
        self._counted = in_range if self.ignored is None else in_range & ~self.ignored
        self.index = op.Where(self._counted, labels, 0)

    def one_hot(self) -> Tensor:
        """In float32, the one float type in which onnxruntime has OneHot."""
        return op.OneHot(self.index, self._log_prob.size(1), np.array([0, 1], np.float32), axis=1)

    def weights_by_einsum(self, weights: Tensor | None) -> Tensor:
        """The weight of each row: that of its class, and 0 if it is ignored."""
        if weights is None:
            return self.weights_by_gather(None)
        rank = self._log_prob.type.rank
        rest = "..." if rank is None else _LETTERS_OF_FURTHER_AXES[: rank - 2]
        picked = op.Einsum(self.one_hot().cast(weights.dtype), weights, equation=f"nc{rest},c->n{rest}")
        return op.Where(self._counted, picked, 0)

    def weights_by_gather(self, weights: Tensor | None) -> Tensor:
        if weights is None:
            return self._counted.cast(self._log_prob.dtype)
        return op.Where(self._counted, op.Gather(weights, self.index), 0)

    def without_ignored(self, rows: Tensor) -> Tensor:
        """For a tensor with a class axis."""
        return rows if self.ignored is None else op.Where(self.ignored.unsqueeze(1), 0, rows)

    def masked(self, rows: Tensor) -> Tensor:
        """0 in a row that is ignored, and NaN in one whose label is not a class."""
        nan = np.array(math.nan, rows.dtype)
        uncounted = nan if self.ignored is None else op.Where(self.ignored, 0, nan)
        return op.Where(self._counted, rows, uncounted)
