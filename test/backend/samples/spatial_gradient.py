"""onnxruntime's gradient operators. What they should give is read off the forward operator, one element at a time."""

import numpy as np

from samples import Sample, ints, normal, sampler
from samples.convolution import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from samples.pooling import GEOMETRIES
from support import onnxruntime_session


def runner(forward):
    session = onnxruntime_session(forward.model())
    return lambda **changed: session.run(None, forward.feeds() | changed)


def transposed(run, name, like, dy):
    """The gradient by an input in which the result is linear."""
    units = np.eye(like.size, dtype=like.dtype).reshape(-1, *like.shape)
    return np.array([np.sum(run(**{name: unit})[0] * dy, dtype="f8") for unit in units], "f4").reshape(like.shape)


@sampler("ConvGrad", "ConvTransposeGrad")
def convolution_gradients(kind, random):
    for image, kernel, attributes in CONVOLUTIONS if kind == "ConvGrad" else TRANSPOSED_CONVOLUTIONS:
        x, w = normal(random, *image), normal(random, *kernel)
        run = runner(Sample(kind.removesuffix("Grad"), [x, w], attributes))
        dy = normal(random, *run()[0].shape)
        expected = [transposed(run, "x0", x, dy), transposed(run, "x1", w, dy), dy.sum((0, *range(2, dy.ndim)))]
        yield Sample(kind, [dy, x, w], attributes, domain="com.microsoft", outputs=3, expected=expected, atol=1e-5)


@sampler("AveragePoolGrad")
def average_gradients(kind, random):
    tiled = (2, 2, 5, 7), {"kernel_shape": [2, 3], "strides": [2, 3], "pads": [0, 1, 0, 0]}
    for index, (shape, geometry) in enumerate([*GEOMETRIES, tiled]):
        x, attributes = normal(random, *shape), geometry | {"count_include_pad": index % 2}
        run = runner(Sample("AveragePool", [x], attributes))
        dy = normal(random, *run()[0].shape)
        yield Sample(kind, [dy], attributes, expected=[transposed(run, "x0", x, dy)], declared=(None, *shape[1:]))


@sampler("MaxPoolGrad")
def maximum_gradients(kind, random):
    for index, (shape, geometry) in enumerate(GEOMETRIES):
        x, attributes = normal(random, *shape), geometry | {"storage_order": index % 2}
        y, indices = runner(Sample("MaxPool", [x], attributes, outputs=2))()
        dy = normal(random, *y.shape)
        expected = np.array([dy[y == value].sum() for value in x.flat]).reshape(shape)
        yield Sample(kind, [dy, indices], attributes, expected=[expected], declared=(None, *shape[1:]))


@sampler("ResizeGrad")
def resize_gradients(kind, random):
    x, crop = normal(random, 2, 2, 4, 5), np.array([0, 0, 0.2, -0.1, 1, 1, 1.3, 0.8], "f4")
    for forward, attributes in (
        ([x, None, np.array([1, 1, 2, 1.5], "f4")], {"mode": "linear"}),
        ([x, None, None, ints(2, 2, 7, 3)], {"mode": "cubic", "exclude_outside": 1}),
        ([x, crop, None, ints(2, 2, 5, 6)], {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}),
        ([x[0], None, np.array([1, 1, 3], "f4")], {}),
        ([x[0], None, None, ints(2, 4, 7)], {"mode": "linear"}),
    ):
        run = runner(Sample("Resize", forward, attributes))
        dy = normal(random, *run()[0].shape)
        expected = [transposed(run, "x0", forward[0], dy)]
        yield Sample(kind, [dy, *forward[:3]], attributes, domain="com.microsoft", expected=expected, atol=1e-5)
