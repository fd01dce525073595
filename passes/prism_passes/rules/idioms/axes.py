"""Laying values out along the axes of a tensor."""

import math

from prism_passes.dialect.types import INT64
from prism_passes.rewrite.tensor import Size, Tensor, arange, op


def scalar(x: Tensor) -> Tensor:
    """Exporters often give one element a shape of [1]."""
    return x.reshape([])


def flat(x: Tensor) -> Tensor:
    return x if x.type.rank == 1 else op.Reshape(x, [-1])


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, or the last axis of a table, shaped to broadcast along one axis of a tensor."""
    return values.unsqueeze(range(values.rank, values.rank + rank - axis % rank - 1))


def positions(x: Tensor, axis: int) -> Tensor:
    """Each element's index along an axis, shaped to broadcast against x."""
    return along(arange(x.size(axis)), axis, x.rank)


def from_front(indices: Tensor, size: Size) -> Tensor:
    """Indices as int64, none of them negative."""
    indices = indices.cast(INT64)
    return op.Where(indices < 0, indices + size, indices)


def flipped(x: Tensor, axis: int) -> Tensor:
    return x.slice(axis % x.rank, -1, None, -1).sized([-1 if size is None else size for size in x.type.shape or ()])


def hits(axes: Tensor, rank: int) -> Tensor:
    """A matrix that says, for each axis of a tensor, which entry of `axes` names it."""
    return op.Equal(arange(rank).unsqueeze(1), from_front(axes, rank))


def per_axis(values: Tensor, axes: Tensor, rank: int, default: int) -> Tensor:
    """Values that are given for some axes, as a vector with an entry for every axis."""
    rows, given = hits(axes, rank), values.cast(INT64)
    # ReduceSum would round the large numbers that stand for the end of an axis, on runtimes that sum in float64.
    entry = op.Where(rows, arange(given.size(0)) + 1, 0).sum(1, keepdims=False)
    return op.Gather(op.Concat([default], given, axis=0), entry)


def is_among(axes: Tensor, rank: int) -> Tensor:
    return hits(axes, rank).cast(INT64).sum(1, keepdims=False) > 0


def given(operand: Tensor | None) -> Tensor | None:
    """Older opsets write an absent operand as an empty one."""
    return None if operand is None or operand.type.shape == (0,) else operand


def as_rows(x: Tensor) -> Tensor:
    return x if x.rank == 2 else x.reshape([math.prod(x.shape[:-1]), x.shape[-1]])


def axes_from(x: Tensor, axis: int) -> range:
    return range(axis % x.rank, x.rank)
