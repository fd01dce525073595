"""Storing each weight in the order in which its kernel reads it. Nothing is loaded until the module is written."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import methodcaller

import numpy as np
from onnx import helper

from prism_passes.analysis.propagation import analyze
from prism_passes.dialect.builder import Builder
from prism_passes.dialect.program import Node, Program, Weight
from prism_passes.dialect.types import Array, TensorType
from prism_passes.transforms.passes import Pass


@dataclass(frozen=True)
class PackWeights(Pass[None], name="pack-weights"):
    """Reorder weights ahead of time, and store a product's in panels. One with several uses stays as it is."""

    def apply(self, program: Program) -> None:
        analyze(program)
        for node in [node for node in program.walk() if node.weight]:
            while node.weight and (moved := _moved(node, node.weight)):
                node = moved
            if node.weight:
                _store_in_panels(node, node.weight)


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


def _store_in_panels(node: Node, weight: Weight) -> None:
    """With few rows on the left the time goes to fetching the weight, and a wide matrix's panel lies scattered."""
    (value,), users = node.results, node.program.users(node.results[0])
    if weight.type.rank != 2 or not all(x.is_a("prism.matmul") and x.operands[0] != value for x in users):
        return
    if len(readings := {(x.attribute("right_layout"), x.attribute("columns")) for x in users}) != 1:
        return
    ((layout, columns),) = readings
    depth, width = [size or 0 for size in weight.type.shape or ()][:: -1 if layout == "columns" else 1]
    shape = math.ceil(width / columns), depth, columns

    def load() -> Array:
        matrix, panels = weight.load().T if layout == "columns" else weight.load(), np.zeros(shape, weight.type.dtype)
        for panel, start in zip(panels, range(0, width, columns), strict=True):
            panel[:, : min(columns, width - start)] = matrix[:, start : start + columns]
        return panels

    node.replace_with(Builder(node).weight(Weight(TensorType(weight.type.dtype, shape), load)).results)
    for user in users:
        for name, setting in ("right_layout", "panels"), ("width", width):
            user.set_attribute(name, helper.make_attribute(name, setting))
