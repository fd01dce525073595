"""Whole exports: their gradients against PyTorch's, at two sizes from one graph, on stock onnxruntime."""

import warnings

import numpy as np
import onnx
import pytest

import onnx_prism
from support import MODELS, assert_close
from support.exports import NAMES, assert_same_gradient, recorded, session_of, with_prefix


@pytest.mark.parametrize("name", NAMES)
def test_gradients_match_pytorch(name):
    arrays, original = recorded(name), onnx.load(MODELS / f"{name}.onnx")
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = onnx_prism.grad(original)
    assert model.graph.input == original.graph.input
    assert model.opset_import == original.opset_import
    run = session_of(model)
    for prefix in "", "alt_":
        results, tied = run(arrays, prefix), with_prefix(arrays, f"{prefix}tied_grad:")
        assert_close(results["loss"], arrays[f"{prefix}loss"], rtol=2e-6)
        for weight, expected in with_prefix(arrays, f"{prefix}grad:").items():
            assert_same_gradient(results[f"{weight}_grad"], expected)
        for expected in tied.values():
            parts = [results[f"{weight}_grad"] for weight in tied]
            assert_same_gradient(sum(x if x.shape == expected.shape else x.T for x in parts), expected)
    assert ["one tied weight" in str(warning.message) for warning in caught] == [True] * bool(tied)


@pytest.mark.parametrize("name", ["mlp_ort_training", "gpt2_ort_training"])
def test_training_graph_becomes_portable(name):
    arrays = recorded(name)
    run = session_of(onnx_prism.decompose(MODELS / f"{name}.onnx"))
    buffers = {key: np.ones_like(array) for key, array in arrays.items() if key.endswith(".buffer")}
    for is_reset in True, False:
        results = run(arrays | buffers | {"lazy_reset_grad": np.array([is_reset])})
        assert_close(results["loss"], arrays["loss"], rtol=2e-6)
        for weight, expected in with_prefix(arrays, "grad:").items():
            assert_same_gradient(results[f"{weight}_grad.accumulation.buffer.updated"], expected + (not is_reset))
            assert results[f"{weight}_grad.accumulation.out"].tolist() == [True]


@pytest.mark.parametrize("name", ["mlp_ort_training", "gpt2_ort_training"])
def test_training_graph_is_differentiated_by_its_inputs(name):
    arrays = recorded(name)
    expected = with_prefix(arrays, "grad:")
    results = session_of(onnx_prism.grad(MODELS / f"{name}.onnx", wrt=expected))(arrays)
    for weight in expected:
        assert_same_gradient(results[f"{weight}_grad"], expected[weight])
