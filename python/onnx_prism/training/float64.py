"""Running a model in float64, which differences of its results need."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from onnx_prism.model import Model, subgraphs
from prism_passes.dialect import operators, types
from prism_passes.dialect.types import Array
from prism_passes.transforms.annotations import PREFIX

_NARROW = tuple(map(types.code_of, (*types.HALVES, types.FLOAT32)))
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "softmax_precision")


def in_float64(model: Model) -> ModelProto:
    """Also without the annotations that make a gradient differ from the derivative."""
    wide = Model(ModelProto(), model.file, model.folder)
    wide.proto.CopyFrom(model.proto)
    wide.embed_external_data()
    opset = next((entry.version for entry in wide.proto.opset_import if entry.domain in ("", "ai.onnx")), 1)
    _widen_graph(wide.proto.graph, opset)
    for function in wide.proto.functions:
        del function.value_info[:]
        _widen_nodes(function.node, opset)
    return wide.proto


def _widen_graph(graph: GraphProto, opset: int) -> None:
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.tensor_type.elem_type in _NARROW:
            info.type.tensor_type.elem_type = TensorProto.DOUBLE
    for tensor in graph.initializer:
        _widen_tensor(tensor)
    _widen_nodes(graph.node, opset)


def _widen_tensor(tensor: TensorProto) -> None:
    if tensor.data_type in _NARROW:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64), tensor.name))


def _widen_nodes(nodes: Any, opset: int) -> None:
    widened = [each for node in nodes for each in (*_narrowing_casts(node, opset), _widen_node(node, opset))]
    del nodes[:]
    nodes.extend(widened)


def _widen_node(node: NodeProto, opset: int) -> NodeProto:
    if node.op_type == "ConstantOfShape" and not node.attribute:
        node.attribute.append(helper.make_attribute("value", numpy_helper.from_array(np.zeros(1))))
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _NARROW:
            attribute.i = TensorProto.DOUBLE
        elif attribute.name in ("value_float", "value_floats") and not attribute.ref_attr_name:
            value = np.array(helper.get_attribute_value(attribute), np.float64)
            attribute.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(value)))
        elif attribute.HasField("t"):
            _widen_tensor(attribute.t)
    for graph in subgraphs(node):
        _widen_graph(graph, opset)
    if any(entry.key.startswith(PREFIX) for entry in node.metadata_props):
        del node.metadata_props[:]
    return node


def _narrowing_casts(node: NodeProto, opset: int) -> list[NodeProto]:
    """For the inputs that can only be float32, such as the scales of a Resize."""
    schema, casts = operators.operator(node.op_type, node.domain, opset).schema, []
    for index, parameter in enumerate(schema.inputs[: len(node.input)] if schema else ()):
        if node.input[index] and parameter.type_str == "tensor(float)":
            narrow = f"{node.output[0]} input {index}"
            casts.append(helper.make_node("Cast", [node.input[index]], [narrow], to=TensorProto.FLOAT))
            node.input[index] = narrow
    return casts


class Erf(OpRun):
    """onnx's own rounds to float32."""

    op_domain = ""

    def _run(self, x: Array) -> tuple[Array]:
        return (np.vectorize(math.erf, otypes=[x.dtype])(x),)


class Gelu(OpRun):
    op_domain = ""

    def _run(self, x: Array, approximate: str = "none") -> tuple[Array]:
        if approximate == "tanh":
            return (x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,)
        return (x * np.vectorize(math.erfc, otypes=[x.dtype])(-x / math.sqrt(2)) / 2,)


def evaluator(model: ModelProto) -> Callable[[list[str], Mapping[str, Array]], list[Array]]:
    reference = ReferenceEvaluator(model, new_ops=[Erf, Gelu])

    def run(names: list[str], feeds: Mapping[str, Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            return [np.asarray(result) for result in reference.run(names, dict(feeds))]

    return run
