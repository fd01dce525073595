"""Removing a dropout that is spelled out: it keeps an element with some chance, and divides it by that chance."""

import itertools
import math
from collections.abc import Sequence

from onnx import GraphProto, NodeProto

from onnx_prism.model import Model
from onnx_prism.ordering import read_by


class _Masks:
    def __init__(self, model: Model) -> None:
        graph, self._model = model.proto.graph, model
        self._producers = {name: node for node in graph.node for name in node.output}
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._stored |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}

    def input_of_dropout(self, node: NodeProto) -> str | None:
        if node.op_type == "Where" and self._number(node.input[2]) == 0:
            x, scale = self._operands(node.input[1], "Mul")
            return x if self._makes_up_for(node.input[0], self._number(scale)) else None
        for x, scaled in itertools.permutations(node.input) if node.op_type == "Mul" else ():
            for kind, power in ("Mul", 1), ("Div", -1):
                mask, scale = self._operands(scaled, kind)
                if self._makes_up_for(self._operands(mask, "Cast")[0], (self._number(scale) or math.nan) ** power):
                    return str(x)
        return None

    def _makes_up_for(self, mask: str, scale: float) -> bool:
        for kind in "Less", "GreaterOrEqual":
            noise, bound = self._operands(mask, kind)
            if self._operands(noise, "RandomUniformLike")[0]:
                limits = {each.name: each.f for each in self._producers[noise].attribute}
                below = (self._number(bound) - limits.get("low", 0)) / (
                    limits.get("high", 1) - limits.get("low", 0) or 1
                )
                # The numbers may be rounded to bfloat16.
                return math.isclose((below if kind == "Less" else 1 - below) * scale, 1, rel_tol=1e-2)
        return False

    def _operands(self, name: str, kind: str) -> Sequence[str]:
        node = self._producers.get(name)
        return node.input if node and node.op_type == kind else ("", "")

    def _number(self, name: str) -> float:
        tensor = self._stored.get(name)
        is_number = tensor and tensor.data_type not in (tensor.UNDEFINED, tensor.STRING) and not tensor.dims
        return float(self._model.array(tensor).item()) if tensor and is_number else math.nan


def remove_masks(model: Model) -> None:
    graph, masks = model.proto.graph, _Masks(model)
    needed = _needed(graph)
    for node in graph.node:
        if x := masks.input_of_dropout(node):
            node.op_type, node.input[:] = "Identity", [x]
    gone = needed - _needed(graph) - {info.name for info in graph.input}
    for index in reversed(range(len(graph.node))):
        if gone.issuperset(graph.node[index].output):
            del graph.node[index]
    for entries in graph.initializer, graph.value_info:
        for index in reversed(range(len(entries))):
            if entries[index].name in gone:
                del entries[index]


def _needed(graph: GraphProto) -> set[str]:
    needed = {info.name for info in graph.output}
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(read_by(node), node.output)
    return needed
