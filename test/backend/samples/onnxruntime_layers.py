"""onnxruntime gives the expected results, except of the operators that it has only on a GPU."""

import math

import numpy as np

from samples import Sample, microsoft, normal, sampler


@sampler("Gelu", "FastGelu", "QuickGelu", "BiasGelu")
def gates(kind, random):
    x = normal(random, 2, 3, 4) * 3
    if kind != "BiasGelu":
        yield microsoft(kind, [x])
    if kind in ("FastGelu", "BiasGelu"):
        yield microsoft(kind, [x, normal(random, 4)])
    if kind == "QuickGelu":
        yield microsoft(kind, [x], {"alpha": 1.0})


@sampler("BiasSplitGelu")
def split_gate(kind, random):
    def formula(x, bias):
        left, right = np.split(x + bias, 2, axis=-1)
        return left * right * (1 + np.vectorize(math.erf, "d")(right / math.sqrt(2))) / 2

    yield microsoft(kind, [normal(random, 2, 3, 8), normal(random, 8)], formula=formula)


@sampler("BiasAdd")
def three_terms(kind, random):
    inputs = [normal(random, 2, 3, 4), normal(random, 4), normal(random, 2, 3, 4)]
    yield microsoft(kind, inputs, formula=lambda *terms: sum(terms))


@sampler("GroupNorm", "SkipGroupNorm")
def channels_last_with_silu(kind, random):
    def formula(x, gamma, beta):
        groups = x.reshape(len(x), 12, 2, 3)
        standardized = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
        y = standardized.reshape(x.shape) * gamma + beta
        return y / (1 + np.exp(-y))

    inputs = [normal(random, 2, 3, 4, 6), normal(random, 6), normal(random, 6)]
    attributes = {"groups": 2, "activation": 1}
    if kind == "GroupNorm":
        yield microsoft(kind, inputs, attributes, formula=formula)
        return

    def with_skip(x, gamma, beta, skip, bias):
        total = x + skip[:, None, None] + bias
        return formula(total, gamma, beta), total

    yield microsoft(kind, [*inputs, normal(random, 2, 6), normal(random, 6)], attributes, outputs=2, formula=with_skip)


@sampler("FusedMatMul")
def transpositions(kind, random):
    for flags in np.ndindex(2, 2, 2, 2):
        attributes = dict(zip(("transA", "transB", "transBatchA", "transBatchB"), flags, strict=True))
        yield microsoft(kind, [normal(random, 3, 3, 3, 3), normal(random, 3, 3, 3, 3)], attributes | {"alpha": 0.5})
    inputs = [normal(random, 2, 4, 3), normal(random, 4)]  # with a vector, onnxruntime misreads the other operand
    yield microsoft(kind, inputs, {"transA": 1, "transB": 1}, formula=lambda a, b: b @ a)


@sampler("FusedGemm")
def gemm_activations(kind, random):
    inputs = [normal(random, 3, 4), normal(random, 5, 4), normal(random, 5)]
    for activation, values in {
        "Relu": {},
        "Tanh": {},
        "LeakyRelu": {"activation_alpha": 0.3},
        "HardSigmoid": {"activation_alpha": 0.3, "activation_beta": 0.4},
        "Selu": {"activation_alpha": 1.5, "activation_gamma": 1.2},
    }.items():
        yield microsoft(kind, inputs, {"transB": 1, "alpha": 0.5, "beta": 2.0, "activation": activation} | values)


@sampler("FusedConv")
def convolution_activations(kind, random):
    inputs = [normal(random, 2, 4, 5, 5), normal(random, 6, 2, 3, 3), normal(random, 6), normal(random, 2, 6, 3, 3)]
    yield microsoft(kind, inputs, {"group": 2, "activation": "Relu"})
    for activation, values in ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4]), ("LeakyRelu", [0.3]):
        window = {"group": 2, "pads": [1, 0, 1, 2], "strides": [2, 1]}
        yield microsoft(kind, inputs[:2], window | {"activation": activation, "activation_params": values})


@sampler("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skips(kind, random):
    x, vectors = normal(random, 2, 3, 8), [normal(random, 8) for _ in range(2 if "Simplified" in kind else 3)]
    yield microsoft(kind, [x, normal(random, 2, 3, 8), *vectors], outputs=(True, False, False, True))
    yield microsoft(kind, [x, normal(random, 3, 8), vectors[0]], {"epsilon": 0.1})
    yield microsoft(kind, [x, normal(random, 1, 3, 8), *vectors], outputs=4)
    yield microsoft(kind, [each.astype("f2") for each in (x, x[::-1], *vectors)], atol=4e-3)


@sampler("SimplifiedLayerNormalization")
def in_the_default_domain(kind, random):
    yield Sample(kind, [normal(random, 2, 3, 8), normal(random, 8)], opset=14)
    yield Sample(kind, [normal(random, 2, 3, 8), normal(random, 3, 8)], {"axis": 1, "epsilon": 0.1})
    yield Sample(kind, [normal(random, 2, 3, 8), normal(random, 8)], outputs=2)


@sampler("EmbedLayerNormalization")
def embeddings(kind, random):
    ids, segments, positions = (random.integers(0, top, (2, 3), "i4") for top in (7, 2, 5))
    words, places, kinds, gamma, beta = (normal(random, *shape, 8) for shape in ([7], [5], [2], [], []))
    mask = np.array([[1, 1, 1], [1, 0, 0]], "i4")
    yield microsoft(kind, [ids, segments, words, places, kinds, gamma, beta, mask], outputs=3)
    yield microsoft(kind, [ids, None, words, places, kinds, gamma, beta, mask], outputs=3)
    yield microsoft(kind, [ids, None, words, places, None, gamma, beta, None, positions[:1]], outputs=2)


@sampler("GatedRMSNorm")
def gated(kind, random):
    for activation in "silu", "sigmoid":
        yield microsoft(
            kind, [normal(random, 2, 3, 8), normal(random, 4), normal(random, 2, 3, 8)], {"activation": activation}
        )
