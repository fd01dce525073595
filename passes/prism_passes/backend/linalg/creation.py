"""Operators that make a tensor.

A random element is a hash of its position, its seed, and how often its node has run, so any order will do.
"""

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from prism_passes.analysis import Dim, Shaped
from prism_passes.analysis.shapes.layout import NO_END
from prism_passes.backend.codegen.expressions import F32, I32, I64, INDEX, Element, Expr, is_small
from prism_passes.backend.emit import views
from prism_passes.backend.emit.broadcasting import elementwise
from prism_passes.backend.emit.folds import from_the_front
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, lowers
from prism_passes.dialect import types
from prism_passes.dialect.types import INT64, Array, DType
from prism_passes.errors import Refusal


@lowers("Constant", "Shape", "Size")
def unknown(f: FunctionBuilder, *inputs: TensorValue, **_: Any) -> TensorValue:
    """The host knows the results of all the others."""
    raise Refusal("strings and sparse tensors are not compiled")


@lowers("ConstantOfShape")
def constant_of_shape(f: FunctionBuilder, shape: TensorValue, *, value: Array | None, result: Shaped) -> TensorValue:
    fill = np.zeros(1, np.float32) if value is None else value
    return f.full(fill.dtype, result.shape, (fill.view(np.uint8) if is_small(fill.dtype) else fill).item())


@lowers("Range")
def range_(f: FunctionBuilder, *bounds: TensorValue, stash_type: int, result: Shaped | None = None) -> TensorValue:
    """Half-precision ranges are computed in float32, which is as much as `stash_type` can ask for."""
    start, limit, delta = (views.reshape(f, bound, []) for bound in bounds)
    shape = result.shape if result else [_length_of_float_range(f, start, limit, delta)]
    if start.dtype in types.FLOATS:
        wide = [(f.cast(bound, types.widened(start.dtype)), ()) for bound in (start, delta)]
        return f.compute(start.dtype, shape, lambda first, step: first + f.position(0).to(step.element) * step, wide)
    first, step = (f.scalar(f.integer(bound, "each input")) for bound in bounds[::2])
    return f.compute(start.dtype, shape, lambda: f.position(0) * step + first)


def _length_of_float_range(f: FunctionBuilder, *bounds: TensorValue) -> Dim:
    def count(start: Expr, limit: Expr, delta: Expr) -> Expr:
        wide, most = f.code.widest_float, 2.0**31 if I64 in f.code.lacks else 2.0**62
        steps = ((limit.to(wide) - start.to(wide)) / delta.to(wide)).apply("math.ceil")
        return (abs(steps) < most).select(steps.maximum(0), -1).to(I64)

    (length,) = f.integers(elementwise(f, INT64, count, *bounds), "its inputs")
    return f.as_size(length, NO_END)


@lowers("OneHot")
def one_hot(
    f: FunctionBuilder, indices: TensorValue, depth: TensorValue, values: TensorValue, *, axis: int, result: Shaped
) -> TensorValue:
    axis, pair = axis % result.rank, views.reshape(f, values, [2])

    def body(index: Expr) -> Expr:
        is_hot = from_the_front(index.to(INDEX), f.scalar(result.shape[axis])).equals(f.position(axis))
        return is_hot.select(f.extract(pair, [f.scalar(1)]), f.extract(pair, [f.scalar(0)]))

    loops = [loop for loop in range(indices.rank + 1) if loop != axis]
    return f.compute(values.dtype, result.shape, body, [(indices, loops)])


_U32 = Element.of(np.dtype(np.uint32))
_BITS_OF_A_DRAW = 24  # all that float32 holds


@lowers("RandomUniform")
def uniform(
    f: FunctionBuilder, *, shape: Sequence[Dim], dtype: int, low: float, high: float, seed: float | None
) -> TensorValue:
    return _drawn(f, types.dtype_of(dtype), shape, seed, lambda first, _: first * (high - low) + low)


@lowers("RandomNormal")
def normal(
    f: FunctionBuilder, *, shape: Sequence[Dim], dtype: int, mean: float, scale: float, seed: float | None
) -> TensorValue:
    def box_muller(first: Expr, second: Expr) -> Expr:
        radius = ((1 - first).apply("math.log") * -2).apply("math.sqrt")
        return radius * ((second - 0.5) * math.tau).apply("math.cos") * scale + mean

    return _drawn(f, types.dtype_of(dtype), shape, seed, box_muller)


@lowers("RandomUniformLike")
def uniform_like(
    f: FunctionBuilder, x: TensorValue, *, dtype: int | None, low: float, high: float, seed: float | None
) -> TensorValue:
    return uniform(f, shape=x.shape, dtype=dtype or types.code_of(x.dtype), low=low, high=high, seed=seed)


@lowers("RandomNormalLike")
def normal_like(
    f: FunctionBuilder, x: TensorValue, *, dtype: int | None, mean: float, scale: float, seed: float | None
) -> TensorValue:
    return normal(f, shape=x.shape, dtype=dtype or types.code_of(x.dtype), mean=mean, scale=scale, seed=seed)


def _drawn(
    f: FunctionBuilder, dtype: DType, shape: Sequence[Dim], seed: float | None, formula: Callable[[Expr, Expr], Expr]
) -> TensorValue:
    """The formula gets two independent numbers from 0 to below 1."""
    key = _next_key(f, seed)

    def element() -> Expr:
        positions = [f.position(axis).to(_U32) for axis in range(len(shape))]
        first = functools.reduce(lambda so_far, position: _mixed(so_far ^ _mixed(position + 1)), positions, key)
        draws = [(bits >> 32 - _BITS_OF_A_DRAW).to(I32).to(F32) for bits in (first, _mixed(first + key))]
        return formula(*(draw * 2.0**-_BITS_OF_A_DRAW for draw in draws))

    return f.compute(dtype, shape, element)


def _next_key(f: FunctionBuilder, seed: float | None) -> Expr:
    counter = f"@draws{len(f.globals)}"
    f.globals.append(f"util.global private mutable {counter} = 0 : i32")
    count = f.code.value(f"util.global.load {counter} : i32", _U32)
    f.code.lines.append(f"util.global.store {(count + 1).name}, {counter} : i32")
    return _mixed(_mixed(count) ^ zlib.crc32((counter if seed is None else repr(seed)).encode()))


def _mixed(bits: Expr) -> Expr:
    """MurmurHash3's last step: each bit of the result depends on every bit given."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
