"""TopK and Unique."""

import math

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import INT64
from prism_passes.rewrite import (
    Tensor,
    arange,
    concat,
    constant,
    decomposition,
    full,
    only_if,
    op,
    outputs_of,
    require,
    vector,
)
from prism_passes.rules.idioms import common, flat, flipped, is_integral, lowest, mirrored, positions, product, scalar

_MOST_UNROLLED_STEPS = 256
_MOST_PICKED = _MOST_RIVALS = 1024


def _keys(x: Tensor, axis: int, largest: int) -> Tensor:
    """What a TopK takes the largest of, along the last axis. NaN counts as infinity."""
    keys = common(x) if is_integral(x) else op.Where(op.IsNaN(x), math.inf, x)
    return (keys if largest else mirrored(keys)).swap(axis, -1)


def first_best(keys: Tensor, is_left: Tensor) -> Tensor:
    """The position on the last axis of the largest key that is left, or the length of the axis if none is."""
    is_best = is_left & op.Equal(keys, op.Where(is_left, keys, lowest(keys.dtype)).max(-1))
    from_the_end = op.Where(is_best, keys.size(-1) - positions(keys, -1), 0).max(-1)
    return keys.size(-1) - op.Max(from_the_end, 0)


def _picked(x: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    indices = indices.swap(axis, -1)
    return op.GatherElements(x, indices, axis=axis), indices


@decomposition("TopK", since=10, widen=True)
def one_at_a_time(x: Tensor, k: Tensor, *, axis: int, largest: int, sorted: int) -> tuple[Tensor, Tensor]:
    count = scalar(k).known("its K")
    only_if(0 < count <= _MOST_PICKED, f"its K is not from 1 to {_MOST_PICKED}")
    keys = _keys(x, axis, largest)
    is_left = constant(True)
    found = []
    for _ in range(count):
        found.append(first_best(keys, is_left))
        is_left = is_left & ~op.Equal(positions(keys, -1), found[-1])
    return _picked(x, concat(found, x.rank - 1), axis)


@decomposition("TopK", since=10, widen=True)
def by_counting_rivals(x: Tensor, k: Tensor, *, axis: int, largest: int, sorted: int) -> tuple[Tensor, Tensor]:
    """An element's place is the number of those that beat it. This compares all pairs at once."""
    is_few = k.constant is not None and 0 < k.constant.item() <= _MOST_PICKED
    length = x.type.size(axis)
    only_if(not is_few if length is None else length <= _MOST_RIVALS, "its pairs may be too many to hold")
    keys = _keys(x, axis, largest)
    index = arange(x.size(axis))
    own, rival = keys.unsqueeze(x.rank), keys.unsqueeze(x.rank - 1)
    is_beaten = (own < rival) | (op.Equal(own, rival) & (index < index.unsqueeze(1)))
    places = is_beaten.cast(INT64).sum(-1, keepdims=False).unsqueeze(x.rank - 1)
    indices = op.Where(op.Equal(places, arange(scalar(k)).unsqueeze(1)), index, 0).sum(-1, keepdims=False)
    return _picked(x, indices, axis)


_Entries = tuple[Tensor, Tensor]
"""Keys, and their positions, which decide ties."""


@decomposition("TopK", since=10, widen=True)
def by_bitonic_merges(x: Tensor, k: Tensor, *, axis: int, largest: int, sorted: int) -> tuple[Tensor, Tensor]:
    """Blocks of K are sorted, and then pairs of blocks are merged into their better half. It takes n log² K steps."""
    length = x.static_size(axis, "the length of its axis")
    only_if(length, "its axis is empty")
    width = 1 << max((length if k.constant is None else int(k.constant.item())) - 1, 0).bit_length()
    keys, blocks = _keys(x, axis, largest), -(-length // width)
    outer, rows = keys.shape[:-1], product(keys.shape[:-1])
    places = arange(length).cast(types.INT32).expand([rows, length])
    entries = _padded((keys.reshape([rows, length]), places), blocks * width - length, length)
    entries = entries[0].reshape([rows, blocks, width]), entries[1].reshape([rows, blocks, width])
    for size in (2 << level for level in range(width.bit_length() - 1)):
        entries = _cleaned(_exchanged(entries, size - 1), size // 4)
    while blocks > 1:
        entries, blocks = _padded(entries, blocks % 2, length), -(-blocks // 2)
        front = entries[0].slice(1, 0, blocks), entries[1].slice(1, 0, blocks)
        keys, places = (each.slice(1, blocks).take(np.arange(width)[::-1], 2) for each in entries)
        entries = _cleaned(_chosen(_beats(front, (keys, places)), front, (keys, places)), width // 2)
    best = entries[1].reshape([*outer, width]).slice(-1, 0, scalar(k)).cast(INT64)
    return _picked(x, best, axis)


def _padded(entries: _Entries, count: int, last: int) -> _Entries:
    """Along the second axis, with entries that lose to all."""
    keys, places = entries
    if not count:
        return entries
    sizes = [keys.shape[0], count, *keys.shape[2:]]
    return concat([keys, lowest(keys.dtype).expand(sizes)], 1), concat([places, full(sizes, last, places.dtype)], 1)


def _beats(own: _Entries, rival: _Entries) -> Tensor:
    return (rival[0] < own[0]) | (~(own[0] < rival[0]) & (own[1] < rival[1]))


def _chosen(condition: Tensor, first: _Entries, second: _Entries) -> _Entries:
    return op.Where(condition, first[0], second[0]), op.Where(condition, first[1], second[1])


def _exchanged(entries: _Entries, bits: int) -> _Entries:
    """Each place meets the one whose number differs in these bits, and the earlier gets the better entry."""
    own = np.arange(entries[0].static_size(2, "the width of its blocks"))
    rival = entries[0].take(own ^ bits, 2), entries[1].take(own ^ bits, 2)
    return _chosen(op.Xor(_beats(entries, rival), own > own ^ bits), entries, rival)


def _cleaned(entries: _Entries, distance: int) -> _Entries:
    """Sorts stretches of twice the distance that fall and rise only once."""
    return _cleaned(_exchanged(entries, distance), distance // 2) if distance else entries


@decomposition("TopK", since=11, widen=True)
def largest_of_mirrored(x: Tensor, k: Tensor, *, axis: int, largest: int, sorted: int) -> tuple[Tensor, Tensor]:
    """Before opset 11, it takes only the largest, and always sorts."""
    only_if(not (largest and sorted), "it takes the largest in order already")
    if not largest and not is_integral(x):  # a mirrored NaN would still count as the largest
        _, indices = outputs_of("TopK", 2, _keys(x, axis, largest), k, axis=x.rank - 1)
        return _picked(x, indices, axis)
    values, indices = outputs_of("TopK", 2, common(x) if largest else mirrored(common(x)), k, axis=axis)
    return values if largest else mirrored(values), indices


def _ascending_order(keys: Tensor) -> Tensor:
    """TopK is stable."""
    return outputs_of("TopK", 2, keys, vector([keys.size(0)]), largest=0)[1].sized([keys.size(0)])


def _lexicographic_order(rows: Tensor, width: int) -> Tensor:
    order = arange(rows.size(0))
    for column in reversed(range(width)):
        keys = op.Gather(rows, column, axis=1)
        order = op.Gather(order, _ascending_order(op.Gather(keys, order)))
    return order


def _placed_at(indices: Tensor, values: Tensor) -> Tensor:
    """For indices that are a permutation."""
    return op.ScatterElements(indices, indices, values)


@decomposition("Unique", widen=True)
def starts_of_sorted_runs(x: Tensor, *, axis: int | None, sorted: int) -> list[Tensor]:
    """As in NumPy, all NaNs are one value, which comes last."""
    require(x.dtype.kind != "O", "strings cannot be sorted")
    if axis is None:
        x, axis = flat(x), 0
    items, count = common(x).move(axis, 0), x.size(axis)
    rows = items.reshape([count, product(items.shape[1:])])
    width = rows.static_size(1, "the size of the slices that it compares")
    require(width <= _MOST_UNROLLED_STEPS, f"it compares slices of more than {_MOST_UNROLLED_STEPS} elements")
    if not is_integral(x):  # each element becomes two: whether it is NaN, and its value if it is not
        pairs = [op.IsNaN(rows).cast(x.dtype).unsqueeze(2), op.Where(op.IsNaN(rows), 0, rows).unsqueeze(2)]
        rows = concat(pairs, 2).resized([None, width := 2 * width])
    order = _lexicographic_order(rows, width)
    rows = op.Gather(rows, order)
    changes = (~op.Equal(rows.slice(0, 1), rows.slice(0, 0, -1))).cast(INT64).sum(1, keepdims=False)
    is_start = op.Concat([True], changes > 0, axis=0).slice(0, 0, count)
    starts = op.NonZero(is_start).squeeze(0)
    firsts = op.Gather(order, starts)
    counts = concat([starts, vector([count])], 0).slice(0, 1) - starts
    runs = _placed_at(order, op.CumSum(is_start.cast(INT64), 0) - 1)
    if not sorted:
        by_first = _ascending_order(firsts)
        firsts, counts = op.Gather(firsts, by_first), op.Gather(counts, by_first)
        runs = op.Gather(_placed_at(by_first, arange(by_first.size(0))), runs)
    return [op.Gather(x, firsts, axis=axis), firsts, runs, counts]


@decomposition("ArgMax", widen=True)
def first_position_of_maximum(x: Tensor, *, axis: int, keepdims: int, select_last_index: int) -> Tensor:
    """NaN counts as the largest value, as in NumPy."""
    x, axis = common(x), axis % x.rank
    is_best = op.Equal(x, x.max(axis))
    if not is_integral(x):
        has_nan = op.IsNaN(x).cast(types.INT32).max(axis) > 0
        is_best = (is_best & ~has_nan) | op.IsNaN(x)
    if select_last_index:
        return op.Where(is_best, positions(x, axis), 0).max(axis, keepdims=bool(keepdims))
    return x.size(axis) - op.Where(is_best, x.size(axis) - positions(x, axis), 0).max(axis, keepdims=bool(keepdims))


@decomposition("ArgMin", widen=True)
def arg_max_of_mirrored(x: Tensor, *, axis: int, keepdims: int, select_last_index: int) -> Tensor:
    return op.ArgMax(mirrored(common(x)), axis=axis, keepdims=keepdims, select_last_index=select_last_index)


def _register_last_index(kind: str) -> None:
    @decomposition(kind, since=12)
    def first_of_flipped(x: Tensor, *, axis: int, keepdims: int, select_last_index: int) -> Tensor:
        only_if(select_last_index, "it selects the first index already")
        from_the_end: Tensor = getattr(op, kind)(flipped(x, axis), axis=axis, keepdims=keepdims)
        return x.size(axis) - 1 - from_the_end


for _kind in "ArgMax", "ArgMin":
    _register_last_index(_kind)
