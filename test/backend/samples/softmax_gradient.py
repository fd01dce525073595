import functools

import numpy as np

from samples import Sample, normal, sampler


def gradient_formula(dy, y, *, kind, axis):
    axes = (axis,) if kind.endswith("_13") else tuple(range(axis % y.ndim, y.ndim))
    if kind.startswith("Log"):
        return dy - np.exp(y) * dy.sum(axes, keepdims=True)
    return y * dy - y * (y * dy).sum(axes, keepdims=True)


@sampler("SoftmaxGrad", "SoftmaxGrad_13", "LogSoftmaxGrad", "LogSoftmaxGrad_13")
def along_each_axis(kind, random):
    default = -1 if kind.endswith("_13") else 1
    for axis, dtype in (None, "f4"), (0, "f4"), (-2, "f8"), (2, "f4"), (-1, "f4"):
        y = random.dirichlet(np.ones(4), (2, 3))
        inputs = [normal(random, 2, 3, 4, dtype=dtype), (np.log(y) if kind.startswith("Log") else y).astype(dtype)]
        formula = functools.partial(gradient_formula, kind=kind, axis=default if axis is None else axis)
        yield Sample(kind, inputs, {} if axis is None else {"axis": axis}, domain="com.microsoft", formula=formula)
