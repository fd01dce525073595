"""Storing each weight in the order in which its kernel reads it. Nothing is loaded until the module is written."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import methodcaller

import numpy as np
from onnx import helper

from prism_passes.analysis.propagation import analyze
from prism_passes.backend.kernels.products import in_panels
from prism_passes.backend.selection import Packing, kernel_of
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import LARGEST_INLINE_CONSTANT, Node, Program, Value, Weight
from prism_passes.dialect.types import Array, TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite.call import Call
from prism_passes.rewrite.folding import FOLDABLE, evaluate
from prism_passes.transforms.passes import Pass

_LARGEST_FOLDED = 2**14


@dataclass(frozen=True)
class PackWeights(Pass[None], name="pack-weights"):
    """Reorder weights ahead of time, and store a product's in panels. One with several uses stays as it is."""

    def apply(self, program: Program) -> None:
        analyze(program)
        for node in list(program.walk()):
            if not node.erased and node.operands and (packed := _packed(node)):
                node.supersede(*packed.results)
        for node in [node for node in program.walk() if node.weight]:
            while node.weight and (moved := _moved(node, node.weight)):
                node = moved
            if node.weight:
                _store_in_panels(node, node.weight)


def _packed(node: Node) -> Node | None:
    """The constant that a kernel's packing gives, or arithmetic on small weights such as biases."""
    program = node.program
    sources = [program.producer(x) for x in node.inputs if x is not None]
    stored = [x for x in sources if x and (x.weight or x.constant is not None)]
    result = program.tensor_type(node.results[0]) if node.results else None
    if len(stored) < len(sources) or result is None or not result.is_static:
        return None
    operands = [None if x is None else program.loader(x) for x in node.inputs]

    def arrays() -> list[Array | None]:
        return [load and load() for load in operands]

    if isinstance(kernel := kernel_of(node), Packing):
        return Builder(node).weight(Weight(result, lambda: np.asarray(kernel.pack(*arrays()), order="C")))
    if node.is_a(*FOLDABLE) and all(_count(x.weight.type) <= _LARGEST_FOLDED for x in stored if x.weight):
        with suppress(Refusal):
            if (array := evaluate(Call.of_node(node), arrays(), _LARGEST_FOLDED)) is not None:
                is_small = array.size <= LARGEST_INLINE_CONSTANT
                return (
                    Builder(node).constant(array) if is_small else Builder(node).weight(Weight(result, lambda: array))
                )
    return None


def _moved(node: Node, weight: Weight) -> Node | None:
    """The weight that takes the place of this one and of the node that only moves its elements."""
    program, users = node.program, node.program.users(node.results[0])
    if len(users) != 1 or not users[0].results or users[0].operands[0] != node.results[0]:
        return None
    (user,), result = users, program.tensor_type(users[0].results[0])
    if result is None or not result.is_static or not 0 < _count(result) <= 2 * _count(weight.type):
        return None
    move: Callable[[Array], Array]
    if user.is_a("Flatten", "Reshape", "Squeeze", "Unsqueeze") and _count(result) == _count(weight.type):
        move = methodcaller("reshape", result.shape)
    elif user.is_a("Transpose"):
        move = partial(np.transpose, axes=user.attribute("perm"))
    elif user.is_a("Gather") and (indices := program.constant(user.operands[1])) is not None:
        if abs(indices).max() >= (weight.type.size(user.attribute("axis")) or 0):
            return None
        move = partial(np.take, indices=indices, axis=user.attribute("axis"))
    else:
        return None
    packed = Builder(node).weight(Weight(result, lambda: np.asarray(move(weight.load()), order="C")))
    user.supersede(*packed.results)
    return packed


def _count(tensor: TensorType) -> int:
    return math.prod(size or 0 for size in tensor.shape or ())


def _is_only_right(product: Node, value: Value) -> bool:
    return [index for index, x in enumerate(product.operands) if x == value] == [1]


def _store_in_panels(node: Node, weight: Weight) -> None:
    """With few rows on the left the time goes to fetching the weight, and a wide matrix's panel lies scattered."""
    (value,), users = node.results, node.program.users(node.results[0])
    if weight.type.rank != 2 or not all(x.is_a("prism.matmul") and _is_only_right(x, value) for x in users):
        return
    if len(readings := {(x.attribute("right_layout"), x.attribute("columns")) for x in users}) != 1:
        return
    ((layout, columns),) = readings
    depth, width = [size or 0 for size in weight.type.shape or ()][:: -1 if layout == "columns" else 1]
    shape = math.ceil(width / columns), depth, columns

    def load() -> Array:
        return in_panels(weight.load().T if layout == "columns" else weight.load(), columns)

    node.replace_with(Builder(node).weight(Weight(TensorType(weight.type.dtype, shape), load)).results)
    for user in users:
        for name, setting in ("right_layout", "panels"), ("width", width):
            user.set_attribute(name, helper.make_attribute(name, setting))
