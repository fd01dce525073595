import itertools

import numpy as np

from samples import Sample, normal, sampler

GEOMETRIES = [
    ((2, 3, 7, 6), {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 2, 1]}),
    ((2, 2, 9), {"kernel_shape": [3], "strides": [2], "pads": [1, 1]}),
    ((1, 2, 6, 7), {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 1, 1, 1], "ceil_mode": 1}),
    ((1, 2, 7, 8), {"kernel_shape": [4, 3], "strides": [2, 3], "auto_pad": "SAME_LOWER"}),
    ((1, 2, 19, 5), {"kernel_shape": [17, 2], "dilations": [1, 3], "pads": [2, 0, 0, 1]}),
    ((1, 2, 4, 5, 5), {"kernel_shape": [2, 3, 1], "strides": [2, 1, 2], "auto_pad": "SAME_UPPER"}),
]


@sampler("MaxPool")
def maxima(kind, random):
    for shape, geometry in GEOMETRIES:
        yield Sample(kind, [normal(random, *shape) - 5], geometry)
    for (shape, geometry), order in zip(GEOMETRIES, itertools.cycle([0, 1])):
        ties = random.integers(-3, 0, shape).astype("f4")
        yield Sample(kind, [ties], geometry | {"storage_order": order}, outputs=2)
    yield Sample(kind, [random.integers(-128, 0, (1, 2, 9)).astype("i1")], GEOMETRIES[1][1], opset=12)
    lowest = np.full((1, 1, 3), -np.inf, "f4")
    first_real_pixels = [lowest, np.array([[[0, 0, 1]]])]
    yield Sample(kind, [lowest], {"kernel_shape": [3], "pads": [1, 1]}, outputs=2, expected=first_real_pixels)


@sampler("AveragePool")
def averages(kind, random):
    for (shape, geometry), counts_pads in itertools.product(GEOMETRIES, [0, 1]):
        yield Sample(kind, [normal(random, *shape)], geometry | {"count_include_pad": counts_pads})


@sampler("LpPool")
def norms(kind, random):
    for (shape, geometry), p in zip(GEOMETRIES, itertools.cycle([2, 1, 3])):
        yield Sample(kind, [normal(random, *shape)], geometry | {"p": p})


@sampler("GlobalLpPool")
def global_norms(kind, random):
    for p in 1, 2, 3:
        x = normal(random, 2, 3, 4, 5) * np.array([1, 0, 1], "f4").reshape(3, 1, 1)
        yield Sample(kind, [x], {"p": p}, formula=lambda x, p=p: (abs(x) ** p).sum((2, 3), keepdims=True) ** (1 / p))


@sampler("LRN")
def responses(kind, random):
    for shape, size in ((2, 6, 3, 2), 4), ((2, 12, 3), 9):
        yield Sample(kind, [3 * normal(random, *shape)], {"size": size, "alpha": 0.5, "beta": 0.6, "bias": 2.0})


@sampler("MaxUnpool")
def unpooled(kind, random):
    indices = random.permutation(2 * 3 * 5)[:18].reshape(2, 3, 3)
    yield Sample(kind, [normal(random, 2, 3, 3), indices], {"kernel_shape": [3], "strides": [2], "pads": [1, 1]})
