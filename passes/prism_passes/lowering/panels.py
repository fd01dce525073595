"""A weight that only a matrix product reads is stored in the order in which the kernel reads it.

With few rows on the left, the time goes to fetching the weight, and a panel of a wide matrix lies scattered in memory.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from prism_passes.dialect.node import Node
from prism_passes.dialect.types import Array
from prism_passes.lowering.function import Function
from prism_passes.lowering.tensor import Tensor

_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger")


def feeds_one_product(node: Node) -> bool:
    """Any other reader would need a second copy."""
    match node.program.users(node.results[0]):
        case [reader]:
            return reader.is_a(*_PRODUCTS) or (reader.is_a("Transpose") and feeds_one_product(reader))
    return False


@dataclass(frozen=True)
class _Panels:
    """Equal ones share a weight."""

    matrix: Callable[[], Array]
    is_transposed: bool
    columns: int

    def __call__(self) -> Array:
        matrix = self.matrix().T if self.is_transposed else self.matrix()
        starts = range(0, matrix.shape[1], self.columns)
        panels = np.zeros((len(starts), len(matrix), self.columns), matrix.dtype)
        for panel, start in zip(panels, starts, strict=True):
            part = matrix[:, start : start + self.columns]
            panel[:, : part.shape[1]] = part
        return panels


def in_panels(f: Function, x: Tensor, columns: int) -> Tensor | None:
    """[panels, rows, columns], if `x` is such a weight or its transpose."""
    matrix = (x.untransposed or x).movable_contents
    if matrix is None or x.rank != 2:
        return None
    shape = [math.ceil(x.shape[1] / columns), x.shape[0], columns]
    return f.weight(x.dtype, shape, _Panels(matrix, x.untransposed is not None, columns))
