"""ONNX's node tests through `onnx_prism.backend`: right or refused by name, and nine in ten of them right."""

import random

import pytest

from support import onnx_cases
from support.compiled_coverage import verdicts
from support.node_tests import assert_nearly_all_right, maths_cases

SAMPLED = 8
ALWAYS = [
    "test_flexattention_causal_mask",  # its rule alone would ignore its subgraphs
    "test_averagepool_1d_dilations_same_upper",  # pads a constant and an input into equal blocks of zeros
]


def assert_coverage(names):
    assert_nearly_all_right(verdicts(maths_cases()[name] for name in names))


def test_a_sample():
    assert_coverage(random.Random(0).sample(sorted(maths_cases()), SAMPLED) + ALWAYS)


@pytest.mark.slow
def test_all():
    assert_coverage(maths_cases())


@pytest.mark.slow
def test_none_of_the_others_is_wrong():
    """Strings, sequences, optionals and random numbers. Bernoulli's expect one draw of NumPy's; see test_random.py."""
    others = [case for name, case in onnx_cases().items() if name not in maths_cases() and "bernoulli" not in name]
    assert [verdict for verdict in verdicts(others) if verdict[1] == "wrong"] == []
