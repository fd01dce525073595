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


@sampler("Range")
def constant_bounds(kind, random):
    for bounds in ints(10, -3, -4), ints(3, 3, 1), np.array([0.5, 2, 0.25], "f4"):
        for constants in (), (0, 1, 2):
            yield Sample(kind, list(map(np.asarray, bounds)), constants=constants)


@sampler("Adam", "Adagrad", "Momentum")
def after_some_steps(kind, random):
    """The node tests take only the first step."""
    attributes = {"norm_coefficient": 0.1} | {
        "Adam": {"norm_coefficient_post": 0.01},
        "Adagrad": {"decay_factor": 0.5},
        "Momentum": {"alpha": 0.9, "beta": 0.5, "mode": "nesterov"},
    }[kind]
    tensors = [np.abs(normal(random, 3)) for _ in range(4 if kind == "Adam" else 3)]
    inputs = [np.array(0.1, "f4"), np.array(3), *tensors]
    yield Sample(kind, inputs, attributes, opset=1, domain="ai.onnx.preview.training", outputs=len(tensors) - 1)
