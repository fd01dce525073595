"""Gradients of If, Loop and Scan. A branch or a turn is computed again on the way back, from the state that it had."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from prism_passes.analysis.propagation import ShapeAnalysis
from prism_passes.autodiff.embeddings import has_options
from prism_passes.autodiff.emission import Emitter
from prism_passes.autodiff.parameters import float_type
from prism_passes.dialect.builder import Builder, inline_region
from prism_passes.dialect.operators import RANDOM
from prism_passes.dialect.program import Graph, Node, Program, Value
from prism_passes.dialect.types import BOOL, INT64, TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite import Tensor, concat, constant, full, op, require
from prism_passes.rules.idioms import flat, flipped, zeros_like
from prism_passes.rules.tensors.gradients import slices_added

RegionVjp: TypeAlias = Callable[[Graph, Collection[Value], Mapping[Value, Value], Emitter], Mapping[Value, Value]]
Contributions: TypeAlias = list[tuple[Value, Value]]
"""Values, each with a part of its gradient."""

_COUNTERS = str(TensorType(INT64, ())), str(TensorType(BOOL, ()))
_FIRST_SCAN_WITHOUT_BATCHES = 9


@dataclass(frozen=True)
class Tape:
    """Where among a Loop's results the state of each turn is kept. Its last result has an element for each turn."""

    places: Sequence[Sequence[int]]
    """For each carried value: a stack; or if its shape varies, all its elements, their offsets and their shapes."""


def _type(program: Program, value: Value) -> TensorType:
    if (tensor := program.tensor_type(value)) is None or tensor.shape is None:
        raise Refusal("it carries a value that is not a tensor of a known rank")
    return tensor


def _stack_of(program: Program, value: Value) -> str:
    row = _type(program, value)
    return str(TensorType(row.dtype, (None, *(row.shape or ()))))


def _yield(graph: Graph, values: Sequence[Value]) -> None:
    if graph.terminator:
        graph.terminator.erase()
    Builder(graph).terminate("onnx.Yield", values)


def _new_loop(place: Node, inputs: Sequence[Value | None], arguments: Sequence[str], rows: Sequence[str]) -> Node:
    """Its body hands on what it gets, until it is filled."""
    operator, results = place.program.operator("Loop"), [*arguments[2:], *rows]
    loop = Builder(place).add(operator, inputs, results, name=place.name, regions={"body": arguments})
    _yield(loop.regions["body"], loop.regions["body"].arguments[1:])
    return loop


def _inside(region: Graph, emitter: Emitter) -> tuple[Emitter, Builder]:
    assert region.terminator is not None
    return emitter.at(region.terminator), Builder(region.terminator)


def as_loop(scan: Node, emitter: Emitter) -> None:
    require(scan.operator.opset >= _FIRST_SCAN_WITHOUT_BATCHES, "it has batches")
    program, count, old, outer = scan.program, scan.attribute("num_scan_inputs"), scan.regions["body"], emitter.at(scan)
    state, name = scan.operands[:-count], scan.name or "Scan"

    def laid_out(side: str, values: Sequence[Value], formula: Callable[[int, int, Tensor], Tensor]) -> list[Value]:
        ways = (scan.attribute(f"scan_{side}_{what}") or [0] * len(values) for what in ("axes", "directions"))
        return [outer.apply(partial(formula, *way), [x], name)[0] for x, *way in zip(values, *ways, strict=True)]

    def directed(x: Tensor, is_reversed: int) -> Tensor:
        return flipped(x, 0) if is_reversed else x

    scanned = laid_out("input", scan.operands[-count:], lambda axis, way, x: directed(x.move(axis, 0), way))
    limits = outer.apply(lambda x: [x.size(0), constant(True)], scanned[:1], name)
    arguments = [*_COUNTERS, *map(program.spelling, old.arguments[: len(state)])]
    loop = _new_loop(scan, [*limits, *state], arguments, [_stack_of(program, x) for x in old.results[len(state) :]])
    (index, goes_on, *carried), (inner, builder) = (
        loop.regions["body"].arguments,
        _inside(loop.regions["body"], emitter),
    )
    rows = [inner.apply(op.Gather, [x, index], name)[0] for x in scanned]
    _yield(loop.regions["body"], [goes_on, *inline_region(old, [*carried, *rows], builder)])
    stacks = laid_out("output", loop.results[len(state) :], lambda axis, way, x: directed(x, way).move(0, axis))
    scan.replace_with([*loop.results[: len(state)], *stacks])


def with_tape(loop: Node, analysis: ShapeAnalysis, emitter: Emitter) -> tuple[Node, Tape]:
    """Put in its place one that also returns the state before each turn."""
    program, old, name = loop.program, loop.regions["body"], loop.name or "Loop"
    state, count = old.arguments[2:], len(old.arguments) - 2
    varying = [n for n, x in enumerate(state) if not analysis.have_same_shape(x, loop.operands[2 + n])]
    rows, places = [_stack_of(program, x) for x in old.results[1 + count :]], []
    for index, x in enumerate(state):
        first = count + len(varying) + len(rows)
        if index in varying:
            places.append([count + varying.index(index), first, first + 1])
            rows += [str(TensorType(INT64, (None, *each))) for each in ((), (_type(program, x).rank,))]
        else:
            places.append([first])
            rows.append(_stack_of(program, x))
    dtypes = [_type(program, state[index]).dtype for index in varying]
    empties = [Builder(loop).constant(np.zeros(0, dtype)).results[0] for dtype in dtypes]
    arguments = [*map(program.spelling, old.arguments), *(str(TensorType(dtype, (None,))) for dtype in dtypes)]
    taped = _new_loop(loop, [*loop.inputs, *empties], arguments, [*rows, _stack_of(program, old.arguments[0])])
    body, (inner, builder) = taped.regions["body"], _inside(taped.regions["body"], emitter)
    results, grown, records = inline_region(old, body.arguments[: 2 + count], builder), [], []
    for index, x in enumerate(body.arguments[2 : 2 + count]):
        if index in varying:
            so_far = body.arguments[2 + count + varying.index(index)]
            longer, *notes = inner.apply(
                lambda a, x: [concat([a, flat(x)], 0), a.size(0), op.Shape(x)], [so_far, x], name
            )
            grown.append(longer)
        records += notes if index in varying else [x]
    _yield(body, [*results[: 1 + count], *grown, *results[1 + count :], *records, body.arguments[0]])
    loop.replace_with([*taped.results[:count], *taped.results[count + len(varying) :]])
    return taped, Tape(places)


def _state_at(turn: Tensor, *kept: Tensor, like: TensorType) -> Tensor:
    if len(kept) == 1:
        return op.Gather(kept[0], turn)
    elements, start, shape = kept[0], *(op.Gather(each, turn) for each in kept[1:])
    sizes = [op.Gather(shape, axis) if size is None else size for axis, size in enumerate(like.shape or ())]
    return elements.slice(0, start, start + op.ReduceProd(shape, keepdims=0)).reshape(sizes)


@dataclass(frozen=True)
class Regions:
    """The gradients of one node, for those of its results."""

    node: Node
    seeds: Sequence[Value | None]
    varied: Collection[Value]
    emitter: Emitter
    vjp: RegionVjp

    @property
    def _name(self) -> str:
        return f"{self.node.name or self.node.operator.kind}_grad"

    def _captured(self) -> list[Value]:
        """The varied values that its subgraphs read from outside."""
        inner = [each for region in self.node.regions.values() for each in region.walk(structural=True)]
        if any(x.is_a(*RANDOM) and (not x.is_a("Dropout") or len(x.inputs) > 2) for x in inner if not x.is_structural):
            raise Refusal("it draws random numbers, which would differ on the way back", "draw them outside it")
        captured = [x for x in dict.fromkeys(x for each in inner for x in each.operands) if x in self.varied]
        require(all(float_type(self.node.program, x) for x in captured), "it reads quantized values")
        return captured

    def _gradients(
        self, region: Graph, by: Sequence[Value], seeds: Contributions, inner: Emitter
    ) -> list[Value | None]:
        # A value may be yielded twice, and a node that has no gradient rule is about to be replaced.
        pinned = {inner.at(inner.place).apply(op.Identity, [x], self._name)[0]: seed for x, seed in seeds}
        reached = self.vjp(region, by, pinned, inner)
        return [reached.get(x) for x in by]

    def _or_zeros(self, gradient: Value | None, value: Value, emitter: Emitter) -> Value:
        return emitter.apply(zeros_like, [value], self._name)[0] if gradient is None else gradient

    def of_if(self) -> Contributions:
        """Only the branch that was taken runs, so the other cannot leak a NaN."""
        node, captured = self.node, self._captured()
        results, regions = list(map(node.program.spelling, captured)), dict.fromkeys(node.regions, ())
        back = Builder(self.emitter.place).add(node.operator, node.operands, results, name=self._name, regions=regions)
        for region in back.regions.values():
            _yield(region, captured)
        for side, region in back.regions.items():
            inner, builder = _inside(region, self.emitter)
            pairs = zip(inline_region(node.regions[side], [], builder), self.seeds, strict=False)
            gradients = self._gradients(region, captured, [(x, dx) for x, dx in pairs if dx is not None], inner)
            _yield(region, [self._or_zeros(*pair, inner) for pair in zip(gradients, captured, strict=True)])
        return list(zip(captured, back.results, strict=True))

    def of_loop(self, tape: Tape) -> Contributions:
        node, program, outer, name = self.node, self.node.program, self.emitter, self._name
        old, count = node.regions["body"], len(node.regions["body"].arguments) - 2
        floats = [n for n in range(len(tape.places)) if float_type(program, node.results[n])]
        captured = self._captured()
        look_ups = [each for x in captured for each in _look_ups(x, old)]
        summed = [x for x in captured if not _look_ups(x, old)]
        turns, starts = outer.apply(lambda stack: [stack.size(0), constant(True)], node.results[-1:], name)
        first = [self._or_zeros(self.seeds[n], node.results[n], outer) for n in floats]
        first += [self._or_zeros(None, x, outer) for x in summed]
        arguments = [*_COUNTERS, *map(program.spelling, (*(old.arguments[2 + n] for n in floats), *summed))]
        rows = [_stack_of(program, x) for each in look_ups for x in (each.results[0], each.operands[1])]
        back = _new_loop(outer.place, [turns, starts, *first], arguments, rows)
        back.name, body = name, back.regions["body"]
        (step, goes_on, *carried), (inner, builder) = body.arguments, _inside(body, outer)
        (turn,) = inner.apply(lambda turns, step: turns - 1 - step, [turns, step], name)
        state, results = self._replayed(tape, turn, inner, builder)
        copies = dict(zip(old.nodes()[::-1], body.nodes()[::-1], strict=False))
        looked_up = [copies[each] for each in look_ups]
        seeds = [(results[1 + n], seed) for n, seed in zip(floats, carried, strict=False)]
        for result, stack in zip(results[1 + count :], self.seeds[count:], strict=True):
            seeds += [] if stack is None else [(result, inner.apply(op.Gather, [stack, turn], name)[0])]
        by = [*(state[n] for n in floats), *summed, *(each.results[0] for each in looked_up)]
        found = dict(zip(by, self._gradients(body, by, seeds, inner), strict=True))
        following = [self._or_zeros(found[state[n]], state[n], inner) for n in floats]
        for x, so_far in zip(summed, carried[len(floats) :], strict=True):
            following += [so_far] if (part := found[x]) is None else inner.apply(op.Add, [so_far, part], name)
        for each in looked_up:
            following += [self._or_zeros(found[each.results[0]], each.results[0], inner), each.operands[1]]
        _yield(body, [goes_on, *following])
        parts = list(zip([*(node.operands[2 + n] for n in floats), *summed], back.results, strict=False))
        for number, each in enumerate(look_ups):
            given = [each.operands[0], *back.results[len(carried) + 2 * number :][:2]]
            parts.append((each.operands[0], outer.apply(_into_their_rows, given, name)[0]))
        return parts

    def _replayed(self, tape: Tape, turn: Value, inner: Emitter, builder: Builder) -> tuple[list[Value], list[Value]]:
        """The state before a turn, and what the body makes of it."""
        node, old, state = self.node, self.node.regions["body"], []
        for argument, places in zip(old.arguments[2:], tape.places, strict=False):
            formula = partial(_state_at, like=_type(node.program, argument))
            state += inner.apply(formula, [turn, *(node.results[n] for n in places)], self._name)
        for argument in old.arguments[2 + len(state) :]:  # the tape itself
            state += builder.constant(np.zeros(0, _type(node.program, argument).dtype)).results
        ones = [[1] * (_type(node.program, x).rank or 0) for x in old.arguments[:2]]
        counters = inner.apply(lambda turn: [turn.reshape(ones[0]), full(ones[1], True, BOOL)], [turn], self._name)
        return state, inline_region(old, [*counters, *state], builder)


def _look_ups(table: Value, body: Graph) -> list[Node]:
    """If the body reads only single rows of it. Their gradients are then added to the table's all at once."""
    readers = [node for node in body.walk(structural=True) if table in node.operands]
    own = set(body.nodes())

    def takes_a_row(node: Node) -> bool:
        is_plain = node in own and node.is_a("Gather") and not has_options(node)
        return is_plain and node.attribute("axis") == 0 and node.program.shape(node.operands[1]) == ()

    return readers if all(map(takes_a_row, readers)) else []


def _into_their_rows(table: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
    """After no turn at all, a runtime cannot know the sizes of a row."""
    return slices_added(rows.reshape([indices.size(0), *table.shape[1:]]), table.shape, indices, 0)
