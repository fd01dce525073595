"""Sizes, which are ints if they are static and else int64 scalars."""

import functools
import math
import operator
from collections.abc import Iterable

from prism_passes.dialect import types
from prism_passes.dialect.types import INT64, DType
from prism_passes.rewrite.tensor import Size, Tensor, constant, full, op, vector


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


def size_as(size: Size, dtype: DType) -> Tensor:
    return size.cast(dtype) if isinstance(size, Tensor) else constant(size, dtype)


def as_size(value: Tensor) -> Size:
    whole = value.cast(types.INT64)
    return whole if whole.constant is None else int(whole.constant)


def larger(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else op.Max(a, b)


def smaller(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else op.Min(a, b)


def checked(size: Size, *, excess: Size) -> Size:
    """The size, in a model that fails at run time if `excess` is positive: no runtime makes two elements of one."""
    return size + op.Reshape(constant([0], INT64), vector([larger(excess, 0) + 1])).sized([1]).squeeze(0)


def zeros_like(x: Tensor) -> Tensor:
    return full(x.shape, 0, x.dtype)
