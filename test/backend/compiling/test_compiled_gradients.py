"""Whole exports with their gradients, each compiled once: against PyTorch at two sizes, and at a batch of 1."""

import numpy as np
import pytest

import onnx_prism
from support import MODELS, slow_unless
from support.exports import (
    NAMES,
    assert_like_onnxruntime,
    check_gradients,
    check_training_graph,
    differentiated,
    recorded,
    runner_of,
)


@pytest.mark.parametrize("name", slow_unless(["mlp_legacy"], NAMES))
def test_gradients(name):
    check_gradients(name)


@pytest.mark.parametrize("name", slow_unless(["mlp_ort_training"], ["mlp_ort_training", "gpt2_ort_training"]))
def test_onnxruntimes_training_graph(name):
    check_training_graph(name, runner_of)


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
