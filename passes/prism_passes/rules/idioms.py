"""Short spellings that several families of rules share."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from prism_passes.dialect.types import INT32, INT64, DType
from prism_passes.errors import Inapplicable, Refusal
from prism_passes.rewrite.tensor import Like, Size, Tensor, arange, constant, op


def is_integral(x: Tensor) -> bool:
    return x.dtype.kind in "biu"


def common(x: Tensor) -> Tensor:
    """The same values, in a type for which runtimes have kernels."""
    if not is_integral(x) or x.dtype in (INT32, np.uint64):
        return x
    return x.cast(INT32 if x.dtype.itemsize < 4 else INT64)


def select(condition: Tensor, chosen: Tensor, other: Like) -> Tensor:
    """Where, also in the types for which onnxruntime lacks it."""
    carrier = INT64 if chosen.dtype == np.uint64 else common(chosen).dtype
    carried = other.cast(carrier) if isinstance(other, Tensor) else other
    return op.Where(condition, chosen.cast(carrier), carried).cast(chosen.dtype)


def zero(dtype: DType) -> Tensor:
    return constant("" if dtype.kind == "O" else 0, dtype)


def lowest(dtype: DType) -> Tensor:
    return constant(np.iinfo(dtype).min if dtype.kind in "iu" else -math.inf, dtype)


def scalar(x: Tensor) -> Tensor:
    """Exporters often give one element a shape of [1]."""
    return x.reshape([])


def flat(x: Tensor) -> Tensor:
    return x if x.type.rank == 1 else op.Reshape(x, [-1])


def product(sizes: Iterable[Size]) -> Size:
    listed = list(sizes)
    static = math.prod(size for size in listed if isinstance(size, int))
    return functools.reduce(operator.mul, [size for size in listed if isinstance(size, Tensor)], static)


def elements(values: Tensor, what: str) -> list[Size]:
    """The entries of a vector of integers: ints if it is a constant."""
    if values.constant is not None:
        return list(map(int, values.constant.ravel()))
    return [op.Gather(values.cast(INT64), index) for index in range(values.static_size(0, f"the length of {what}"))]


def is_exactly(size: Size, value: int) -> bool:
    return isinstance(size, int) and size == value


def with_size(x: Tensor, axis: int, *sizes: Size) -> list[Size]:
    """The shape of x, with these sizes in place of one axis."""
    return [*x.shape[: axis % x.rank], *sizes, *x.shape[axis % x.rank + 1 :]]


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


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """From the constant term up."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Refusal(otherwise)


def only_if(condition: object, otherwise: str) -> None:
    """Like `require`, for a rule that serves one form of its operator: the user is not told about the others."""
    if not condition:
        raise Inapplicable(otherwise)
