"""Building models and running them, for the tests."""

import functools
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import onnx_prism
from onnx_prism.model_files import Source
from prism_passes.lowering.driver import lower
from prism_passes.toolchain.devices import device_named
from support.runtimes import run_on

ROOT = Path(__file__).parents[3]
MODELS = ROOT / "test" / "models"
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
SCE, NLL = "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"
FORMS = ("onehot", "gather")


def slow_unless(quick, names):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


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


def onnxruntime_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run_onnxruntime(model, feeds):
    return onnxruntime_session(model).run(None, feeds)


def run_named(model, **feeds):
    return dict(zip([info.name for info in model.graph.output], run_onnxruntime(model, feeds), strict=True))


def run_reference(model, feeds):
    with warnings.catch_warnings(action="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def run_standard(model, feeds):
    """On onnxruntime, unless that cannot be fed: its Python interface has no bfloat16."""
    return (run_reference if any(x.dtype == BFLOAT16 for x in feeds.values()) else run_onnxruntime)(model, feeds)


@functools.lru_cache(maxsize=64)
def _compiled(serialized, device, arch):
    return onnx_prism.compile(onnx.ModelProto.FromString(serialized), device=device, arch=arch)


def compiled(model, device="cpu", arch=None):
    return _compiled(model.SerializeToString(), device, arch)


def run_route(route, model, feeds):
    """Run a model by one of the ways to compute its loss: a decomposed form, "compiled", or "onnx-mlir FORM"."""
    if route.startswith("onnx-mlir"):
        target, form = route.split()
        return run_on(target, onnx_prism.decompose(model, target=target, loss_form=form), feeds)[0]
    if route == "compiled":
        return compiled(model).run(feeds)
    decomposed = onnx_prism.decompose(model, loss_form=route)
    assert not {SCE, NLL} & operators_in(decomposed)
    return run_standard(decomposed, feeds)


def lowered_text(model, device="cpu", arch=None):
    return lower(Source.open(model).program(freeze_defaults=True), device_named(device, arch)).text


def operators_in(model):
    def of_nodes(nodes):
        inner = [of_nodes(attribute.g.node) for node in nodes for attribute in node.attribute]
        return {node.op_type for node in nodes}.union(*inner)

    return of_nodes(model.graph.node).union(*(of_nodes(function.node) for function in model.functions))


def assert_close(actual, expected, *, rtol, atol=0.0):
    """Of equal shape, and close in float64, where bfloat16 can be compared."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual, "f8"), np.asarray(expected, "f8"), rtol=rtol, atol=atol)


def assert_same_outputs(actual, expected, *, rtol, atol=0.0):
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == wanted.dtype
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted, strict=True)
        else:
            assert_close(got, wanted, rtol=rtol, atol=atol)


@functools.cache
def onnx_cases():
    """The node tests of the installed onnx package, by name."""
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node") if "expanded" not in case.name}


def data_of(case):
    """A node test's inputs by name, and its expected outputs."""

    def arrays(values):
        return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]

    inputs, outputs = case.data_sets[0]
    return dict(zip([info.name for info in case.model.graph.input], arrays(inputs), strict=True)), arrays(outputs)
