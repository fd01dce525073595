"""onnxruntime gives the expected results."""

import ml_dtypes
import numpy as np

from samples import codes, microsoft, normal, same_as, sampler, scales


def quantized(random, *shape, dtype="u1"):
    """A tensor with its scale and its zero point."""
    return [codes(random, *shape, dtype=dtype), *parameters(random, dtype)]


def parameters(random, dtype="u1", around=0.05):
    return [scales(random, around=around), np.array(131 if dtype == "u1" else -3, dtype)]


@sampler("QuantizeLinear", "DequantizeLinear")
def with_sixteen_bits(kind, random):
    for dtype in "u1", "i2":
        x = normal(random, 2, 3) if kind == "QuantizeLinear" else codes(random, 2, 3, dtype=dtype)
        yield microsoft(kind, [x, scales(random), codes(random, dtype=dtype)])
        yield microsoft(kind, [x, scales(random, 2), codes(random, 2, dtype=dtype)], {"axis": 0})


@sampler("MatMulIntegerToFloat")
def integer_product(kind, random):
    a, b = codes(random, 2, 3, 4), codes(random, 4, 5)
    yield microsoft(kind, [a, b, scales(random), scales(random, 5), codes(random), codes(random, 5), normal(random, 5)])
    yield microsoft(kind, [a, b, scales(random, 5), scales(random, 1)])


@sampler("DynamicQuantizeMatMul")
def dynamic_product(kind, random):
    yield microsoft(kind, [normal(random, 2, 3, 4), *quantized(random, 4, 5), normal(random, 5)])
    yield microsoft(kind, [normal(random, 3, 4), codes(random, 4, 5), scales(random, 5)])


@sampler("QGemm")
def gemms(kind, random):
    operands = [*quantized(random, 3, 4), codes(random, 5, 4), scales(random, 5), codes(random, 5)]
    yield microsoft(
        kind, [*operands, random.integers(-999, 999, 5, "i4"), *parameters(random, around=1)], {"transB": 1}
    )
    yield microsoft(kind, [*quantized(random, 4, 3), *quantized(random, 4, 5)], {"transA": 1, "alpha": 0.5})
    scale, zero_point = parameters(random, around=1)
    for result in [scale], [None, zero_point]:
        yield microsoft(kind, [*operands, None, *result], {"transB": 1})


@sampler("QLinearAdd", "QLinearMul")
def pairs(kind, random):
    yield microsoft(kind, [*quantized(random, 2, 3, 4), *quantized(random, 3, 1), *parameters(random, around=0.1)])
    a, b = (quantized(random, 5, dtype="i1")[:2] for _ in range(2))
    zero, scale = np.array(0, "i1"), scales(random)
    spelled_out = microsoft(kind, [*a, zero, *b, zero, scale, zero])  # onnxruntime's inference needs the zero points
    yield same_as(spelled_out, [*a, None, *b, None, scale])


@sampler("QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool", "QLinearAveragePool")
def one_tensor(kind, random):
    window = {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1], "strides": [2, 2]}
    for attributes in {
        "QLinearLeakyRelu": [{"alpha": 0.2}],
        "QLinearGlobalAveragePool": [{}, {"channels_last": 1}],
        "QLinearAveragePool": [window | {"ceil_mode": 1}, window | {"channels_last": 1, "count_include_pad": 1}],
    }.get(kind, [{}]):
        yield microsoft(kind, [*quantized(random, 2, 3, 4, 5), *parameters(random, around=0.02)], attributes)


@sampler("QLinearSoftmax")
def softmaxes(kind, random):
    for opset in 11, 13:
        inputs = [*quantized(random, 2, 3, 4), np.array(1 / 256, "f4"), np.array(0, "u1")]
        yield microsoft(kind, inputs, {"axis": 1, "opset": opset})


@sampler("QLinearConcat")
def concatenations(kind, random):
    yield microsoft(kind, [*parameters(random), *quantized(random, 2, 3), *quantized(random, 2, 4)], {"axis": -1})


@sampler("QLinearWhere")
def choices(kind, random):
    yield microsoft(
        kind, [normal(random, 2, 3) > 0, *quantized(random, 2, 3), *quantized(random, 3), *parameters(random)]
    )


@sampler("QAttention")
def integer_projection(kind, random):
    inputs = [codes(random, 2, 3, 8), codes(random, 8, 24), normal(random, 24), scales(random, around=0.01)]
    inputs += [scales(random, 24, around=0.01), np.array([3, 2], "i4"), codes(random), codes(random, 24)]
    yield microsoft(kind, inputs, {"num_heads": 2})
    yield microsoft(kind, [*inputs[:5], None, *inputs[6:], normal(random, 2, 2, 2, 4, 4)], {"num_heads": 2}, outputs=2)


@sampler("QEmbedLayerNormalization")
def quantized_embeddings(kind, random):
    ids, segments = (random.integers(0, top, (2, 3), "i4") for top in (7, 2))
    tables, table_scales, zeros = zip(*(quantized(random, *rows, 8) for rows in ([7], [5], [2], [], [])), strict=True)
    yield microsoft(
        kind, [ids, segments, *tables, np.array([[1, 1, 1], [1, 0, 0]], "i4"), *table_scales, *zeros], outputs=2
    )


@sampler("MatMulNBits")
def few_bits(kind, random):
    def sample(bits, *rest, dtype="f4"):
        inputs = [
            normal(random, 2, 3, 40, dtype=dtype),
            codes(random, 5, 3, 2 * bits),
            scales(random, 5, 3).astype(dtype),
        ]
        attributes = {"K": 40, "N": 5, "bits": bits, "block_size": 16}
        return microsoft(kind, [*inputs, *rest], attributes, atol=1e-4 if dtype == "f4" else 4e-3)

    for bits in 4, 2, 8:
        yield sample(bits)
        yield sample(bits, codes(random, 5, -(-3 * bits // 8)), None, normal(random, 5))
    yield sample(4, normal(random, 5, 3) + 8)
    yield sample(4, None, random.integers(0, 3, 48, "i4"))
    # Given each row's block, onnxruntime ignores the zero points, so it is asked about the usual blocks without them.
    plain = sample(4, codes(random, 5, 2))
    yield same_as(plain, [*plain.inputs, np.arange(48, dtype="i4") // 16])
    yield sample(4, dtype="f2")
    omitted = sample(4, None, None, normal(random, 5))
    omitted.inputs[1] = codes(random, 0, 3, 8)
    yield microsoft(kind, omitted.inputs, omitted.attributes, constants=(1,))


@sampler("MatMulBnb4")
def looked_up_codes(kind, random):
    for quant_type, k, n in (0, 32, 6), (1, 32, 6), (1, 21, 5):
        inputs = [normal(random, 2, 3, k), codes(random, (k * n + 1) // 2), scales(random, -(-k * n // 16))]
        yield microsoft(kind, inputs, {"K": k, "N": n, "block_size": 16, "quant_type": quant_type})


@sampler("GatherBlockQuantized")
def embeddings_of_few_bits(kind, random):
    indices, constant = np.array([[0, -1, 3], [2, 50, -50]]), {"constants": (0, 2, 3)}
    for bits in 4, 2, 8:
        inputs, attributes = (
            [codes(random, 4, 6 * bits), indices, scales(random, 4, 3)],
            {"bits": bits, "block_size": 16},
        )
        yield microsoft(kind, inputs, attributes, constants=(0, 2))
        yield microsoft(kind, [*inputs, codes(random, 4, -(-3 * bits // 8))], attributes, **constant)
    data, zeros = (random.integers(-8, 8, (4, width)).astype(ml_dtypes.int4) for width in (20, 2))
    for axis in 0, 1:
        attributes = {"block_size": 16, "gather_axis": axis}
        yield microsoft(kind, [data, indices, scales(random, 4, 2), zeros], attributes, **constant)
    data = normal(random, 4, 20, dtype=ml_dtypes.float8_e4m3fn)
    yield microsoft(kind, [data, indices, scales(random, 1, 1)], {"block_size": 0}, constants=(0, 2))
