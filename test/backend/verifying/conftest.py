import sys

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


@pytest.fixture
def verdict(verify):
    def run(*arguments, **inputs):
        status, printed, said = verify(*arguments, **inputs)
        if status == 0:
            return "agree" if "the results agree" in printed else printed
        return "inconclusive" if "is inconclusive" in said else "differ" if "results differ" in said else said

    return run


@pytest.fixture
def without_onnxruntime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
