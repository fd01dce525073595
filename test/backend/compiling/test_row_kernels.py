"""The kernels for the softmax family, normalisations, the loss's gradient, and broadcasts that only the run shows."""

import numpy as np
import pytest

import onnx_prism
from support import BFLOAT16, FORMS, assert_close, compiled, loss_model, lowered_text, parse
from support.loss_formula import RTOL, expected_gradient, expected_loss

SLOW = pytest.mark.slow


def test_softmax_along_each_axis():
    text = """g (float[n, c, d] x) => (float[n, c, d] a, float[n, c, d] b, float[n, c, d] p, float[n, c, d] q) {
        a = LogSoftmax<axis = 1>(x)  b = LogSoftmax(x)  p = Softmax<axis = -2>(x)  q = Softmax(x)
    }"""
    assert lowered_text(parse(text)).count("flow.dispatch") == 4
    random = np.random.default_rng(0)
    for shape in (1, 1, 1), (2, 3, 64), (2, 70, 67), (1, 2, 9000), (0, 3, 2), (2, 0, 2):
        x = random.normal(3e4, 30, shape).astype("f4")
        x.flat[1:4] = [-np.inf, np.nan, np.inf][: max(x.size - 1, 0)] or 0
        results = compiled(parse(text)).run({"x": x})
        for axis, log_prob, probabilities in zip((1, 2), results[:2], results[2:], strict=True):
            with np.errstate(all="ignore"):
                shifted = x.astype("f8") - x.max(axis, keepdims=True, initial=-np.inf)
                expected = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
            assert_close(log_prob, expected, rtol=1e-6, atol=1e-15)
            assert_close(probabilities, np.exp(expected), rtol=2e-6, atol=1e-37)


@pytest.mark.parametrize(("element", "dtype"), [("float", "f4"), pytest.param("float16", "f2", marks=SLOW)])
def test_normalizations(element, dtype):
    text = f"""g ({element}[n, 2, 35] x, {element}[35] s, {element}[2, 35] scale, {element}[2, 35] bias)
        => ({element}[n, 2, 35] a, {element}[n, 2, 35] b, {element}[n, 2, 35] c) {{
        a = LayerNormalization(x, s)  b = LayerNormalization<axis = 1>(x, scale, bias)  c = RMSNormalization(x, s)
    }}"""
    model = parse(text, 23)
    assert lowered_text(model).count("flow.dispatch @kernels::@normalization") == 3
    random = np.random.default_rng(0)
    for batch in 1, 1000, 0:
        feeds = {"x": random.normal(100, 2, (batch, 2, 35)), "s": random.normal(size=35)}
        feeds |= {name: random.normal(size=(2, 35)) for name in ("scale", "bias")}
        x, s, scale, bias = (array.astype(dtype).astype("f8") for array in feeds.values())
        a, b = ((x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5) for axes in (2, (1, 2)))
        expected = a * s, b * scale + bias, x / np.sqrt((x * x).mean(2, keepdims=True) + 1e-5) * s
        results = compiled(model).run({name: array.astype(dtype) for name, array in feeds.items()})
        for actual, wanted in zip(results, expected, strict=True):
            assert_close(actual, wanted, rtol=RTOL[np.dtype(dtype).name], atol=5e-5)


def check_gradient(model, shape, dtype, reduction, output="x_grad"):
    assert "flow.dispatch @kernels::@cross_entropy_gradient" in lowered_text(model)
    random = np.random.default_rng(0)
    for batch in 5, 1, 0:
        sizes = [batch, *shape[1:]]
        x, w = random.normal(0, 3, sizes).astype(dtype), random.uniform(0.5, 2, shape[1]).astype(dtype)
        t = random.integers(0, shape[1], [batch, *shape[2:]])
        t[1:2], x[1:2], x[:1, 0] = -100, np.nan, -np.inf
        dy = random.normal(size=t.shape).astype(dtype) if reduction == "none" else np.ones((), dtype)
        options, log_prob = {"reduction": reduction, "ignore_index": -100}, expected_loss(x, t, ignore_index=-100)[1]
        feeds = {"x": x, "t": t, "w": w, "loss_grad": dy}
        module = compiled(model)
        results = module.run({name: feeds[name] for name in module.input_names})
        expected, rtol = expected_gradient(dy, log_prob, t, w, **options), RTOL[np.dtype(dtype).name]
        assert_close(
            results[module.output_names.index(output)],
            expected,
            rtol=rtol,
            atol=rtol * np.abs(expected).max(initial=0) / 8,
        )
        assert not results[-1][1:2].any()


@pytest.mark.parametrize(
    ("shape", "dtype", "reduction"),
    [
        ((None, 2100), "f4", "mean"),
        ((None, 3, 70), "f8", "none"),
        ((None, 37), "f2", "sum"),
        pytest.param((None, 37), BFLOAT16, "none", marks=SLOW),
        pytest.param((None, 5, 3, 2), "f4", "mean", marks=SLOW),
    ],
)
def test_gradient_of_the_loss(shape, dtype, reduction):
    model = loss_model(shape, dtype, weighted=True, reduction=reduction, ignore_index=-100)
    check_gradient(onnx_prism.grad(model, wrt="x"), shape, dtype, reduction)


@pytest.mark.parametrize("form", FORMS)
def test_gradient_from_a_training_graph(form):
    text = """g (float[n, 9] x, int64[n] t, float[9] w, float loss_grad) => (float loss, float[n, 9] dx) {
        loss, p = SoftmaxCrossEntropyLoss<ignore_index = -100>(x, t, w)
        dx = com.microsoft.SoftmaxCrossEntropyLossGrad<ignore_index = -100>(loss_grad, p, t, w)
    }"""
    check_gradient(onnx_prism.decompose(parse(text), loss_form=form), (None, 9), "f4", "mean", "dx")


def test_broadcast_that_only_the_run_shows():
    model = parse("g (float[a, b, c] x, float[d, e, f] y) => (float[?, ?, ?] z) { z = Sub(x, y) }")
    random = np.random.default_rng(0)
    for first, second in (
        ((2, 1, 37), (1, 3, 1)),
        ((2, 3, 16), (2, 3, 16)),
        ((1, 1, 1), (700, 3, 40)),
        ((0, 1, 2), (1, 3, 1)),
    ):
        x, y = (random.normal(size=shape).astype("f4") for shape in (first, second))
        np.testing.assert_array_equal(compiled(model).run({"x": x, "y": y})[0], x - y, strict=True)
