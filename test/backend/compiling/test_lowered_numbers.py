"""Compiled functions and casts over the whole range of their types, against NumPy and ml_dtypes."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnx_prism
from support import assert_close, compiled, declare, model_of, parse

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan]
FLOATS8 = [TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2, TensorProto.FLOAT8E5M2FNUZ]
INTEGERS = [TensorProto.INT4, TensorProto.UINT4, TensorProto.INT2, TensorProto.UINT2]


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def test_functions_in_float64():
    body = "a = Erf(x)  b = Tanh(x)  c = Sigmoid(x)  d = Atan(x)  e = Sin(angle)  f = Cos(angle)"
    module = compiled(parse(f"g (double[N] x, double[M] angle) => (a, b, c, d, e, f) {{ {body} }}"))
    x = np.concatenate([np.linspace(-7, 7, 2001), [1e-300, -1e-9, 40, -600, 1e300], SPECIAL])
    angle = np.concatenate([np.geomspace(1e-300, 2.0**64, 30000), np.arange(-4000, 4000) * (np.pi / 4), SPECIAL])
    results = module.run({"x": x, "angle": angle})
    assert_close(results[:4], [[*map(math.erf, x)], np.tanh(x), 1 / (1 + np.exp(-x)), np.arctan(x)], rtol=1e-14)
    assert_close(results[4:], [np.sin(angle), np.cos(angle)], rtol=1e-14)
    with pytest.raises(onnx_prism.Error, match="angle is beyond"):
        module.run({"x": x, "angle": np.array([1e20])})


def test_trigonometry_of_any_float32():
    x = np.concatenate([np.geomspace(1e-30, 3e38, 3000), -np.arange(5000.0), SPECIAL]).astype("f4")
    body = "a = Sin(x)  b = Cos(x)  c = Atan(x)  d = Tanh(x)"
    results = compiled(parse("g (float[N] x) => (a, b, c, d) { " + body + " }")).run({"x": x})
    assert_close(results[:2], [np.sin(x.astype("f8")), np.cos(x.astype("f8"))], rtol=0, atol=4e-7)
    assert_close(results[2:], [np.arctan(x.astype("f8")), np.tanh(x.astype("f8"))], rtol=4e-7)


@pytest.mark.parametrize(("name", "dtype", "low"), [("float", "f4", -95), ("double", "f8", -720)])
def test_subnormal_numbers(name, dtype, low):
    body = """a = Mul(x, two)  b = Log(x)  c = Sqrt(x)  d = Greater(x, zero)  e = Mod<fmod=1>(x, t)  f = Sin(minus)
        g = Exp(z)  h = Sigmoid(z)  p = Softmax(z)  i = Log(p)  j = MatMul(x, eye)  k = ReduceSum<keepdims=0>(x)"""
    tiny = np.finfo(dtype).smallest_subnormal
    x, z, t = np.array([1, 1000, 2**22], dtype) * tiny, np.array([0, low, low - 5, -1e9], dtype), tiny * 7
    feeds = {"x": x, "minus": -x, "z": z, "t": np.full(3, t), "eye": np.eye(3, dtype=dtype)}
    inputs = ", ".join(f"{name}[{','.join('?' * array.ndim)}] {key}" for key, array in feeds.items())
    model = parse(f"g ({inputs}) => (a,b,c,d,e,f,g,h,p,i,j,k) <{name} two = {{2}}, {name} zero = {{0}}> {{ {body} }}")
    small = np.exp(z.astype("f8")).astype(dtype)
    expected = [x * 2, np.log(x), np.sqrt(x), x > 0, np.fmod(x, t), -x, small, [0.5, *small[1:]], small, np.log(small)]
    for actual, wanted in zip(compiled(model).run(feeds), [*expected, x, x.sum()], strict=True):
        assert_close(actual, wanted, rtol=1e-6)


def test_remainders_are_exact():
    body = "a = Mod<fmod=1>(x, y)  b = Mod(x, y)  c = Mod<fmod=1>(p, q)  d = Mod(p, q)"
    model = parse(f"g (float[N] x, float[N] y, double[N] p, double[N] q) => (a, b, c, d) {{ {body} }}", 28)
    p, q = np.array([*itertools.product([*SPECIAL, 0.1, -3, 6, 1e-20, 12345678.9, -3e38], repeat=2)]).T
    x, y = p.astype("f4"), q.astype("f4")
    results = compiled(model).run({"x": x, "y": y, "p": p, "q": q})
    np.testing.assert_array_equal(results, [np.fmod(x, y), np.mod(x, y), np.fmod(p, q), np.mod(p, q)])


def test_a_negative_float_wraps_around_in_an_unsigned_type():
    body = "a = Cast<to=2>(x)  b = Cast<to=4>(x)  c = Cast<to=12>(x)  d = Cast<to=13>(x)"
    model = parse(f"g (float[N] x) => (a, b, c, d) {{ {body} }}")
    results = compiled(model).run({"x": np.array([-3.5, -200, 200.5] * 11, "f4")})
    for result, bits in zip(results, (8, 16, 32, 64), strict=True):
        assert result.tolist() == [2**bits - 3, 2**bits - 200, 200] * 11


def test_powers_of_integers():
    model = parse("g (int64[N] x, int64[N] n, float[N] r) => (a, b) { a = Pow(x, n)  b = Pow(x, r) }")
    x, n = np.array([(3, 39), (-2, 63), (-1, 1001), (-1, -3), (5, -1), (0, 0), (0, 64), (49, 1), (10, 1)]).T
    whole, real = compiled(model).run({"x": x, "n": n, "r": np.array([*n[:-2], 1.5, 0.5], "f4")})
    assert whole.tolist() == [3**39, -(2**63), -1, -1, 0, 1, 0, 49, 10]
    assert real.tolist() == [*whole[:-2], 343, 3]


def test_bit_casts_and_the_order_of_top_k():
    body = "a = BitCast<to=6>(x)  b, c = TopK(x, three)  d, e = TopK<largest=0>(x, k)  f, g = TopK(u, three)"
    model = parse(f"g (float[N] x, int64[1] k, uint64[M] u) => (a, c, e, g) <int64[1] three = {{3}}> {{ {body} }}", 26)
    x, u = np.array([0, np.inf, -0.0, np.nan, -np.inf, 0, np.inf], "f4"), np.array([0, 2**64 - 1, 0, 0], "u8")
    bits, *orders = compiled(model).run({"x": x, "k": np.array([7]), "u": u})
    np.testing.assert_array_equal(bits, x.view("i4"), strict=True)
    assert [order.tolist() for order in orders] == [[3, 1, 6], [4, 0, 2, 5, 1, 6, 3], [1, 0, 2]]
    with pytest.raises(onnx_prism.Error, match="K is more"):
        compiled(model).run({"x": x, "k": np.array([8]), "u": u})


def test_casts_to_small_types_and_back():
    """Every float16 value, which includes every tie."""
    x = np.arange(2**16, dtype="u2").view("f2").astype("f4")
    casts = {}
    for to in [*FLOATS8, TensorProto.FLOAT4E2M1]:
        dtype = helper.tensor_dtype_to_np_dtype(to)
        casts[to, 1, "up"], casts[to, 0, "up"] = numpy_helper.saturate_cast(x, dtype), x.astype(dtype)
    casts |= {(to, 1, "up"): x.astype(helper.tensor_dtype_to_np_dtype(to)) for to in INTEGERS}
    for mode in "up", "down", "nearest":
        casts[TensorProto.FLOAT8E8M0, 1, mode] = numpy_helper.to_float8e8m0(x, True, mode)
    nodes, outputs = [], []
    for number, ((to, saturate, mode), expected) in enumerate(casts.items()):
        nodes += [helper.make_node("Cast", ["x"], [f"small{number}"], to=to, saturate=saturate, round_mode=mode)]
        nodes += [helper.make_node("Cast", [f"small{number}"], [f"back{number}"], to=TensorProto.FLOAT)]
        outputs += [declare(f"small{number}", expected.dtype, ["N"]), declare(f"back{number}", "f4", ["N"])]
    results = compiled(model_of(nodes, [declare("x", "f4", ["N"])], outputs, 25)).run({"x": x})
    for (to, *_), expected, small, back in zip(casts, casts.values(), results[::2], results[1::2], strict=True):
        is_specified = ~np.isnan(x) if to == TensorProto.FLOAT4E2M1 else np.isfinite(x) | (to in FLOATS8)
        assert small.dtype == expected.dtype
        np.testing.assert_array_equal(small[is_specified].astype("f4"), expected[is_specified].astype("f4"))
        np.testing.assert_array_equal(back, small.astype("f4"))


def test_small_types_as_inputs_and_weights():
    weights = (np.arange(2000) % 16 - 8).astype(ml_dtypes.int4)
    nodes = [
        helper.make_node("DequantizeLinear", ["w", "scale"], ["y"]),
        helper.make_node("IsInf", ["x"], ["is_inf"]),
        helper.make_node("Transpose", ["x"], ["moved"]),
    ]
    x = np.array([[1, np.inf], [np.nan, -0.5]], ml_dtypes.float8_e5m2)
    outputs = [declare("y", "f4", [2000]), declare("is_inf", bool, [2, 2]), declare("moved", x.dtype, [2, 2])]
    model = model_of(nodes, [declare("x", x.dtype, [2, 2])], outputs, 21, {"w": weights, "scale": np.float32(0.5)})
    y, is_inf, moved = compiled(model).run({"x": x})
    np.testing.assert_array_equal(y, weights.astype("f4") / 2)
    np.testing.assert_array_equal(is_inf, np.isinf(x))
    np.testing.assert_array_equal(moved.view("u1"), x.T.view("u1"))
