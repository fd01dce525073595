"""Laying values out along the axes of a tensor."""

import itertools
import operator
from collections.abc import Sequence

from prism_passes.dialect.types import INT64
from prism_passes.rewrite.tensor import Size, Tensor, arange, op, vector
from prism_passes.rules.idioms.sizes import product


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


def _hits(axes: Tensor, rank: int) -> Tensor:
    """A matrix that says, for each axis of a tensor, which entry of `axes` names it."""
    return op.Equal(arange(rank).unsqueeze(1), from_front(axes, rank))


def per_axis(values: Tensor, axes: Tensor, rank: int, default: int) -> Tensor:
    """Values that are given for some axes, as a vector with an entry for every axis."""
    values = values.cast(INT64)
    # ReduceSum would round the large numbers that stand for the end of an axis, on runtimes that sum in float64.
    entry = op.Where(_hits(axes, rank), arange(values.size(0)) + 1, 0).sum(1, keepdims=False)
    return op.Gather(op.Concat([default], values, axis=0), entry)


def is_among(axes: Tensor, rank: int) -> Tensor:
    return _hits(axes, rank).cast(INT64).sum(1, keepdims=False) > 0


def as_rows(x: Tensor) -> Tensor:
    """A matrix with the same last axis."""
    return x if x.rank == 2 else x.reshape([product(x.shape[:-1]), x.shape[-1]])


def axes_from(x: Tensor, axis: int) -> range:
    """An axis and every one after it. A negative one needs no rank."""
    return range(axis, 0 if axis < 0 else x.rank)


def consecutive_parts(x: Tensor, sizes: Sequence[Size]) -> list[Tensor]:
    """Stretches of the last axis."""
    bounds = itertools.accumulate([0, *sizes], operator.add)
    return [x.slice(-1, start, stop) for start, stop in itertools.pairwise(bounds)]


def padded_at_end(x: Tensor, axis: int, count: Size, value: float | None = None) -> Tensor:
    pads: list[Size] = [0] * (2 * x.rank)
    pads[x.rank + axis % x.rank] = count
    return op.Pad(x, vector(pads), value)
