"""Weights of two or four bits, which older opsets and many targets cannot hold, are stored as bytes where need be."""

from collections.abc import Iterable

import numpy as np

from prism_passes.dialect.builder import Builder
from prism_passes.dialect.node import Node, Weight
from prism_passes.dialect.types import TensorType
from prism_passes.transforms.legalize import Finding

_READERS = ("DequantizeLinear", "GatherBlockQuantized")
_NARROW = ("int2", "uint2", "int4", "uint4")
_BYTE = np.dtype(np.int8)


def widen_narrow_weights(blocked: Iterable[Finding]) -> bool:
    """Whether any were widened: they must all be constants that only the blocked nodes read."""
    readers = dict.fromkeys(finding.node for finding in blocked if finding.operator.kind in _READERS)

    def is_free(producer: Node | None) -> bool:
        if producer is None or not producer.is_a("Constant") or (producer.weight is None and producer.constant is None):
            return False
        return set(producer.program.users(producer.results[0])) <= readers.keys()

    producers = [producer for node in readers for producer in _narrow_producers(node)]
    if not all(map(is_free, producers)):
        return False
    for producer in filter(None, dict.fromkeys(producers)):
        _store_as_bytes(producer)
    return bool(producers)


def _narrow_producers(node: Node) -> list[Node | None]:
    program = node.program
    return [
        program.producer(x) for x in node.operands if (each := program.tensor_type(x)) and each.dtype.name in _NARROW
    ]


def _store_as_bytes(old: Node) -> None:
    program, builder, weight = old.program, Builder(old), old.weight
    if weight is not None:
        new = builder.weight(Weight(TensorType(_BYTE, weight.type.shape), lambda: weight.load().astype(_BYTE)))
    else:
        new = builder.constant(np.asarray(old.constant).astype(_BYTE))
    new.is_initializer = old.is_initializer
    program.names.pop(old.results[0], None)  # the model's declaration of that name has the old type
    old.replace_with(new.results)
