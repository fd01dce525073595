"""The loss cases of ONNX's own backend suite."""

import pytest

import onnx_prism
from support import FORMS, NLL, SCE, assert_same_outputs, data_of, onnx_cases, run_route
from support.compiled_coverage import verdicts

CASES = {name: case for name, case in onnx_cases().items() if case.model.graph.node[0].op_type in (SCE, NLL)}
# onnxruntime's LogSoftmax takes the log of a sum that includes 1, which rounds these losses to 0.
ROUNDED_TO_ZERO = ("test_sce_small_loss_float32", "test_sce_small_loss_float64")


def test_the_suite_is_whole():
    assert len(CASES) >= 64


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", CASES)
def test_decomposed(name, form):
    case = CASES[name]
    feeds, expected = data_of(case)
    atol = 1e-6 if name.startswith(ROUNDED_TO_ZERO) else case.atol
    assert_same_outputs(run_route(form, case.model, feeds), expected, rtol=case.rtol, atol=atol)


def test_compiled_side_by_side():
    assert [verdict for verdict in verdicts(CASES.values()) if verdict[1] != "right"] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_compiled(name):
    case = CASES[name]
    feeds, expected = data_of(case)
    outputs = onnx_prism.backend.prepare(case.model).run(list(feeds.values()))
    assert_same_outputs(outputs, expected, rtol=case.rtol, atol=case.atol)
