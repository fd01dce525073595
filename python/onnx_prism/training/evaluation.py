"""From a model in training mode to one that predicts as its module does after `eval()`."""

import itertools
import math
import zlib
from collections.abc import Collection, Sequence

from google.protobuf.message import DecodeError
from onnx import FunctionProto, GraphProto, NodeProto, helper

from onnx_prism.io.importer import read_by
from onnx_prism.io.model import Model, graphs_in
from prism_passes.dialect.annotations import EVALUATION, FROZEN, NO_EVALUATION, may_be_in_training, unpacked
from prism_passes.dialect.operators import RANDOM
from prism_passes.errors import ModelError


def for_evaluation(model: Model, trained: Collection[str]) -> Model:
    """A copy, which has a place for each of these weights that matters to it."""
    properties = {entry.key: entry.value for entry in model.proto.metadata_props}
    if properties.get(EVALUATION) == NO_EVALUATION:
        problem = "its module could not be exported in evaluation mode"
        raise ModelError.about(model.file, f"{problem}; call trained_model(training=True), or load `state` in PyTorch")
    if properties.get(EVALUATION):
        return _with_other_graph(model, properties[EVALUATION], trained)
    copy = model.copy()
    graphs: list[GraphProto | FunctionProto] = [*graphs_in(copy.proto), *copy.proto.functions]
    for graph in graphs:
        _leave_training_mode(graph, copy)
    if EVALUATION in properties:
        return copy
    remove_masks(copy)
    # In a model from elsewhere, an output NAME.updated is no sign of a mode.
    if may_be_in_training(copy.proto) and (FROZEN in properties or _draws(copy.proto.graph)):
        problem = "it does not say whether eval() would stop its random numbers or its batch statistics"
        remedy = "export it with onnx_prism.torch.export, or keep them with trained_model(training=True)"
        raise ModelError.about(model.file, f"{problem}; {remedy}")
    return copy


def _draws(graph: GraphProto) -> bool:
    return any(node.op_type in RANDOM and node.op_type != "Dropout" for node in graph.node)


def _with_other_graph(model: Model, text: str, trained: Collection[str]) -> Model:
    try:
        other = unpacked(text)
    except (ValueError, zlib.error, DecodeError):
        raise ModelError.about(model.file, f"its metadata {EVALUATION} is damaged; export it again") from None
    graph, known = other.graph, {entry.key for entry in other.metadata_props}
    if added := [x.name for x in model.proto.graph.initializer if x.name in trained and x.name not in known]:
        problem = f"'{added[0]}' is newer than its export, which holds the graph for evaluation"
        raise ModelError.about(model.file, f"{problem}; call trained_model(training=True)")
    del other.metadata_props[:]
    defined = {"", *(x.name for x in graph.input), *(x.name for x in graph.initializer)}
    defined.update(*(node.output for node in graph.node))
    needed = {name for node in graph.node for name in read_by(node)} - defined
    graph.initializer.extend(tensor for tensor in model.proto.graph.initializer if tensor.name in needed)
    if lost := needed - {tensor.name for tensor in graph.initializer}:
        raise ModelError.about(model.file, f"it has lost its weight '{min(lost)}'; give the model as it was exported")
    other.metadata_props.extend(entry for entry in model.proto.metadata_props if entry.key != EVALUATION)
    other.metadata_props.add(key=EVALUATION, value="")
    return Model(other, model.file, model.folder)


def _leave_training_mode(graph: GraphProto | FunctionProto, model: Model) -> None:
    given = {info.name for info in model.proto.graph.input}
    statistics = set[str]()
    for node in (node for node in graph.node if node.domain in ("", "ai.onnx")):
        if node.op_type == "Dropout" and not given.intersection(node.input[2:]):  # or else the caller chooses
            del node.input[2:]
        elif node.op_type == "BatchNormalization":
            statistics.update(filter(None, node.output[1:]))
            del node.output[1:]
            for attribute in node.attribute:
                if attribute.name == "training_mode":
                    attribute.CopyFrom(helper.make_attribute("training_mode", 0))
    _remove_readers(graph, statistics, model.file)


def _remove_readers(graph: GraphProto | FunctionProto, gone: set[str], file: str) -> None:
    """Outputs that only pass on the batch's statistics go with them."""
    for node in [*graph.node] if gone else ():
        if gone.isdisjoint(read_by(node)):
            continue
        if node.op_type not in ("Cast", "Identity"):
            problem = f"node '{node.name or node.output[0]}' reads a batch's statistics, which evaluation does not have"
            raise ModelError.about(file, f"{problem}; call trained_model(training=True)")
        gone.update(node.output)
        graph.node.remove(node)
    for infos in (graph.value_info, graph.output) if isinstance(graph, GraphProto) else ():
        for info in [info for info in infos if info.name in gone]:
            infos.remove(info)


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
