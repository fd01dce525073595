"""Control flow as straight lines of operators, for targets that have none."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from prism_passes import limits
from prism_passes.analysis.propagation import ShapeAnalysis
from prism_passes.dialect.builder import Builder, inline_region
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.errors import Refusal
from prism_passes.rewrite import concat, op, require
from prism_passes.rules.idioms import scalar
from prism_passes.transforms.formulas import formula_at
from prism_passes.transforms.passes import Pass
from prism_passes.transforms.shapes import take_known_branches

_FIRST_SCAN_WITHOUT_BATCHES = 9


@dataclass(frozen=True)
class FlattenControlFlow(Pass[None], name="flatten-control-flow"):
    """Unroll each Loop and Scan of a known length, and compute both branches of an If that agree in shape."""

    keeps: Callable[[Node], bool] | None = None
    """Says which may stay."""

    def apply(self, program: Program) -> None:
        def is_unwanted(node: Node) -> bool:
            return bool(node.region_count) and node.is_a(*_FLATTENERS) and not (self.keeps and self.keeps(node))

        has_changed = any(map(is_unwanted, program.walk()))
        while has_changed:  # from the outside in, since each turn may tell more of what is in it
            analysis, has_changed, inside = take_known_branches(program), False, set[Node]()
            for node in [node for node in program.walk() if is_unwanted(node)]:
                if node in inside or node.erased or (has_changed and node.is_a("Loop")):
                    continue
                inner = {each for region in node.regions.values() for each in region.walk()}
                with suppress(Refusal):  # it stays, and is reported with whatever else has no route
                    node.supersede(*_FLATTENERS[node.operator.kind](node, analysis))
                    program.statistics[self.name] += 1
                    has_changed, inside = True, inside | inner


def _both_branches(node: Node, analysis: ShapeAnalysis) -> Sequence[Value]:
    branches = node.regions["then_branch"], node.regions["else_branch"]
    for first, second in zip(branches[0].results, branches[1].results, strict=True):
        require(analysis.have_same_shape(first, second), "its branches differ in shape")
    sides = [inline_region(branch, [], Builder(node)) for branch in branches]
    with formula_at(node) as x:
        condition = scalar(x(node.operands[0]))
        return x.write([op.Where(condition, x(first), x(second)) for first, second in zip(*sides, strict=True)])


def _unrolled_loop(node: Node, analysis: ShapeAnalysis) -> Sequence[Value]:
    body, builder, program = node.regions["body"], Builder(node), node.program
    turns = analysis.turns_of(node, _most_turns(node))
    state, rows = node.operands[2:], []
    require(turns or len(state) == len(node.results), "it stacks the results of no turn")
    ranks = [len(program.shape(argument) or ()) for argument in body.arguments[:2]]
    for turn in range(turns):
        given = [
            builder.constant(np.full([1] * rank, x)).results[0] for x, rank in zip((turn, True), ranks, strict=True)
        ]
        _, *results = inline_region(body, [*given, *state], builder)
        state, row = results[: len(state)], results[len(state) :]
        rows.append(row)
        for value in filter(lambda value: not program.is_used(value) and value not in results, given):
            program.producer(value).erase()  # type: ignore[union-attr]
    return [*state, *_stacked(node, rows, [], [])]


def _unrolled_scan(node: Node, analysis: ShapeAnalysis) -> Sequence[Value]:
    require(node.operator.opset >= _FIRST_SCAN_WITHOUT_BATCHES, "it has batches")
    count = node.attribute("num_scan_inputs")
    state, scanned = node.operands[:-count], node.operands[-count:]
    axes, backwards = (node.attribute(f"scan_input_{what}") or [0] * count for what in ("axes", "directions"))
    with formula_at(node) as x:
        turns = x(scanned[0]).static_size(axes[0], "its length")
        require(0 < turns <= _most_turns(node), "it has no turn, or too many")
        orders = [range(turns)[:: -1 if is_reversed else 1] for is_reversed in backwards]
        ways = list(zip(scanned, axes, orders, strict=True))
        slices = x.write([x(each).take(order[turn], axis) for turn in range(turns) for each, axis, order in ways])
    rows = []
    for turn in range(turns):
        results = inline_region(node.regions["body"], [*state, *slices[turn * count :][:count]], Builder(node))
        state, row = results[: len(state)], results[len(state) :]
        rows.append(row)
    return [*state, *_stacked(node, rows, *(node.attribute(f"scan_output_{x}") or [] for x in ("axes", "directions")))]


def _most_turns(node: Node) -> int:
    return min(limits.MOST_UNROLLED_TURNS, limits.MOST_OPERATORS_OF_A_RULE // (1 + len([*node.regions["body"].walk()])))


def _stacked(node: Node, rows: Sequence[Sequence[Value]], axes: Sequence[int], backwards: Sequence[int]) -> list[Value]:
    with formula_at(node) as x:
        stacks = []
        for index, column in enumerate(zip(*rows, strict=True)):
            axis, step = axes[index] if axes else 0, -1 if backwards and backwards[index] else 1
            stacks.append(concat([x(value).unsqueeze(axis) for value in column[::step]], axis))
        return x.write(stacks)


_FLATTENERS = {"If": _both_branches, "Loop": _unrolled_loop, "Scan": _unrolled_scan}
