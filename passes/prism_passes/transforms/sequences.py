"""Sequences that are only built to be read again, as PyTorch's split, unbind and stack export them, become tensors."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from onnx import helper

from prism_passes.analysis.propagation import analyze
from prism_passes.dialect.builder import Builder, inline_region
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import INT64, TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite import Tensor, arange, concat, constant, op, require
from prism_passes.rules.idioms import from_front, scalar
from prism_passes.transforms.formulas import Formula, formula_at
from prism_passes.transforms.passes import Pass

_READERS = ("ConcatFromSequence", "SequenceAt", "SequenceLength")
_EDITORS = ("Identity", "SequenceErase", "SequenceInsert")


@dataclass(frozen=True)
class ResolveSequences(Pass[None], name="resolve-sequences"):
    """Turn sequences that are only built to be read again into tensors."""

    keeps: Callable[[Node], bool] | None = None
    """Says which nodes on sequences may stay."""

    def apply(self, program: Program) -> None:

        def is_unwanted(node: Node) -> bool:
            return (
                not node.erased and node.is_a(*_READERS) and not (self.keeps and all(map(self.keeps, _history(node))))
            )

        if not (count := sum(map(is_unwanted, program.walk()))):
            return
        analyze(program)
        while any(
            map(stack_in_loop, filter(is_unwanted, program.walk()))
        ):  # one at a time, as it copies the loop's body
            analyze(program)
        for node in filter(is_unwanted, list(program.walk())):
            # If this fails the node stays, and is reported with whatever else has no route.
            with contextlib.suppress(Refusal), formula_at(node) as formula:
                node.supersede(*formula.write([_Read(node, formula).result()]))
        program.statistics[self.name] += count - sum(map(is_unwanted, program.walk()))


def _history(reader: Node) -> list[Node]:
    """The nodes that made and changed a sequence, ending with the one that reads it."""
    nodes = [reader]
    while (producer := reader.program.producer(nodes[-1].operands[0])) is not None:
        nodes.append(producer)
        if not producer.is_a(*_EDITORS):
            break
    return nodes[::-1]


class _Read:
    """What a node reads from a sequence, traced from the tensors that went into it."""

    def __init__(self, node: Node, formula: Formula) -> None:
        self._node, self._tensor = node, formula

    def result(self) -> Tensor:
        *makers, reader = _history(self._node)
        if len(makers) == 1 and makers[0].is_a("SplitToSequence"):
            pieces = self._pieces(makers[0])  # their number may be dynamic
            if not reader.is_a("ConcatFromSequence"):
                return pieces.at(self._tensor(reader.operands[1])) if reader.is_a("SequenceAt") else pieces.count
            if not pieces.keeps_axis:
                return pieces.joined(reader.attribute("axis"), is_new=bool(reader.attribute("new_axis")))
        require(makers, "the sequence is an input")
        items = self._made_by(makers[0])
        for editor in makers[1:]:
            if editor.is_a("SequenceInsert"):
                items.insert(self._position(editor, 2, len(items), len(items)), self._tensor(editor.operands[1]))
            elif editor.is_a("SequenceErase"):
                del items[self._position(editor, 1, len(items), len(items) - 1)]
        if reader.is_a("SequenceLength"):
            return constant(len(items), INT64)
        if reader.is_a("SequenceAt"):
            return items[self._position(reader, 1, len(items), len(items) - 1)]
        require(items, "the sequence is empty")
        axis = reader.attribute("axis")
        return concat([x.unsqueeze(axis) for x in items] if reader.attribute("new_axis") else items, axis)

    def _made_by(self, node: Node) -> list[Tensor]:
        if node.is_a("SplitToSequence"):
            pieces = self._pieces(node)
            return [pieces.at(constant(index, INT64)) for index in range(pieces.count.known("the number of pieces"))]
        require(node.is_a("SequenceConstruct", "SequenceEmpty"), "its elements are not listed")
        return list(map(self._tensor, node.operands))

    def _position(self, node: Node, index: int, length: int, last: int) -> int:
        given = [*node.inputs, None][index]
        position: int = last if given is None else scalar(self._tensor(given)).known("the position")
        position += length * (position < 0)
        require(0 <= position <= last, "the position is outside the sequence")
        return position

    def _pieces(self, node: Node) -> "_Pieces":
        x, split = self._tensor(node.operands[0]), [*node.inputs, None][1]
        sizes = None if split is None else self._tensor(split).cast(INT64)
        return _Pieces(x, sizes, node.attribute("axis") or 0, keeps_axis=node.attribute("keepdims") != 0)


class _Pieces:
    """Of a SplitToSequence: single slices, pieces of one size but for the last, or pieces of listed sizes."""

    def __init__(self, x: Tensor, sizes: Tensor | None, axis: int, *, keeps_axis: bool) -> None:
        self._x, self._axis = x, axis
        self.keeps_axis = keeps_axis or sizes is not None
        self._sizes = constant(1, INT64) if sizes is None else sizes
        self.count = self._sizes.size(0) if self._sizes.rank else (x.size(axis) + self._sizes - 1) // self._sizes

    def joined(self, axis: int, *, is_new: bool) -> Tensor:
        """Of slices that have lost their axis."""
        if is_new:
            return self._x.move(self._axis, axis)
        axis %= self._x.rank - 1
        stacked = self._x.move(self._axis, axis)
        sizes = stacked.shape
        return stacked.reshape([*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :]])

    def at(self, position: Tensor) -> Tensor:
        position, sizes = scalar(position).cast(INT64), self._sizes
        if position.constant is None or position.constant < 0:
            position = from_front(position, self.count)
        if not self.keeps_axis:
            return op.Gather(self._x, position, axis=self._axis)
        if not sizes.rank:
            return self._x.slice(self._axis, position * sizes, (position + 1) * sizes)
        start = op.Where(arange(self.count) < position, sizes, 0).sum(keepdims=False)
        return self._x.slice(self._axis, start, start + op.Gather(sizes, position))


_FIRST_CARRIED_OPERAND, _FIRST_CARRIED_RESULT = 2, 1  # of a Loop and its body; and of what the body yields


def stack_in_loop(reader: Node) -> bool:
    """Whether the reader's sequence came from such a Loop. It is then the slices of the scan output."""
    program, sequence = reader.program, reader.operands[0]
    loop = program.producer(sequence)
    if loop is None or not loop.is_a("Loop") or (append := _append_to(loop, loop.results.index(sequence))) is None:
        return False
    element = program.tensor_type(append.operands[1])
    if element is None or element.shape is None or not _has_one_shape(element, reader):
        return False
    spelling, builder = program.spelling(sequence), Builder(loop)
    stacked = _with_scan_output(loop, sequence, append, TensorType(element.dtype, (None, *element.shape)), builder)
    slices = builder.add(
        program.operator("SplitToSequence"), [stacked], [spelling], [helper.make_attribute("keepdims", 0)]
    )
    program.replace(sequence, slices.results[0])
    loop.erase_if_dead()
    return True


def _append_to(loop: Node, index: int) -> Node | None:
    """The node that adds one element in each turn, if that is all that happens to a sequence that starts empty."""
    program, body = loop.program, loop.regions["body"]
    if index >= len(loop.operands) - _FIRST_CARRIED_OPERAND:
        return None
    start = program.producer(loop.operands[_FIRST_CARRIED_OPERAND + index])
    after = body.results[_FIRST_CARRIED_RESULT + index]
    append = program.producer(after)
    if start is None or not start.is_a("SequenceEmpty") or append is None or not append.is_a("SequenceInsert"):
        return None
    is_alone = program.users(body.arguments[_FIRST_CARRIED_OPERAND + index]) == [append]
    return append if is_alone and len(append.inputs) == 2 and len(program.users(after)) == 1 else None


def _has_one_shape(element: TensorType, reader: Node) -> bool:
    """A scan output needs that. Joining the elements fails unless they agree on every other axis."""
    if not reader.is_a("ConcatFromSequence"):
        return element.is_static
    return bool(reader.attribute("new_axis")) or element.size(reader.attribute("axis")) is not None


def _with_scan_output(loop: Node, sequence: Value, append: Node, stacked: TensorType, builder: Builder) -> Value:
    """Write a Loop that yields the elements and does not carry the sequence, and move the other results to it."""
    program, body, index = loop.program, loop.regions["body"], loop.results.index(sequence)
    operand_index, result_index = _FIRST_CARRIED_OPERAND + index, _FIRST_CARRIED_RESULT + index
    append.replace_with([append.operands[1]])
    inputs = [x for position, x in enumerate(loop.operands) if position != operand_index]
    arguments = [program.spelling(x) for position, x in enumerate(body.arguments) if position != operand_index]
    kept = [x for x in loop.results if x != sequence]
    result_types = [*map(program.spelling, kept), str(stacked)]
    new = builder.add(loop.operator, inputs, result_types, name=loop.name, regions={"body": arguments})
    inner, given = Builder(new.regions["body"]), new.regions["body"].arguments
    given.insert(operand_index, sequence)  # which nothing reads
    yielded = inline_region(body, given, inner)
    yielded.append(yielded.pop(result_index))
    inner.terminate("onnx.Yield", yielded)
    for old, result in zip(kept, new.results, strict=False):
        program.replace(old, result)
    return new.results[-1]
