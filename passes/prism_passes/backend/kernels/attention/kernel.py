"""The vector lanes are queries, so keys and values are read where they lie, and the softmax needs no sum across lanes.

A workgroup takes a few tiles of the queries of the heads that share a key. It goes through the keys in blocks, and
rescales what it has summed whenever the largest score so far changes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from prism_passes.analysis import Constraints, Dim, Shaped, dims
from prism_passes.backend.codegen.expressions import F32, I64, INDEX, Expr
from prism_passes.backend.codegen.workgroup import STACK_BYTES, Buffer, Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch
from prism_passes.backend.kernels.activation import applied
from prism_passes.backend.kernels.strides import RANK, of_full_rank, permuted, strides_of
from prism_passes.backend.kernels.tile import TILE_ROWS, add_products, tile_columns, tile_rows
from prism_passes.backend.kernels.transpose import transposed
from prism_passes.backend.kernels.vector_math import exp
from prism_passes.backend.selection import Kernel
from prism_passes.dialect.types import FLOAT32
from prism_passes.rewrite import require

LARGEST_HEAD = 256
_MOST_QUERIES = 64
_ROWS_OF_ONE_VECTOR = 8
_KEYS_PER_BLOCK = 96
"""A multiple of both heights of a tile, and of any number of lanes."""
_SPARE_ROWS = 32
"""Of the stack: for sizes that are rounded up, and what is kept about each query."""
_MASKING = ("add", "hide", "keep")


@dataclass(frozen=True)
class Attention(Kernel, name="attention"):
    """softmax(steps(q k * scale)) v. Then come a mask for each step that has one, and the rows that are blind.

    The axes are the permutations that give q, k and v from what is stored, and what is stored from the result.
    """

    q_axes: tuple[int, ...] = field(compare=False)
    k_axes: tuple[int, ...] = field(compare=False)
    v_axes: tuple[int, ...] = field(compare=False)
    y_axes: tuple[int, ...] = field(compare=False)
    groups: int
    """So many neighbouring heads share a key and a value."""
    scale: float
    steps: tuple[str, ...] = ()
    """Activations; "add"; and "keep" and "hide", which put a number where their mask is false or true."""
    numbers: tuple[float, ...] = ()
    zeros: str = ""
    """The rows that give zeros: "for_nan", or "where_blind"."""

    def _shape(self, c: Constraints, q: Shaped, k: Shaped, v: Shaped, *masks: Shaped) -> tuple[list[Dim], Dim]:
        """Of the result by head, and the number of keys."""
        count = sum(step in _MASKING for step in self.steps) + (self.zeros == "where_blind")
        require(len(masks) == count, "its masks do not fit its steps")
        queries, keys, values = map(permuted, (q, k, v), (self.q_axes, self.k_axes, self.v_axes))
        for shape in (keys, values) if self.groups > 1 else ():
            shape[-3] *= self.groups
        c.require_equal(queries[-1], keys[-2], "its queries and keys differ in size")
        scores = [*c.broadcast(queries[:-2], keys[:-2]), queries[-2], keys[-1]]
        *outer, rows, length = c.broadcast(scores, *(mask.shape for mask in masks))
        c.require_equal(length, values[-2], "it has not as many values as keys")
        return [*c.broadcast(outer, values[:-2]), rows, values[-1]], length

    def infer(self, c: Constraints, *inputs: Shaped) -> Shaped:
        return Shaped(FLOAT32, permuted(Shaped(FLOAT32, self._shape(c, *inputs)[0]), self.y_axes))

    def work(self, result: Shaped, q: Shaped, k: Shaped, *_: Shaped) -> Dim:
        return dims.product(result.shape[:-1]) * k.shape[self.k_axes[-1]] * (q.shape[-1] + result.shape[-1])

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> TensorValue:
        (q, k, v, *masks), (shape, keys) = inputs, self._shape(f, *inputs)
        batch, heads, rows, width = of_full_rank(shape)
        shared, depth = dims.quotient(heads, self.groups), q.shape[-1]
        strides = [
            strides_of(q, [batch, heads, rows, depth], self.q_axes),
            strides_of(k, [batch, shared, depth, keys], self.k_axes),
            strides_of(v, [batch, shared, keys, width], self.v_axes),
            strides_of(result, [batch, heads, rows, width], sorted(range(result.rank), key=self.y_axes.__getitem__)),
            *(strides_of(mask, [batch, heads, rows, keys]) for mask in masks),
        ]
        lanes, queries = f.device.cpu.lanes(FLOAT32), _MOST_QUERIES
        while queries * (depth + width + _KEYS_PER_BLOCK + _SPARE_ROWS) * FLOAT32.itemsize > STACK_BYTES:
            queries //= 2
        is_shared = tuple(of_full_rank(x.shape)[2] == 1 and 1 in (self.groups, of_full_rank(x.shape)[1]) for x in masks)
        columns, has_rows_of_keys = tile_columns(f.device.cpu, FLOAT32, queries), self.k_axes[-2] == k.rank - 1
        plan = _Plan(lanes, columns, queries, depth, width, has_rows_of_keys, is_shared)
        blocks = dims.steps_within(rows * self.groups, queries)
        sizes = [shared, blocks, rows, keys, *(stride for each in strides for stride in each)]
        tensors = [q, k, v, *(f.cast(mask, FLOAT32) for mask in masks)]
        return dispatch(f, self, batch * shared * blocks, sizes, tensors, [result], plan)[0]

    def write(self, workgroup: Workgroup, plan: "_Plan") -> None:
        _Queries(self, workgroup, plan).write()


@dataclass(frozen=True)
class _Plan:
    lanes: int
    columns: int
    """The queries of a tile."""
    queries: int
    """Of a workgroup."""
    depth: int
    width: int
    """The sizes of a key and of a value."""
    has_rows_of_keys: bool
    is_shared: tuple[bool, ...]
    """For each mask, whether it is the same for all of a workgroup's queries."""


class _Queries:
    """What one workgroup computes. On its stack, a tile's numbers are [feature or key, query]."""

    def __init__(self, kernel: Attention, workgroup: Workgroup, plan: _Plan) -> None:
        self.kernel, self.plan, self.code = kernel, plan, workgroup.code
        heads, blocks, self.rows, self.keys, *strides = workgroup.sizes
        self.q_strides, self.k_strides, self.v_strides, self.y_strides, *self.mask_strides = (
            strides[start : start + RANK] for start in range(0, len(strides), RANK)
        )
        (self.q, self.k, self.v, *self.masks), (self.y,) = workgroup.inputs, workgroup.results
        self.sample, self.head, block = workgroup.number.unraveled([0, heads, blocks])
        self.first = block * plan.queries
        self.count = (self.rows * kernel.groups - self.first).minimum(plan.queries)
        self.depth, self.width = (math.ceil(size / plan.lanes) * plan.lanes for size in (plan.depth, plan.width))
        self.queries, self.sums = (
            workgroup.stack_buffer(F32, size * plan.queries) for size in (self.depth, self.width)
        )
        self.scores = workgroup.stack_buffer(F32, _KEYS_PER_BLOCK * plan.columns)
        self.maxima, self.totals, self.factors = (workgroup.stack_buffer(F32, plan.queries) for _ in range(3))
        self.places = workgroup.stack_buffer(I64, 2 * plan.queries)

    def write(self) -> None:
        code, plan = self.code, self.plan

        def note_place(query: Expr) -> None:
            """Past the end, the last query repeats."""
            own, row = (self.first + query.minimum(self.count - 1)).unraveled([0, self.rows])
            self.places.store((self.head * self.kernel.groups + own).to(I64), query * 2)
            self.places.store(row.to(I64), query * 2 + 1)

        def add_block(key: Expr) -> None:
            count = (self.keys - key).minimum(_KEYS_PER_BLOCK)
            code.each((0, self.count, plan.columns), lambda query: self._add_tile(query, key, count))

        code.each((0, self.count.steps_of(plan.lanes) * plan.lanes, 1), note_place)
        code.each((0, self.count, plan.lanes), self._start)
        code.each((0, self.keys, _KEYS_PER_BLOCK), add_block)
        code.each((0, self.count, plan.lanes), self._finish)

    def _row_of(self, query: Expr, strides: Sequence[Expr]) -> Expr:
        head, row = (self.places.load(query * 2 + n).to(INDEX) for n in range(2))
        return self.sample * strides[0] + head * strides[1] + row * strides[2]

    def _at(self, query: Expr, feature: Expr, size: int) -> Expr:
        within = query & (self.plan.columns - 1)
        return (query - within) * size + feature * self.plan.columns + within

    def _vector(self, value: float) -> Expr:
        return self.code.constant(value, F32, self.plan.lanes)

    def _start(self, query: Expr) -> None:
        code, lanes = self.code, self.plan.lanes
        starts = [self._row_of(query + lane, self.q_strides) for lane in range(lanes)]

        def copy_square(feature: Expr) -> None:
            square = [self._features(self.q, start + feature, self.plan.depth, feature) for start in starts]
            for lane, values in enumerate(transposed(square)):
                self.queries.store(values * self.kernel.scale, self._at(query, feature + lane, self.depth))

        code.each((0, self.depth, lanes), copy_square)
        code.each((0, self.width, 1), lambda n: self.sums.store(self._vector(0), self._at(query, n, self.width)))
        self.maxima.store(self._vector(-math.inf), query)
        self.totals.store(self._vector(0), query)

    def _features(self, buffer: Buffer, at: Expr, size: int, first: Expr) -> Expr:
        lanes = self.plan.lanes
        return buffer.load_first(at, size - first, lanes) if size % lanes else buffer.load(at, lanes)

    def _finish(self, query: Expr) -> None:
        code, lanes, width = self.code, self.plan.lanes, self.plan.width
        total = self.totals.load(query, lanes)
        is_empty = self.keys.equals(0).spread(lanes)
        if self.kernel.zeros == "for_nan":
            is_empty |= ~(total > 0)
        share = 1 / total

        def copy_square(feature: Expr) -> None:
            places = [self._at(query, feature + lane, self.width) for lane in range(lanes)]
            square = [is_empty.select(0, self.sums.load(at, lanes) * share) for at in places]
            for lane, values in enumerate(transposed(square)):
                if self.kernel.zeros == "where_blind":
                    is_blind = self.masks[-1].load(self._row_of(query + lane, self.mask_strides[-1])).differs(0)
                    values = is_blind.select(0, values)
                at = self._row_of(query + lane, self.y_strides) + feature
                self.y.store_first(values, at, width - feature if width % lanes else at.like(lanes))

        code.each((0, self.width, lanes), copy_square)

    def _add_tile(self, query: Expr, key: Expr, count: Expr) -> None:
        code, plan = self.code, self.plan
        vectors = 0, (self.count - query).minimum(plan.columns), plan.lanes

        def multiply(product: Callable[..., None]) -> None:
            """A few queries go a vector at a time."""
            code.when(
                vectors[1] > plan.columns - plan.lanes,
                lambda: product(query, query.like(0), key, count, plan.columns, TILE_ROWS),
                lambda: code.each(
                    vectors, lambda lane: product(query, lane, key, count, plan.lanes, _ROWS_OF_ONE_VECTOR)
                ),
            )

        multiply(self._score)
        code.each(vectors, lambda lane: self._weigh(query + lane, lane, key, count))
        multiply(self._add_values)

    def _score(self, query: Expr, lane: Expr, key: Expr, count: Expr, lanes: int, height: int) -> None:
        plan, (by_sample, by_head, by_feature, by_key) = self.plan, self.k_strides
        start = self.sample * by_sample + self.head * by_head
        first_query = self._at(query + lane, lane.like(0), self.depth)

        def write_tile(first: Expr) -> None:
            starts = [start + (key + row) * by_key for row in tile_rows(first, count, height)]
            self._prefetch(query, key + first, height, starts)
            sums = add_products(
                [self.code.constant(0, F32, lanes)] * height,
                first.like(plan.depth),
                lambda row, step: self.k.load(starts[row] + (step if plan.has_rows_of_keys else step * by_feature)),
                lambda step: self.queries.load(first_query + step * plan.columns, lanes),
            )
            for row, total in enumerate(sums):
                self.scores.store(total, (first + row) * plan.columns + lane)

        self.code.each((0, count, height), write_tile)

    def _prefetch(self, query: Expr, key: Expr, height: int, starts: Sequence[Expr]) -> None:
        """The first tile fetches the values that it will need, and later keys. Their rows may lie far apart."""

        def fetch(row: Expr) -> None:
            self.v.prefetch(self._values_at(key + row), self.plan.width, level=2)
            if self.plan.has_rows_of_keys:
                self.k.prefetch(starts[0] + (row + 2 * height) * self.k_strides[3], self.plan.depth)

        self.code.each((0, query.equals(0).select(query.like(height), 0), 1), fetch)

    def _values_at(self, key: Expr) -> Expr:
        return self.sample * self.v_strides[0] + self.head * self.v_strides[1] + key * self.v_strides[2]

    def _weigh(self, query: Expr, lane: Expr, key: Expr, count: Expr) -> None:
        """Turn one vector of queries' scores into weights that are relative to the largest so far."""
        code, lanes = self.code, self.plan.lanes
        numbers, masks = [*self.kernel.numbers], iter(range(len(self.masks)))

        def at(row: Expr) -> Expr:
            return row * self.plan.columns + lane

        def mask_row(step: str, fill: float, row: Expr, mask: Expr) -> None:
            self.scores.store(_masked(step, fill, mask, self.scores.load(at(row), lanes)), at(row))

        def activate_row(step: str, row: Expr) -> None:
            self.scores.store(applied(step, self.scores.load(at(row), lanes), numbers), at(row))

        for step in self.kernel.steps:
            if step in _MASKING:
                fill = 0 if step == "add" else numbers.pop(0)
                self._each_mask(next(masks), query, key, count, partial(mask_row, step, fill))
            else:
                code.each((0, count, 1), partial(activate_row, step))

        def greater(row: Expr, *best: Expr) -> list[Expr]:
            scores = [self.scores.load(at(each), lanes) for each in tile_rows(row, count, len(best))]
            return [(x > y).select(x, y) for x, y in zip(scores, best, strict=True)]

        before = self.maxima.load(query, lanes)
        maximum, *others = code.loop((0, count, 2), [before] * 2, greater)
        for other in others:
            maximum = (other > maximum).select(other, maximum)
        shift = maximum.equals(-math.inf).select(0, maximum)  # later keys may yet be visible

        def add(row: Expr, total: Expr) -> list[Expr]:
            self.scores.store(weight := exp(self.scores.load(at(row), lanes) - shift, is_at_most_zero=True), at(row))
            return [total + weight]

        (total,), factor = code.loop((0, count, 1), [self._vector(0)], add), exp(before - shift, is_at_most_zero=True)
        self.maxima.store(maximum, query)
        self.factors.store(factor, query)
        self.totals.store(self.totals.load(query, lanes) * factor + total, query)

    def _each_mask(self, which: int, query: Expr, key: Expr, count: Expr, use: Callable[[Expr, Expr], None]) -> None:
        """For each key of the block, with the mask's elements for a vector of queries."""
        code, lanes, mask, strides = self.code, self.plan.lanes, self.masks[which], self.mask_strides[which]
        if self.plan.is_shared[which]:
            start = self._row_of(query, strides)
            code.each((0, count, 1), lambda row: use(row, mask.load(start + (key + row) * strides[3]).spread(lanes)))
            return
        starts = [self._row_of(query + lane, strides) for lane in range(lanes)]

        def use_square(first: Expr, load: Callable[[Expr], Expr]) -> None:
            for row, values in enumerate(transposed(list(map(load, starts)))):
                use(first + row, values)

        def use_row(row: Expr) -> None:
            for lane, start in enumerate(starts):
                self.factors.store(mask.load(start + (key + row) * strides[3]), query + lane)
            use(row, self.factors.load(query, lanes))

        whole = strides[3].equals(1).select(count & -lanes, 0)
        code.each(
            (0, whole, lanes), lambda first: use_square(first, lambda start: mask.load(start + key + first, lanes))
        )
        code.each((whole, count, 1), use_row)

    def _add_values(self, query: Expr, lane: Expr, key: Expr, count: Expr, lanes: int, height: int) -> None:
        plan, start, factor = self.plan, self._values_at(key), self.factors.load(query + lane, lanes)

        def add_tile(first: Expr, rows: int) -> None:
            sums = add_products(
                [self.code.constant(0, F32, lanes)] * rows,
                count,
                lambda row, step: self.v.load(start + first + step * self.v_strides[2] + row),
                lambda step: self.scores.load(step * plan.columns + lane, lanes),
            )
            for row, total in enumerate(sums):
                at = self._at(query + lane, first + row, self.width)
                self.sums.store(self.sums.load(at, lanes).apply("math.fma", factor, total), at)

        # Two rows alone would wait for each other, so the last two tiles share the rest.
        rest = plan.width % height
        is_shared = 0 < rest <= 3 and plan.width > height
        last = [(height + rest) // 2, (height + rest + 1) // 2] if is_shared else [rest] * bool(rest)
        self.code.each((0, plan.width - sum(last), height), lambda first: add_tile(first, height))
        for index, rows in enumerate(last):
            add_tile(key.like(plan.width - sum(last[index:])), rows)


def _masked(step: str, fill: float, mask: Expr, scores: Expr) -> Expr:
    if step == "add":
        return scores + mask
    return (mask.differs(0) if step == "hide" else mask.equals(0)).select(fill, scores)
