"""The PyTorch exports in test/models, and the losses and gradients that PyTorch recorded for them."""

import functools
import warnings

import numpy as np
import onnx

import onnx_prism
from support import MODELS, assert_close, by_name, onnxruntime_session, operators_in, run_onnxruntime, run_reference

NAMES = sorted(path.stem for path in MODELS.glob("*.onnx") if "ort_training" not in path.stem)
ONE_OF_EACH = "bert_legacy", "gpt2_dynamo", "llama_dynamo", "mlp_legacy", "resnet_dynamo", "seg_legacy"
SIZE_PREFIXES = ("", "alt_")  # of the recorded arrays: at the exported sizes, and at others


def recorded(name):
    with np.load(MODELS / f"{name}.npz") as arrays:
        return dict(arrays)


def recorded_feeds(name, prefix=""):
    arrays = recorded(name)
    return {info.name: arrays[prefix + info.name] for info in onnx.load(MODELS / f"{name}.onnx").graph.input}


def check_against_pytorch(name, run):
    for prefix in SIZE_PREFIXES:
        (loss,) = run(recorded_feeds(name, prefix))
        assert_same_loss(loss, recorded(name)[f"{prefix}loss"])


def plain_runner(model):
    """onnxruntime's RotaryEmbedding does not broadcast the cache over the batch, which one export relies on."""
    return functools.partial(run_reference if "RotaryEmbedding" in operators_in(model) else run_onnxruntime, model)


def session_of(model):
    """With its optimiser on, as users run it."""
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime_session(model, optimized=True, threads=0)

    def run(arrays, prefix=""):
        feeds = {info.name: arrays[prefix + info.name] for info in session.get_inputs()}
        return by_name(model, session.run(None, feeds))

    return run


def with_prefix(arrays, prefix):
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def assert_same_loss(actual, expected):
    assert_close(actual, expected, rtol=2e-6)


def assert_same_gradient(actual, expected):
    """The floor is float32's rounding: the gradient of an attention key's bias is that and nothing else."""
    assert_close(actual, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max() + np.finfo("f4").eps)


def assert_as_recorded(results, arrays, prefix):
    """The loss and the gradient of each weight that is not tied."""
    assert_same_loss(results["loss"], arrays[f"{prefix}loss"])
    gradients = with_prefix(arrays, f"{prefix}grad:")
    assert gradients
    for weight, expected in gradients.items():
        assert_same_gradient(results[f"{weight}_grad"], expected)


def check_training_graph(name, make_runner):
    """A graph from onnxruntime-training adds the gradients to its buffers, or resets them first."""
    arrays, run = recorded(name), make_runner(onnx_prism.decompose(MODELS / f"{name}.onnx"))
    buffers = {key: np.ones_like(array) for key, array in arrays.items() if key.endswith(".buffer")}
    assert buffers
    for is_reset in True, False:
        results = run(arrays | buffers | {"lazy_reset_grad": np.array([is_reset])})
        assert_same_loss(results["loss"], arrays["loss"])
        for weight, expected in with_prefix(arrays, "grad:").items():
            assert_same_gradient(results[f"{weight}_grad.accumulation.buffer.updated"], expected + (not is_reset))
            assert results[f"{weight}_grad.accumulation.out"].tolist() == [True]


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
    for prefix in SIZE_PREFIXES:
        assert_as_recorded(run(arrays, prefix), arrays, prefix)
    assert_like_onnxruntime(run, model, {info.name: arrays[info.name][1:2] for info in model.graph.input})
