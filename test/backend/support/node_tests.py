"""The node tests that come with the onnx package."""

import functools
import warnings

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

from support.graphs import operators_in

RANDOM_OPERATORS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
# What these expect is the rounding noise of a float32 FFT, 2e-7, where the answer is 0 and the tolerance 1e-7.
NOISY_INVERSE_DFTS = ("test_dft_inverse", "test_dft_inverse_opset19")


@functools.cache
def onnx_cases():
    """The node tests of the installed onnx package, by name."""
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node") if "expanded" not in case.name}


def data_of(case):
    """A node test's inputs by name, and its expected outputs."""

    def arrays(values):
        return [numpy_helper.to_array(v) if isinstance(v, TensorProto) else np.asarray(v) for v in values]

    inputs, outputs = case.data_sets[0]
    return dict(zip([info.name for info in case.model.graph.input], arrays(inputs), strict=True)), arrays(outputs)


def is_random(case):
    drops_at_random = "training_dropout" in case.name and "zero_ratio" not in case.name
    return drops_at_random or bool(operators_in(case.model) & RANDOM_OPERATORS)


def rtol_of(case):
    """As ONNX's own runner allows."""
    _, expected = data_of(case)
    return 2**-6 if expected[0].dtype.name == "bfloat16" else case.rtol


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


def assert_nearly_all_right(verdicts):
    """Each verdict is a test's name, its outcome and the reason. None is wrong, and a refusal names an operator."""
    outcomes = []
    for name, outcome, reason in verdicts:
        names_an_operator = any(kind in reason for kind in operators_in(onnx_cases()[name].model))
        assert outcome == "right" or (outcome == "refused" and names_an_operator), f"{name}: {outcome}: {reason}"
        outcomes.append(outcome)
    assert outcomes.count("right") >= 0.9 * len(outcomes) > 0
