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
    with warnings.catch_warnings(action="error"):
        model = onnx_prism.grad(original)
    assert model.graph.input == original.graph.input
    assert model.opset_import == original.opset_import
    run = session_of(model)
    for prefix in SIZE_PREFIXES:
        results, tied = run(arrays, prefix), with_prefix(arrays, f"{prefix}tied_grad:")
        assert_as_recorded(results, arrays, prefix)
        if tied:
            (table,) = (weight for weight in tied if f"{weight}_grad" in results)
            assert table.endswith(".weight")
            assert_same_gradient(results[f"{table}_grad"], tied[table])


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
