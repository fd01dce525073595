"""Whole models through real onnx-mlir. test_loss_traps.py and test_real_targets.py try single operators on it."""

import numpy as np
import pytest

import onnx_prism
from runtimes import needs, run_on
from support import MODELS, assert_close

pytestmark = needs("onnx-mlir")


@pytest.mark.parametrize("path", sorted(MODELS.glob("*.onnx")), ids=lambda path: path.stem)
def test_one_library_gives_pytorchs_loss_at_both_sizes(path):
    model, prefixes = onnx_prism.decompose(path, target="onnx-mlir"), ("", "alt_")
    with np.load(path.with_suffix(".npz")) as recorded:
        feeds = [{info.name: recorded[prefix + info.name] for info in model.graph.input} for prefix in prefixes]
        for prefix, (loss,) in zip(prefixes, run_on("onnx-mlir", model, *feeds), strict=True):
            assert_close(loss, recorded[prefix + "loss"], rtol=2e-6)
