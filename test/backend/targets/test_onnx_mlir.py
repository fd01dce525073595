"""Whole models through real onnx-mlir. test_loss_traps.py and test_real_targets.py try single operators on it."""

import pytest

import onnx_prism
from support import MODELS, by_name
from support.exports import (
    NAMES,
    SIZE_PREFIXES,
    assert_as_recorded,
    assert_same_loss,
    recorded,
)
from support.runtimes import needs, run_on

pytestmark = [needs("onnx-mlir"), pytest.mark.filterwarnings("ignore::UserWarning")]


def results_at_both_sizes(model, arrays):
    """From one library: the prefix of each size, with the outputs by name."""
    model = onnx_prism.decompose(model, target="onnx-mlir")
    feeds = [{info.name: arrays[prefix + info.name] for info in model.graph.input} for prefix in SIZE_PREFIXES]
    for prefix, outputs in zip(SIZE_PREFIXES, run_on("onnx-mlir", model, *feeds), strict=True):
        yield prefix, by_name(model, outputs)


@pytest.mark.parametrize("name", NAMES)
def test_the_loss_is_pytorchs(name):
    arrays = recorded(name)
    for prefix, results in results_at_both_sizes(MODELS / f"{name}.onnx", arrays):
        assert_same_loss(results["loss"], arrays[f"{prefix}loss"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp_dynamo", "gpt2_dynamo", "seg_legacy", "resnet_legacy"])
def test_the_gradients_are_pytorchs(name):
    arrays = recorded(name)
    for prefix, results in results_at_both_sizes(onnx_prism.grad(MODELS / f"{name}.onnx"), arrays):
        assert_as_recorded(results, arrays, prefix)
