"""Whole routes of the basic operators, to small targets and old opsets."""

import math

import numpy as np
import onnx
import pytest

import onnx_prism
from samples import Sample, floats, ints, normal
from support import assert_close, assert_same_outputs, operators_in, parse, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore:.*approximates")

GOALS = [{"target": name} for name in ("core", "rknn", "qnn", "coreml", "onnx-mlir")] + [{"opset": 11}, {"opset": 10}]


def decomposed_results(sample, **options):
    return run_onnxruntime(onnx_prism.decompose(sample.model(), **options), sample.feeds())


@pytest.mark.parametrize("goal", GOALS, ids=str)
@pytest.mark.parametrize(
    ("kind", "inputs", "expected"),
    [
        ("ReduceLogSumExp", [floats(100, 100)], [100.6931]),
        ("LogSoftmax", [floats(0, -200)], [0, -200]),
        (
            "LayerNormalization",
            [floats(50000, 50001, 50002, 50003), floats(1, 1, 1, 1)],
            [-1.342, -0.447, 0.447, 1.342],
        ),
        ("Softplus", [floats(100)], [100]),
    ],
)
def test_routes_are_stable(kind, inputs, expected, goal):
    (actual,) = decomposed_results(Sample(kind, inputs, opset=18), ops=[kind], **goal)
    assert_close(actual, expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize(("before", "after", "share"), [(13, 11, 1 / 3), (13, 10, 1 / 3), (11, 13, 1 / 12)])
def test_softmax_keeps_its_meaning_across_opset_13(before, after, share):
    sample = Sample("Softmax", [np.zeros((2, 3, 4), "f4")], {"axis": 1}, opset=before, is_dynamic=True)
    assert_close(decomposed_results(sample, opset=after)[0], np.full((2, 3, 4), share), rtol=1e-6)


def test_an_axis_that_is_named_twice_counts_once_in_the_gradient_of_a_mean():
    sample = Sample("ReduceMean", [np.ones((1, 4), "f4"), ints(1, -1)], constants=(1,))
    mean, gradient = run_onnxruntime(
        onnx_prism.grad(sample.model(), wrt="x0"), sample.feeds() | {"y0_grad": floats([1])}
    )
    assert (mean.tolist(), gradient.tolist()) == ([[1]], [[0.25] * 4])


def test_erf_is_approximated_only_on_request_and_within_its_stated_error(tmp_path):
    (target := tmp_path / "chip.toml").write_text('extends = "core"\nwithout = ["Erf"]')
    sample = Sample("Erf", [np.linspace(-6, 6, 20001, dtype="f4")], opset=13)
    with pytest.raises(onnx_prism.Error, match=r"6e-7 absolute.*--approximate"):
        onnx_prism.decompose(sample.model(), target=target)
    (actual,) = decomposed_results(sample, target=target, approximate=True)
    assert_close(actual, list(map(math.erf, sample.inputs[0])), rtol=0, atol=6e-7)


@pytest.mark.parametrize("kind", ["Less", "LessOrEqual", "Equal", "Min"])
def test_a_target_without_comparisons_still_orders_infinities_and_nan(kind):
    values = floats(0, 1, -np.inf, np.inf, np.nan)
    sample = Sample(kind, [values[:, None], values])
    expected = run_onnxruntime(sample.model(), sample.feeds())
    assert_same_outputs(decomposed_results(sample, target="coreml"), expected, rtol=0)


def added_rows(kind, rows, columns, ids):
    random = np.random.default_rng(0)
    inputs = [normal(random, rows, columns), ints(*ids)[:, None], normal(random, len(ids), columns)]
    expands = {1: (len(ids), columns)} if kind == "ScatterElements" else {}
    return Sample(kind, inputs, {"reduction": "add"}, opset=18, expands=expands)


def largest_tensor(model):
    infos = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
    return max(math.prod(dim.dim_value for dim in info.type.tensor_type.shape.dim) for info in infos)


@pytest.mark.parametrize("kind", ["ScatterElements", "ScatterND"])
@pytest.mark.parametrize(
    "goal", [{"ops": ["ScatterElements", "ScatterND"]}, {"target": "coreml"}, {"opset": 13}, {"opset": 10}], ids=str
)
def test_rows_are_added_without_a_copy_of_the_table_for_each(kind, goal):
    rows, columns, ids = 5000, 96, [7, -1, 7, 0, 4999, 7, *range(50)]
    sample = added_rows(kind, rows, columns, ids)
    model = onnx_prism.decompose(sample.model(), **goal)
    assert not any(attribute.name == "reduction" for node in model.graph.node for attribute in node.attribute)
    assert rows * columns <= largest_tensor(model) < 2 * rows * columns
    table, _, updates = (x.astype("f8") for x in sample.inputs)
    np.add.at(table, ids, updates)
    assert_close(run_onnxruntime(model, sample.feeds())[0], table, rtol=1e-5, atol=1e-6)


def test_a_model_without_the_standard_domain_gains_it():
    sample = Sample("Binarizer", [floats(-1, 2)], opset=1, domain="ai.onnx.ml")
    model = sample.model()
    del model.opset_import[0]
    assert run_onnxruntime(onnx_prism.decompose(model, target="core"), sample.feeds())[0].tolist() == [0, 1]


def test_an_opset_without_broadcasting_is_left_for_a_target_and_refused_otherwise(tmp_path):
    (target := tmp_path / "chip.toml").write_text('extends = "core"\nwithout = ["Neg"]')
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }", opset=6)
    decomposed = onnx_prism.decompose(model, target=target)
    assert "Neg" not in operators_in(decomposed)
    assert run_onnxruntime(decomposed, {"x": floats(1, -2)})[0].tolist() == [-1, 2]
    with pytest.raises(onnx_prism.Error, match=r"opset 6 is too old.*--opset"):
        onnx_prism.decompose(model, ops=["Neg"])
