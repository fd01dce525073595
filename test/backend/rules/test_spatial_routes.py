"""The spatial operators all the way to targets and older opsets. test_every_rule.py takes only one step."""

import warnings
from dataclasses import replace

import numpy as np
import onnx
import pytest

import onnx_prism
from samples import Sample, ints, normal, samples_of
from support import assert_close, operators_in, parse, run_onnxruntime
from support.opinions import as_exported, disagreement, opinions, run_anywhere

KINDS = [
    *("AffineGrid", "AveragePool", "CausalConvWithState", "Col2Im", "Conv", "ConvTranspose", "DeformConv"),
    *("DepthToSpace", "GlobalLpPool", "GridSample", "LRN", "LpPool", "MaxPool", "MaxRoiPool", "MaxUnpool", "Resize"),
    *("RoiAlign", "SpaceToDepth", "Upsample"),
]
DYNAMIC_GOALS, STATIC_GOALS = ("core", 13, 11, 10, "onnx-mlir", "tensorrt"), ("qnn", "rknn")
ROW = np.ones((1, 1, 8), "f4")


def decomposed(sample, goal):
    options = {"opset": goal} if isinstance(goal, int) else {"target": goal}
    if goal == "qnn":  # it names no opset, and onnxruntime does not load the newest
        options["opset"] = 21
    with warnings.catch_warnings(action="ignore"):
        return onnx_prism.decompose(sample.model(), **options)


def assert_reaches(sample, goal):
    sample = replace(as_exported(sample), is_dynamic=goal in DYNAMIC_GOALS)
    model = decomposed(sample, goal)
    if sample.kind not in operators_in(model):  # otherwise this would test the runtime's kernel
        actual = run_anywhere(model, sample.feeds())
        problems = [disagreement(actual, opinion, sample) for opinion in opinions(sample)]
        assert None in problems, f"{sample} for {goal}: {problems}"


@pytest.mark.parametrize("goal", ["core", 10, "qnn"])
@pytest.mark.parametrize("kind", KINDS)
def test_first_sample(kind, goal):
    assert_reaches(samples_of(kind)[0], goal)


@pytest.mark.slow
@pytest.mark.parametrize("goal", [*DYNAMIC_GOALS, *STATIC_GOALS])
@pytest.mark.parametrize("kind", KINDS)
def test_every_float32_sample(kind, goal):
    for sample in samples_of(kind):
        if goal == "rknn" and sample.inputs[0].ndim > 5:
            with pytest.raises(onnx_prism.Error, match="rank 6"):
                assert_reaches(sample, goal)
        elif sample.inputs[0].dtype == "f4":
            assert_reaches(sample, goal)


def test_float64_convolution_runs_on_onnxruntime():
    x, w = np.array([[[1, 1e-12, 3]]]), np.array([[[1.0, 1]]])
    for kind, expected in ("Conv", [1 + 1e-12, 3 + 1e-12]), ("ConvTranspose", [1, 1 + 1e-12, 3 + 1e-12, 3]):
        sample = Sample(kind, [x, w])
        (y,) = run_onnxruntime(decomposed(sample, "onnxruntime"), sample.feeds())
        assert_close(y, [[expected]], rtol=1e-15)


def test_doubling_stays_one_resize_in_opset_10():
    x = normal(np.random.default_rng(0), 1, 2, 3, 4)
    sample = Sample("Resize", [x, None, None, ints(1, 2, 6, 8)], constants=(3,))
    model = decomposed(sample, 10)
    assert operators_in(model) - {"Constant"} == {"Resize"}
    assert_close(run_onnxruntime(model, sample.feeds())[0], x.repeat(2, 2).repeat(2, 3), rtol=0)


@pytest.mark.parametrize(
    ("sample", "reason"),
    [
        (Sample("Resize", [np.ones(10, "f4"), None, np.array([0.7], "f4")], constants=(2,)), "export it with sizes"),
        (
            Sample("ConvTranspose", [np.ones((1, 1, 1), "f4")] * 2, {"strides": [2], "auto_pad": "SAME_UPPER"}),
            "export it with pads",
        ),
        (Sample("AveragePool", [ROW], {"kernel_shape": [1], "strides": [5], "auto_pad": "SAME_UPPER"}), "with pads"),
        (Sample("Conv", [ROW, ROW[..., :1]], {"strides": [4], "auto_pad": "SAME_UPPER"}, constants=(1,)), "with pads"),
        (Sample("AveragePoolGrad", [np.ones((1, 1, 3), "f4")], {"kernel_shape": [2]}), "value_info"),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_a_size_that_is_in_doubt_is_refused(sample, reason):
    with pytest.raises(onnx_prism.Error, match=reason):
        onnx_prism.decompose(sample.model(), ops=[sample.kind])


@pytest.mark.parametrize("size", [6, 7, 8])
def test_one_gradient_graph_serves_every_remainder_of_a_stride(size):
    random = np.random.default_rng(0)
    attributes = {"strides": [3, 2], "pads": [0, 1, 1, 0], "group": 2}
    sample = Sample("Conv", [normal(random, 2, 2, size, size), normal(random, 4, 1, 2, 3)], attributes, constants=(1,))
    assert set(onnx_prism.check_grad(replace(sample, is_dynamic=True).model(), sample.feeds())) == {"x0", "x1"}


@pytest.mark.parametrize("is_inferred", [False, True])
def test_ceil_mode_drops_a_window_in_the_padding_whatever_onnx_infers(is_inferred):
    model = parse(
        """g (float[1,2,5,5] x) => (float[?,?] y) {
            pooled = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)
            again = AveragePool<kernel_shape=[1,1], strides=[3,3], ceil_mode=1>(pooled)
            mean = GlobalAveragePool(pooled)
            scaled = Mul(again, mean)
            y = Flatten(scaled)
        }""",
        opset=17,
    )
    feeds = {"x": normal(np.random.default_rng(0), 1, 2, 5, 5)}
    (expected,) = run_onnxruntime(model, feeds)
    model = onnx.shape_inference.infer_shapes(model) if is_inferred else model
    assert_close(run_onnxruntime(onnx_prism.decompose(model, target="core"), feeds)[0], expected, rtol=1e-5)
    with pytest.warns(UserWarning, match="needs opset 22"):
        differentiated = onnx_prism.grad(model, wrt="x")
    _, gradient = run_onnxruntime(differentiated, feeds | {"y_grad": np.ones_like(expected)})
    assert_close(np.sum(gradient * feeds["x"]), 2 * expected.sum(), rtol=1e-4)  # y is homogeneous of degree 2


@pytest.mark.parametrize("reader", ["LogSoftmax", "Flatten", "GlobalAveragePool"])
@pytest.mark.parametrize("sizes", ["1,1,5,5", "n,1,5,w"])
def test_conv_transpose_to_a_smaller_size_keeps_its_axes(reader, sizes):
    model = parse(
        f"""g (float[{sizes}] x, float[1,2,3,3] w) => (float[{"?,?" if reader == "Flatten" else "?,?,?,?"}] y) {{
            t = ConvTranspose<output_shape=[4,4]>(x, w)
            y = {reader}(t)
        }}"""
    )
    random = np.random.default_rng(0)
    feeds = {"x": random.random((1, 1, 5, 5), "f4"), "w": random.random((1, 2, 3, 3), "f4")}
    (actual,), (expected,) = (
        run_onnxruntime(each, feeds) for each in (onnx_prism.decompose(model, target="core"), model)
    )
    assert_close(actual, expected, rtol=1e-5)
