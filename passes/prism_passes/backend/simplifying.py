"""Clearing away what exporters leave between operators, so that the fusions see their patterns."""

from dataclasses import dataclass

import numpy as np
from onnx import helper

from prism_passes.analysis import Dim, dims
from prism_passes.analysis.propagation import ShapeAnalysis, analyze
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import INT64, TensorType
from prism_passes.transforms.canonicalize import Canonicalize
from prism_passes.transforms.passes import Pass


@dataclass(frozen=True)
class Simplify(Pass[None], name="simplify"):
    """Read each size from the first tensor that has it, drop what changes nothing, and let a Conv pad for itself."""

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
    elif node.is_a("Mul"):
        factors = map(node.program.constant, node.operands[::-1])
        candidates = [x for x, by in zip(node.operands, factors, strict=True) if by is not None and (by == 1).all()]
    else:
        return None
    return next((x for x in candidates if analysis.have_same_shape(x, node.results[0])), None)


def _absorb_pad(conv: Node) -> None:
    program, pad = conv.program, conv.program.producer(conv.operands[0])
    if not (pad and pad.is_a("Pad") and pad.attribute("mode") == "constant" and conv.attribute("auto_pad") == "NOTSET"):
        return
    given, rank = (*pad.inputs[1:], None, None)[:3], len(program.shape(pad.operands[0]) or ())
    pads, value = (None if x is None else program.constant(x) for x in given[:2])
    adds_zeros = given[1] is None or (value is not None and not value.any())
    if pads is None or pads.size != 2 * rank or given[2] is not None or not adds_zeros:
        return
    amounts = pads.reshape(2, rank)
    if amounts.min() >= 0 and not amounts[:, :2].any() and len(conv.attribute("pads") or ()) in (0, 2 * rank - 4):
        total = amounts[:, 2:].ravel() + (conv.attribute("pads") or 0)
        conv.set_operand(0, pad.operands[0])
        conv.set_attribute("pads", helper.make_attribute("pads", total.tolist()))
