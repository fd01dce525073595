"""Operators that find the positions of elements: TopK and NonZero."""

from collections.abc import Callable

import numpy as np

from prism_passes.analysis import Dim, Shaped, dims
from prism_passes.backend.codegen.expressions import F32, I32, I64, INDEX, Expr
from prism_passes.backend.emit import regions, views
from prism_passes.backend.emit.broadcasting import elementwise
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, lowers
from prism_passes.backend.linalg.indexing import gather_elements, scatter_rows
from prism_passes.backend.linalg.reduction import cumulative_sum
from prism_passes.dialect.types import BOOL, INT32, INT64

_MOST_INSERTED = 64
"""Insertion takes K steps for each element, and a sorting network about log2(N)^2 / 2."""


@lowers("TopK")
def top_k(
    f: FunctionBuilder, x: TensorValue, k: TensorValue, *, axis: int, largest: int, sorted: int, result: Shaped
) -> tuple[TensorValue, TensorValue]:
    """Always sorted. Of equal elements the first wins, and NaN is the largest, as in PyTorch."""
    axis, count = axis % x.rank, result.shape[axis]
    length, others = x.shape[axis], [other for other in range(x.rank) if other != axis]
    f.require(dims.less(length, 2**30), "the axis is longer than 2^30")
    moved = views.transpose(f, x, [*others, axis])
    rows = views.reshape(f, moved, [dims.product(moved.shape[:-1]), length])
    key_type = INT64 if x.dtype.itemsize == 8 else INT32
    keys = elementwise(f, key_type, lambda value: _key(value) if largest else ~_key(value), rows)
    if 0 in (rows.count, count):
        order = f.empty(INT32, [rows.shape[0], count])
    elif dims.at_most(count, _MOST_INSERTED) == 1:
        order = _by_insertion(f, keys, count)
    else:
        order = views.window(f, _by_network(f, keys), [0, 0], [rows.shape[0], count])
    order = views.reshape(f, f.cast(order, INT64), [*moved.shape[:-1], count])
    indices = views.transpose(f, order, [*range(axis), x.rank - 1, *range(axis, x.rank - 1)])
    return gather_elements(f, x, indices, axis=axis), indices


def _key(x: Expr) -> Expr:
    """A signed integer that orders as `x` does."""
    key = I64 if x.element.bits == 64 else I32
    if not x.element.is_float:
        return x.to(key) if x.element.is_signed else x.to(key) ^ -(2 ** (key.bits - 1))
    wide = x if key == I64 else x.to(F32)
    magnitude = abs(wide).reinterpreted(key)
    signed = (wide.reinterpreted(key) < 0).select(-magnitude, magnitude)
    return wide.is_nan().select(2 ** (key.bits - 1) - 1, signed)


def _by_insertion(f: FunctionBuilder, keys: TensorValue, count: Dim) -> TensorValue:
    keys, shape = views.unfused(f, keys, keys.shape), [keys.shape[0], count]
    best, places = f.full(keys.dtype, shape, np.iinfo(keys.dtype).min), f.full(INT32, shape, 2**31 - 1)
    text = (
        f"iree_linalg_ext.topk dimension(1) ins({keys.name} : {keys.type}) "
        f"outs({best.name}, {places.name} : {best.type}, {places.type}) "
        f"{f.block([keys, keys], Expr.__gt__, 'iree_linalg_ext')} -> {best.type}, {places.type}"
    )
    _, name = f.code.assign_many(text, 2)
    return views.opaque_reshape(f, TensorValue(INT32, shape, name), [dims.product(shape)])


def _by_network(f: FunctionBuilder, keys: TensorValue) -> TensorValue:
    """The positions in each row by descending key: a bitonic sort, whose comparisons all point one way."""
    length = keys.shape[1]

    def exchanged(order: TensorValue, stage: Dim, step: Dim) -> TensorValue:
        def body(own: Expr) -> Expr:
            row, here, bit = f.position(0), f.position(1), f.scalar(1) << f.scalar(stage - step)
            there = here ^ f.scalar(step).equals(0).select(bit * 2 - 1, bit)
            rival = f.extract(order, [row, (there < f.scalar(length)).select(there, here)])
            mine, theirs = (f.extract(keys, [row, place.to(INDEX)]) for place in (own, rival))
            wins = (mine > theirs) | (mine.equals(theirs) & (own < rival))
            return (wins ^ (here < there)).select(rival, own)

        return f.compute(INT32, keys.shape, body, [(order, [0, 1])])

    def repeated(count: Dim, first: TensorValue, change: Callable[[Dim, TensorValue], TensorValue]) -> TensorValue:
        (last,), _ = regions.repeat(f, count, 1, [first], lambda index, state: (1, [change(index, *state)], []))
        return last

    def merged(stage: Dim, order: TensorValue) -> TensorValue:
        return repeated(stage + 1, order, lambda step, before: exchanged(before, stage, step))

    stages = sum(dims.less(2**bit, length) for bit in range(30))
    return repeated(stages, f.compute(INT32, keys.shape, lambda: f.position(1)), merged)


@lowers("NonZero")
def non_zero(f: FunctionBuilder, x: TensorValue) -> TensorValue:
    if x.count == 0:
        return f.empty(INT64, [x.rank, 0])
    is_set = views.reshape(f, f.cast(x, BOOL), [x.count])
    f.require(dims.less(x.count, 2**31), "its input has 2^31 elements or more")
    ones = f.cast(is_set, INT32)  # IREE cannot sum these in int64 for CUDA
    total = f.accumulate(f.full(INT32, [], 0), Expr.__add__, [(ones, [0])])
    count = dims.maximum(f.integer(total, "the count"), 0)
    # Counted from 1, which leaves place 0 for all the zeros.
    numbers = cumulative_sum(f, ones, f.known(np.array(0)), exclusive=0, reverse=0)
    places = elementwise(f, INT64, lambda flag, number: flag.select(number, 0), is_set, numbers)
    positions = f.compute(INT64, [x.count], lambda: f.position(0))
    found = views.window(f, scatter_rows(f, f.full(INT64, [count + 1], 0), places, positions, 1, "none"), [1], [count])

    def coordinate(position: Expr) -> Expr:
        result, sizes = f.scalar(0), [f.scalar(dims.maximum(size, 1)) for size in x.shape]
        for axis, place in enumerate(position.to(INDEX).unraveled(sizes)):
            result = f.position(0).equals(axis).select(place, result)
        return result

    return f.compute(INT64, [x.rank, count], coordinate, [(found, [1])])
