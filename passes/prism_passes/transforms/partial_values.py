"""Shape arithmetic on shapes of which only some sizes are known."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from prism_passes import limits
from prism_passes.dialect.node import Node
from prism_passes.dialect.types import Array, TensorType
from prism_passes.errors import Refusal
from prism_passes.rewrite import evaluation
from prism_passes.rewrite.call import Call, Operand

SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}
"""Which input gives the shape of the result."""
_LONGEST_SHAPE = 16


@dataclass(frozen=True)
class Partly:
    """Integers of which only some are known. The others hold 1."""

    values: Array
    is_known: Array

    @classmethod
    def of(cls, tensor: TensorType | None, array: Array | None) -> "Partly | None":
        """None for a value that cannot be a size or a shape."""
        if tensor is None or tensor.dtype.kind not in "bi" or not tensor.is_static or (tensor.rank or 0) > 1:
            return None
        shape = [size or 0 for size in tensor.shape or ()]
        if max(shape, default=0) > _LONGEST_SHAPE:
            return None
        return cls(np.ones(shape, tensor.dtype) if array is None else array, np.full(shape, array is not None))


def shaped_by(shape: Partly, node: Node, inferred: TensorType) -> TensorType | None:
    """The type of the node's result, given that input."""
    if shape.values.ndim != 1:
        return None
    told = [int(size) if is_known else None for size, is_known in zip(shape.values, shape.is_known, strict=True)]
    if not node.is_a("Expand"):  # in a Reshape, 0 and -1 stand for other sizes
        return TensorType(inferred.dtype, tuple(size if size and size > 0 else None for size in told))
    if (own := node.program.shape(node.operands[0])) is None:
        return None
    pairs = itertools.zip_longest(reversed(told), reversed(own), fillvalue=1)
    return TensorType(inferred.dtype, tuple(itertools.starmap(_broadcast, pairs))[::-1])


def _broadcast(told: int | None, own: int | None) -> int | None:
    if told is not None and told > 1:
        return told
    return own if told == 1 or own != 1 else None


def evaluate_partly(
    node: Node, call: Call, arrays: Sequence[Array | None], operand_at: Callable[[int], Partly | None]
) -> Partly | None:
    if node.is_a("Shape") and (sizes := evaluation.read_sizes(call)) is not None:
        values = np.array([1 if size is None else size for size in sizes], np.int64)
        return Partly(values, np.array([size is not None for size in sizes], bool))
    if not node.is_a("Concat", *evaluation.MOVING, *evaluation.ELEMENTWISE):
        return None
    count = 1 if node.is_a(*evaluation.MOVING) else len(arrays)
    parts = [part for index in range(count) if (part := operand_at(index))]
    if len(parts) != count or not any(part.is_known.any() for part in parts):
        return None

    def run(data: Sequence[Array]) -> Array | None:
        operands = (*(Operand.of(TensorType.of_array(array), array) for array in data), *call.operands[count:])
        given = [*data, *arrays[count:]]
        return evaluation.evaluate(replace(call, operands=operands), given, limits.LARGEST_FOLDED_VALUE)

    try:
        if (result := run([part.values for part in parts])) is None:
            return None
        flags = [part.is_known for part in parts]
        is_elementwise = node.is_a(*evaluation.ELEMENTWISE)
        is_known = np.all(np.broadcast_arrays(*flags), axis=0) if is_elementwise else run(flags)
    except Refusal:
        return None
    return None if is_known is None else Partly(np.where(is_known, result, 1).astype(result.dtype), is_known)
