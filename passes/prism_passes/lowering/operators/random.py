"""Random tensors. An element is a hash of its position, of the node's seed, and of how often the node has run.

So the elements can be computed in any order, on any device.
"""

import functools
import math
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from prism_passes.codegen.elements import F32, I32, Element
from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.function import Function
from prism_passes.lowering.registry import lowers
from prism_passes.lowering.tensor import Tensor

_U32 = Element.of(np.dtype(np.uint32))
_BITS_OF_A_DRAW = 24  # all that float32 holds


@lowers("RandomUniform")
def uniform(f: Function, *, shape: Sequence[Dim], dtype: int, low: float, high: float, seed: float | None) -> Tensor:
    return _drawn(f, types.dtype_of(dtype), shape, seed, lambda first, _: first * (high - low) + low)


@lowers("RandomNormal")
def normal(f: Function, *, shape: Sequence[Dim], dtype: int, mean: float, scale: float, seed: float | None) -> Tensor:
    def box_muller(first: Scalar, second: Scalar) -> Scalar:
        radius = ((1 - first).apply("math.log") * -2).apply("math.sqrt")
        return radius * ((second - 0.5) * math.tau).apply("math.cos") * scale + mean

    return _drawn(f, types.dtype_of(dtype), shape, seed, box_muller)


@lowers("RandomUniformLike")
def uniform_like(f: Function, x: Tensor, *, dtype: int | None, low: float, high: float, seed: float | None) -> Tensor:
    return uniform(f, shape=x.shape, dtype=dtype or types.code_of(x.dtype), low=low, high=high, seed=seed)


@lowers("RandomNormalLike")
def normal_like(f: Function, x: Tensor, *, dtype: int | None, mean: float, scale: float, seed: float | None) -> Tensor:
    return normal(f, shape=x.shape, dtype=dtype or types.code_of(x.dtype), mean=mean, scale=scale, seed=seed)


def _drawn(
    f: Function, dtype: DType, shape: Sequence[Dim], seed: float | None, formula: Callable[[Scalar, Scalar], Scalar]
) -> Tensor:
    """The formula gets two independent numbers from 0 to below 1."""
    key = _next_key(f, seed)

    def element() -> Scalar:
        positions = [f.position(axis).to(_U32) for axis in range(len(shape))]
        first = functools.reduce(lambda so_far, position: _mixed(so_far ^ _mixed(position + 1)), positions, key)
        draws = [(bits >> 32 - _BITS_OF_A_DRAW).to(I32).to(F32) for bits in (first, _mixed(first + key))]
        return formula(*(draw * 2.0**-_BITS_OF_A_DRAW for draw in draws))

    return f.compute(dtype, shape, element)


def _next_key(f: Function, seed: float | None) -> Scalar:
    counter = f"@draws{len(f.globals)}"
    f.globals.append(f"util.global private mutable {counter} = 0 : i32")
    count = f.code.value(f"util.global.load {counter} : i32", _U32)
    f.code.lines.append(f"util.global.store {(count + 1).name}, {counter} : i32")
    return _mixed(_mixed(count) ^ zlib.crc32((counter if seed is None else repr(seed)).encode()))


def _mixed(bits: Scalar) -> Scalar:
    """MurmurHash3's last step: each bit of the result depends on every bit given."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
