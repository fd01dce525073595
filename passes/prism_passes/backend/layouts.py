"""Doing away with transposes: the image kernels have their channels last, and the matrix kernel reads either way."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import helper

from prism_passes.analysis.propagation import analyze
from prism_passes.analysis.shapes.elementwise import ELEMENTWISE
from prism_passes.analysis.shapes.layout import permutation
from prism_passes.analysis.shapes.reductions import REDUCTIONS
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.operators import KERNELS
from prism_passes.dialect.program import Node, Program, Value
from prism_passes.dialect.types import INT64, TensorType
from prism_passes.transforms.canonicalize import EliminateCommonSubexpressions
from prism_passes.transforms.passes import Pass

_AXES_OPERAND = {"Pad": 3, "Slice": 3, **dict.fromkeys(REDUCTIONS, 1)}


@dataclass(frozen=True)
class AssignLayouts(Pass[None], name="assign-layouts"):
    """Keep the channels last from one image kernel to the next, and let products read transposed factors."""

    def apply(self, program: Program) -> None:
        analyze(program)
        images = _Images(program)
        for node in list(program.walk()):
            if node.is_a("Transpose"):
                node.replace_with([_transposed(node.operands[0], _order(node), node)])
            elif node.is_a("prism.matmul"):
                _absorb_transposes(node)
            else:
                images.visit(node)
        EliminateCommonSubexpressions().apply(program)


def _order(transpose: Node) -> list[int]:
    return permutation(transpose.attribute("perm"), len(transpose.program.shape(transpose.operands[0]) or ()))


def _untransposed(program: Program, value: Value) -> tuple[Value, list[int] | None]:
    producer = program.producer(value)
    return (producer.operands[0], _order(producer)) if producer and producer.is_a("Transpose") else (value, None)


def _type(program: Program, value: Value, axes: Sequence[int | None]) -> str:
    """With these of its axes. None is a new one."""
    tensor = program.tensor_type(value)
    assert tensor is not None
    return str(TensorType(tensor.dtype, tuple(1 if axis is None else tensor.size(axis) for axis in axes)))


def _transposed(value: Value, order: Sequence[int], before: Node) -> Value:
    """Two in a row are one."""
    program = before.program
    source, first = _untransposed(program, value)
    order = [first[axis] for axis in order] if first else list(order)
    if order == sorted(order):
        return source
    perm = helper.make_attribute("perm", order)
    return (
        Builder(before).add(program.operator("Transpose"), [source], [_type(program, source, order)], [perm]).results[0]
    )


def _absorb_transposes(product: Node) -> None:
    program = product.program
    left, right = (program.shape(x) or () for x in product.operands[:2])
    # Rows that meet one matrix make one product, unless they are stored transposed.
    sides = ["left_layout"] * (len(right) > 2 or set(left[:-2]) <= {1}) + ["right_layout"]
    for index, name in enumerate(sides, 2 - len(sides)):
        source, order = _untransposed(program, product.operands[index])
        if (
            order
            and order == [*range(len(order) - 2), len(order) - 1, len(order) - 2]
            and product.attribute(name) == "rows"
        ):
            product.set_operand(index, source)
            product.set_attribute(name, helper.make_attribute(name, "columns"))


class _Images:
    """Moves the Transpose that puts an image's channels first past each node that does not mind."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._computed: set[Value] = set()
        """With their channels last. In rank 3, any other tensor is more likely a batch of matrices."""

    def visit(self, node: Node) -> None:
        program = self._program
        if node.attributes.keys() & {"layout"} and node.operator.domain == KERNELS:
            self._computed.update(node.results)
        count = (
            len(node.inputs)
            if node.is_a(*ELEMENTWISE, "Concat", "prism.activation")
            else int(node.is_a(*_AXES_OPERAND, "Shape", "Split"))
        )
        data = [x for x in node.inputs[:count] if x is not None]
        rank = max((len(program.shape(x) or ()) for x in data), default=0)
        if not any(self._is_image(x, rank) for x in data):
            return
        order, builder = [0, *range(2, rank), 1], Builder(node)
        if node.is_a("Shape"):
            self._move_shape(node, order)
            return
        inputs, attributes, kept = list(node.inputs), dict(node.attributes), order
        if node.is_a("Concat", "Split"):
            attributes["axis"] = helper.make_attribute("axis", order.index(node.attribute("axis") % rank))
        elif (index := _AXES_OPERAND.get(node.operator.kind)) is not None:
            if not (axes := self._axes(node, index, rank)):
                return
            inputs += [None] * (index + 1 - len(inputs))
            inputs[index] = builder.constant(np.array([order.index(axis) for axis in axes], INT64)).results[0]
            kept = [axis for axis in order if axis not in axes or node.attribute("keepdims") != 0]
        inputs[:count] = [None if x is None else self._with_channels_last(x, order, node) for x in inputs[:count]]
        stored = [sorted(kept).index(axis) for axis in kept]
        result_types = [_type(program, y, stored) for y in node.results]
        moved = builder.add(node.operator, inputs, result_types, attributes.values(), name=node.name)
        self._computed.update(moved.results)
        node.replace_with([_transposed(y, np.argsort(stored).tolist(), node) for y in moved.results])

    def _is_image(self, value: Value, rank: int) -> bool:
        source, order = _untransposed(self._program, value)
        return order == [0, rank - 1, *range(1, rank - 1)] and (rank > 3 or source in self._computed)

    def _axes(self, node: Node, index: int, rank: int) -> list[int]:
        """Empty unless they are known."""
        if index < len(node.inputs) and (given := node.inputs[index]) is not None:
            axes = self._program.constant(given)
            return (
                [] if axes is None or not all(-rank <= n < rank for n in axes.flat) else (axes.ravel() % rank).tolist()
            )
        length = (self._program.shape(node.operands[1]) or [0])[0] if node.is_a("Slice") else rank * node.is_a("Pad")
        return list(range(min(length or 0, rank)))

    def _with_channels_last(self, value: Value, order: Sequence[int], before: Node) -> Value:
        program, shape = self._program, self._program.shape(value) or ()
        if set(shape) <= {1}:
            return value
        if added := len(order) - len(shape):
            axes, spelling = np.arange(added, dtype=INT64), _type(program, value, [*[None] * added, *range(len(shape))])
            operands = [value, Builder(before).constant(axes).results[0]]
            (value,) = Builder(before).add(program.operator("Unsqueeze"), operands, [spelling]).results
        return _transposed(value, order, before)

    def _move_shape(self, node: Node, order: Sequence[int]) -> None:
        program, builder = self._program, Builder(node)
        source = _transposed(node.operands[0], order, node)
        shape = builder.add(node.operator, [source], [str(TensorType(INT64, (len(order),)))])
        places = builder.constant(np.argsort(order)[node.attribute("start") : node.attribute("end")])
        operands = [*shape.results, *places.results]
        node.replace_with(
            builder.add(program.operator("Gather"), operands, [program.spelling(node.results[0])]).results
        )
