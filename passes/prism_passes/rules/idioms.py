"""Short spellings that several families of rules share. A size is an int if it is static, else an int64 scalar."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import FLOAT32, FLOAT64, INT32, INT64, DType
from prism_passes.rewrite.tensor import Like, Size, Tensor, arange, constant, full, op, vector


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
    return size + op.Reshape(constant([0], INT64), vector([larger(excess, 0) + 1])).squeeze(0)


def zeros_like(x: Tensor) -> Tensor:
    return full(x.shape, 0, x.dtype)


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


def unbroadcast(gradient: Tensor, x: Tensor, y: Tensor, *, trailing: int = 0) -> Tensor:
    """Sum a gradient that is shaped like `y` over the axes along which `x` was broadcast, other than the last few."""
    if x.rank == 0:
        return gradient.sum(keepdims=False) if gradient.rank else gradient
    extra = gradient.rank - x.rank
    axes = range(-x.rank, -trailing)
    ones = [axis for axis in axes if x.type.size(axis) == 1 and gradient.type.size(axis) != 1]
    unsure = [axis for axis in axes if x.type.size(axis) is None and not x.has_size_of(y, axis)]
    if ones:
        total = gradient.sum([*range(extra), *ones]).squeeze(range(extra))
    else:
        total = gradient.sum(range(extra), keepdims=False)
    if not unsure:
        return total
    # Whether such an axis was broadcast shows only at run time. Split it into copies times size, one of which is 1,
    # and the axes to sum are constant.
    split: list[Size] = []
    copies = []
    for axis, size in enumerate(total.shape, start=-x.rank):
        if axis in unsure:
            copies.append(len(split))
            split += [op.Where(op.Equal(x.size(axis), 1), size, 1), x.size(axis)]
        else:
            split.append(size)
    return total.reshape(split).sum(copies, keepdims=False)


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


def is_known_zero(x: Tensor) -> bool:
    return x.constant is not None and not x.constant.astype(FLOAT64).any()


def lowest(dtype: DType) -> Tensor:
    return constant(np.iinfo(dtype).min if dtype.kind in "iu" else -math.inf, dtype)


def mirrored(x: Tensor) -> Tensor:
    """Reverses the order of all values of a type, and is its own inverse. Neg fails the lowest integer."""
    if x.dtype == types.BOOL:
        return ~x
    if is_integral(x):
        all_ones = ~np.zeros((), x.dtype)
        return constant(all_ones) - x
    return -x


def at_least_float32(x: Tensor) -> Tensor:
    return x.cast(types.widened(x.dtype))


def as_float(x: Tensor) -> Tensor:
    """Integers become the narrowest float that holds them, or float64."""
    if not is_integral(x):
        return x
    return x.cast(FLOAT32 if x.dtype.itemsize < 4 else FLOAT64)


def given(operand: Tensor | None) -> Tensor | None:
    """Older opsets write an absent operand as an empty one."""
    return None if operand is None or operand.type.shape == (0,) else operand


def plus(x: Tensor, *terms: Tensor | None) -> Tensor:
    """The sum with those terms that are there, in the type of x."""
    for term in terms:
        if term is not None:
            x = x + term.cast(x.dtype)
    return x
