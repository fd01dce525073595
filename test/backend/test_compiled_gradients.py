"""Whole exports with their gradients, each compiled once: against PyTorch at two sizes, and at a batch of 1."""

import warnings

import numpy as np
import pytest

import onnx_prism
from support import MODELS, assert_close
from test_model_gradients import assert_same_gradient, recorded, session_of, with_prefix
from test_models import NAMES


def slow_unless(quick, names):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def runner_of(model, **options):
    module = onnx_prism.compile(model, **options)

    def run(arrays, prefix=""):
        feeds = {name: arrays[prefix + name] for name in module.input_names}
        return dict(zip(module.output_names, module.run(feeds), strict=True))

    return run


def differentiated(name, **options):
    with warnings.catch_warnings(action="ignore"):  # of tied weights
        return onnx_prism.grad(MODELS / f"{name}.onnx", **options)


def assert_like_onnxruntime(run, model, arrays):
    results = run(arrays)
    for output, expected in session_of(model)(arrays).items():
        print(output)  # shown on failure
        assert_same_gradient(results[output], expected)
    return results


@pytest.mark.parametrize("name", slow_unless(["seg_legacy"], NAMES))
def test_gradients(name):
    check_gradients(name)


def check_gradients(name, **options):
    arrays, model = recorded(name), differentiated(name)
    run = runner_of(model, **options)
    for prefix in "", "alt_":
        results = run(arrays, prefix)
        assert_close(results["loss"], arrays[f"{prefix}loss"], rtol=2e-6)
        for weight, expected in with_prefix(arrays, f"{prefix}grad:").items():
            assert_same_gradient(results[f"{weight}_grad"], expected)
    assert_like_onnxruntime(run, model, {info.name: arrays[info.name][1:2] for info in model.graph.input})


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
