"""What single rules must get right beyond test_every_rule.py."""

import math

import numpy as np
import pytest
from onnx import helper

import onnx_prism
from support import (
    assert_close,
    assert_same_outputs,
    declare,
    model_of,
    operators_in,
    run_onnxruntime,
)


def single_node(kind, feeds, opset=18, **attributes):
    inputs = [declare(name, x.dtype, [None] * x.ndim) for name, x in feeds.items()]
    output = declare("y", next(iter(feeds.values())).dtype, None)
    return model_of([helper.make_node(kind, list(feeds), ["y"], **attributes)], inputs, [output], opset)


@pytest.mark.parametrize(
    ("kind", "inputs", "expected"),
    [
        ("ReduceLogSumExp", [[100, 100]], [100 + math.log(2)]),
        ("ReduceLogSumExp", [[-np.inf, -np.inf]], [-np.inf]),
        ("ReduceLogSumExp", [[np.inf, 1]], [np.inf]),
        ("LogSoftmax", [[0, -200]], [0, -200]),
        ("Softmax", [[1000, 1000, -np.inf]], [0.5, 0.5, 0]),
        ("Softplus", [[100, 0, -10, -30, np.inf, -np.inf]], [100, math.log(2), 4.5398899e-5, 9.357623e-14, np.inf, 0]),
        ("LayerNormalization", [[50000, 50001, 50002, 50003], [1] * 4], np.array([-3, -1, 1, 3]) / math.sqrt(5.00004)),
    ],
)
def test_rules_are_stable(kind, inputs, expected):
    feeds = {f"x{index}": np.array(values, "f4") for index, values in enumerate(inputs)}
    (actual,) = run_onnxruntime(onnx_prism.decompose(single_node(kind, feeds), ops=[kind]), feeds)
    assert_close(actual, expected, rtol=1e-6)


def test_group_normalization_scales_per_group_before_opset_21():
    x = np.random.default_rng(0).normal(size=(2, 4, 3)).astype("f4")
    feeds = {"x": x, "scale": np.array([2, 3], "f4"), "bias": np.array([0, 1], "f4")}
    model = onnx_prism.decompose(single_node("GroupNormalization", feeds, num_groups=2), ops=["GroupNormalization"])
    groups = x.reshape(2, 2, 6).astype("f8")
    standardized = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    expected = (standardized * [[2], [3]] + [[0], [1]]).reshape(x.shape)
    assert_close(run_onnxruntime(model, feeds)[0], expected, rtol=1e-5, atol=1e-6)


def test_the_standards_body_is_the_fallback_and_routes_chain():
    feeds = {"x": np.array([-100, -1, 0.5, 100], "f4")}
    model = single_node("Mish", feeds)
    decomposed = onnx_prism.decompose(model, ops=["Mish", "Softplus"])
    assert not {"Mish", "Softplus"} & operators_in(decomposed)
    assert_same_outputs(run_onnxruntime(decomposed, feeds), run_onnxruntime(model, feeds), rtol=1e-5, atol=1e-30)


def test_an_attribute_that_became_an_input_is_one_argument():
    feeds = {"x": np.array([[1, -2], [3, -4]], "f4")}
    for opset in 11, 13:
        model = onnx_prism.decompose(single_node("ReduceL1", feeds, opset, axes=[0], keepdims=0), ops=["ReduceL1"])
        assert run_onnxruntime(model, feeds)[0].tolist() == [4, 6]
