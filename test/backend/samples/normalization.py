import numpy as np

from samples import Sample, normal, sampler


@sampler("LayerNormalization")
def far_from_zero(kind, random):
    x, expected = np.arange(50000, 50004, dtype="f4"), np.array([-1.341635, -0.447212, 0.447212, 1.341635], "f4")
    yield Sample(kind, [x, np.ones(4, "f4")], expected=[expected])
    for axis in 1, -1, 2:
        x = normal(random, 2, 3, 4) + 3
        affine = [normal(random, *x.shape[axis:]) for _ in range(2)]
        yield Sample(kind, [x, *affine], {"axis": axis}, outputs=3, atol=1e-5)


@sampler("GroupNormalization")
def per_group_and_per_channel(kind, random):
    def formula(x, scale, bias):
        groups = x.reshape(len(x), 3, 2 * 5)
        result = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
        scale, bias = (np.repeat(each, 6 // len(each))[:, None] for each in (scale, bias))
        return result.reshape(x.shape) * scale + bias

    for opset, count in (18, 3), (21, 6):
        inputs = [normal(random, 2, 6, 5), normal(random, count), normal(random, count)]
        yield Sample(kind, inputs, {"num_groups": 3}, opset=opset, formula=formula, atol=1e-5)


@sampler("BatchNormalization")
def older_and_training(kind, random):
    def inputs(shape, per):
        return [normal(random, *shape), *(normal(random, *per) for _ in range(3)), normal(random, *per) ** 2]

    def by_position(x, scale, bias, mean, variance):
        return (x - mean) / np.sqrt(variance + 1e-5) * scale + bias

    yield Sample(kind, inputs((2, 3, 4), (3, 4)), {"spatial": 0}, opset=7, formula=by_position, atol=1e-5)
    yield Sample(kind, inputs((5, 3), (3,)), {"training_mode": 1, "momentum": 0.7}, outputs=3, atol=1e-5)
    yield Sample(kind, inputs((2, 3, 4), (3,)), opset=12, outputs=5, atol=1e-5)


@sampler("LpNormalization")
def zeros_and_extremes(kind, random):
    x = np.array([[0, 0], [3e30, -4e30], [3e-30, 4e-30]], "f4")
    yield Sample(kind, [x], expected=[np.array([[0, 0], [0.6, -0.8], [0.6, 0.8]], "f4")])
    yield Sample(kind, [x.T], {"axis": 0, "p": 1}, expected=[np.array([[0, 3, 3], [0, -4, 4]], "f4") / 7])
