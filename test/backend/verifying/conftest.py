import numpy as np
import onnx
import pytest


@pytest.fixture
def verify(prism):
    """Runs `onnx-prism verify` on two models, and on the inputs that are given by name."""

    def run(before, after, *options, **inputs):
        onnx.save(before, "before.onnx")
        onnx.save(after, "after.onnx")
        if inputs:
            np.savez("inputs.npz", **inputs)
            options = (*options, "--inputs", "inputs.npz")
        return prism("verify", "before.onnx", "after.onnx", *options)

    return run
