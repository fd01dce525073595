"""Clearing away what exporters leave between operators, so that the fusions see their patterns."""

from dataclasses import dataclass

import numpy as np
from onnx import helper

from prism_passes.analysis import Dim, dims
from prism_passes.analysis.propagation import ShapeAnalysis, analyze
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import INT64, Array, TensorType
from prism_passes.transforms.canonicalize import Canonicalize
from prism_passes.transforms.passes import Pass


@dataclass(frozen=True)
class Simplify(Pass[None], name="simplify"):
    """Read each size from the first tensor that has it, drop what changes nothing, and do without Pads."""

    def apply(self, program: Program) -> None:
        analysis = analyze(program)
        sizes = _Sizes(analysis)
        for node in program.main.body.nodes():
            sizes.visit(node)
        for node in list(program.walk()):
            if (source := _unchanged(node, analysis)) is not None:
                program.replace(node.results[0], source)
            elif node.is_a("Conv"):
                _absorb_pad(node)
            elif node.is_a("Add"):
                _join_pads(node, analysis)
        Canonicalize().apply(program)


class _Sizes:
    """A tensor whose Shape is read would have to stay, though a fusion could do without it."""

    def __init__(self, analysis: ShapeAnalysis) -> None:
        self._analysis, self._program = analysis, analysis.program
        self._sources: dict[Dim, tuple[Value, int]] = {}
        self._values: dict[object, Value] = {}
        for argument in self._program.main.body.arguments:
            self._note(argument)

    def _note(self, value: Value) -> None:
        for axis, size in enumerate(fact.shape if (fact := self._analysis.shaped(value)) else ()):
            self._sources.setdefault(size, (value, axis))

    def visit(self, node: Node) -> None:
        for value in node.results:
            self._note(value)
        fact = self._analysis.shaped(node.results[0]) if len(node.results) == 1 else None
        if fact is None or fact.known is None or fact.constant is not None:
            return
        if (key := (fact.dtype, fact.shape, *fact.known.flat)) not in self._values:
            is_shared = node.is_a("Shape") and len(self._program.users(node.operands[0])) > 1
            self._values[key] = self._gathered(fact.known.tolist(), node) if is_shared else node.results[0]
        if self._values[key] != node.results[0]:
            self._program.replace(node.results[0], self._values[key])

    def _gathered(self, shape: list[Dim], before: Node) -> Value:
        program, builder, parts = self._program, Builder(before), []
        for size in shape:
            if dims.is_static(size):
                parts += builder.constant(np.array([size], INT64)).results
            else:
                source, axis = self._sources[size]
                ends = helper.make_attribute("start", axis), helper.make_attribute("end", axis + 1)
                parts += builder.add(program.operator("Shape"), [source], [str(TensorType(INT64, (1,)))], ends).results
        spelling = program.spelling(before.results[0])
        return builder.add(program.operator("Concat"), parts, [spelling], [helper.make_attribute("axis", 0)]).results[0]


def _unchanged(node: Node, analysis: ShapeAnalysis) -> Value | None:
    """The operand that the result equals."""
    if node.is_a("Expand", "Reshape"):
        candidates = node.operands[:1]
    elif node.is_a("ReduceSum") and (split := node.program.producer(node.operands[0])) and split.is_a("Reshape"):
        candidates = split.operands[:1]  # then the sum is of one copy
    elif node.is_a("Mul"):
        factors = map(node.program.constant, node.operands[::-1])
        candidates = [x for x, by in zip(node.operands, factors, strict=True) if by is not None and (by == 1).all()]
    else:
        return None
    return next((x for x in candidates if analysis.have_same_shape(x, node.results[0])), None)


def _zeros_around(program: Program, value: Value) -> tuple[Value, Array] | None:
    """What a Pad has put zeros around, and how many: [before or after, axis]."""
    if not ((pad := program.producer(value)) and pad.is_a("Pad") and pad.attribute("mode") == "constant"):
        return None
    given, rank = (*pad.inputs[1:], None, None)[:3], len(program.shape(value) or ())
    pads, fill = (None if x is None else program.constant(x) for x in given[:2])
    adds_zeros = given[1] is None or (fill is not None and not fill.any())
    if pads is None or not 0 < pads.size == 2 * rank or given[2] is not None or not adds_zeros or pads.min() < 0:
        return None
    return pad.operands[0], pads.reshape(2, rank)


def _absorb_pad(conv: Node) -> None:
    if conv.attribute("auto_pad") == "NOTSET" and (found := _zeros_around(conv.program, conv.operands[0])):
        (image, amounts), own = found, conv.attribute("pads") or ()
        if not amounts[:, :2].any() and len(own) in (0, amounts[:, 2:].size):
            conv.set_operand(0, image)
            conv.set_attribute("pads", helper.make_attribute("pads", (amounts[:, 2:].ravel() + (own or 0)).tolist()))


def _join_pads(add: Node, analysis: ShapeAnalysis) -> None:
    """The gradients of the two parts of a tensor lie side by side."""
    program, sides = add.program, [_zeros_around(add.program, x) for x in add.operands]
    if not (sides[0] and sides[1] and analysis.have_same_shape(*add.operands)):
        return
    (first, after), (second, before) = sorted(filter(None, sides), key=lambda side: bool(side[1][0].any()))
    axis = int(after[1].argmax())
    lengths = [(program.shape(x) or [None] * (axis + 1))[axis] for x in (second, first)]
    if [after.sum(), before.sum()] == [after[1, axis], before[0, axis]] == lengths:
        protos, spelling = [helper.make_attribute("axis", axis)], program.spelling(add.results[0])
        joined = Builder(add).add(program.operator("Concat"), [first, second], [spelling], protos, name=add.name)
        analysis.facts[joined.results[0]] = analysis.facts[add.results[0]]
        program.replace(add.results[0], joined.results[0])
