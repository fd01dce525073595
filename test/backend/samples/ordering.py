"""Ties, infinities and pivots of zero."""

import numpy as np

from samples import Sample, floats, ints, normal, sampler


@sampler("TopK")
def ties_among_infinities(kind, random):
    x = np.array([[-np.inf, 2, -np.inf, 2, np.inf], [0, 0, 0, -np.inf, -1]], "f4")
    for largest in 0, 1:
        yield Sample(kind, [x, ints(5)], {"largest": largest}, outputs=2)
        yield Sample(kind, [ints([-(2**63), 3], [2**63 - 1, 3]), ints(2)], {"largest": largest, "axis": 0}, outputs=2)


@sampler("TopK")
def nan_is_the_largest(kind, random):
    x = floats([3, 0], [np.nan, 2], [1, np.nan])
    expected = [floats([1, 0], [3, 2]), ints([2, 0], [0, 1])]
    yield Sample(kind, [x, ints(2)], {"largest": 0, "axis": 0}, outputs=2, expected=expected)


@sampler("Unique")
def many_repeats(kind, random):
    for attributes in {"sorted": 0}, {"axis": 0, "sorted": 0}, {"axis": 0}, {}:
        yield Sample(kind, [random.integers(-1, 2, (30, 2))], attributes, outputs=4)


@sampler("NonMaxSuppression")
def crowded_boxes(kind, random):
    boxes, scores = random.uniform(0, 1, (2, 9, 4)).astype("f4"), normal(random, 2, 3, 9)
    thresholds = [np.array([0.1], "f4"), np.array([-0.5], "f4")]
    for center in 0, 1:
        yield Sample(kind, [boxes, scores, ints(4), *thresholds], {"center_point_box": center})
    yield Sample(kind, [boxes, scores])
    for most in 0, 2**63 - 1:
        yield Sample(kind, [boxes, scores, ints(most), thresholds[0]])


@sampler("Det")
def needing_pivots(kind, random):
    yield Sample(kind, [normal(random, 2, 5, 5)])
    yield Sample(kind, [np.array([np.eye(3)[[1, 2, 0]], np.eye(3)[[1, 0, 2]], [[0, 1, 2]] * 3], "f4")])
    yield Sample(kind, [normal(random, 1, 1, dtype="f8")])


@sampler("TopK")
def many_ties_in_uneven_blocks(kind, random):
    for length, k in (37, 5), (21, 1), (9, 9), (50, 16):
        x = random.integers(-3, 4, (length, 2)).astype("f4")
        yield Sample(kind, [x, ints(k)], {"axis": 0, "largest": k % 2}, outputs=2, constants=(1,))


@sampler("Inverse")
def with_a_zero_in_the_corner(kind, random):
    x = normal(random, 2, 4, 4)
    x[:, 0, 0] = 0
    yield Sample(kind, [x], domain="com.microsoft", formula=np.linalg.inv, atol=1e-4)
