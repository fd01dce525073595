"""The kernels for convolutions and pools, and what goes on with their layout. Small whole numbers keep sums exact."""

import platform

import numpy as np
import pytest
from onnx import helper

from support import BFLOAT16, assert_close, compiled, declare, lowered_text, model_of, parse, run_onnxruntime

SLOW = pytest.mark.slow
# The input is x. A name like w5_3_2_2 is a constant of that shape. Outputs are those that start with y.
PLANES = """
    a = Conv<pads=[1,2,1,0], strides=[2,1]>(x, w19_6_3_2, w19)  y0 = Relu(a)
    b = Conv(y0, w19_19_1_1)  c = Add(y0, b)  y1 = Clip(c, low, high)
    y2 = Conv<group=19, pads=[2,0,1,4], dilations=[2,1], strides=[1,2]>(y1, w19_1_2_3, w19)
    y3 = Conv<group=2, pads=[2,2,2,3], dilations=[1,2]>(x, w6_3_2_2)
    y4 = MaxPool<kernel_shape=[3,2], pads=[1,1,2,0], strides=[2,3]>(y3)
    y5 = ConvTranspose<strides=[2,2], pads=[0,1,0,0]>(y3, w6_3_2_3)"""
MORE_PLANES = """
    y0 = Conv<group=6, pads=[1,1,1,1]>(x, w12_1_3_3, w12)  y1 = Conv<strides=[2,3]>(x, w1_6_1_1)
    a = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w150_6_3_3)  y2 = Clip(a, , high)
    b = Conv<group=150, pads=[1,1,1,1]>(y2, w150_1_3_3)  y3 = Add(b, y2)
    c = Conv<pads=[1,1,1,1]>(y2, w40_150_3_3)  y4 = Add(c, w40_1_1)  y5 = Conv<pads=[3,0,0,2]>(x, w5_6_1_1, w5)
    y6 = MaxPool<kernel_shape=[3,3], dilations=[2,2], pads=[2,2,2,2], strides=[2,2], ceil_mode=1>(y0)
    d = Conv(x, w6_6_1_1)  y7 = Add(d, d)  e = Conv(x, w6_6_1_1, w6)  f = Add(x, e)  y8 = Relu(f)
    y9 = Concat<axis=1>(y8, y0, x)  y10 = Transpose<perm=[0,2,3,1]>(y8)  y11 = Transpose<perm=[3,1,0,2]>(y8)
    y12 = ConvTranspose<strides=[2,2]>(y8, w6_5_2_2, w5)  y13 = Mul(y8, w1_1_1_1)  y14 = Where(yes, y8, w6_1_1)
    y15 = ConvTranspose<strides=[2,3], pads=[1,0,0,1], group=2>(y8, w6_2_3_4)
    y16, y17 = Split<axis=1, num_outputs=2>(y8)  y18 = Pad(y8, pads, high)  y19 = Concat<axis=-1>(y8, y7)
    y20 = AveragePool<kernel_shape=[2,2], pads=[1,1,1,1], strides=[2,1], count_include_pad=1>(y8)
    g = ConvTranspose<strides=[2,3], pads=[1,0,1,1], output_padding=[1,2]>(y8, w6_19_3_2, w19)  y21 = Relu(g)
    y22 = ReduceSum(y2, planes)  y23 = ReduceMax<keepdims=0>(y0, second)  y24 = ReduceMin(y0, last)
    h = Softmax<axis=0>(y2)  i = Greater(h, high)  j = Where(i, high, y2)  y25 = Conv(j, w3_150_1_1)
    y26 = Pad(y8, frame)  y27 = Pad(y8, pads)"""
LINES = """a = Conv<pads=[2,1], strides=[2]>(x, w17_6_3, w17)  y0 = Relu(a)  y1 = Transpose<perm=[0,2,1]>(y0)
    y2 = Conv<group=17, pads=[3,0], dilations=[3]>(y0, w17_1_2)  y3 = MaxPool<kernel_shape=[2], pads=[1,1]>(y0)
    y4 = MatMul(y1, y0)  y5 = ConvTranspose<strides=[3]>(y0, w17_9_7, w9)"""
VOLUMES = """y0 = Conv<pads=[1,0,1,1,1,0], strides=[1,2,1]>(x, w9_6_2_2_2, w9)
    y1 = Conv<group=9, pads=[1,1,1,1,1,1]>(y0, w9_1_3_2_3)  y2 = MaxPool<kernel_shape=[2,1,2], pads=[1,0,0,0,0,1]>(y0)
"""
SIZES = [(2, 11, 14, 3), (1, 1, 1, 1), (3, 2, 5, 2), (1, 37, 23, 4)]


def model_with_weights(body, rank, dtype="f4", shape=None):
    nodes, random = parse(f"g () => () {{ {body} }}").graph.node, np.random.default_rng(0)
    shapes = {name: [*map(int, name[1:].split("_"))] for node in nodes for name in node.input if name[:1] == "w"}
    constants = {name: random.integers(-1, 2, shape).astype(dtype) for name, shape in shapes.items()}
    constants |= {"low": np.array(-1, dtype), "high": np.array(2, dtype), "yes": True, "pads": [0, 1, 2, 0, 0, 0, 1, 3]}
    constants |= {"frame": [0, 0, 1, 0, 0, 0, 0, 2], "planes": [2, 3], "second": [1], "last": [-1]}
    outputs = [helper.make_empty_tensor_value_info(name) for node in nodes for name in node.output if name[0] == "y"]
    return model_of(
        nodes, [declare("x", dtype, shape or ["n", "c" if rank == 1 else 6, *"hwd"[:rank]])], outputs, 22, constants
    )


def check(body, rank, dtype="f4", arch=None, shape=None):
    module, random = compiled(model_with_weights(body, rank, dtype, shape), arch=arch), np.random.default_rng(1)
    for each in [shape] if shape else [[batch, 6, *sizes[:rank]] for batch, *sizes in SIZES]:
        x = random.integers(-1, 2, each)
        expected = run_onnxruntime(model_with_weights(body, rank), {"x": x.astype("f4")})
        for name, actual, wanted in zip(module.output_names, module.run({"x": x.astype(dtype)}), expected, strict=True):
            print(name, each)  # shown on failure
            assert_close(actual, wanted, rtol=0)
    return module


def test_dynamic_sizes():
    empty = check(PLANES, 2).run({"x": np.zeros((0, 6, 5, 5), "f4")})
    assert [y.shape[:2] for y in empty] == [(0, 19), (0, 19), (0, 19), (0, 6), (0, 6), (0, 3)]
    text = lowered_text(model_with_weights(PLANES, 2))
    assert [text.count(f"flow.dispatch @kernels::@{name}") > 1 for name in ("convolution", "pool")] == [True, True]
    assert '"reduction"' not in text  # no window is left to plain loops


@SLOW
@pytest.mark.parametrize(("body", "rank"), [(MORE_PLANES, 2), (LINES, 1), (VOLUMES, 3)], ids=["2", "1", "3"])
@pytest.mark.parametrize("sizes", [None, (1, 1, 1, 1), (2, 7, 6, 3)])
def test_other_geometries(body, rank, sizes):
    check(body, rank, shape=sizes and [sizes[0], 6, *sizes[1 : 1 + rank]])


@SLOW
@pytest.mark.parametrize(("dtype", "arch"), [("f8", None), ("f2", None), (BFLOAT16, None), ("f4", "x86-64-v2")])
def test_other_types_and_vectors(dtype, arch):
    if arch and platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 processor")
    check(PLANES, 2, dtype, arch)


def test_infinities_and_nan_stay_in_their_windows():
    """No lane of a padded panel, and no repeated row of a tile, leaks into a result."""
    x = np.random.default_rng(0).integers(-1, 2, (2, 6, 11, 14)).astype("f4")
    clean = compiled(model_with_weights(PLANES, 2)).run({"x": x})
    x[1, :, -2:, -2:] = np.reshape([np.nan, np.inf, -np.inf, np.nan], (2, 2))
    for actual, expected in zip(compiled(model_with_weights(PLANES, 2)).run({"x": x}), clean, strict=True):
        assert np.isnan(actual[1]).any()
        assert_close(actual[0], expected[0], rtol=0)
        assert_close(actual[1, :, :2], expected[1, :, :2], rtol=0)
