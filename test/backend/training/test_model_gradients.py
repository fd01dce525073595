"""Whole exports: their gradients against PyTorch's, at two sizes from one graph, on stock onnxruntime."""

import warnings

import onnx
import pytest

import onnx_prism
from support import MODELS
from support.exports import (
    NAMES,
    SIZE_PREFIXES,
    assert_as_recorded,
    assert_same_gradient,
    check_training_graph,
    recorded,
    session_of,
    with_prefix,
)


@pytest.mark.parametrize("name", NAMES)
def test_gradients_match_pytorch(name):
    arrays, original = recorded(name), onnx.load(MODELS / f"{name}.onnx")
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = onnx_prism.grad(original)
    assert model.graph.input == original.graph.input
    assert model.opset_import == original.opset_import
    run = session_of(model)
    for prefix in SIZE_PREFIXES:
        results, tied = run(arrays, prefix), with_prefix(arrays, f"{prefix}tied_grad:")
        assert_as_recorded(results, arrays, prefix)
        for expected in tied.values():
            parts = [results[f"{weight}_grad"] for weight in tied]
            assert_same_gradient(sum(x if x.shape == expected.shape else x.T for x in parts), expected)
    assert ["one tied weight" in str(warning.message) for warning in caught] == [True] * bool(tied)


@pytest.mark.parametrize("name", ["mlp_ort_training", "gpt2_ort_training"])
def test_training_graph_becomes_portable(name):
    check_training_graph(name, session_of)


@pytest.mark.parametrize("name", ["mlp_ort_training", "gpt2_ort_training"])
def test_training_graph_is_differentiated_by_its_inputs(name):
    arrays = recorded(name)
    expected = with_prefix(arrays, "grad:")
    results = session_of(onnx_prism.grad(MODELS / f"{name}.onnx", wrt=expected))(arrays)
    assert expected
    for weight in expected:
        assert_same_gradient(results[f"{weight}_grad"], expected[weight])
