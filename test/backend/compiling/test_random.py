"""Compiled random operators: their distributions, and that their draws are independent."""

import math

import numpy as np
import pytest

import onnx_prism
from support import parse

X = {"x": np.zeros((300, 400), "f4")}
MODEL = parse("""g (float[n, m] x) => (u, twin, normal, wide, coin, fixed, turns)
    <float p = {0.25}, int64 two = {2}> {
    u = RandomUniformLike<low = -1.0, high = 3.0>(x)  twin = RandomUniformLike<low = -1.0, high = 3.0>(x)
    normal = RandomNormalLike<mean = 1.0, scale = 2.0>(x)
    wide = RandomNormal<shape = [300, 400], dtype = 11, seed = 7.0>()
    odds = Add(x, p)  coin = Bernoulli(odds)  fixed = RandomUniform<shape = [300, 400]>()
    turns = Loop<body = b (int64 i, bool go) => (bool on, drawn) {
        on = Identity(go) drawn = RandomNormalLike(x) }>(two, "")
}""")
NOISE = 5 / math.sqrt(X["x"].size)
"""Five standard errors of a mean or a correlation."""


@pytest.fixture(scope="module")
def draws():
    module = onnx_prism.compile(MODEL)
    return [dict(zip(module.output_names, module.run(X), strict=True)) for _ in range(2)]


def normal_cdf(x):
    return np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


@pytest.mark.parametrize(
    ("name", "cdf"),
    [
        ("u", lambda x: (x + 1) / 4),
        ("fixed", lambda x: x),
        ("normal", lambda x: normal_cdf((x - 1) / 2)),
        ("wide", normal_cdf),
    ],
)
def test_distribution(draws, name, cdf):
    quantiles = np.sort(cdf(draws[0][name].ravel().astype("f8")))
    assert abs(quantiles - np.linspace(0, 1, quantiles.size)).max() < NOISE / 2
    assert draws[0][name].dtype == ("f8" if name == "wide" else "f4")


def test_bernoulli(draws):
    assert abs(draws[0]["coin"].mean() - 0.25) < NOISE / 2


def test_nodes_calls_turns_and_neighbours_are_independent(draws):
    first, second = draws
    u = first["u"]
    pairs = [(u, first["twin"]), (u, np.roll(u, 1, 0)), (u, np.roll(u, 1, 1)), first["turns"]]
    pairs += [(first[name], second[name]) for name in ("u", "wide", "fixed")]
    assert max(abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) for a, b in pairs) < NOISE
