"""onnxruntime gives the expected results."""

import numpy as np

from samples import Sample, microsoft, normal, sampler


@sampler("TransposeMatMul")
def transposed(kind, random):
    yield microsoft(kind, [normal(random, 2, 4, 3), normal(random, 5, 4)], {"transA": 1, "transB": 1, "alpha": 0.5})


@sampler("Trilu")
def early_triangle(kind, random):
    yield microsoft(kind, [normal(random, 2, 3, 4), np.array([1])], {"upper": 0})


@sampler("GridSample")
def early_grid(kind, random):
    for attributes in {}, {"mode": "nearest", "padding_mode": "border", "align_corners": 1}:
        yield microsoft(kind, [normal(random, 2, 3, 4, 5), normal(random, 2, 3, 2, 2)], attributes)


@sampler("LinearAttention")
def early_linear_attention(kind, random):
    for queries, keys, values in (4, 2, 2), (2, 2, 4), (4, 1, 2):
        q, k, v = (normal(random, 2, 3, width) / 2 for width in (4 * queries, 4 * keys, 5 * values))
        gates = [normal(random, 2, values, 4, 5), -abs(normal(random, 2, 3, values)), abs(normal(random, 2, 3, values))]
        yield microsoft(kind, [q, k, v, *gates], {"q_num_heads": queries, "kv_num_heads": values}, outputs=2)


@sampler("CausalConvWithState")
def early_causal_convolution(kind, random):
    inputs = [normal(random, 2, 3, 5), normal(random, 3, 1, 3), normal(random, 3), normal(random, 2, 3, 4)]
    yield microsoft(kind, inputs, {"activation": "silu", "dilation": 2}, outputs=2)


@sampler("ImageScaler", "Affine", "ScaledTanh", "ParametricSoftplus")
def dropped_by_the_standard(kind, random):
    attributes = {"scale": 0.5, "bias": [1.0, 2.0, 3.0]} if kind == "ImageScaler" else {"alpha": 0.7, "beta": 1.3}
    yield Sample(kind, [normal(random, 2, 3, 4, 5)], attributes, opset=9)
