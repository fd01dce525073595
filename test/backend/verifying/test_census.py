"""A seeded slice of `tools/dev.py mutants`."""

import pytest

from support import census

KINDS = ("AveragePool", "Clip", "DequantizeLinear", "Gelu", "LayerNormalization", "Pad", "SoftmaxCrossEntropyLoss")


def check(pairs, tries):
    found = list(census.verdicts(pairs, tries))
    assert [each for each in found if each[2] != ("differ" if each[0] else "agree")] == []
    assert len({mutation for mutation, _, _ in found if mutation}) >= 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_rule_passes_and_its_mutants_do_not(kind):
    check(census.sample_pairs(kind, 1 + (kind == "Pad")), tries=2)  # its first sample becomes too few nodes


def test_a_model_passes_and_its_mutants_do_not():
    check([next(census.model_pairs(["bert_legacy"]))], tries=2)
