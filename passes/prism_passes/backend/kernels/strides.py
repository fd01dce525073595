"""Operands that a kernel reads where they lie, though they are transposed or broadcast."""

from collections.abc import Sequence

from prism_passes.analysis import Dim, Shaped, dims
from prism_passes.analysis.shapes.layout import permutation
from prism_passes.dialect.program import Program, Value
from prism_passes.rewrite import require

RANK = 4
"""[batch, heads, rows, columns], of which a tensor may lack the first."""


def untransposed(program: Program, value: Value) -> tuple[Value, list[int]]:
    """What is stored, and the Transpose's permutation that makes the value of it."""
    axes = list(range(len(program.shape(value) or ())))
    while (node := program.producer(value)) and node.is_a("Transpose"):
        order = permutation(node.attribute("perm"), len(axes))
        value, axes = node.operands[0], [order[axis] for axis in axes]
    return value, axes


def in_rows(program: Program, value: Value) -> tuple[Value, list[int]]:
    """The same, but with the last axis staying the last."""
    source, axes = untransposed(program, value)
    return (source, axes) if axes[-1] == len(axes) - 1 else (value, sorted(axes))


def permuted(x: Shaped, axes: Sequence[int]) -> list[Dim]:
    require(sorted(axes) == list(range(x.rank)) and x.rank <= RANK, "its axes do not fit an operand")
    return [x.shape[axis] for axis in axes]


def of_full_rank(shape: Sequence[Dim]) -> list[Dim]:
    return [*[1] * (RANK - len(shape)), *shape]


def strides_of(x: Shaped, shape: Sequence[Dim], axes: Sequence[int] | None = None) -> list[Dim]:
    """For reading x, with its axes in this order, as a tensor of this shape of full rank."""
    strides = [0] * (RANK - x.rank)
    for axis, size in zip(range(x.rank) if axes is None else axes, shape[RANK - x.rank :], strict=True):
        moves = 1 if x.shape[axis] == size else dims.less(1, x.shape[axis])
        strides.append(moves * dims.product(x.shape[axis + 1 :]))
    return strides
