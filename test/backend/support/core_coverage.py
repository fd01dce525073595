"""Which of ONNX's node tests reach the target `core`."""

import functools
import tomllib
import warnings

import numpy as np
import onnx
from onnx import TensorProto

import onnx_prism
from support import ROOT, assert_same_outputs, data_of, onnx_cases, operators_in, run_onnxruntime, run_reference
from support.node_tests import is_random, rtol_of

CORE = set(tomllib.loads((ROOT / "passes/prism_passes/targets/shipped/core.toml").read_text())["operators"])
# What these expect is the rounding noise of a float32 FFT, 2e-7, where the answer is 0 and the tolerance 1e-7.
NOISY_INVERSE_DFTS = ("test_dft_inverse", "test_dft_inverse_opset19")


def is_maths(case):
    """Whether it is deterministic, and works on numeric tensors alone."""
    graph, kinds = case.model.graph, operators_in(case.model) - {"ReverseSequence"}
    elements = {info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)}
    if elements & {TensorProto.UNDEFINED, TensorProto.STRING} or "ImageDecoder" in kinds or is_random(case):
        return False
    return not any("Sequence" in kind or "Optional" in kind for kind in kinds)


@functools.cache
def maths_cases():
    return {name: case for name, case in onnx_cases().items() if is_maths(case)}


def inverse_dft(x):
    result = np.fft.ifft(x[..., 0].astype("f8") + 1j * x[..., 1], axis=1)
    return np.stack([result.real, result.imag], -1).astype(x.dtype)


def expected_of(case):
    feeds, expected = data_of(case)
    return [inverse_dft(feeds["x"])] if case.name in NOISY_INVERSE_DFTS else expected


def assert_right(model, case):
    """On onnxruntime or else on onnx's evaluator: each lacks types or digits that some of the tests need."""
    assert operators_in(model) <= CORE, f"it keeps {operators_in(model) - CORE}"
    onnx.checker.check_model(model, full_check=True)
    feeds, expected, rtol = data_of(case)[0], expected_of(case), rtol_of(case)
    try:
        assert_same_outputs(run_onnxruntime(model, feeds), expected, rtol=rtol, atol=case.atol)
    except Exception:
        assert_same_outputs(list(map(np.asarray, run_reference(model, feeds))), expected, rtol=rtol, atol=case.atol)


def verdict(case):
    """Whether it is right, refused or wrong, and the reason for the last two."""
    try:
        with warnings.catch_warnings(action="ignore"):
            model = onnx_prism.decompose(case.model, target="core")
    except onnx_prism.Error as error:
        return "refused", str(error)
    try:
        assert_right(model, case)
    except Exception as error:
        return "wrong", str(error)
    return "right", ""
