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
from prism_passes.dialect.types import DType

Terms: TypeAlias = Callable[[Expr], Sequence[Expr]]
Transform: TypeAlias = Callable[[Expr, Expr], Expr]
"""Of scores, and of their classes in int32."""

_STEPS_PER_PARTIAL_SUM = 128
"""Sums have two levels, so that their rounding error hardly grows with the class count."""
_VECTORS_IN_FLIGHT = 4
_VECTORS_IN_A_LONG_ROW = 128
_PAGE_BITS = 4096 * 8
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
        is_short_row = (
            self.is_last and self.classes is not None and self.classes < _VECTORS_IN_A_LONG_ROW * self.register_lanes
        )
        return self.register_lanes * (1 if is_short_row else _VECTORS_IN_FLIGHT)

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
    def sum_except(self, label: Expr, term: Callable[[Expr], Expr]) -> Expr: ...

    @abstractmethod
    def store_scores(self, buffer: Buffer, transform: Transform) -> None: ...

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

    def load_own(self, buffer: Buffer) -> Expr:
        return buffer.load(self._position)

    def store_own(self, buffer: Buffer, value: Expr) -> None:
        buffer.store(value, self._position)

    def only_own(self, condition: Expr) -> Expr:
        return condition

    def score_of(self, label: Expr, mask: Expr) -> Expr:
        return self.scores.gather(self._start + label, mask)

    def maximum(self) -> Expr:
        whole, _, tail = self._split(self._start, self._stop)
        best = _greater(tail, self._constant(-math.inf))
        return self._running_maximum((self._start, whole, self.lanes), self._load_ahead, best).across_lanes("maxnumf")

    def sums(self, terms: Terms, count: int) -> Sequence[Expr]:
        return [total.across_lanes("add") for total in self._sums_between(self._start, self._stop, terms)]

    def sum_except(self, label: Expr, term: Callable[[Expr], Expr]) -> Expr:
        spans = (self._start, self._start + label), (self._start + label + 1, self._stop)
        (before,), (after,) = (self._sums_between(*span, lambda score: [term(score)]) for span in spans)
        return (before + after).across_lanes("add")

    def store_scores(self, buffer: Buffer, transform: Transform) -> None:
        lane = self.code.value(
            f"arith.constant dense<{list(range(self.lanes))}> : vector<{self.lanes}xi32>", I32, self.lanes
        )

        def store(scores: Expr, at: Expr, mask: Expr | None = None) -> None:
            buffer.store(transform(scores, lane + (at - self._start).to(I32)), at, mask)

        whole, mask, tail = self._split(self._start, self._stop)
        self.code.each((self._start, whole, self.lanes), lambda at: store(self._load(at), at))
        store(tail, whole, mask)

    def store_and_sum(self, buffer: Buffer, term: Callable[[Expr], Expr]) -> tuple["Row", Expr]:
        """The row of terms in the buffer, and their sum. A score of minus infinity must add nothing."""

        def stored(scores: Expr, at: Expr, mask: Expr | None = None) -> list[Expr]:
            buffer.store(value := term(scores), at, mask)
            return [value]

        def stored_ahead(at: Expr) -> list[Expr]:
            # The next row arrives while this one is computed on.
            self.scores.prefetch(at + self.classes, self.lanes, level=2)
            return stored(self._load(at), at)

        whole, mask, tail = self._split(self._start, self._stop)
        (total,) = self._add_up(self._start, whole, self.lanes, stored_ahead, stored(tail, whole, mask))
        return Row(buffer, self.classes, self.lanes, self._position), total.across_lanes("add")

    def total(self, term: Callable[[Expr], Expr]) -> Expr:
        """Unlike `sums`, for any term."""
        whole, mask, tail = self._split(self._start, self._stop)
        rest = [mask.select(term(tail), 0)]
        (total,) = self._add_up(self._start, whole, self.lanes, lambda at: [term(self._load_ahead(at))], rest)
        return total.across_lanes("add")

    def store_with_columns(self, buffer: Buffer, transform: Callable[[Expr, Callable[[Buffer], Expr]], Expr]) -> None:
        """The transform also gets a way to load the same columns from a buffer of one row."""

        def store(at: Expr) -> None:
            buffer.store(transform(self._load(at), lambda row: row.load(at - self._start, self.lanes)), at)

        whole, mask, tail = self._split(self._start, self._stop)
        self.code.each((self._start, whole, self.lanes), store)
        buffer.store(transform(tail, lambda row: row.load_masked(whole - self._start, mask, 0)), whole, mask)

    def _sums_between(self, start: Expr, stop: Expr, terms: Terms) -> list[Expr]:
        whole, _, tail = self._split(start, stop)
        return self._add_up(start, whole, self.lanes, lambda at: terms(self._load_ahead(at)), terms(tail))

    def _load_ahead(self, at: Expr) -> Expr:
        """Also fetches from the next page, at whose start the processor's own prefetching stops."""
        self.scores.prefetch(at + _PAGE_BITS // self.scores.stored.bits, self.lanes)
        return self._load(at)

    def _load(self, at: Expr) -> Expr:
        return self.scores.load(at, self.lanes)

    def _split(self, start: Expr, stop: Expr) -> tuple[Expr, Expr, Expr]:
        """Where the whole vectors end; and the mask and scores of the rest, padded with minus infinity."""
        rest = (stop - start) & (self.lanes - 1)
        mask = first_lanes(self.code, rest, self.lanes)
        return stop - rest, mask, self.scores.load_masked(stop - rest, mask, -math.inf)


class Columns(Task):
    def __init__(self, scores: Buffer, classes: Expr, lanes: int, inner: Expr, number: Expr) -> None:
        super().__init__(scores, classes, lanes)
        runs_per_sample = inner.steps_of(lanes)
        sample, offset = number / runs_per_sample, number % runs_per_sample * lanes
        self._inner = inner
        self._position = sample * inner + offset
        self._start = sample * classes * inner + offset
        self._mask = first_lanes(self.code, (inner - offset).minimum(lanes), lanes)

    def load_own(self, buffer: Buffer) -> Expr:
        return buffer.load_masked(self._position, self._mask, 0)

    def store_own(self, buffer: Buffer, value: Expr) -> None:
        buffer.store(value, self._position, self._mask)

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

    def sum_except(self, label: Expr, term: Callable[[Expr], Expr]) -> Expr:
        sought = label.to(I32)

        def terms(each: Expr) -> list[Expr]:
            return [sought.equals(each.to(I32)).select(0, term(self._load_ahead(each)))]

        return self._add_up(self.code.constant(0), self.classes, 1, terms, [self._constant(0)])[0]

    def store_scores(self, buffer: Buffer, transform: Transform) -> None:
        def store(label: Expr) -> None:
            buffer.store(transform(self._load(label), label.to(I32)), self._at(label), self._mask)

        self.code.each((0, self.classes, 1), store)

    def _at(self, label: Expr) -> Expr:
        return label * self._inner + self._start

    def _load_ahead(self, label: Expr) -> Expr:
        """Also fetches the next task's scores: one stream per class is more than the processor follows by itself."""
        self.scores.prefetch(self._at(label) + self.lanes, self.lanes)
        return self._load(label)

    def _load(self, label: Expr) -> Expr:
        return self.scores.load_masked(self._at(label), self._mask, 0)
