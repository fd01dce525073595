"""Whole models through real onnx-mlir. test_loss_traps.py and test_real_targets.py try single operators on it."""

import pytest

import onnx_prism
from support import MODELS, assert_close
from support.exports import NAMES, assert_same_gradient, recorded, with_prefix
from support.runtimes import needs, run_on

pytestmark = [needs("onnx-mlir"), pytest.mark.filterwarnings("ignore::UserWarning")]


def results_at_both_sizes(model, arrays):
    """From one library: the prefix of each size, with the outputs by name."""
    model, prefixes = onnx_prism.decompose(model, target="onnx-mlir"), ("", "alt_")
    feeds = [{info.name: arrays[prefix + info.name] for info in model.graph.input} for prefix in prefixes]
    for prefix, outputs in zip(prefixes, run_on("onnx-mlir", model, *feeds), strict=True):
        yield prefix, dict(zip([info.name for info in model.graph.output], outputs, strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_the_loss_is_pytorchs(name):
    arrays = recorded(name)
    for prefix, results in results_at_both_sizes(MODELS / f"{name}.onnx", arrays):
        assert_close(results["loss"], arrays[f"{prefix}loss"], rtol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp_dynamo", "gpt2_dynamo", "seg_legacy", "resnet_legacy"])
def test_the_gradients_are_pytorchs(name):
    arrays = recorded(name)
    for prefix, results in results_at_both_sizes(onnx_prism.grad(MODELS / f"{name}.onnx"), arrays):
        for weight, expected in with_prefix(arrays, f"{prefix}grad:").items():
            assert_same_gradient(results[f"{weight}_grad"], expected)
