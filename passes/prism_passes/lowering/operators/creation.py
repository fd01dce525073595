"""Operators that make a tensor from shapes and a few numbers."""

import math

import numpy as np

from prism_passes.codegen.elements import I64, INDEX, is_small
from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.dialect.node import LARGEST_INLINE_CONSTANT
from prism_passes.dialect.types import INT64, Array
from prism_passes.errors import Refusal
from prism_passes.lowering import dims, views
from prism_passes.lowering.broadcasting import elementwise
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.function import Function
from prism_passes.lowering.indices import from_the_front
from prism_passes.lowering.registry import lowers
from prism_passes.lowering.tensor import Tensor, checked_axis


@lowers("Constant")
def constant(
    f: Function,
    *,
    value: Array | None,
    value_int: int | None,
    value_ints: list[int] | None,
    value_float: float | None,
    value_floats: list[float] | None,
    value_string: str | None,
    value_strings: list[str] | None,
    sparse_value: object,
) -> Tensor:
    for given, dtype in (
        (value, None),
        (value_int, INT64),
        (value_ints, INT64),
        (value_float, "f4"),
        (value_floats, "f4"),
    ):
        if given is not None and (array := np.asarray(given, dtype)).dtype != object:
            return f.known(array)
    raise Refusal("strings and sparse tensors are not compiled")


@lowers("Shape")
def shape(f: Function, x: Tensor, *, start: int, end: int | None) -> Tensor:
    return f.known(np.array(x.shape[start:end], object), INT64)


@lowers("Size")
def size(f: Function, x: Tensor) -> Tensor:
    return f.known(np.array(x.count, object), INT64)


@lowers("ConstantOfShape")
def constant_of_shape(f: Function, shape: Tensor, *, value: Array | None) -> Tensor:
    fill = np.zeros(1, np.float32) if value is None else value
    if fill.size != 1:
        raise Refusal("its value must have one element")
    sizes = [f.host.as_size(size) for size in f.integers(shape, "the shape")]
    if dims.are_static(sizes) and dims.product(sizes) <= LARGEST_INLINE_CONSTANT:
        return f.known(np.full(sizes, fill.reshape(()), fill.dtype))
    return f.full(fill.dtype, sizes, (fill.view(np.uint8) if is_small(fill.dtype) else fill).item())


@lowers("Range")
def range_(f: Function, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int) -> Tensor:
    """Half-precision ranges are computed in float32, which is as much as `stash_type` can ask for."""
    for bound in start, limit, delta:
        f.host.require_equal(bound.count, 1, "its inputs must be scalars")
    start, limit, delta = (views.reshape(f, bound, []) for bound in (start, limit, delta))
    if start.dtype in types.FLOATS:
        wide = [(f.cast(bound, types.widened(start.dtype)), ()) for bound in (start, delta)]
        length = _length_of_float_range(f, start, limit, delta)
        return f.compute(start.dtype, [length], lambda first, step: first + f.position(0).to(step.element) * step, wide)
    (first,), (last,), (step,) = (f.integers(bound, "its inputs") for bound in (start, limit, delta))
    f.host.require(dims.differs(step, 0), "delta is 0")
    length = dims.range_length(first, last, step)
    if dims.is_static(length) and length <= LARGEST_INLINE_CONSTANT:
        return f.known(np.array([first + step * index for index in range(length)], object), start.dtype)
    return f.compute(start.dtype, [length], lambda: f.position(0) * f.host.scalar(step) + f.host.scalar(first))


def _length_of_float_range(f: Function, *bounds: Tensor) -> Dim:
    no_end = "delta is 0, or a bound is not finite"
    numbers = [float(bound.constant) for bound in bounds if bound.constant is not None]
    if len(numbers) == len(bounds):
        first, last, step = numbers
        steps = (last - first) / step if step else math.nan
        f.host.require(int(math.isfinite(steps)), no_end)
        return max(math.ceil(steps), 0)

    def count(start: Scalar, limit: Scalar, delta: Scalar) -> Scalar:
        wide, most = f.code.widest_float, 2.0**31 if I64 in f.code.lacks else 2.0**62
        steps = ((limit.to(wide) - start.to(wide)) / delta.to(wide)).apply("math.ceil")
        return (abs(steps) < most).select(steps.maximum(0), -1).to(I64)

    (length,) = f.integers(elementwise(f, INT64, count, *bounds), "its inputs")
    return f.host.as_size(length, no_end)


@lowers("OneHot", since=11)
def one_hot(f: Function, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    f.host.require_equal(depth.count, 1, "its depth must be a scalar")
    f.host.require_equal(values.count, 2, "its values must be a pair")
    depth = depth if depth.known is not None else f.cast(depth, INT64)
    classes, pair = f.host.as_size(f.integers(depth, "its depth")[0]), views.reshape(f, values, [2])
    axis = checked_axis(axis, indices.rank + 1)

    def body(index: Scalar) -> Scalar:
        is_hot = from_the_front(index.to(INDEX), f.host.scalar(classes)).equals(f.position(axis))
        return is_hot.select(f.extract(pair, [f.host.scalar(1)]), f.extract(pair, [f.host.scalar(0)]))

    loops = [loop for loop in range(indices.rank + 1) if loop != axis]
    return f.compute(values.dtype, [*indices.shape[:axis], classes, *indices.shape[axis:]], body, [(indices, loops)])
