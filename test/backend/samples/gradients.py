"""Uses that ONNX's node tests lack, or have only with inputs too large for differences."""

import numpy as np

from samples import Sample, ints, normal, sampler


@sampler("Erf", "Mish", "Trilu")
def small(kind, random):
    yield Sample(kind, [normal(random, 3, 4)])


@sampler("Cast")
def between_floats(kind, random):
    yield Sample(kind, [normal(random, 3, 4)], {"to": 11})


@sampler("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "PRelu", "MatMul")
def broadcast(kind, random):
    shapes = [((2, 1, 3, 3), (3, 3, 3)), ((1, 3), (3, 3)), ((3, 3), (3, 1)), ((3,), (2, 3, 3))]
    for first, second in [((2, 3, 3), (3, 1))] if kind == "PRelu" else shapes:
        yield Sample(kind, [np.abs(normal(random, *first)) + 0.5, normal(random, *second)])


@sampler("ScatterElements")
def overwritten_update(kind, random):
    yield Sample(kind, [normal(random, 2, 3), ints(1, 1, 2, 0).reshape(2, 2), normal(random, 2, 2)], {"axis": 1})


@sampler("Gather")
def repeated_indices(kind, random):
    for axis, opset in (0, 22), (1, 22), (0, 13), (-1, 11):
        inputs = [normal(random, 3, 4, 3), ints(2, 0, 2, -1).reshape(2, 2)]
        yield Sample(kind, inputs, {"axis": axis}, opset=opset)
