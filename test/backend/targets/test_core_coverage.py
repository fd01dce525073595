"""ONNX's node tests through the target `core`: right or refused by name, and nine in ten of them right."""

import random

import pytest

from support.core_coverage import CORE, verdicts
from support.node_tests import assert_nearly_all_right, maths_cases

SAMPLED = 80


def test_the_core_is_small():
    assert "Constant" in CORE
    assert len(CORE) <= 50


def test_a_sample():
    names = random.Random(0).sample(sorted(maths_cases()), SAMPLED)
    assert_nearly_all_right(verdicts(maths_cases()[name] for name in names))


def test_tiny_losses_keep_their_digits():
    assert_nearly_all_right(verdicts(case for name, case in maths_cases().items() if "small_loss" in name))


@pytest.mark.slow
def test_all():
    assert len(maths_cases()) > 1400
    assert_nearly_all_right(verdicts(maths_cases().values()))
