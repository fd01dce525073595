import numpy as np
from onnx import TensorProto

from samples import Sample, codes, normal, sampler, scales


@sampler("QuantizeLinear")
def ties_and_saturation(kind, random):
    x = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 1e12, -1e12, np.inf, -np.inf], "f4")
    expected = np.array([1, 3, 3, 1, -1, 127, -128, 127, -128], "i1")
    yield Sample(kind, [x, np.array(1, "f4"), np.array(1, "i1")], opset=10, expected=[expected])
    yield Sample(kind, [normal(random, 2, 3, 4), scales(random, 4), codes(random, 4)], {"axis": -1}, opset=13)
    yield Sample(kind, [normal(random, 4), scales(random, 1)], opset=13)
    yield Sample(kind, [normal(random, 5, 2), scales(random, 3, 2), codes(random, 3, 2)], {"axis": 0, "block_size": 2})


@sampler("DequantizeLinear")
def granularities(kind, random):
    yield Sample(kind, [codes(random, 2, 3, 4), scales(random, 2), codes(random, 2)], {"axis": 0}, opset=13)
    yield Sample(kind, [codes(random, 3, dtype="i4"), scales(random, 1)], opset=10)
    yield Sample(kind, [codes(random, 2, 5), scales(random, 2, 3), codes(random, 2, 3)], {"axis": -1, "block_size": 2})


@sampler("Cast")
def from_int8(kind, random):
    for to in TensorProto.FLOAT16, TensorProto.INT32:
        yield Sample(kind, [codes(random, 2, 3, dtype="i1")], {"to": to})


@sampler("DynamicQuantizeLinear")
def only_zeros(kind, random):
    yield Sample(kind, [normal(random, 3, 7)], outputs=3)
    yield Sample(kind, [np.zeros((2, 2), "f4")], outputs=3)


def large(random, *shape):
    """Whose sums of products pass what float32 holds."""
    return 255 - codes(random, *shape) // 32


@sampler("MatMulInteger")
def long_sums(kind, random):
    def formula(a, b, a_zero=0, b_zero=0):
        return (a.astype("i4") - np.reshape(a_zero, (-1, 1)).astype("i4")) @ (b.astype("i4") - b_zero)

    a, b = codes(random, 3, 4), codes(random, 4, 3, dtype="i1")
    yield Sample(kind, [a, b, codes(random, 3), codes(random, 3, dtype="i1")], formula=formula)
    for terms in 258, 400, 4112, 6000:
        yield Sample(kind, [large(random, 2, terms), large(random, terms, 3)], formula=formula)


@sampler("ConvInteger")
def long_windows(kind, random):
    inputs = [codes(random, 2, 4, 5), codes(random, 6, 2, 2), codes(random), codes(random)]
    yield Sample(kind, inputs, {"group": 2, "pads": [1, 2], "dilations": [2]})
    for channels in 60, 700:
        yield Sample(kind, [large(random, 1, channels, 4, 4), large(random, 2, channels, 3, 3)])


@sampler("QLinearMatMul")
def scale_per_column(kind, random):
    a, b = [codes(random, 2, 3, 4), scales(random), codes(random)], [codes(random, 4, 5), scales(random, 5)]
    yield Sample(kind, [*a, *b, codes(random, 5), scales(random, around=0.5), codes(random)], opset=10)


@sampler("QLinearConv")
def scale_per_filter(kind, random):
    x = [codes(random, 2, 4, 5, 5), scales(random), codes(random)]
    weights = [codes(random, 6, 2, 3, 3, dtype="i1"), scales(random, 6), np.zeros(6, "i1")]
    rest = [scales(random, around=1), codes(random), random.integers(-9000, 9000, 6, "i4")]
    yield Sample(kind, [*x, *weights, *rest], {"group": 2, "auto_pad": "SAME_UPPER", "strides": [2, 1]})
