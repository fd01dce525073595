import numpy as np

from samples import Sample, ints, normal, sampler

# The shapes of the input and the weights, and the attributes.
CONVOLUTIONS = [
    ((2, 4, 7, 6), (6, 2, 3, 2), {"group": 2, "strides": [2, 1], "pads": [1, 0, 3, 1], "dilations": [1, 2]}),
    ((2, 2, 20), (2, 2, 17), {"strides": [2], "pads": [2, 1]}),
    ((1, 2, 5, 4, 5), (4, 1, 2, 3, 2), {"group": 2, "strides": [2, 1, 2], "pads": [1, 1, 0, 0, 1, 1]}),
    ((2, 3, 6, 7), (2, 3, 3, 4), {"strides": [2, 3], "auto_pad": "SAME_LOWER"}),
    ((1, 3, 5, 5), (3, 1, 3, 3), {"group": 3, "auto_pad": "SAME_UPPER"}),
    ((2, 3, 6, 5), (4, 3, 1, 1), {"strides": [2, 2]}),
]
TRANSPOSED_CONVOLUTIONS = [
    ((2, 4, 3, 4), (4, 3, 4, 2), {"group": 2, "strides": [2, 2], "pads": [1, 0, 2, 1]}),
    ((2, 3, 5), (3, 2, 3), {"strides": [3], "pads": [4, 0], "output_padding": [2]}),
    ((1, 2, 4, 3), (2, 2, 3, 2), {"strides": [2, 1], "dilations": [2, 3], "output_padding": [1, 0]}),
    ((1, 2, 2, 3, 2), (2, 1, 2, 2, 4), {"strides": [2, 1, 2], "auto_pad": "SAME_LOWER"}),
    ((1, 2, 3, 4), (2, 3, 3, 3), {"strides": [2, 2], "output_shape": [6, 6]}),
]


@sampler("Conv", "ConvTranspose")
def convolutions(kind, random):
    for index, (image, kernel, attributes) in enumerate(CONVOLUTIONS if kind == "Conv" else TRANSPOSED_CONVOLUTIONS):
        maps = kernel[0] if kind == "Conv" else kernel[1] * attributes.get("group", 1)
        bias = [normal(random, maps)] * (index < 3)
        inputs = [normal(random, *image), normal(random, *kernel), *bias]
        yield Sample(kind, inputs, attributes, constants=(1,) * (index % 2), atol=1e-5)


@sampler("DeformConv")
def deformed_convolutions(kind, random):
    x, w, b = normal(random, 2, 4, 5, 4), normal(random, 6, 2, 3, 2), normal(random, 6)
    attributes = {"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [1, 0, 1, 1], "dilations": [1, 2]}
    offset, mask = 2 * normal(random, 2, 24, 3, 3), normal(random, 2, 12, 3, 3)
    yield Sample(kind, [x, w, offset, b, mask], attributes, constants=(1, 3), atol=1e-5)


@sampler("Col2Im")
def blocks(kind, random):
    steps = {"strides": [2, 3], "pads": [1, 0, 0, 2], "dilations": [1, 2]}
    yield Sample(kind, [normal(random, 2, 12, 9), ints(7, 8), ints(3, 2)], steps)
    yield Sample(kind, [normal(random, 1, 4, 3), ints(9), ints(2)], {"strides": [3]})


@sampler("DepthToSpace", "SpaceToDepth")
def rearrangements(kind, random):
    x = np.arange(2 * 8 * 4 * 6, dtype="f4").reshape(2, 8, 4, 6)
    yield Sample(kind, [x], {"blocksize": 2}, opset=10)
    yield Sample(kind, [x], {"blocksize": 2, "mode": "CRD"}, opset=28)
