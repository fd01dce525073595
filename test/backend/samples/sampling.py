import itertools

import numpy as np

from samples import Sample, ints, normal, sampler

PADDINGS = ("zeros", "border", "reflection")


@sampler("GridSample")
def grids(kind, random):
    for index, (mode, padding) in enumerate(itertools.product(("linear", "nearest", "cubic"), PADDINGS)):
        attributes = {"mode": mode, "padding_mode": padding, "align_corners": index % 2}
        yield Sample(kind, [normal(random, 2, 2, 4, 5), 2 * normal(random, 2, 3, 4, 2)], attributes, atol=1e-5)
    for index, padding in enumerate(PADDINGS):
        inputs = [normal(random, 2, 2, 3, 1, 4), 2 * normal(random, 2, 2, 3, 2, 3)]
        yield Sample(kind, inputs, {"padding_mode": padding, "align_corners": 1 - index % 2}, atol=1e-5)
    yield Sample(kind, [normal(random, 1, 2, 3, 4), normal(random, 1, 2, 2, 2)], {"mode": "bicubic"}, opset=16)
    # Outside is 0 even next to an infinite pixel, and no position makes an index that is out of range.
    x = np.array([[[[np.inf, 1, 2]]]], "f4")
    grid = np.array([[[[-9, 0], [np.inf, 0], [1e30, 0], [np.nan, 0]]]], "f4")
    yield Sample(kind, [x, grid], expected=[np.array([[[[0, 0, 0, np.nan]]]], "f4")])


@sampler("AffineGrid")
def affine_grids(kind, random):
    yield Sample(kind, [normal(random, 2, 2, 3), ints(2, 3, 4, 1)])
    yield Sample(kind, [normal(random, 2, 3, 4), ints(2, 1, 2, 4, 3)], {"align_corners": 1})


REGIONS = np.array([[1, 2, 13, 9], [-5, 3, 3.3, 17], [4, 4, 4, 4], [15, 1, 30, 5.2]], "f4")


@sampler("RoiAlign")
def aligned_regions(kind, random):
    inputs = [normal(random, 2, 3, 7, 8), REGIONS, ints(1, 0, 1, 1)]
    shared = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    for mode, ratio in itertools.product(("avg", "max"), (0, 2)):
        yield Sample(kind, inputs, shared | {"mode": mode, "sampling_ratio": ratio}, opset=16, atol=1e-5)
    yield Sample(kind, inputs, shared, opset=10, atol=1e-5)


@sampler("MaxRoiPool")
def pooled_regions(kind, random):
    rois = np.concatenate([np.array([[1], [0], [1], [1]], "f4"), REGIONS], 1)
    yield Sample(kind, [normal(random, 2, 3, 7, 8), rois], {"pooled_shape": [2, 3], "spatial_scale": 0.5}, opset=16)
