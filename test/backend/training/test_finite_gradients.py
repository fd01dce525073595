"""Formulas whose parts have infinite slopes, as PyTorch's exporters write them. The gradients are PyTorch's."""

import numpy as np
import pytest

import onnx_prism
from support import assert_close, by_name, compiled, parse, run_named

Z = np.array([-200, -95, -20, -1, 0, 3, 20, 200], "f4")
P = 1 / (1 + np.exp(-Z.astype("f8")))
CONSTANTS = "<float zero = {0}, float one = {1}, float least = {-100}, float half = {0.5}>"
CASES = {
    "binary_cross_entropy with 1": (
        "p = Sigmoid(x)  l = Log(p)  y = Max(l, least)",
        Z,
        (1 - P) * np.minimum(P / 1e-12, 1),
    ),
    "binary_cross_entropy with 0": (
        "p = Sigmoid(x)  n = Neg(p)  q = Add(n, one)  l = Log(q)  y = Max(l, least)",
        Z,
        -P * (Z < 17),
    ),
    "with_logits with 1": ("p = Sigmoid(x)  y = Log(p)", Z, 1 - P),
    "with_logits with 0": ("p = Sigmoid(x)  q = Sub(one, p)  y = Log(q)", Z, -P),
    "log of softmax": ("p = Softmax(x)  y = Log(p)", [0, -200], [-1, 1]),
    "clipped log": ("l = Log(x)  y = Clip(l, least)", [0, 2], [0, 0.5]),
    "root not chosen": ("r = Sqrt(x)  c = Greater(x, zero)  y = Where(c, r, x)", [-1, 0, 4], [1, 1, 0.25]),
    "power not chosen": ("r = Pow(x, half)  c = Greater(x, zero)  y = Where(c, r, x)", [-1, 0, 4], [1, 1, 0.25]),
    "quotient not chosen": ("r = Div(one, x)  c = Greater(x, zero)  y = Where(c, r, x)", [0, 2], [1, -0.25]),
    "clipped exp": ("e = Exp(x)  y = Min(e, half)", [200, -1], [0, np.exp(-1)]),
    "deviation of equals": (
        "m = ReduceMean(x)  d = Sub(x, m)  s = Mul(d, d)  v = ReduceMean(s)  y = Sqrt(v)",
        [3, 3],
        [0, 0],
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradient(case, is_compiled):
    nodes, x, expected = CASES[case]
    text = f"g (float[n] x) => (float total) {CONSTANTS} {{ {nodes}  total = ReduceSum<keepdims = 0>(y) }}"
    model, feeds = onnx_prism.grad(parse(text), wrt="x"), {"x": np.array(x, "f4")}
    results = by_name(model, compiled(model).run(feeds)) if is_compiled else run_named(model, **feeds)
    assert np.isfinite(results["total"])
    assert_close(results["x_grad"], expected, rtol=1e-5, atol=1e-7)
