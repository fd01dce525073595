"""Which of ONNX's node tests reach the target `core`."""

import tomllib
import warnings

import numpy as np
import onnx

import onnx_prism
from support import ROOT, assert_same_outputs, data_of, operators_in, run_onnxruntime, run_reference
from support.node_tests import expected_of, rtol_of

CORE = set(tomllib.loads((ROOT / "passes/prism_passes/targets/shipped/core.toml").read_text())["operators"])


def assert_right(model, case):
    """On onnxruntime or else on onnx's evaluator: each lacks types or digits that some of the tests need."""
    assert operators_in(model) <= CORE, f"it keeps {operators_in(model) - CORE}"
    onnx.checker.check_model(model, full_check=True)
    feeds, expected, rtol = data_of(case)[0], expected_of(case), rtol_of(case)
    try:
        assert_same_outputs(run_onnxruntime(model, feeds), expected, rtol=rtol, atol=case.atol)
    except Exception:
        assert_same_outputs(list(map(np.asarray, run_reference(model, feeds))), expected, rtol=rtol, atol=case.atol)


def _verdict(case):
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


def verdicts(cases):
    """For each test: its name, whether it is right, refused or wrong, and the reason for the last two."""
    return ((case.name, *_verdict(case)) for case in cases)
