"""Operands that a kernel reads where they lie, though they are transposed or broadcast."""

from collections.abc import Sequence

from prism_passes.analysis import Dim, Shaped, dims
from prism_passes.analysis.shapes.layout import permutation
from prism_passes.dialect.program import Program, Value
from prism_passes.rewrite import require
from prism_passes.rewrite.algebra import Reader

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


def unrepeated(x: Value, axes: list[int], reader: Reader) -> tuple[Value, int] | None:
    """The heads before each was repeated, and how often."""
    chain = [x]
    for kinds in ("Reshape",), ("Expand",), ("Reshape", "Unsqueeze"):
        if not ((node := reader.program.producer(chain[-1])) and node.is_a(*kinds)):
            return None
        chain.append(node.operands[0])
    repeated, expanded, single, source = (reader.sizes(each) or () for each in chain)
    if len(source) != RANK or len(expanded) != RANK + 1 or axes[:2] != [0, 1]:
        return None
    (batch, heads, *rest), groups = source, expanded[2]
    expected = (batch, heads * groups, *rest), (batch, heads, groups, *rest), (batch, heads, 1, *rest)
    is_fixed = isinstance(heads, int) and isinstance(groups, int) and groups > 0 and heads > 0
    return (chain[-1], groups) if is_fixed and (repeated, expanded, single) == expected else None
