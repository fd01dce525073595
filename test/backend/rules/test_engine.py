"""Registering rules, and choosing among them."""

import numpy as np
import pytest

import onnx_prism
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import op
from support import (
    operators_in,
    parse,
    run_onnxruntime,
)

pytestmark = pytest.mark.usefixtures("no_rules")
NEGATION = "g (float[2] x) => (float[2] y) { [minus] y = Neg(x) }"


def test_a_rule_that_omits_an_attribute_cannot_register():
    with pytest.raises(TypeError, match=r"omits.*ignore_index"):
        decomposition("SoftmaxCrossEntropyLoss")(lambda scores, labels, weights, *, reduction: scores)


def test_the_cheapest_route_wins_whatever_the_order():
    decomposition("Neg")(lambda x: (x - x) - x)
    decomposition("Neg")(lambda x: x * -1)
    decomposition("Neg")(lambda x: x - x * 2)
    assert operators_in(onnx_prism.decompose(parse(NEGATION), ops=["Neg"])) == {"Constant", "Mul"}


def test_opposite_rules_cannot_loop():
    decomposition("Neg")(lambda x: 0 - x)
    decomposition("Sub")(lambda a, b: a + op.Neg(b))
    with pytest.raises(onnx_prism.Error, match=r"'minus'.*lead back"):
        onnx_prism.decompose(parse(NEGATION), ops=["Neg", "Sub"])
    decomposition("Sub")(lambda a, b: a + b * -1)
    decomposed = onnx_prism.decompose(parse(NEGATION), ops=["Neg", "Sub"])
    assert run_onnxruntime(decomposed, {"x": np.array([1, -2], "f4")})[0].tolist() == [-1, 2]


def test_a_rule_that_branches_on_data_refuses():
    decomposition("Neg")(lambda x: x if x > 0 else x * -1)
    with pytest.raises(onnx_prism.Error, match=r"'minus'.*only at run time"):
        onnx_prism.decompose(parse(NEGATION), ops=["Neg"])
