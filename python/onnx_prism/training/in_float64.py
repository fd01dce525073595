"""Running a model in float64, on onnx's evaluator."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from onnx_prism.io.importer import read_by
from onnx_prism.io.model import subgraphs
from prism_passes.dialect import types
from prism_passes.dialect.types import Array

MISCOMPUTED = frozenset({
    *("Gelu", "LayerNormalization", "LogSoftmax", "Softmax"),  # rounded to float32, or misread before opset 13
    *("AveragePool", "ConvTranspose", "MaxPool"),  # with ceil_mode; with groups; with Indices
})  # fmt: skip
"""The evaluator gets these wrong. Decompose them first."""
_NARROW = tuple(map(types.code_of, (*types.HALVES, types.FLOAT32)))


class Erf(OpRun):
    """onnx's own rounds to float32."""

    op_domain = ""

    def _run(self, x: Array) -> tuple[Array]:
        return (np.vectorize(math.erf, otypes=[x.dtype])(x),)


class Loop(OpRun):
    """onnx's own joins what the turns yield without a new axis, and runs none without a condition."""

    op_domain = ""

    def need_context(self) -> bool:
        return True

    def _run(self, limit: Array | None, goes_on: Any, *state: Array, body: Any, context: Any, **_: Any) -> Any:
        turns: list[Sequence[Array]] = []
        goes_on = np.array(True) if goes_on is None else goes_on
        while goes_on and (limit is None or len(turns) < limit):
            given = dict(zip(body.input_names, (np.array(len(turns)), goes_on, *state), strict=True))
            goes_on, *results = body.run(None, context | given)
            state = tuple(results[: len(state)])
            turns.append(results[len(state) :])
        stacks = range(len(body.output_names) - 1 - len(state))
        return *state, *(np.array([row[index] for row in turns]) for index in stacks)


def evaluator(model: ModelProto, outputs: Sequence[str]) -> Callable[[Mapping[str, Array]], list[Array]]:
    """Runs only the nodes that these outputs need."""
    needed, nodes = set(outputs), []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            nodes.append(node)
            needed.update(filter(None, read_by(node)))
    graph = helper.make_graph(nodes[::-1], "wide", model.graph.input, [], model.graph.initializer)
    _widen_graph(graph)
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    reference = ReferenceEvaluator(graph, opsets=opsets, new_ops=[Erf, Loop])

    def run(feeds: Mapping[str, Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            return [np.asarray(result) for result in reference.run(list(outputs), dict(feeds))]

    return run


def widened(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype in types.FLOATS else array


def _widen_graph(graph: GraphProto) -> None:
    for tensor in graph.initializer:
        _widen_tensor(tensor)
    for node in graph.node:
        _widen_node(node)


def _widen_tensor(tensor: TensorProto) -> None:
    if tensor.data_type in _NARROW:
        tensor.CopyFrom(numpy_helper.from_array(widened(numpy_helper.to_array(tensor)), tensor.name))


def _widen_node(node: NodeProto) -> None:
    if node.op_type == "ConstantOfShape" and not node.attribute:
        node.attribute.append(helper.make_attribute("value", numpy_helper.from_array(np.zeros(1))))
    for attribute in node.attribute:
        if attribute.name in ("to", "dtype", "output_datatype") and attribute.i in _NARROW:
            attribute.i = TensorProto.DOUBLE
        elif attribute.name in ("value_float", "value_floats"):
            value = np.array(helper.get_attribute_value(attribute), np.float64)
            attribute.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(value)))
        elif attribute.HasField("t"):
            _widen_tensor(attribute.t)
    for graph in subgraphs(node):
        _widen_graph(graph)
