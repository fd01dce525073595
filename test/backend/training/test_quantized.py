"""Gradients through frozen codes, and straight through rounding."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import onnx_prism
from support import assert_close, compiled, lowered_text, parse, run_named, run_onnxruntime, slow_unless

RANDOM = np.random.default_rng(0)


def with_weights(text, opset=18, **arrays):
    model = parse(text, opset)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items())
    return model


@pytest.mark.parametrize("rows", [1, 7])
def test_within_range_the_gradient_is_that_of_the_plain_product(rows):
    x, w = RANDOM.standard_normal((rows, 4), "f4"), RANDOM.standard_normal((4, 3), "f4")
    text = """g (float[n, 4] x) => (float y) {
        p = MatMul(x, w)  q = QuantizeLinear(p, s, z)  t = Transpose(q)  r = DequantizeLinear(t, s, z)
        y = ReduceSum<keepdims=0>(r) }"""
    for scale in 0.1, 0.01:
        model = with_weights(text, w=w, s=np.array([scale], "f4"), z=np.array([20], "i1"))
        results = run_named(onnx_prism.grad(model), x=x)
        is_inside = abs(np.round(x @ w / scale) + 20.5) < 128
        assert results.keys() == {"y", "w_grad"} and is_inside.all() == (scale == 0.1)
        assert_close(results["w_grad"], x.T @ is_inside, rtol=1e-5, atol=1e-6)


def test_through_a_dynamically_quantized_layer():
    codes, zeros = RANDOM.integers(256, size=(6, 5), dtype="u1"), RANDOM.integers(256, size=5, dtype="u1")
    text = """g (float[n, 6] x) => (float[n, 5] y) {
        q, scale, zero = DynamicQuantizeLinear(x)  p = MatMulInteger(q, codes, zero, zeros)
        both = Mul(scale, s)  f = Cast<to=1>(p)  y = Mul(f, both) }"""
    step = onnx_prism.grad(with_weights(text, codes=codes, zeros=zeros, s=np.float32(0.02)), wrt="x")
    for rows in 1, 4:
        x, dy = RANDOM.standard_normal((rows, 6), "f4"), RANDOM.standard_normal((rows, 5), "f4")
        expected = dy @ ((codes - zeros.astype("f8")) * 0.02).T
        assert_close(run_named(step, x=x, y_grad=dy)["x_grad"], expected, rtol=1e-5, atol=1e-5)


def test_through_an_integer_convolution():
    text = """g (float[1, 2, n] x) => (y) {
        q = QuantizeLinear(x, s, z)  p = ConvInteger(q, codes, z)  y = Cast<to=1>(p) }"""
    codes = RANDOM.integers(9, size=(1, 2, 1), dtype="u1")
    step = onnx_prism.grad(with_weights(text, codes=codes, s=np.float32(0.5), z=np.uint8(100)), wrt="x")
    for length in 1, 3:
        dy = RANDOM.standard_normal((1, 1, length), "f4")
        assert_close(run_named(step, x=np.ones((1, 2, length), "f4"), y_grad=dy)["x_grad"], codes * dy * 2, rtol=1e-6)


def low_bit_layer(bits, has_zeros, depth=96, width=530):
    codes, zeros = (RANDOM.integers(256, size=(width, -(-n * bits // 8)), dtype="u1") for n in (depth, depth // 32))
    scales = RANDOM.standard_normal(width * depth // 32, "f4")
    numbers, points = ((x[..., None] >> np.arange(0, 8, bits) & 2**bits - 1).reshape(width, -1) for x in (codes, zeros))
    centered = numbers.reshape(width, -1, 32) - (points[:, : depth // 32, None] if has_zeros else 2 ** (bits - 1))
    call = f"com.microsoft.MatMulNBits<K={depth}, N={width}, bits={bits}, block_size=32>"
    text = f"g (float[n, {depth}] x) => (float[n, {width}] y) {{ y = {call}(x, codes, scales{', zeros' * has_zeros}) }}"
    stored = {"codes": codes.reshape(width, depth // 32, -1), "scales": scales} | (
        {"zeros": zeros} if has_zeros else {}
    )
    return with_weights(text, **stored), (centered * scales.reshape(width, -1, 1)).reshape(width, depth)


def per_channel_layer():
    codes, zeros = RANDOM.integers(256, size=(48, 21), dtype="u1"), RANDOM.integers(256, size=21, dtype="u1")
    text = "g (float[n, 48] x) => (float[n, 21] y) { w = DequantizeLinear(codes, scales, zeros)  y = MatMul(x, w) }"
    scales = RANDOM.standard_normal(21, "f4")
    return with_weights(text, codes=codes, scales=scales, zeros=zeros), ((codes - zeros.astype("f8")) * scales).T


LAYERS = {
    "4 bits": lambda: low_bit_layer(4, False),
    "4 bits with zeros": lambda: low_bit_layer(4, True),
    "2 bits with zeros": lambda: low_bit_layer(2, True),
    "8 bits": lambda: low_bit_layer(8, False),
    "int8 by channel": per_channel_layer,
}


def check_layer(run, weights):
    for rows in 1, 13:
        x, dy = (RANDOM.standard_normal((rows, size), "f4") for size in weights.shape[::-1])
        for actual, expected in zip(run({"x": x, "y_grad": dy}), (x @ weights.T, dy @ weights), strict=True):
            assert_close(actual, expected, rtol=0, atol=4e-6 * abs(expected).max())


@pytest.mark.filterwarnings("ignore:its gradient needs opset 21")
@pytest.mark.parametrize("name", LAYERS)
def test_frozen_weights_stay_codes(name):
    model, weights = LAYERS[name]()
    step = onnx_prism.grad(model, wrt="x")
    onnx.checker.check_model(step, full_check=True)
    assert [(x.domain, x.op_type) for x in step.graph.node if x.domain or "quant" in x.op_type] == [
        ("", "DequantizeLinear")
    ] * 2
    check_layer(lambda feeds: run_onnxruntime(step, feeds), weights)
    assert lowered_text(step).count("flow.dispatch @kernels::@low_bit_matmul") == 2
    with pytest.raises(onnx_prism.Error, match="reaches no float weight"):
        onnx_prism.grad(model)  # the scales are no weights


@pytest.mark.filterwarnings("ignore:its gradient needs opset 21")
@pytest.mark.parametrize("arch", slow_unless([None], [None, "x86-64-v2"]))
@pytest.mark.parametrize("name", slow_unless(["4 bits with zeros"], LAYERS))
def test_compiled_on_the_codes(name, arch):
    model, weights = LAYERS[name]()
    check_layer(compiled(onnx_prism.grad(model, wrt="x"), arch=arch).run, weights)


@pytest.mark.filterwarnings("ignore:its gradient needs opset 21")
def test_onnxruntime_folds_no_copy_in_floats(tmp_path):
    (model, weights), options = LAYERS["4 bits"](), onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 4
    onnxruntime.InferenceSession(onnx_prism.grad(model, wrt="x").SerializeToString(), options)
    assert (tmp_path / "optimized.onnx").stat().st_size < 2 * weights.size  # floats alone would take 4 bytes each


def test_integer_arithmetic_on_codes_is_refused():
    text = """g (float[2] x) => (float[2] y) <float s = {0.1}> {
        q = QuantizeLinear(x, s)  r = Add(q, q)  y = DequantizeLinear(r, s) }"""
    with pytest.raises(onnx_prism.Error, match=r"Add.*quantized values.*QDQ"):
        onnx_prism.grad(parse(text), wrt="x")
