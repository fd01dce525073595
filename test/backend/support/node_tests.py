"""The node tests that come with the onnx package."""

import functools
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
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


@functools.cache
def onnx_cases():
    """The node tests of the installed onnx package, by name."""
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node") if "expanded" not in case.name}


def data_of(case):
    """A node test's inputs by name, and its expected outputs."""

    def arrays(values):
        return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]

    inputs, outputs = case.data_sets[0]
    return dict(zip([info.name for info in case.model.graph.input], arrays(inputs), strict=True)), arrays(outputs)


def is_random(case):
    drops_at_random = "training_dropout" in case.name and "zero_ratio" not in case.name
    return drops_at_random or bool(operators_in(case.model) & RANDOM_OPERATORS)


def rtol_of(case):
    """As ONNX's own runner allows."""
    _, expected = data_of(case)
    return 2**-6 if expected[0].dtype.name == "bfloat16" else case.rtol
