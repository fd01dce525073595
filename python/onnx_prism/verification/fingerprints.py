"""Finding the values that two models are sure to compute alike."""

import hashlib
from typing import Any

import numpy as np
from onnx import NodeProto

from onnx_prism.model import Model
from onnx_prism.ordering import in_order, read_by
from onnx_prism.verification.oracles.interpreter import operator_of


def computed_alike(before: Model, after: Model) -> set[str]:
    """The values of the original that the other model computes too, by the same nodes from the same numbers."""
    theirs = set(_fingerprints(after).values())
    return {name for name, fingerprint in _fingerprints(before).items() if fingerprint in theirs}


def kept_nodes(before: Model, after: Model) -> set[str]:
    """The results of the original's nodes that the other model has too, whatever it feeds them."""
    theirs = {(*node.output, _operation(node, after)) for node in after.proto.graph.node}
    kept = [node for node in before.proto.graph.node if (*node.output, _operation(node, before)) in theirs]
    return {name for node in kept for name in node.output if name}


def _operation(node: NodeProto, model: Model) -> tuple[object, ...]:
    operator = operator_of(node, model)
    version = operator.schema.since_version if operator.schema else 0
    return str(operator), version, *sorted(each.SerializeToString() for each in node.attribute)


def _fingerprints(model: Model) -> dict[str, bytes]:
    def digest(*parts: Any) -> bytes:
        return hashlib.sha256(repr(parts).encode()).digest()

    graph, found = model.proto.graph, {}
    for tensor in graph.initializer:
        array = model.array(tensor)
        contents = (
            array.tolist() if array.dtype == object else hashlib.sha256(np.ravel(array).view(np.uint8).data).digest()
        )
        found[tensor.name] = digest(tensor.data_type, array.shape, contents)
    for node in in_order(graph.node):
        call = digest(_operation(node, model), [found.get(name, name) for name in read_by(node)])
        found |= {name: digest(call, index) for index, name in enumerate(node.output) if name}
    return found
