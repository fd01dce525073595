"""ONNX's node tests through the target `core`: right or refused by name, and nine in ten of them right."""

import random

import pytest

from support import operators_in
from support.core_coverage import CORE, maths_cases, verdict

SAMPLED = 80


def assert_coverage(names):
    reached = 0
    for name in names:
        case = maths_cases()[name]
        outcome, reason = verdict(case)
        assert outcome != "wrong", f"{name}: {reason}"
        assert outcome == "right" or any(kind in reason for kind in operators_in(case.model)), f"{name}: {reason}"
        reached += outcome == "right"
    assert reached >= 0.9 * len(names)


def test_the_core_is_small():
    assert "Constant" in CORE
    assert len(CORE) <= 50


def test_a_sample():
    assert_coverage(random.Random(0).sample(sorted(maths_cases()), SAMPLED))


@pytest.mark.slow
def test_all():
    assert len(maths_cases()) > 1400
    assert_coverage(maths_cases())
