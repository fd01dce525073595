"""Two ways to walk the class axis of scores [N, C, D] with vectors.

A task is the work on one position (`Row`, when D is 1: lanes are classes) or on a run of neighbouring positions
(`Columns`: lanes are positions). A result per position is a scalar for the first and a vector for the second.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from prism_passes.analysis import Dim, dims
from prism_passes.backend.codegen.expressions import I32, INDEX, Code, Expr, Like
from prism_passes.backend.codegen.workgroup import Buffer, Workgroup, first_lanes
from prism_passes.backend.emit.function import FunctionBuilder, shared_out
from prism_passes.backend.kernels.vector_math import exp
from prism_passes.dialect.types import DType

Terms: TypeAlias = Callable[[Expr], Sequence[Expr]]
Transform: TypeAlias = Callable[[Expr, Expr], Expr]
"""Of scores, and of their classes in int32."""

_STEPS_PER_PARTIAL_SUM = 128
"""Sums have two levels, so that their rounding error hardly grows with the class count."""
_VECTORS_IN_FLIGHT = 4
_VECTORS_IN_A_LONG_ROW = 128
_LARGEST_PLAIN_SCORE = 40
_TASKS_IN_A_RUN = 8
_PAGE_BITS, _BITS_WRITTEN_AHEAD = 4096 * 8, 512 * 8
_MOST_CLASSES_SCANNED = 64
"""Up to here, comparing the labels with every class is faster than the processor's gather."""


@dataclass(frozen=True)
class ClassAxis:
    """How a kernel divides its scores into tasks. Its sizes are: tasks, tasks per workgroup, C, D."""

    classes: int | None
    is_last: bool
    register_lanes: int

    @property
    def lanes(self) -> int:
        vectors = self.classes // self.register_lanes if self.is_last and self.classes is not None else math.inf
        if vectors >= _VECTORS_IN_A_LONG_ROW:
            return self.register_lanes * _VECTORS_IN_FLIGHT
        return self.register_lanes * (2 if vectors >= _VECTORS_IN_FLIGHT else 1)

    @property
    def positions_per_task(self) -> int:
        return 1 if self.is_last else self.lanes

    def run_tasks(
        self, workgroup: Workgroup, scores: Buffer, run: Callable[..., Sequence[Expr]], initial: Sequence[Expr] = ()
    ) -> list[Expr]:
        """`state = run(task, *state)` for each task of the workgroup."""
        code, (tasks, tasks_per_group, classes, inner) = workgroup.code, workgroup.sizes
        common = scores, classes if self.classes is None else code.constant(self.classes), self.lanes

        def run_task(number: Expr, *state: Expr) -> Sequence[Expr]:
            return run(Row(*common, number) if self.is_last else Columns(*common, inner, number), *state)

        return code.loop(workgroup.share_of(tasks, tasks_per_group), initial, run_task)


def along_axis(f: FunctionBuilder, shape: Sequence[Dim], axis: int, dtype: DType) -> tuple[ClassAxis, Dim, list[Dim]]:
    """For a kernel that walks this axis: its layout, its number of workgroups, and its sizes."""
    batch, classes, inner = dims.product(shape[:axis]), shape[axis], dims.product(shape[axis + 1 :])
    layout = ClassAxis(classes if dims.is_static(classes) else None, inner == 1, f.device.cpu.lanes(dtype))
    tasks = batch * dims.steps_within(inner, layout.positions_per_task)
    groups, tasks_per_group = shared_out(tasks, classes * layout.positions_per_task)
    return layout, groups, [tasks, tasks_per_group, classes, inner]


class Task(ABC):
    def __init__(self, scores: Buffer, classes: Expr, lanes: int) -> None:
        self.code: Code = scores.code
        self.scores = scores
        self.classes = classes
        self.lanes = lanes

    @abstractmethod
    def load_own(self, buffer: Buffer) -> Expr:
        """This task's part of a buffer that has one element per position."""

    @abstractmethod
    def store_own(self, buffer: Buffer, value: Expr) -> None: ...

    @abstractmethod
    def only_own(self, condition: Expr) -> Expr:
        """The condition, turned off in lanes beyond the last position."""

    @abstractmethod
    def score_of(self, label: Expr, mask: Expr) -> Expr: ...

    @abstractmethod
    def maximum(self) -> Expr:
        """NaN is passed over."""

    @abstractmethod
    def sums(self, terms: Terms, count: int) -> Sequence[Expr]:
        """The sums over all classes of `count` terms of the score. A score of minus infinity must add nothing."""

    @abstractmethod
    def odds_against(self, label: Expr, mask: Expr) -> Expr:
        """The other classes' probability over the label's, in one pass. It is not finite where that cannot be done."""

    @abstractmethod
    def store_scores(self, buffer: Buffer, transform: Transform) -> None: ...

    def _exp(self, x: Expr) -> Expr:
        return exp(x, is_coarse=self.scores.stored != self.scores.element)

    def _constant(self, value: float) -> Expr:
        return self.code.constant(value, self.scores.element, self.lanes)

    def _running_maximum(self, bounds: tuple[Like, Like, Like], load: Callable[[Expr], Expr], best: Expr) -> Expr:
        return self.code.loop(bounds, [best], lambda at, so_far: [_greater(load(at), so_far)])[0]

    def _add_up(self, start: Expr, stop: Expr, step: int, terms: Terms, totals: Sequence[Expr]) -> list[Expr]:
        def add(at: Expr, *so_far: Expr) -> list[Expr]:
            return list(map(operator.add, so_far, terms(at)))

        def add_partial_sum(first: Expr, *so_far: Expr) -> list[Expr]:
            last = (first + step * _STEPS_PER_PARTIAL_SUM).minimum(stop)
            partial = self.code.loop((first, last, step), [self._constant(0)] * len(totals), add)
            return list(map(operator.add, so_far, partial))

        return self.code.loop((start, stop, step * _STEPS_PER_PARTIAL_SUM), totals, add_partial_sum)


def _greater(candidate: Expr, best: Expr) -> Expr:
    return (candidate > best).select(candidate, best)


class Row(Task):
    def __init__(self, scores: Buffer, classes: Expr, lanes: int, position: Expr) -> None:
        super().__init__(scores, classes, lanes)
        self._position = position
        self._start = position * classes
        self._stop = self._start + classes
        # The last vector overlaps the one before, since masked stores are slow.
        self._last, self._rest = (self._stop - lanes).maximum(self._start), self._start + (classes - 1 & -lanes)

    def load_own(self, buffer: Buffer) -> Expr:
        return buffer.load(self._position)

    def store_own(self, buffer: Buffer, value: Expr) -> None:
        buffer.store(value, self._position)

    def only_own(self, condition: Expr) -> Expr:
        return condition

    def score_of(self, label: Expr, mask: Expr) -> Expr:
        return self.scores.gather(self._start + label, mask)

    def maximum(self) -> Expr:
        best = _greater(self._load_last(-math.inf), self._constant(-math.inf))
        return self._running_maximum((self._start, self._rest, self.lanes), self._load_ahead, best).across_lanes(
            "maxnumf"
        )

    def sums(self, terms: Terms, count: int) -> Sequence[Expr]:
        last = terms(self._is_new().select(self._load_last(-math.inf), -math.inf))
        totals = self._add_up(self._start, self._rest, self.lanes, lambda at: terms(self._load_again(at)), last)
        return [total.across_lanes("add") for total in totals]

    def odds_against(self, label: Expr, mask: Expr) -> Expr:
        """Shifting by the label's own score needs no search for the maximum."""
        own = self.score_of(label, mask)
        spans = (self._start, self._start + label), (self._start + label + 1, self._stop)
        (before,), (after,) = (self._sums_between(*span, lambda score: [self._exp(score - own)]) for span in spans)
        return (before + after).across_lanes("add") + (own - own)

    def store_scores(self, buffer: Buffer, transform: Transform) -> None:
        lane = self.code.value(
            f"arith.constant dense<{list(range(self.lanes))}> : vector<{self.lanes}xi32>", I32, self.lanes
        )

        self._store_all(buffer, lambda scores, at: transform(scores, lane + (at - self._start).to(I32)))

    def store_and_sum(self, buffer: Buffer, term: Callable[[Expr], Expr]) -> tuple["Row", Expr]:
        """The row of terms in the buffer, and their sum. A score of minus infinity must add nothing."""

        def stored(at: Expr) -> list[Expr]:
            self._store(buffer, value := term(self._load_again(at)), at)
            return [value]

        buffer.store_first(last := term(self._load_last(-math.inf)), self._last, self.classes)
        (total,) = self._add_up(self._start, self._rest, self.lanes, stored, [self._is_new().select(last, 0)])
        return Row(buffer, self.classes, self.lanes, self._position), total.across_lanes("add")

    def total(self, term: Callable[[Expr], Expr]) -> Expr:
        """Unlike `sums`, for any term."""
        counts = self._is_new() & first_lanes(self.code, self.classes, self.lanes)
        last = [counts.select(term(self._load_last(0)), 0)]
        (total,) = self._add_up(self._start, self._rest, self.lanes, lambda at: [term(self._load_ahead(at))], last)
        return total.across_lanes("add")

    def store_with_columns(self, buffer: Buffer, transform: Callable[[Expr, Callable[[Buffer], Expr]], Expr]) -> None:
        """The transform also gets a way to load the same columns from a buffer of one row."""

        def of_vector(scores: Expr, at: Expr) -> Expr:
            return transform(scores, lambda row: row.load_first(at - self._start, self.classes, self.lanes))

        self._store_all(buffer, of_vector)

    def _store_all(self, buffer: Buffer, transform: Callable[[Expr, Expr], Expr]) -> None:
        """Of scores and their place. The buffer may be that of the scores."""
        last = self._load_last(-math.inf)
        self.code.each(
            (self._start, self._rest, self.lanes), lambda at: self._store(buffer, transform(self._load(at), at), at)
        )
        buffer.store_first(transform(last, self._last), self._last, self.classes)

    def _store(self, buffer: Buffer, values: Expr, at: Expr) -> None:
        buffer.prefetch(at + _BITS_WRITTEN_AHEAD // buffer.stored.bits, self.lanes, use="write")
        buffer.store(values, at)

    def _load_again(self, at: Expr) -> Expr:
        """The next row arrives while this one is computed on."""
        self.scores.prefetch(at + self.classes, self.lanes, level=2)
        return self._load(at)

    def _load_last(self, otherwise: float) -> Expr:
        return self.scores.load_first(self._last, self.classes, self.lanes, otherwise)

    def _is_new(self) -> Expr:
        """The lanes of the last vector that no other one has."""
        return ~first_lanes(self.code, self._rest - self._last, self.lanes)

    def _sums_between(self, start: Expr, stop: Expr, terms: Terms) -> list[Expr]:
        whole = stop - (rest := stop - start & self.lanes - 1)
        tail = self.scores.load_masked(whole, first_lanes(self.code, rest, self.lanes), -math.inf)
        return self._add_up(start, whole, self.lanes, lambda at: terms(self._load_ahead(at)), terms(tail))

    def _load_ahead(self, at: Expr) -> Expr:
        """Also fetches from the next page, at whose start the processor's own prefetching stops."""
        self.scores.prefetch(at + _PAGE_BITS // self.scores.stored.bits, self.lanes)
        return self._load(at)

    def _load(self, at: Expr) -> Expr:
        return self.scores.load(at, self.lanes)


class Columns(Task):
    def __init__(self, scores: Buffer, classes: Expr, lanes: int, inner: Expr, number: Expr) -> None:
        super().__init__(scores, classes, lanes)
        runs_per_sample = inner.steps_of(lanes)
        sample, offset = number / runs_per_sample, number % runs_per_sample * lanes
        self._inner, self._turn = inner, number % runs_per_sample
        self._position = sample * inner + offset
        self._start = sample * classes * inner + offset
        self._count = (inner - offset).minimum(lanes)
        self._mask = first_lanes(self.code, self._count, lanes)

    def load_own(self, buffer: Buffer) -> Expr:
        return buffer.load_first(self._position, self._count, self.lanes)

    def store_own(self, buffer: Buffer, value: Expr) -> None:
        buffer.store_first(value, self._position, self._count)

    def only_own(self, condition: Expr) -> Expr:
        return condition & self._mask

    def score_of(self, label: Expr, mask: Expr) -> Expr:
        def by_gather() -> Expr:
            lane = self.code.value(f"vector.step : vector<{self.lanes}xindex>", INDEX, self.lanes)
            return self.scores.gather(self._at(label) + lane, mask)

        def by_scan() -> Expr:
            sought = label.to(I32)

            def keep_match(each: Expr, found: Expr) -> list[Expr]:
                return [sought.equals(each.to(I32)).select(self._load(each), found)]

            return self.code.loop((0, self.classes, 1), [self._constant(0)], keep_match)[0]

        return self.code.branch(self.classes <= _MOST_CLASSES_SCANNED, by_scan, by_gather)

    def maximum(self) -> Expr:
        return self._running_maximum((0, self.classes, 1), self._load_ahead, self._constant(-math.inf))

    def sums(self, terms: Terms, count: int) -> Sequence[Expr]:
        zeros = [self._constant(0)] * count
        return self._add_up(self.code.constant(0), self.classes, 1, lambda label: terms(self._load(label)), zeros)

    def odds_against(self, label: Expr, mask: Expr) -> Expr:
        """Without a shift, since finding the label's score first would take a second pass."""
        sought = label.to(I32)

        def terms(each: Expr) -> list[Expr]:
            is_own, score = sought.equals(each.to(I32)), self._load_ahead(each)
            return [is_own.select(0, self._exp(score)), is_own.select(score, 0)]

        others, own = self._add_up(self.code.constant(0), self.classes, 1, terms, [self._constant(0)] * 2)
        is_in_range = (abs(own) < _LARGEST_PLAIN_SCORE) & (others > math.exp(-_LARGEST_PLAIN_SCORE))
        return is_in_range.select(others * self._exp(-own), math.inf)

    def store_scores(self, buffer: Buffer, transform: Transform) -> None:
        def store(label: Expr) -> None:
            buffer.store_first(transform(self._load(label), label.to(I32)), self._at(label), self._count)

        self.code.each((0, self.classes, 1), store)

    def _at(self, label: Expr) -> Expr:
        return label * self._inner + self._start

    def _load_ahead(self, label: Expr) -> Expr:
        """Also fetches later tasks' scores, a class at a time: memory is slow to serve many streams at once."""
        turn, run = self._turn & _TASKS_IN_A_RUN - 1, _TASKS_IN_A_RUN
        step, first = turn * self.classes + label, self._start + (run - turn) * self.lanes
        self.scores.prefetch(first + step / run * self._inner + (step & run - 1) * self.lanes, self.lanes, level=2)
        return self._load(label)

    def _load(self, label: Expr) -> Expr:
        return self.scores.load_first(self._at(label), self._count, self.lanes)
