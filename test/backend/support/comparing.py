"""Comparisons that also hold the shape to account, and have no default tolerance."""

import numpy as np


def assert_close(actual, expected, *, rtol, atol=0.0):
    """Of equal shape, and close in float64, where bfloat16 can be compared."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual, "f8"), np.asarray(expected, "f8"), rtol=rtol, atol=atol)


def assert_same_outputs(actual, expected, *, rtol, atol=0.0):
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == wanted.dtype
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted, strict=True)
        else:
            assert_close(got, wanted, rtol=rtol, atol=atol)
