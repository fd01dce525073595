"""Building small models, and looking into them."""

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
SCE, NLL = "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"


def parse(text, opset=18):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>{text}'
    )


def declare(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def model_of(nodes, inputs, outputs, opset=18, constants=None):
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def loss_model(
    shape, dtype="f4", label_dtype="i8", *, kind=SCE, weighted=False, log_prob=False, opset=18, **attributes
):
    """Inputs x, t and w; outputs loss and log_prob. A shape of None is an unknown rank."""
    label_shape, weight_shape = (None, [None]) if shape is None else ([shape[0], *shape[2:]], [shape[1]])
    inputs = [declare("x", dtype, shape), declare("t", label_dtype, label_shape)]
    inputs += [declare("w", dtype, weight_shape)] * weighted
    outputs = [declare("loss", dtype, label_shape if attributes.get("reduction") == "none" else [])]
    outputs += [declare("log_prob", dtype, shape)] * log_prob
    node = helper.make_node(kind, [v.name for v in inputs], [v.name for v in outputs], name="the_loss", **attributes)
    return model_of([node], inputs, outputs, opset)


def operators_in(model):
    def of_nodes(nodes):
        inner = [of_nodes(attribute.g.node) for node in nodes for attribute in node.attribute]
        return {node.op_type for node in nodes}.union(*inner)

    return of_nodes(model.graph.node).union(*(of_nodes(function.node) for function in model.functions))
