"""The bounds of each integer in a program: from how it is computed, and from where it serves as an index."""

from contextlib import suppress

from prism_passes.analysis.propagation import ShapeAnalysis
from prism_passes.dialect.program import Node, Value
from prism_passes.errors import Refusal
from prism_passes.rewrite import ranges
from prism_passes.rewrite.call import Bounds, Call


class Ranges:
    """They hold in every run of the model that does not fail."""

    def __init__(self, analysis: ShapeAnalysis) -> None:
        program = self._program = analysis.program
        self._bounds: dict[Value, Bounds | None] = {}
        self._calls: dict[Node, Call] = {}
        for node in program.walk():
            self._note_constant(node, analysis)
        self._sweep_down()
        for function in program.functions:  # a node in a subgraph may not run, and so proves nothing
            for node in reversed(function.body.nodes()):
                self._pass_up(node)
        self._sweep_down()

    def of(self, node: Node, call: Call) -> Call:
        operands, results = ([self._bounds.get(x) for x in xs] for xs in (node.inputs, node.outputs))
        return ranges.with_bounds(call, operands, results)

    def _note_constant(self, node: Node, analysis: ShapeAnalysis) -> None:
        tensors = map(self._program.tensor_type, (*node.operands, *node.results))
        if not any(tensor and tensor.dtype.kind in "iu" for tensor in tensors):
            return
        weight = node.weight
        array = weight.load() if weight and weight.type.dtype.itemsize > 1 else node.constant
        if (array := analysis.values.get(node.results[0], array)) is not None:
            self._narrow(node.results[0], ranges.of_array(array))
        with suppress(Refusal):
            self._calls[node] = Call.of_node(node)

    def _sweep_down(self) -> None:
        for node, call in self._calls.items():
            for value, bounds in zip(node.outputs, self.of(node, call).bounds[len(call.operands) :], strict=False):
                self._narrow(value, bounds)

    def _pass_up(self, node: Node) -> None:
        if node not in self._calls or not node.operands:
            return
        shapes = list(map(self._program.shape, node.results))
        if any(0 in (shape or ()) for shape in shapes):
            return
        for position, value in enumerate(node.inputs):
            self._narrow(value, ranges.of_index(self._calls[node], position))
        if (result := self._bounds.get(node.results[0])) is None:
            return
        if node.is_a(*ranges.KEEPING_ALL, "Expand", "Tile"):
            self._narrow(node.operands[0], result)
        elif node.is_a("Add", "Sub") and (known := self.of(node, self._calls[node]).bounds):
            # Were an operand beyond these bounds, the result could be in range only by wrapping around.
            (a, b), whole = known[:2], ranges.of_type(self._calls[node].operands[0].type.dtype)  # type: ignore[union-attr]
            assert a and b and whole
            sign = 1 if node.is_a("Add") else -1
            for value, ends in (
                (node.operands[0], [y - sign * x for y in result for x in b]),
                (node.operands[1], [sign * (y - x) for y in result for x in a]),
            ):
                if ranges.is_within(implied := (min(ends), max(ends)), whole):
                    self._narrow(value, implied)

    def _narrow(self, value: Value | None, bounds: Bounds | None) -> None:
        if value is not None and bounds is not None:
            self._bounds[value] = ranges.common(self._bounds.get(value), bounds)
