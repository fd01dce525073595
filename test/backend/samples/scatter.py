"""Scatters, with repeated and negative indices, and with updates that span only part of the data."""

import numpy as np

from samples import Sample, ints, normal, sampler

REDUCTIONS = ("add", "mul", "max", "min")


@sampler("ScatterElements")
def repeated_indices(kind, random):
    for reduction in REDUCTIONS:
        for axis, shape in (0, (5, 3, 2)), (-2, (2, 6, 2)), (2, (4, 3, 3)):
            x, updates = normal(random, 4, 3, 2), normal(random, *shape)
            indices = random.integers(-x.shape[axis], x.shape[axis], shape)
            yield Sample(kind, [x, indices, updates], {"axis": axis, "reduction": reduction})
        for dtype in "i1", "i8", "?":
            x, updates = (random.integers(-2, 3, size).astype(dtype) for size in (4, 7))
            yield Sample(kind, [x, random.integers(0, 3, 7, "i4"), updates], {"reduction": reduction})


@sampler("ScatterElements")
def non_finite_updates_stay_in_their_place(kind, random):
    updates = np.array([np.inf, np.nan, 1, 2], "f4")
    yield Sample(kind, [normal(random, 4), ints(0, 1, 2, 2), updates], {"reduction": "add"})


@sampler("ScatterElements")
def part_of_the_data(kind, random):
    inputs = [normal(random, 3, 4), ints([-1, 0], [1, 2]), normal(random, 2, 2)]
    yield Sample(kind, inputs, {"axis": 1})
    yield Sample(kind, inputs, {"axis": 1}, to_opset=10)
    yield Sample(kind, [normal(random, 3, 4), np.zeros((0, 4), "i8"), normal(random, 0, 4)])


@sampler("ScatterElements")
def whole_rows(kind, random):
    for reduction in "add", "max":
        for axis, data, index, shape in (
            (0, (4, 3), (6, 1), (6, 3)),
            (1, (2, 4, 3), (2, 5, 1), (2, 5, 3)),
            (2, (2, 3, 4, 2), (5, 1), (2, 2, 5, 2)),
            (1, (3, 4, 2), (1, 5, 2), (3, 5, 2)),
        ):
            inputs = [normal(random, *data), random.integers(-4, 4, index), normal(random, *shape)]
            yield Sample(kind, inputs, {"axis": axis, "reduction": reduction}, expands={1: shape})


@sampler("ScatterND")
def repeated_coordinates(kind, random):
    for reduction in REDUCTIONS:
        for depth in 1, 2, 3:
            x, indices = normal(random, 2, 2, 2), random.integers(-2, 2, (2, 3, depth))
            yield Sample(kind, [x, indices, normal(random, 2, 3, *x.shape[depth:])], {"reduction": reduction})


@sampler("TensorScatter")
def one_sequence(kind, random):
    cache, update = normal(random, 1, 5, 2), normal(random, 1, 3, 2)
    yield Sample(kind, [cache, update], opset=24)
    yield Sample(kind, [cache, update, ints(2)], {"axis": 1}, opset=24)
    yield Sample(kind, [cache, update, ints(4)], {"mode": "circular"}, opset=24)
