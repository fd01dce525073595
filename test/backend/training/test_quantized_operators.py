"""Models as onnxruntime's quantiser writes them. Its QOperator format must train as its QDQ format does."""

import functools

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

import onnx_prism
from support import assert_close, parse, run_named

RANDOM = np.random.default_rng(0)
TEXT = """g (float[n, 2, 6, 6] x) => (float[n, 3] y) {
    ["/stem/Conv"] a = Conv<pads=[1, 1, 1, 1]>(x, filters, offsets)
    b = Relu(a)  c = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(b)  d = Add(c, c)  e = Flatten(d)
    ["/hidden/MatMul"] f = MatMul(e, matrix)
    ["/last/Gemm"] y = Gemm<transB=1>(f, rows, biases) }"""
SHAPES = {"filters": (4, 2, 3, 3), "offsets": (4,), "matrix": (36, 8), "rows": (3, 8), "biases": (3,)}
WEIGHTS = {name: RANDOM.standard_normal(shape, "f4") / 3 for name, shape in SHAPES.items()}
IMAGES = RANDOM.standard_normal((32, 2, 6, 6), "f4")


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.get_next = functools.partial(next, iter([{"x": IMAGES[:4]}]), None)

    def get_next(self): ...


def quantized(folder, form, *, per_channel):
    model = parse(TEXT, 17)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in WEIGHTS.items())
    onnx.save(model, folder / "float.onnx")
    files, unsigned = (folder / "float.onnx", folder / f"{form}.onnx"), quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(*files, per_channel=per_channel, op_types_to_quantize=["MatMul"])
    else:
        # With 7 bits, onnxruntime's products of bytes cannot saturate.
        options = {"per_channel": per_channel, "activation_type": unsigned, "reduce_range": True}
        quantization.quantize_static(*files, Calibration(), quantization.QuantFormat[form], **options)
    return onnx.load(files[1])


@pytest.mark.parametrize("per_channel", [False, True])
def test_both_formats_have_one_gradient(tmp_path, per_channel):
    operators, pairs = (quantized(tmp_path, form, per_channel=per_channel) for form in ("QOperator", "QDQ"))
    assert {"QLinearConv", "MaxPool", "QLinearAdd", "QLinearMatMul", "QGemm"} <= {
        x.op_type for x in operators.graph.node
    }
    steps = [onnx_prism.grad(model, wrt="x") for model in (operators, pairs)]
    onnx.checker.check_model(steps[0], full_check=True)
    for rows in 1, 9:
        feeds = {"x": IMAGES[-rows:], "y_grad": RANDOM.standard_normal((rows, 3), "f4")}
        actual, expected = (run_named(step, **feeds) for step in steps)
        assert expected["x_grad"].any()
        assert_close(actual["x_grad"], expected["x_grad"], rtol=1e-5, atol=1e-6)
        assert_close(actual["y"], run_named(operators, x=feeds["x"])["y"], rtol=1e-6)


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_adapters_and_a_new_head_learn(tmp_path, form):
    model = quantized(tmp_path, form, per_channel=True)
    step = onnx_prism.grad(model, lora="hidden", head={"classes": 2}, loss="cross-entropy", optimizer="adamw")
    trainer, batch = onnx_prism.Trainer(model, step, learning_rate=0.02), {"x": IMAGES, "labels": np.arange(32) % 2}
    losses = [trainer.step(batch)["loss"] for _ in range(60)]
    assert trainer.state["hidden.lora_B.weight"].any() and losses[-1] < losses[0] / 4
    assert (run_named(trainer.trained_model(), x=IMAGES)["y"].argmax(1) == batch["labels"]).mean() > 0.9


@pytest.mark.parametrize("form", ["QOperator", "QDQ", "dynamic"])
def test_scales_are_no_weights(tmp_path, form):
    model = quantized(tmp_path, form, per_channel=True)
    outputs = [output.name for output in onnx_prism.grad(model, wrt="*").graph.output]
    assert not [name for name in outputs if "scale" in name]


def test_decomposing_first_is_no_way_to_lose_the_gradient(tmp_path):
    plain = onnx_prism.decompose(quantized(tmp_path, "QOperator", per_channel=True), target="core")
    with pytest.raises(onnx_prism.Error, match="decompose"):
        onnx_prism.grad(plain, wrt="x")


@pytest.mark.parametrize(
    "picked",
    [
        "r = Gather<axis=1>(q, two)",
        "r, rest = Split<axis=1, num_outputs=2>(q)",
        "r = Concat<axis=1>(q, q)",
        "r = Pad(q, pads)",
        "r = Resize(q, , scales)",
    ],
)
def test_picking_among_codes(picked):
    head = "g (float[n, 4] x) => (y) <float s = {0.25}, int64[2] two = {3, 3}, int64[4] pads = {0, 1, 0, 0},"
    head += " float[2] scales = {1, 2}>"
    coded = parse(f"{head} {{ q = QuantizeLinear(x, s)  {picked}  y = DequantizeLinear(r, s) }}", 18)
    plain = parse(f"{head} {{ q = Identity(x)  {picked}  y = Identity(r) }}", 18)
    for rows in 1, 3:
        x = RANDOM.integers(1, 200, (rows, 4)).astype("f4") / 4
        feeds = {"x": x, "y_grad": RANDOM.standard_normal(run_named(plain, x=x)["y"].shape, "f4")}
        actual, expected = (run_named(onnx_prism.grad(model, wrt="x"), **feeds) for model in (coded, plain))
        for name in "y", "x_grad":
            assert_close(actual[name], expected[name], rtol=1e-6)
