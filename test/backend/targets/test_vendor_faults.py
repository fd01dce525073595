"""Calls that a vendor's toolchain refuses or computes wrongly do not fit, and their routes compute the same."""

import numpy as np
import onnx
import pytest

import onnx_prism
from samples import Sample, floats, ints, normal
from support import assert_same_outputs, operators_in, parse, run_onnxruntime, run_reference

RANDOM = np.random.default_rng(0)
IMAGE, GRID = normal(RANDOM, 1, 2, 4, 4), normal(RANDOM, 1, 3, 3, 2)
RECURRENT = {"hidden_size": 2, "layout": 1}
FAULTS = {
    "tensorrt": [
        *(Sample("GridSample", [IMAGE, GRID], mode, opset=20) for mode in ({}, {"mode": "linear"}, {"mode": "cubic"})),
        Sample("ReduceLogSumExp", [floats(100, 100)]),
        Sample("GlobalLpPool", [IMAGE], {"p": 3}, opset=18),
        Sample("LpPool", [IMAGE], {"p": 3, "kernel_shape": [2, 2]}),
        Sample("GRU", [IMAGE[0], normal(RANDOM, 1, 6, 4), normal(RANDOM, 1, 6, 2)], RECURRENT),
        Sample("RNN", [IMAGE[0], normal(RANDOM, 1, 2, 4), normal(RANDOM, 1, 2, 2)], RECURRENT),
        Sample("ReduceSumSquare", [IMAGE], {"noop_with_empty_axes": 1}),
        Sample("ReduceL1", [IMAGE, ints()], {"noop_with_empty_axes": 1}, constants=(1,)),
        Sample("Attention", [IMAGE] * 3, {"softmax_precision": 1}, opset=23),
        Sample("BatchNormalization", [IMAGE, *[floats(1, 2)] * 4], {"training_mode": 1}, outputs=3),
    ],
    "coreml": [
        Sample("Div", [ints(-7, 7), ints(2, -2)]),
        Sample("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "dilations": [2, 2]}),
        Sample("SpaceToDepth", [IMAGE], {"blocksize": 2}),
    ],
    "onnx-mlir": [Sample("DynamicQuantizeLinear", [floats(0, 0)], outputs=3)],
    "coreml-neuralnetwork": [Sample("Concat", [IMAGE, IMAGE[..., :1]], {"axis": -1})],
    "qnn": [
        Sample("Gather", [IMAGE[0, 0] > 0, ints([[[1, 0]]])]),
        Sample("Pad", [IMAGE, ints(0, 0, 1, 2, 0, 0, 2, 1)], {"mode": "edge"}, constants=(1,)),
        Sample(
            "AveragePool", [IMAGE], {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}
        ),
        Sample("Resize", [IMAGE, None, floats(1, 1, 1.5, 1.5)], constants=(2,)),
    ],
}


@pytest.mark.parametrize(
    ("target", "sample"),
    [(target, sample) for target, samples in FAULTS.items() for sample in samples],
    ids=lambda value: getattr(value, "kind", value),
)
def test_a_faulty_call_is_replaced(target, sample):
    original = sample.model()
    model = onnx_prism.decompose(original, target=target)
    assert model.graph.node != original.graph.node
    assert onnx_prism.decompose(model, target=target) == model
    oracle = run_reference if "layout" in sample.attributes else run_onnxruntime
    expected = oracle(original, sample.feeds())
    assert_same_outputs(run_onnxruntime(model, sample.feeds()), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("own", "asked", "written"), [(20, None, 19), (22, None, 19), (16, 20, 20), (16, None, 16)])
def test_grid_sample_stays_one_operator_in_an_opset_that_tensorrt_reads_rightly(own, asked, written):
    model = onnx_prism.decompose(Sample("GridSample", [IMAGE, GRID], opset=own).model(), target="tensorrt", opset=asked)
    assert model.opset_import[0].version == written
    assert ("GridSample" in operators_in(model)) == (written < 20)


@pytest.mark.parametrize(
    "sample",
    [
        Sample("GridSample", [IMAGE, GRID], opset=16),
        Sample("DeformConv", [IMAGE, normal(RANDOM, 1, 2, 2, 2), normal(RANDOM, 1, 8, 3, 3)], opset=19),
    ],
    ids=lambda sample: sample.kind,
)
def test_no_table_is_gathered_twice_at_computed_places_which_rknn_would_merge(sample):
    model = onnx_prism.decompose(sample.model(), target="rknn", ops=[sample.kind])
    computed = {name for node in model.graph.node if node.op_type != "Constant" for name in node.output}
    tables = [node.input[0] for node in model.graph.node if node.op_type == "Gather" and node.input[1] in computed]
    assert len(tables) == len(set(tables)) == 1
    expected = run_onnxruntime(sample.model(), sample.feeds())
    assert_same_outputs(run_onnxruntime(model, sample.feeds()), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_no_route_counts_on_digits_that_an_npu_lacks(precision, tmp_path):
    refusal = '[[refuse]]\noperators = ["MatMul"]\ntypes = ["int32", "int64"]\nwhy = "no"'
    (target := tmp_path / "chip.toml").write_text(f'extends = "core"\nprecision = "{precision}"\n{refusal}')
    model = parse("g (uint8[2, 9] a, uint8[9, 2] b) => (int32[2, 2] y) { y = MatMulInteger(a, b) }")
    kinds = [node.op_type for node in onnx_prism.decompose(model, target=target).graph.node]
    assert ("MatMul" in kinds) == (precision == "float32")


def test_two_look_ups_in_one_computed_table_are_kept_apart_for_rknn():
    model = parse("""g (float[5, 2] x, int64[3] i, int64[3] j) => (float[3, 2] y) {
        table = Relu(x)  a = Gather(table, i)  b = Gather(table, j)  y = Mul(a, b) }""")
    result = onnx_prism.decompose(model, target="rknn")
    tables = [node.input[0] for node in result.graph.node if node.op_type == "Gather"]
    assert len(tables) == len(set(tables))
    feeds = {"x": normal(RANDOM, 5, 2), "i": np.array([4, 0, -1]), "j": np.array([1, 1, 2])}
    assert_same_outputs(run_onnxruntime(result, feeds), run_onnxruntime(model, feeds), rtol=0)


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("coreml", "g (double[2] x) => (double[2] y) { y = Sqrt(x) }"),
        ("coreml", "g (float[1, 2, 1, 2, 1, 2] x) => (float[1, 2, 1, 2, 1, 2] y) { y = Sqrt(x) }"),
        ("coreml", "g (float[4] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }"),
        ("tensorrt", "g (float[n, 1] x) => (float[?] y) { y = Squeeze(x) }"),
    ],
)
def test_a_call_without_a_route_does_not_fit(prism, target, text):
    onnx.save(parse(text), "m.onnx")
    assert prism("check", "m.onnx", "--target", target)[0] == 1


def test_a_fault_is_not_hidden_by_unknown_types(tmp_path):
    (target := tmp_path / "mine.toml").write_text('extends = "tensorrt"\noperators = ["local.Plugin"]')
    text = "g (float[2] x) => (float[?, ?, ?, ?] y) { a, b = local.Plugin(x)  c = GridSample(a, b)  y = Relu(c) }"
    with pytest.raises(onnx_prism.Error, match=r"GridSample.*computed wrongly.*value_info"):
        onnx_prism.decompose(parse(text, 20), target=target)
