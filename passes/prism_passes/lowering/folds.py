"""Combining the elements of a tensor along some of its axes."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from prism_passes.codegen.elements import I32, Element
from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import BOOL, DType
from prism_passes.lowering import dims
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.function import Function, Read
from prism_passes.lowering.tensor import Tensor

Combine: TypeAlias = Callable[[Scalar, Scalar], Scalar]

_GPU_BLOCK = 2048
"""A GPU folds in blocks of this length: one thread would be slow, and its float32 sum would lose digits."""


def limits(dtype: DType) -> tuple[float, float]:
    if dtype in types.FLOATS:
        return -math.inf, math.inf
    return (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def read_along(x: Tensor, axes: Sequence[int]) -> Read:
    """With the loops over these axes after all the others."""
    order = sorted(range(x.rank), key=lambda axis: axis in axes)
    return x, [order.index(axis) for axis in range(x.rank)]


def takes_blocks(f: Function, length: Dim) -> bool:
    return f.processor is None and dims.at_most(length, _GPU_BLOCK) != 1


def fold(
    f: Function,
    x: Tensor,
    axes: Sequence[int],
    dtype: DType,
    identity: float,
    combine: Combine,
    term: Callable[[Scalar], Scalar] = lambda value: value,
) -> Tensor:
    """Combine the `term` of each element, in `dtype`. The axes are dropped."""

    def include(so_far: Scalar, value: Scalar) -> Scalar:
        return combine(so_far, term(value).to(Element.of(dtype)))

    initial = f.full(dtype, [size for axis, size in enumerate(x.shape) if axis not in axes], identity)
    if x.count == 0 or not takes_blocks(f, dims.product(x.shape[axis] for axis in axes)):
        return f.accumulate(initial, include, [read_along(x, axes)])
    parts = _fold_blocks(f, x, sorted(axes), dtype, identity, include)
    return f.accumulate(initial, combine, [(parts, range(parts.rank))])


def _fold_blocks(
    f: Function, x: Tensor, axes: Sequence[int], dtype: DType, identity: float, include: Combine
) -> Tensor:
    """The last axis has one result for each block. The blocks interleave, so that threads read side by side."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    length = dims.product(x.shape[axis] for axis in axes)
    blocks, block_loop, step_loop = dims.steps_within(length, _GPU_BLOCK), len(kept), len(kept) + 1

    def step(so_far: Scalar, _: Scalar) -> Scalar:
        at = f.position(step_loop) * f.host.scalar(blocks) + f.position(block_loop)
        exists = at < f.host.scalar(length)
        sizes = [f.host.scalar(dims.maximum(x.shape[axis], 1)) for axis in axes]
        place = dict(zip(axes, exists.select(at, 0).unraveled(sizes), strict=True))
        place |= {axis: f.position(loop) for loop, axis in enumerate(kept)}
        return exists.select(include(so_far, f.extract(x, [place[axis] for axis in range(x.rank)])), so_far)

    steps = f.empty(types.INT32, [dims.minimum(length, _GPU_BLOCK)])  # only there to give the loop its length
    initial = f.full(dtype, [*(x.shape[axis] for axis in kept), blocks], identity)
    return f.accumulate(initial, step, [(steps, [step_loop])])


def forbid(f: Function, x: Tensor, is_bad: Callable[[Scalar], Scalar], message: str) -> None:
    """Fail the call if any element is bad. The work goes on meanwhile, so it must be safe on bad elements too."""
    if x.count != 0:
        flag = fold(f, x, range(x.rank), types.INT32, 0, operator.or_, lambda value: is_bad(value).to(I32))
        f.host.require_clear(flag.name, message)
