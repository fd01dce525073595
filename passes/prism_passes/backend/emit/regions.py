"""Branches and loops on the host, around work on tensors.

Tensors cross the edge of a region as buffer views, as they do a function's. Carried as tensors, IREE mixes up their
memory. A size that is the same on every path stays an expression, and any other is read from the view.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from prism_passes.analysis import Dim, dims
from prism_passes.analysis.polynomials import atom
from prism_passes.backend.codegen.expressions import INDEX, Expr
from prism_passes.backend.emit import views
from prism_passes.backend.emit.function import BUFFER_VIEW, FunctionBuilder, TensorValue, size_of_view
from prism_passes.backend.emit.host import Scope
from prism_passes.backend.emit.views import inserted, joined, own_copy
from prism_passes.dialect.types import DType
from prism_passes.errors import Refusal
from prism_passes.module_format import POLL_FUNCTION

Turn: TypeAlias = Callable[[Dim, Sequence[TensorValue]], tuple[Dim, Sequence[TensorValue], Sequence[TensorValue]]]
"""From the index of a turn and the state, to whether to go on, the next state, and what the turn yields."""
_Typed: TypeAlias = tuple[str, str]
"""A value's name and type."""

_VARIES = atom("varies")
_POLLING = f"""util.global private mutable @turns_until_poll = 0 : i32
util.func private @{POLL_FUNCTION}() -> i32 attributes {{vm.fallback = @__never_poll}}
util.func public @__never_poll() -> i32 attributes {{iree.abi.stub}} {{
  %turns = arith.constant {2**31 - 1} : i32
  util.return %turns : i32
}}
util.func private @count_turn() {{
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %left = util.global.load @turns_until_poll : i32
  %is_due = arith.cmpi sle, %left, %zero : i32
  %turns = scf.if %is_due -> i32 {{
    %granted = util.call @{POLL_FUNCTION}() : () -> i32
    scf.yield %granted : i32
  }} else {{
    scf.yield %left : i32
  }}
  %rest = arith.subi %turns, %one : i32
  util.global.store %rest, @turns_until_poll : i32
  %stops = arith.cmpi eq, %turns, %zero : i32
  scf.if %stops {{
    util.status.check_ok %one, "interrupted"
  }}
  util.return
}}"""


@dataclass(frozen=True)
class _Slot:
    """A tensor that crosses the edge of a region."""

    dtype: DType
    shape: tuple[Dim, ...]

    def admitting(self, x: TensorValue, where: str) -> "_Slot":
        if (x.dtype, x.rank) != (self.dtype, len(self.shape)):
            raise Refusal(f"a value's rank or element type differs between {where}")
        sizes = zip(self.shape, x.shape, strict=True)
        return _Slot(self.dtype, tuple(own if own == other else _VARIES for own, other in sizes))

    def receive(self, f: FunctionBuilder, names: Iterator[str]) -> TensorValue:
        view = next(names)
        shape = [
            f.data(f.code.value(size_of_view(view, axis), INDEX), is_size=True) if size == _VARIES else size
            for axis, size in enumerate(self.shape)
        ]
        return f.imported(view, "a carried value", self.dtype, shape)


def _send(f: FunctionBuilder, *tensors: TensorValue) -> list[_Typed]:
    exports = [
        f"hal.tensor.export {x.name} : {f.shaped_type(x.dtype, x.shape)} -> {BUFFER_VIEW}"
        for x in map(f.exportable, tensors)
    ]
    return [(f.code.assign(text), BUFFER_VIEW) for text in exports]


def _send_integer(f: FunctionBuilder, number: Dim) -> _Typed:
    return f.scalar(number).name, "index"


def _receive_size(f: FunctionBuilder, names: Iterator[str]) -> Dim:
    """Hidden from IREE's analysis of ranges, which would size a buffer by the value before the first turn."""
    return f.data(f.code.value(f"util.optimization_barrier {next(names)} : index", INDEX), is_size=True)


def _admitting(slots: Sequence[_Slot], tensors: Sequence[TensorValue], where: str) -> list[_Slot]:
    if len(slots) != len(tensors):
        raise Refusal(f"the number of values differs between {where}")
    return [slot.admitting(x, where) for slot, x in zip(slots, tensors, strict=True)]


def _fresh(f: FunctionBuilder, record: list[str]) -> Iterator[str]:
    while True:
        record.append(f.code.fresh())
        yield record[-1]


def _closed(scope: Scope, results: Sequence[_Typed]) -> str:
    names, types = map(", ".join, zip(*results, strict=True))
    return "\n".join([*scope.body, *scope.epilogue, f"scf.yield {names} : {types}"])


def branch(f: FunctionBuilder, condition: Dim, *sides: Callable[[], Sequence[TensorValue]]) -> Sequence[TensorValue]:
    """The results of the first side if the condition is not 0, and else of the second."""
    if dims.is_static(condition):
        return sides[int(condition == 0)]()
    scopes, results, texts = [f.new_scope() for _ in sides], [], []
    for scope, side in zip(scopes, sides, strict=True):
        with f.inside(scope):
            results.append(side())
    slots = _admitting([_Slot(x.dtype, x.shape) for x in results[0]], results[1], "its branches")
    for scope, tensors in zip(scopes, results, strict=True):
        with f.inside(scope):
            sent = _send(f, *tensors)
        texts.append(_closed(scope, sent))
    header = f"scf.if {f.scalar(condition).differs(0).name} -> ({', '.join(spelled for _, spelled in sent)})"
    names = iter(f.code.assign_many(f"{header} {{\n{texts[0]}\n}} else {{\n{texts[1]}\n}}", len(sent)))
    return [slot.receive(f, names) for slot in slots]


class _Stack:
    """What the turns yield, end to end in one vector. Unless its length is known in advance, it grows every turn."""

    def __init__(self, f: FunctionBuilder, row: TensorValue, count: Dim | None) -> None:
        self._row = row
        self._is_fixed = [f.is_in_scope(size) for size in row.shape]
        self._length = count * row.count if count is not None and all(self._is_fixed) else _VARIES
        if self._length != _VARIES:
            f.require_room([count, *row.shape])
        self._slot = _Slot(row.dtype, (self._length,))

    def start(self, f: FunctionBuilder) -> list[_Typed]:
        empty = f.full(self._row.dtype, [0 if self._length == _VARIES else self._length], 1)
        return [*[_send_integer(f, 0)] * self._is_fixed.count(False), *_send(f, own_copy(f, empty))]

    def push(self, f: FunctionBuilder, index: Dim, names: Iterator[str]) -> list[_Typed]:
        sizes = [size for size, is_fixed in zip(self._row.shape, self._is_fixed, strict=True) if not is_fixed]
        for size in sizes:
            is_kept = dims.either(dims.equal(index, 0), dims.equal(size, _receive_size(f, names)))
            f.require(is_kept, "the shape of a scan output changes between iterations")
        stack, row = self._slot.receive(f, names), views.reshape(f, self._row, [self._row.count])
        if self._length == _VARIES:
            stack = joined(f, [stack, row], 0, [stack.count + row.count])
        else:
            stack = inserted(f, stack, [index * row.count], row)
        return [*(_send_integer(f, size) for size in sizes), *_send(f, stack)]

    def finish(self, f: FunctionBuilder, turns: Dim, names: Iterator[str]) -> TensorValue:
        pairs = zip(self._row.shape, self._is_fixed, strict=True)
        shape = [size if is_fixed else _receive_size(f, names) for size, is_fixed in pairs]
        return views.reshape(f, self._slot.receive(f, names), [turns, *shape])


def repeat(
    f: FunctionBuilder, limit: Dim | None, starts: Dim, state: Sequence[TensorValue], turn: Turn
) -> tuple[list[TensorValue], list[TensorValue]]:
    """The last state, and what the turns yielded, stacked along a new first axis. No turn runs if `starts` is 0."""
    slots = [_Slot(x.dtype, x.shape) for x in state]
    while True:  # until every size that a turn changes is known to vary
        scope, arguments = f.new_scope(), list[str]()
        names = _fresh(f, arguments)
        with f.inside(scope):
            index, _ = _receive_size(f, names), next(names)
            _poll(f)
            goes_on, after, rows = turn(index, [slot.receive(f, names) for slot in slots])
        if (wider := _admitting(slots, after, "iterations")) == slots:
            break
        slots = wider

    count = dims.maximum(limit, 0) if limit is not None and starts == 1 and goes_on == 1 else None
    stacks = [_Stack(f, row, count) for row in rows]

    def counters(position: Dim, condition: Dim) -> list[_Typed]:
        runs = condition if limit is None else condition * dims.less(position, limit)
        return [_send_integer(f, position), _send_integer(f, runs)]

    with f.inside(scope):
        following = counters(index + 1, goes_on) + _send(f, *after)
        following += [value for stack in stacks for value in stack.push(f, index, names)]
    first = counters(0, starts) + _send(f, *state) + [value for stack in stacks for value in stack.start(f)]
    names = iter(f.code.assign_many(_while(f, first, arguments, _closed(scope, following)), len(first)))
    turns, _ = _receive_size(f, names), next(names)
    last = [slot.receive(f, names) for slot in slots]
    return last, [stack.finish(f, turns if count is None else count, names) for stack in stacks]


def _poll(f: FunctionBuilder) -> None:
    if _POLLING not in f.globals:
        f.globals.append(_POLLING)
    f.code.lines.append("util.call @count_turn() : () -> ()")


def _while(f: FunctionBuilder, first: Sequence[_Typed], arguments: Sequence[str], body: str) -> str:
    """Runs as long as the second value is not 0."""
    tested, types, test = [f.code.fresh() for _ in first], ", ".join(spelled for _, spelled in first), list[str]()
    with f.code.writing_to(test):
        runs = Expr(f.code, tested[1], INDEX).differs(0)
    initial = ", ".join(f"{inner} = {name}" for inner, (name, _) in zip(tested, first, strict=True))
    parameters = ", ".join(f"{name}: {spelled}" for name, (_, spelled) in zip(arguments, first, strict=True))
    header = f"scf.while ({initial}) : ({types}) -> ({types}) {{"
    condition = f"scf.condition({runs.name}) {', '.join(tested)} : {types}"
    return "\n".join([header, *test, condition, "} do {", f"^bb0({parameters}):", body, "}"])
