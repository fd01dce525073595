"""The PyTorch exports in test/models, and the losses and gradients that PyTorch recorded for them."""

import warnings

import numpy as np
import onnx
import onnxruntime

import onnx_prism
from support import MODELS, assert_close

NAMES = sorted(path.stem for path in MODELS.glob("*.onnx") if "ort_training" not in path.stem)


def check_against_pytorch(name, run):
    inputs = [info.name for info in onnx.load(MODELS / f"{name}.onnx").graph.input]
    with np.load(MODELS / f"{name}.npz") as recorded:
        for prefix in "", "alt_":
            (loss,) = run({key: recorded[prefix + key] for key in inputs})
            assert_close(loss, recorded[prefix + "loss"], rtol=2e-6)


def session_of(model):
    """With its optimiser on, as users run it."""
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(arrays, prefix=""):
        feeds = {info.name: arrays[prefix + info.name] for info in session.get_inputs()}
        return dict(zip([info.name for info in session.get_outputs()], session.run(None, feeds), strict=True))

    return run


def recorded(name):
    with np.load(MODELS / f"{name}.npz") as arrays:
        return dict(arrays)


def with_prefix(arrays, prefix):
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def assert_same_gradient(actual, expected):
    """The floor is float32's rounding: the gradient of an attention key's bias is that and nothing else."""
    assert_close(actual, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max() + np.finfo("f4").eps)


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


def check_gradients(name, **options):
    arrays, model = recorded(name), differentiated(name)
    run = runner_of(model, **options)
    for prefix in "", "alt_":
        results = run(arrays, prefix)
        assert_close(results["loss"], arrays[f"{prefix}loss"], rtol=2e-6)
        for weight, expected in with_prefix(arrays, f"{prefix}grad:").items():
            assert_same_gradient(results[f"{weight}_grad"], expected)
    assert_like_onnxruntime(run, model, {info.name: arrays[info.name][1:2] for info in model.graph.input})
