"""Combining the elements of a tensor along some of its axes."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from prism_passes.analysis import Dim, Shaped, dims
from prism_passes.analysis.shapes.indexing import require_indices
from prism_passes.backend.codegen.expressions import I32, INDEX, Element, Expr
from prism_passes.backend.emit.function import FunctionBuilder, Read, TensorValue
from prism_passes.dialect import types
from prism_passes.dialect.types import BOOL, DType

Combine: TypeAlias = Callable[[Expr, Expr], Expr]

_GPU_BLOCK = 2048
"""A GPU folds in blocks of this length: one thread would be slow, and its float32 sum would lose digits."""


def limits(dtype: DType) -> tuple[float, float]:
    if dtype in types.FLOATS:
        return -math.inf, math.inf
    return (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def read_along(x: TensorValue, axes: Sequence[int]) -> Read:
    """With the loops over these axes after all the others."""
    order = sorted(range(x.rank), key=lambda axis: axis in axes)
    return x, [order.index(axis) for axis in range(x.rank)]


def takes_blocks(f: FunctionBuilder, length: Dim) -> bool:
    return f.processor is None and dims.at_most(length, _GPU_BLOCK) != 1


def fold(
    f: FunctionBuilder,
    x: TensorValue,
    axes: Sequence[int],
    dtype: DType,
    identity: float,
    combine: Combine,
    term: Callable[[Expr], Expr] = lambda value: value,
) -> TensorValue:
    """Combine the `term` of each element, in `dtype`. The axes are dropped."""

    def include(so_far: Expr, value: Expr) -> Expr:
        return combine(so_far, term(value).to(Element.of(dtype)))

    initial = f.full(dtype, [size for axis, size in enumerate(x.shape) if axis not in axes], identity)
    if x.count == 0 or not takes_blocks(f, dims.product(x.shape[axis] for axis in axes)):
        return f.accumulate(initial, include, [read_along(x, axes)])
    parts = _fold_blocks(f, x, sorted(axes), dtype, identity, include)
    return f.accumulate(initial, combine, [(parts, range(parts.rank))])


def _fold_blocks(
    f: FunctionBuilder, x: TensorValue, axes: Sequence[int], dtype: DType, identity: float, include: Combine
) -> TensorValue:
    """The last axis has one result for each block. The blocks interleave, so that threads read side by side."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    length = dims.product(x.shape[axis] for axis in axes)
    blocks, block_loop, step_loop = dims.steps_within(length, _GPU_BLOCK), len(kept), len(kept) + 1

    def step(so_far: Expr, _: Expr) -> Expr:
        at = f.position(step_loop) * f.scalar(blocks) + f.position(block_loop)
        exists = at < f.scalar(length)
        sizes = [f.scalar(dims.maximum(x.shape[axis], 1)) for axis in axes]
        place = dict(zip(axes, exists.select(at, 0).unraveled(sizes), strict=True))
        place |= {axis: f.position(loop) for loop, axis in enumerate(kept)}
        return exists.select(include(so_far, f.extract(x, [place[axis] for axis in range(x.rank)])), so_far)

    steps = f.empty(types.INT32, [dims.minimum(length, _GPU_BLOCK)])  # only there to give the loop its length
    initial = f.full(dtype, [*(x.shape[axis] for axis in kept), blocks], identity)
    return f.accumulate(initial, step, [(steps, [step_loop])])


def forbid(f: FunctionBuilder, x: TensorValue, is_bad: Callable[[Expr], Expr], message: str) -> None:
    """Fail the call if any element is bad. The work goes on meanwhile, so it must be safe on bad elements too."""
    if x.count != 0:
        flag = fold(f, x, range(x.rank), types.INT32, 0, operator.or_, lambda value: is_bad(value).to(I32))
        f.require_clear(flag.name, message)


def check_indices(f: FunctionBuilder, indices: TensorValue, size: Dim) -> None:
    message = require_indices(f, indices, size)
    if indices.count == 0 or indices.constant is not None:
        return
    # Clamping needs an entry to clamp to.
    f.require(dims.either(dims.less(0, size), dims.equal(indices.count, 0)), message)
    forbid(f, indices, lambda index: is_outside(index.to(INDEX), f.scalar(size)), message)


def is_outside(index: Expr, size: Expr) -> Expr:
    return (index >= size) | (index < -size)


def from_the_front(index: Expr, size: Expr) -> Expr:
    return (index < 0).select(index + size, index)


def clamped(index: Expr, size: Expr) -> Expr:
    return from_the_front(index, size).minimum(size - 1).maximum(0)


def require_within(f: FunctionBuilder, indices: Shaped, data: TensorValue, axis: int) -> None:
    f.require(int(indices.rank == data.rank), "its data and indices differ in rank")
    for other in range(data.rank):
        if other != axis:
            f.require(dims.at_most(indices.shape[other], data.shape[other]), "its indices are larger than its data")
