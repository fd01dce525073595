"""Every node test of ONNX, compiled: right, or refused by name. Slow, so it runs only with `-m slow`."""

import pytest

import onnx_prism
from support import assert_same_outputs, data_of, onnx_cases


@pytest.mark.slow
@pytest.mark.parametrize("name", onnx_cases())
def test_right_or_refused(name, record_property):
    case = onnx_cases()[name]
    try:
        compiled = onnx_prism.compile(case.model)
    except onnx_prism.Error as error:
        assert "cannot be compiled" in str(error)
        record_property("refused", str(error))
        return
    feeds, expected = data_of(case)
    rtol = 2**-6 if expected[0].dtype.name == "bfloat16" else case.rtol  # as ONNX's own runner allows
    assert_same_outputs(compiled.run(feeds), expected, rtol=rtol, atol=case.atol)
