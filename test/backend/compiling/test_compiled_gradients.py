"""Whole exports with their gradients, each compiled once: against PyTorch at two sizes, and at a batch of 1."""

import numpy as np
import pytest

import onnx_prism
from support import MODELS, assert_close, slow_unless
from support.exports import (
    NAMES,
    assert_like_onnxruntime,
    assert_same_gradient,
    check_gradients,
    differentiated,
    recorded,
    runner_of,
    with_prefix,
)


@pytest.mark.parametrize("name", slow_unless(["seg_legacy"], NAMES))
def test_gradients(name):
    check_gradients(name)


@pytest.mark.parametrize("name", slow_unless(["mlp_ort_training"], ["mlp_ort_training", "gpt2_ort_training"]))
def test_onnxruntimes_training_graph(name):
    arrays, model = recorded(name), onnx_prism.decompose(MODELS / f"{name}.onnx")
    arrays |= {key: np.ones_like(array) for key, array in arrays.items() if key.endswith(".buffer")}
    run = runner_of(model)
    for is_reset in True, False:
        results = run(arrays | {"lazy_reset_grad": np.array([is_reset])})
        assert_close(results["loss"], arrays["loss"], rtol=2e-6)
        for weight, expected in with_prefix(arrays, "grad:").items():
            assert_same_gradient(results[f"{weight}_grad.accumulation.buffer.updated"], expected + (not is_reset))


@pytest.mark.parametrize("name", slow_unless(["mlp_dynamo"], ["mlp_dynamo", "gpt2_dynamo", "resnet_dynamo"]))
def test_adamw_steps(name):
    """A large eps, or else the step would magnify the rounding errors of gradients that are about zero."""
    arrays, step = recorded(name), differentiated(name, optimizer="adamw", optimizer_options={"eps": 1e-3})
    state, run = onnx_prism.Trainer(MODELS / f"{name}.onnx", step).state, runner_of(step)
    inputs = [info.name for info in step.graph.input if info.name in arrays and info.name not in state]
    for prefix, rows in ("", slice(None)), ("alt_", slice(None)), ("", slice(1, 2)):
        batch = {key: arrays[prefix + key][rows] for key in inputs}
        results = assert_like_onnxruntime(run, step, state | batch | {"learning_rate": np.array(1e-3, "f4")})
        state = {key: results[f"{key}.updated"] for key in state}
