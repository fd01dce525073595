import numpy as np

from samples import Sample, floats, ints, normal, sampler

TRANSFORMATION = "coordinate_transformation_mode"


@sampler("Resize")
def resizes(kind, random):
    x, nothing = normal(random, 2, 3, 5, 6), floats()
    as_pytorch = {TRANSFORMATION: "asymmetric", "nearest_mode": "floor"}
    yield Sample(kind, [x, None, floats(1, 1, 2, 1.5)], {"mode": "linear"})
    yield Sample(kind, [x, None, floats(1, 1, 2, 3)], as_pytorch)
    yield Sample(kind, [x, None, None, ints(2, 3, 10, 12)], as_pytorch)
    yield Sample(kind, [x, None, None, ints(2, 3, 9, 1)], {"mode": "cubic", TRANSFORMATION: "align_corners"})
    yield Sample(kind, [x, None, None, ints(2, 11)], {"mode": "linear", "antialias": 1, "axes": [-1, 2]})
    yield Sample(kind, [x[0], None, floats(1, 1, 2)], {"mode": "linear"})
    yield Sample(kind, [x, nothing, nothing, ints(2, 3, 7, 4)], {TRANSFORMATION: "tf_half_pixel_for_nn"}, opset=11)
    yield Sample(kind, [(x * 30).astype("i1"), None, floats(1, 1, 2, 2)], {"mode": "linear"})
    for mode in "nearest", "linear":
        for scales in floats(1, 1, 2, 1.5), floats(1, 1, 0.6, 0.75), floats(1, 1, 0.6, 2.5):
            yield Sample(kind, [x, scales], {"mode": mode}, opset=10)
    # A NaN stays in its own image, although the rule cannot see that the batch keeps its size.
    pair = floats(1, 3, np.nan, np.nan).reshape(2, 1, 1, 2)
    expected = floats(1, 1.5, 2.5, 3, *[np.nan] * 4).reshape(2, 1, 1, 4)
    yield Sample(kind, [pair, None, None, ints(2, 1, 1, 4)], {"mode": "linear"}, expected=[expected])


@sampler("Upsample")
def upsamples(kind, random):
    x = normal(random, 2, 3, 4, 5)
    for mode in "nearest", "linear":
        yield Sample(kind, [x, floats(1, 1, 2, 1.5)], {"mode": mode}, opset=9)
        yield Sample(kind, [x], {"mode": mode, "scales": [1.0, 1.0, 3.0, 2.0]}, opset=7)
