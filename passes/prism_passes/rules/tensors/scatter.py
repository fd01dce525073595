"""Scatters: into each other, into one that does not reduce, and into no scatter at all. Indices may repeat."""

from collections.abc import Callable

from prism_passes.dialect.types import FLOATS, INT64
from prism_passes.rewrite import decomposition, only_if, require
from prism_passes.rewrite.tensor import Tensor, arange, concat, current_opset, full, op
from prism_passes.rules.idioms import along, common, flat, from_front, is_integral, mirrored, positions, product, select
from prism_passes.rules.tensors.indexing import element_coordinates, linear_index, rows_and_index, sums_of_rows

_MOST_MASKED_TERMS_OF_A_PRODUCT = 2**20
# How two values are combined, how many, and what stands for an update that goes elsewhere: None for the old value.
_REDUCTIONS = {
    "add": (op.Add, op.ReduceSum, 0),
    "mul": (op.Mul, op.ReduceProd, 1),
    "max": (op.Max, op.ReduceMax, None),
    "min": (op.Min, op.ReduceMin, None),
}


@decomposition("Scatter", since=9)
def renamed(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int) -> Tensor:
    return op.ScatterElements(x, indices, updates, axis=axis)


@decomposition("ScatterND")
def into_merged_axes(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str) -> Tensor:
    rows, index = rows_and_index(x, indices)
    sizes = [product(index.shape), *rows.shape[1:]]
    spread = along(index.reshape(sizes[:1]), 0, rows.rank)
    index = spread.expand(sizes) if rows.rank > 1 else spread
    scattered = op.ScatterElements(rows, index, updates.reshape(sizes), axis=0, reduction=reduction)
    return scattered if rows is x else scattered.reshape_like(x)


@decomposition("TensorScatter")
def from_write_index_on(cache: Tensor, update: Tensor, starts: Tensor | None, *, axis: int, mode: str) -> Tensor:
    require(mode in ("linear", "circular"), f"'{mode}' is not a mode that it has")
    if starts is None:
        return concat([update, cache.slice(axis, update.size(axis))], axis)
    index = along(starts, 0, cache.rank) + positions(update, axis)
    if mode == "circular":
        index = op.Mod(index, cache.size(axis))
    return op.ScatterElements(cache, index.expand_like(update), update, axis=axis)


@decomposition("ScatterElements")
def by_scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str) -> Tensor:
    # With several threads, onnxruntime's ScatterND loses some of the updates that it should combine.
    only_if(reduction == "none", "ScatterND is not trusted to reduce")
    index = linear_index(element_coordinates(x, indices, axis), x.shape)
    return op.ScatterND(flat(x), flat(index).unsqueeze(1), flat(updates)).reshape_like(x)


@decomposition("ScatterElements")
def under_its_old_name(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str) -> Tensor:
    only_if(reduction == "none" and current_opset() < 11, "Scatter cannot reduce, and ends with opset 10")
    return op.Scatter(x, from_front(indices, x.size(axis)), updates, axis=axis)


@decomposition("ScatterElements", since=18, widen=True)
def mirrored_max(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str) -> Tensor:
    only_if(reduction == "min", "it does not take the minimum")
    x, updates = mirrored(common(x)), mirrored(common(updates))
    return mirrored(op.ScatterElements(x, indices, updates, axis=axis, reduction="max"))


@decomposition("ScatterElements", since=29, widen=True)
def sum_over_count(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str) -> Tensor:
    """The element that was there counts as one of the terms."""
    only_if(reduction == "mean", "it does not take the mean")

    def added(base: Tensor, terms: Tensor) -> Tensor:
        return op.ScatterElements(base, indices, terms, axis=axis, reduction="add")

    dtype = INT64 if is_integral(x) else x.dtype
    count = added(full(x.shape, 1, dtype), full(updates.shape, 1, dtype))
    if not is_integral(x):
        return added(x, updates) / count
    # Whole parts and remainders are summed apart, since the sum of the terms themselves may overflow.
    x, updates = common(x), common(updates)
    count = count.cast(x.dtype)
    whole, rest = _floor_division(x, count)
    wholes, rests = _floor_division(updates, op.GatherElements(count, indices, axis=axis))
    carry = added(rest.cast(INT64), rests.cast(INT64)) / count.cast(INT64)
    return added(whole, wholes) + carry.cast(x.dtype)


def _floor_division(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    quotient = a / b
    quotient = quotient if a.dtype.kind == "u" else quotient - (a < quotient * b).cast(a.dtype)
    return quotient, a - quotient * b


class _Updates:
    """Updates along one axis, with indices that are reduced to length 1 where they repeat."""

    def __init__(self, x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> None:
        self.axis = axis % x.rank
        self.values = updates.sized([-1] * x.rank)
        self.repeats_along = [other for other in indices.repeats_along if other != self.axis]
        self.index = from_front(indices.sized([-1] * x.rank).max(self.repeats_along), x.size(axis))

    def hits(self, places: Tensor) -> Tensor:
        """Whether an update goes to a place. The places run along the axis, and the updates along a new next one."""
        return op.Equal(places.unsqueeze(self.axis + 1), self.index.unsqueeze(self.axis))

    def reduced_into(self, base: Tensor, places: Tensor, reduction: str) -> Tensor:
        """Holds a copy of the updates for every place."""
        only_if(reduction in _REDUCTIONS, "it has no plain reduction")
        count = product([*base.shape, self.values.shape[self.axis]])
        is_small = isinstance(count, int) and count <= _MOST_MASKED_TERMS_OF_A_PRODUCT
        only_if(is_small or not self._is_product(reduction), "its terms are too many to hold at once")
        pairwise, reduce, neutral = _REDUCTIONS[reduction]
        other = common(base).unsqueeze(self.axis + 1) if neutral is None else neutral
        terms = select(self.hits(places), common(self.values).unsqueeze(self.axis), other)
        return pairwise(common(base), reduce(terms, [self.axis + 1], keepdims=0)).cast(base.dtype)

    def multiplied_into(self, base: Tensor, places: Tensor, reduction: str) -> Tensor:
        """For whole rows, as in the gradient of an embedding. Holds only a matrix of places by updates."""
        only_if(self._is_product(reduction), "it does not add whole rows of floats")
        columns = self.repeats_along
        batch = [axis for axis in range(base.rank) if axis != self.axis and axis not in columns]
        order, count = [*batch, self.axis, *columns], len(batch)
        row, entry = (x.transpose(order).squeeze(range(count + 1, base.rank)) for x in (places, self.index))
        is_hot = op.Equal(row.unsqueeze(count + 1), entry.unsqueeze(count))
        values = self.values.transpose(order)
        matrix = values.reshape([*values.shape[: count + 1], product(values.shape[count + 1 :])])
        sums = sums_of_rows(is_hot, matrix).reshape([base.shape[axis] for axis in order])
        return base + sums.transpose([order.index(axis) for axis in range(base.rank)])

    def _is_product(self, reduction: str) -> bool:
        return reduction == "add" and bool(self.repeats_along) and self.values.dtype in FLOATS

    def within(self, x: Tensor, change: Callable[[Tensor, Tensor], Tensor], first: int = 0) -> Tensor:
        """Changes the part of x that the updates span, given with its places: on other axes they may be shorter."""
        for axis in range(first, x.rank):
            size = self.values.type.size(axis)
            if axis != self.axis and (size is None or size != x.type.size(axis)):
                head = x.slice(axis, 0, self.values.size(axis))
                rest = x.slice(axis, self.values.size(axis))
                return concat([self.within(head, change, axis + 1), rest], axis)
        return change(x, positions(x, self.axis).unsqueeze(range(self.axis)))

    def written_back(self, x: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Every update learns the total of its place, so it does not matter which of them a plain scatter keeps."""
        index = self.index.expand_like(self.values) if self.repeats_along else self.index
        totals = combine(op.GatherElements(x, index, axis=self.axis).sized(self.values.shape), self.index)
        return op.ScatterElements(x, index, totals, axis=self.axis)


@decomposition("ScatterElements")
def gathered_from_old_and_new(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str) -> Tensor:
    """The last update of a place wins."""
    only_if(reduction == "none", "it reduces")
    new = _Updates(x, indices, updates, axis)

    def replaced(old: Tensor, places: Tensor) -> Tensor:
        entries = along(arange(updates.size(axis)) + old.size(axis), new.axis + 1, x.rank + 1)
        source = op.Max(op.Where(new.hits(places), entries, 0).max(new.axis + 1, keepdims=False), places)
        return op.GatherElements(concat([old, updates], new.axis), source.expand_like(old), axis=new.axis)

    return new.within(x, replaced)


@decomposition("ScatterElements", since=16, widen=True)
def masked_reduction(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str) -> Tensor:
    new = _Updates(x, indices, updates, axis)
    return new.within(x, lambda old, places: new.reduced_into(old, places, reduction))


@decomposition("ScatterElements", since=16, widen=True)
def one_hot_product(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str) -> Tensor:
    new = _Updates(x, indices, updates, axis)
    return new.within(x, lambda old, places: new.multiplied_into(old, places, reduction))


@decomposition("ScatterElements", since=16, widen=True)
def masked_among_updates(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str) -> Tensor:
    new = _Updates(x, indices, updates, axis)
    return new.written_back(x, lambda old, places: new.reduced_into(old, places, reduction))


@decomposition("ScatterElements", since=16, widen=True)
def product_among_updates(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str) -> Tensor:
    new = _Updates(x, indices, updates, axis)
    return new.written_back(x, lambda old, places: new.multiplied_into(old, places, reduction))
