"""Elementwise operators, on the values where formulas break, and in the types that ONNX's node tests leave out."""

import numpy as np

from samples import Sample, ints, normal, sampler

SPECIAL = np.array([0, 1, -1, 2.5, -2.5, np.inf, -np.inf, np.nan], "f4")


@sampler("Not")
def flags(kind, random):
    yield Sample(kind, [normal(random, 2, 3) > 0])


@sampler("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
def finite_pairs(kind, random):
    values = np.array([0, -0.0, 1, -1, 2.5], "f4")
    yield Sample(kind, [values[:, None], values])


@sampler("MatMul")
def integers_beyond_float32(kind, random):
    for a, b in ((2, 3), (3, 4)), ((3,), (2, 3, 4)), ((2, 1, 2, 3), (3,)), ((2, 1, 2, 3), (4, 3, 2)):
        yield Sample(kind, [random.integers(-9999, 9999, shape, "i4") for shape in (a, b)])


@sampler("Scaler")
def per_feature(kind, random):
    for attributes in {"offset": [1.0, 2.0, 3.0], "scale": [2.0, 0.5, -1.0]}, {"offset": [1.0], "scale": [3.0]}:
        yield Sample(kind, [normal(random, 2, 3)], attributes, opset=1, domain="ai.onnx.ml")


@sampler("Range")
def constant_bounds(kind, random):
    for bounds in ints(10, -3, -4), ints(3, 3, 1), np.array([0.5, 2, 0.25], "f4"):
        for constants in (), (0, 1, 2):
            yield Sample(kind, list(map(np.asarray, bounds)), constants=constants)
