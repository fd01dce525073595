"""The one analysis of shapes and small values: a sweep from the inputs down, which also refines the types in the IR."""

import copy
from collections.abc import Container, Hashable, Sequence

import numpy as np

import prism_passes.analysis.shapes  # noqa: F401  (registers the shape functions)
from prism_passes.analysis import dims
from prism_passes.analysis.inference import Fact, NodeInference, spelling_of
from prism_passes.analysis.shaped import Shaped
from prism_passes.dialect import ceil_mode, types
from prism_passes.dialect.builder import Builder, instantiate
from prism_passes.dialect.program import Function, Graph, Node, Program, Value
from prism_passes.dialect.types import BOOL, INT64, Array
from prism_passes.errors import Diagnostic, ModelError, Refusal
from prism_passes.rewrite.call import Call, is_misread

_FIRST_SCAN_WITHOUT_BATCHES = 9


def analyze(program: Program) -> "ShapeAnalysis":
    """Runs only if the program has changed."""
    revision, analysis = program.analyses.get(ShapeAnalysis, (-1, None))
    if revision != program.revision:
        analysis = ShapeAnalysis(program).run()
        program.analyses[ShapeAnalysis] = program.revision, analysis
    assert isinstance(analysis, ShapeAnalysis)
    return analysis


def check_shapes(program: Program, *, strict: bool = False, spared: Container[Node | None] = ()) -> None:
    """Refuse a node that cannot take what the model's inputs lead to.

    Stale declarations and subgraphs pass, unless it is `strict`. The declarations of `spared` always do.
    """
    analysis = analyze(program)
    conflicts = analysis.conflicts if strict else {}
    faults = {node: each for node, each in conflicts.items() if node not in spared} | analysis.faults
    if faults and not strict:
        plain = ShapeAnalysis(program, trusts_declarations=False).run()
        plain.restore_types()
        faults = {node: plain.faults[node] for node in program.main.body.nodes() if node in plain.faults}
    for node in program.walk() if faults else ():
        if node in faults:
            raise ModelError(faults[node])


class ShapeAnalysis:
    """The model's own names for its inputs' sizes count only in a compiled module, which alone enforces them."""

    def __init__(self, program: Program, *, trusts_declarations: bool = True) -> None:
        self.program = program
        self.facts: dict[Value, Fact] = {}
        self.values: dict[Value, Array] = {}
        """The constants that nodes compute."""
        self.faults: dict[Node, Diagnostic] = {}
        """Nodes that cannot take their operands."""
        self.conflicts: dict[Node, Diagnostic] = {}
        """Nodes whose results are declared otherwise than they are."""
        self._trusts_declarations = trusts_declarations
        inference = program.analyses.setdefault(
            program.is_compiled, (0, NodeInference(are_checked=program.is_compiled))
        )
        self._inference: NodeInference = inference[1]
        """What it has solved holds for every revision."""
        self._was_corrected = program.has_corrected_sizes
        self._callee = program.library().callee
        self._declared: dict[Value, str] = {}
        self._stale: set[Value] = set()
        """Behind a wrong declaration of a size, the others are void too."""
        self._varying: dict[Value, set[int] | None] = {}
        """The axes of a carried value that change from turn to turn; None if its rank does."""
        self._returned: dict[Hashable, list[Fact]] = {}

    def run(self, *functions: Function) -> "ShapeAnalysis":
        """On all, unless some are given."""
        for function in functions or list(self.program.functions):
            self._sweep(function.body, [self._of_input(function, *each) for each in enumerate(function.body.arguments)])
        return self

    def _of_input(self, function: Function, position: int, argument: Value) -> Fact:
        program, inference = self.program, self._inference
        is_checked = program.is_compiled and function is program.main
        names = function.dim_names.get(program.names.get(argument, ""), {}) if is_checked else {}
        axes = range(len(program.shape(argument) or ()) if names else 0)
        sizes = tuple(inference.named_size(names[axis]) if axis in names else None for axis in axes)
        return inference.of_input(function.symbol, position, program.spelling(argument), sizes)

    def shaped(self, value: Value | None) -> Shaped | None:
        """None unless it is a tensor of a known rank."""
        return fact if isinstance(fact := self.facts.get(value), Shaped) else None

    def have_same_shape(self, first: Value, second: Value) -> bool:
        """Whatever the inputs."""
        a, b = self.shaped(first), self.shaped(second)
        return a is not None and b is not None and a.shape == b.shape

    def call(self, node: Node) -> Call:
        """The node's call, as if each operand with a known value were a constant."""
        return Call.of_node(node, self.values)

    def turns_of(self, loop: Node, most: int) -> int:
        """Found by following the known values from turn to turn. Refuses if the data decides it."""
        body, (count, goes_on, *state) = loop.regions["body"], [self.facts.get(x) for x in (*loop.inputs, None, None)]
        state, ranks = state[: len(body.arguments) - 2], [len(self.program.shape(x) or ()) for x in body.arguments[:2]]
        limit = None if count is None else _known(count, "its number of turns")
        inner, turn = ShapeAnalysis(self.program, trusts_declarations=False), 0
        inner.facts = self.facts.copy()
        try:
            while turn != limit and (limit or 0) >= 0 and (goes_on is None or _known(goes_on, "its condition")):
                if turn == most:
                    raise Refusal(f"it has more than {most:,} turns")
                given = [Shaped.of(np.full([1] * rank, x)) for x, rank in zip((turn, True), ranks, strict=True)]
                condition, *results = inner._sweep(body, [*given, *(x or types.UNKNOWN for x in state)])
                goes_on, state, turn = goes_on and condition, [*results[: len(state)]], turn + 1
                goes_on = None if turn == limit else goes_on
        finally:
            inner.restore_types()
        return turn

    def without_values(self) -> "ShapeAnalysis":
        """For a rewrite that is to fold nothing."""
        other = copy.copy(self)
        other.values = {}
        return other

    def restore_types(self) -> None:
        for value, spelling in self._declared.items():
            self.program.set_type(value, spelling)

    # Edits that keep the analysis true.

    def materialize(self, value: Value) -> None:
        """Replace a known value by a constant, and erase what only it needed."""
        if value in self.values and (producer := self.program.producer(value)):
            self.program.replace(value, Builder(producer).constant(self.values.pop(value)).results[0])
            self.erase_if_dead(producer)

    def materialize_results(self, node: Node) -> None:
        for result in [] if node.erased else list(node.results):
            if not node.erased and self.program.is_used(result):
                self.materialize(result)

    def replace(self, old: Value, new: Value) -> None:
        self.program.replace(old, new)
        if old in self.values:
            self.values[new] = self.values[old]

    def erase_if_dead(self, node: Node) -> None:
        self._forget(node.erase_if_dead())

    def _forget(self, values: Sequence[Value]) -> None:
        """The memory of an erased value is reused, so nothing may stay known about it."""
        for value in values:
            for table in self.facts, self.values, self._declared, self._varying:
                table.pop(value, None)
            self._stale.discard(value)

    # The sweep.

    def _sweep(self, graph: Graph, arguments: Sequence[Fact]) -> list[Fact]:
        facts = self.facts
        for argument, fact in zip(graph.arguments, arguments, strict=False):
            self._define(argument, fact, None, is_stale=argument in self._varying)
        for node in graph.nodes():
            operands = [None if x is None else facts.get(x) or self.program.spelling(x) for x in node.inputs]
            is_stale = bool(self._stale) and not self._stale.isdisjoint(node.operands)
            if node.region_count:
                results = self._of_regions(node, operands)
            elif callee := self._callee(node):
                results = self._of_call(node, callee, operands)
            else:
                results, problem = self._inference.results_of(node, operands, self.values)
                self._note(self.faults, node, problem)
                is_stale |= self._has_void_sizes(node)
            for index, value in enumerate(node.results):
                self._define(value, results[index] if index < len(results) else types.UNKNOWN, node, is_stale)
        return [facts.get(value) or self.program.spelling(value) for value in graph.results]

    def _define(self, value: Value, inferred: Fact, node: Node | None, is_stale: bool) -> None:
        declared = self._declared.setdefault(value, self.program.spelling(value))
        if declared == types.NONE:
            return
        is_trusted = self._trusts_declarations and not is_stale
        if (fact := self._inference.merged(inferred, declared, trusts_sizes=is_trusted)) is None:
            fact, is_stale = inferred, True
            if node is not None and ceil_mode.is_miscounted(node.operator) and node.attribute("ceil_mode"):
                self.program.has_corrected_sizes = True
            elif node is not None:
                self._note(
                    self.conflicts, node, f"its result is {spelling_of(inferred)}, but is declared as {declared}"
                )
        if is_stale:
            self._stale.add(value)
        self.facts[value] = fact
        self.program.set_type(value, spelling_of(fact))
        constant = fact.constant if isinstance(fact, Shaped) and types.is_plain(fact.dtype) else None
        if constant is not None and node is not None and node.operands:
            self.values[value] = constant
        else:
            self.values.pop(value, None)

    def _note(self, notes: dict[Node, Diagnostic], node: Node, problem: str | None) -> None:
        if problem:
            notes[node] = node.diagnostic(problem)

    def _has_void_sizes(self, node: Node) -> bool:
        """Exporters copy what onnx's inference says of a pool into the model."""
        is_suspect = (
            ceil_mode.is_miscounted(node.operator) and not self._was_corrected and self.shaped(node.operands[0])
        )
        is_void = bool(is_suspect) and is_misread(Call.of_node(node))
        self.program.has_corrected_sizes |= is_void
        return is_void

    def _of_call(self, node: Node, callee: Function, operands: Sequence[Fact | None]) -> list[Fact]:
        if (key := (callee, node.attribute_key, *operands)) in self._returned:
            return self._returned[key]
        instance, symbol_count = instantiate(node, callee, f"{callee.symbol}.call"), self._inference.symbol_count
        results = self._sweep(instance.body, [types.NONE if x is None else x for x in operands])
        nodes = list(instance.body.walk(structural=True))
        graphs = [instance.body, *(region for each in nodes for region in each.regions.values())]
        self._forget([*(x for each in nodes for x in each.results), *(x for each in graphs for x in each.arguments)])
        self._excuse(instance.body)
        self.program.erase_function(instance)
        if symbol_count == self._inference.symbol_count:
            self._returned[key] = results
        return results

    def _of_regions(self, node: Node, operands: Sequence[Fact | None]) -> Sequence[Fact]:
        given = [types.UNKNOWN if x is None else x for x in operands]
        if node.is_a("If"):
            return self._of_branches(node)
        if node.is_a("Loop"):
            body, turns = node.regions["body"], self._inference.new_symbol()
            # Runtimes give the index and the condition the rank that the body declares.
            ranks = [len(self.program.shape(x) or ()) for x in body.arguments[:2]]
            first = [Shaped(dtype, [1] * rank) for dtype, rank in zip((INT64, BOOL), ranks, strict=False)]
            state, results = self._fixed_point(body, first, given[2:], [], skipped=1)
            return [*state, *(_stacked(row, turns, 0) for row in results[1 + len(state) :])]
        if node.is_a("Scan") and node.operator.opset >= _FIRST_SCAN_WITHOUT_BATCHES:
            return self._of_scan(node, given)
        is_map = node.is_a("SequenceMap")
        for body in node.regions.values():
            self._sweep(body, list(map(_element, given)) if is_map else [types.UNKNOWN] * len(body.arguments))
        return [] if is_map else self._inference.results_of(node, operands, self.values)[0]

    def _of_branches(self, node: Node) -> Sequence[Fact]:
        condition, sides = self.shaped(node.operands[0]), [self._sweep(side, []) for side in node.regions.values()]
        if condition is None or condition.constant is None:
            return list(map(self._inference.joined, *sides))
        taken = int(not condition.constant.all())
        self._excuse(list(node.regions.values())[1 - taken])
        return [x.with_shape(x.shape) if isinstance(x, Shaped) else x for x in sides[taken]]

    def _of_scan(self, node: Node, operands: Sequence[Fact]) -> Sequence[Fact]:
        count, rows, length = node.attribute("num_scan_inputs"), list[Fact](), self._inference.new_symbol()
        for x, axis in zip(operands[-count:], node.attribute("scan_input_axes") or [0] * len(operands), strict=False):
            if isinstance(x, Shaped) and -x.rank <= axis < x.rank:
                length = length if dims.is_static(length) else x.shape[axis]
                rows.append(x.with_shape([*x.shape[: axis % x.rank], *x.shape[axis % x.rank + 1 :]]))
            else:
                rows.append(_unranked(x))
        state, results = self._fixed_point(node.regions["body"], [], operands[:-count], rows, skipped=0)
        axes = node.attribute("scan_output_axes") or [0] * len(results)
        return [*state, *(_stacked(row, length, axis) for row, axis in zip(results[len(state) :], axes, strict=False))]

    def _fixed_point(
        self, body: Graph, before: Sequence[Fact], initial: Sequence[Fact], after: Sequence[Fact], *, skipped: int
    ) -> tuple[list[Fact], list[Fact]]:
        """What holds of the carried values in every turn, and the body's results, of which they follow `skipped`."""
        carried = body.arguments[len(before) :]
        while True:
            state = [self._widened(argument, fact) for argument, fact in zip(carried, initial, strict=False)]
            results, varying = self._sweep(body, [*before, *state, *after]), dict(self._varying)
            for argument, old, new in zip(carried, state, results[skipped:], strict=False):
                known = self._varying.get(argument, set())
                if not (isinstance(old, Shaped) and isinstance(new, Shaped) and old.rank == new.rank):
                    if old != new:
                        self._varying[argument] = None
                elif axes := {axis for axis in range(old.rank) if old.shape[axis] != new.shape[axis]}:
                    self._varying[argument] = None if known is None else known | axes
            if varying == self._varying:
                return list(map(self._inference.joined, state, results[skipped:])), results
            self._excuse(body)

    def _excuse(self, graph: Graph) -> None:
        for node in graph.walk():
            self.faults.pop(node, None)
            self.conflicts.pop(node, None)

    def _widened(self, argument: Value, fact: Fact) -> Fact:
        axes = self._varying.get(argument, ())
        if axes is None or not isinstance(fact, Shaped):
            return fact if axes is not None else _unranked(fact)
        return fact.with_shape([self._inference.new_symbol() if i in axes else n for i, n in enumerate(fact.shape)])


def _known(fact: Fact, what: str) -> int:
    if not isinstance(fact, Shaped) or fact.constant is None or fact.constant.size != 1:
        raise Refusal(f"{what} depends on the inputs", "fix those with --input-value or --input-shape")
    return int(fact.constant.item())


def _unranked(fact: Fact) -> Fact:
    return types.without_shapes(spelling_of(fact))


def _element(fact: Fact) -> Fact:
    return fact if isinstance(fact, Shaped) else types.element_of(fact)


def _stacked(row: Fact, count: dims.Dim, axis: int) -> Fact:
    if not isinstance(row, Shaped):
        return _unranked(row)
    return row.with_shape([*row.shape[: axis % (row.rank + 1)], count, *row.shape[axis % (row.rank + 1) :]])
