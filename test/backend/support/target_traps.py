"""Single nodes on inputs that ONNX's node tests lack, and on which some real target goes wrong."""

import itertools
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from support import run_onnxruntime, run_reference

INF, NAN, LONGEST = np.inf, np.nan, 2**63 - 1


class Trap(NamedTuple):
    node: object
    feeds: dict
    constants: dict
    opset: int
    oracle: object


def trap(kind, *inputs, opset=20, outputs=1, oracle=run_reference, **attributes):
    """Arrays are the model's inputs; numbers and lists are its constants."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if name}
    feeds = {name: x for name, x in given.items() if isinstance(x, np.ndarray)}
    constants = {name: np.array(x) for name, x in given.items() if name not in feeds}
    constants = {name: x.astype("f4") if x.dtype.kind == "f" else x for name, x in constants.items()}
    node = helper.make_node(kind, names, [f"y{index}" for index in range(outputs)], **attributes)
    return Trap(node, feeds, constants, opset, oracle)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


def weight(*shape):
    return normal(*shape).tolist()


def floats(*values):
    return np.array(values, "f4")


def integers():
    """float32 cannot hold these numbers, and some runtimes compute integers in it."""
    for dtype in "int32", "int64":
        large, small = np.array([16777217, -16777219, 100000001, 7, -7], dtype), np.array([2, 3, -7, -2, 2], dtype)
        for kind in "Add", "Sub", "Mul", "Div", "Mod", "Max", "Min":
            yield f"{kind}_{dtype}", trap(kind, large, small)
        for kind in "Equal", "Less", "GreaterOrEqual":
            yield f"{kind}_{dtype}", trap(kind, large, large + np.array([-1, 0, 1, 0, 1], dtype))
        for kind in "Abs", "Neg", "ReduceSum", "ReduceMax", "ReduceMin":
            yield f"{kind}_{dtype}", trap(kind, large)
        yield f"Fmod_{dtype}", trap("Mod", large, small, fmod=1)
        yield f"Where_{dtype}", trap("Where", small > 0, large, small)
        yield f"CumSum_{dtype}", trap("CumSum", large, 0)
        yield f"ArgMax_{dtype}", trap("ArgMax", np.array([16777216, 16777217], dtype))
        yield f"MatMul_{dtype}", trap("MatMul", large[None], small[:, None])
        yield f"Pow_{dtype}", trap("Pow", np.array([3, -3, 4097], dtype), np.array([17, 3, 2], dtype))
        yield f"ReduceProd_{dtype}", trap("ReduceProd", np.array([4097, 4097], dtype))
    yield "Add_beyond_int32", trap("Add", np.array([1, -2]), [2**40, 3])
    for dtype in "int8", "uint8", "int16":
        for kind in "Add", "Sub", "Mul":
            yield (
                f"{kind}_wraps_{dtype}",
                trap(kind, *np.array([[-56, 100, 3, 32000], [-56, 100, 9, 999]]).astype(dtype)),
            )


def casts():
    fractions = floats(0.5, -0.5, 0, 1.5, 2.5, -2.7, 256)
    for to in "BOOL", "INT32", "INT64", "FLOAT16":
        yield f"Cast_to_{to}", trap("Cast", fractions, to=getattr(TensorProto, to))
    for to in "BOOL", "UINT8", "INT8", "INT32", "FLOAT":
        yield f"Cast_int64_to_{to}", trap("Cast", np.array([0, 2, 256, -1, 16777217]), to=getattr(TensorProto, to))
    for dtype, to in itertools.product(("bool", "uint8"), ("FLOAT", "INT64")):
        yield f"Cast_{dtype}_to_{to}", trap("Cast", np.array([0, 200], dtype), to=getattr(TensorProto, to))


def special_values():
    special = floats(NAN, INF, -INF, 0, 1)
    yield "Where_unselected", trap("Where", np.array([0, 0, 0, 1, 1], bool), special, floats(1, 2, 3, NAN, INF))
    for kind in "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual":
        yield f"{kind}_special", trap(kind, special, floats(NAN, INF, 0, NAN, INF))
    for kind in "Sigmoid", "Tanh", "Erf":
        yield f"{kind}_infinite", trap(kind, floats(INF, -INF, 0))
    for kind in "Relu", "Abs", "Sign", "Floor", "Round", "LeakyRelu":
        yield f"{kind}_special", trap(kind, floats(INF, -INF, 0, 2.5, -3.5, 3e9, 8388609))
    for kind in "ReduceMax", "ReduceMin":
        yield f"{kind}_infinite", trap(kind, floats([-INF, -INF], [INF, INF], [-1, -2]), [1])
    yield "Erf_small", trap("Erf", np.linspace(-4, 4, 101, dtype="f4"))
    yield "Erf_float64", trap("Erf", np.linspace(-4, 4, 101))
    yield "Exp_range", trap("Exp", floats(-INF, -200, -80, 0, 80, 88))
    yield "Log_range", trap("Log", floats(0, 1e-30, 1, 1e30))
    yield "Pow_negative_base", trap("Pow", floats(-2, -2, 0, 4), floats(2, 3, 0, -0.5))
    yield "Softmax_masked", trap("Softmax", floats([0, -INF, 1], [-1e30, 2, -INF]))
    yield "ReduceLogSumExp_large", trap("ReduceLogSumExp", floats([100, 100], [-200, -200]), [1])
    yield "ReduceLogSumExp_masked", trap("ReduceLogSumExp", floats([0, -INF, 1], [5, 2, -INF]), [1])
    for kind in "ReduceSum", "ReduceMean":
        yield f"{kind}_float16", trap(kind, np.full((2, 5000), 1, "f2"), [1])
    yield "MatMul_float16", trap("MatMul", np.ones((2, 5000), "f2"), np.ones((5000, 2), "f2"))
    yield "Softmax_float16", trap("Softmax", np.zeros((2, 5000), "f2"))
    yield "LayerNormalization_float16", trap("LayerNormalization", (normal(2, 8) * 300).astype("f2"), np.ones(8, "f2"))


def shapes_and_indices():
    x = normal(3, 4)
    yield "Add_ones_broadcast", trap("Add", normal(3, 1), normal(1, 4))
    yield "Where_ones_broadcast", trap("Where", normal(3, 1) > 0, normal(1, 4), normal(1, 1))
    yield "MatMul_ones_broadcast", trap("MatMul", normal(2, 1, 3, 4), normal(1, 3, 4, 2))
    yield "MatMul_vector", trap("MatMul", normal(2, 3, 4), normal(4))
    yield "Max_ones_broadcast", trap("Max", normal(3, 1), normal(1, 4), normal(1, 1))
    yield "Gemm_column_bias", trap("Gemm", x, normal(4, 2), normal(3, 1))
    yield "Pad_with_axes", trap("Pad", x, [1, 2], 5.0, [-1])
    yield "Pad_at_run_time", trap("Pad", x, np.array([1, -1, 0, 2]), oracle=run_onnxruntime)
    yield "Reshape_copies_a_size", trap("Reshape", normal(2, 3, 4), [0, -1])
    yield "Slice_to_nothing", trap("Slice", x, [3], [1], [1])
    yield "Split_unevenly", trap("Split", normal(2, 7), axis=1, num_outputs=3, outputs=3)
    yield "CumSum_backwards", trap("CumSum", normal(2, 5, 3), -2, exclusive=1, reverse=1)
    yield "Expand_ones", trap("Expand", normal(3, 1), np.array([2, 1, 4]))
    yield "Flatten_at_the_end", trap("Flatten", x, axis=2)
    yield "Gather_negative", trap("Gather", x, np.array([-1, 0, -4]), axis=1)
    yield "GatherElements_negative", trap("GatherElements", x, np.array([[-1], [0], [-4]]), axis=-1)
    yield "GatherND_negative", trap("GatherND", x, np.array([[-1, -2], [0, 1]]))
    yield "ScatterND_negative", trap("ScatterND", x, np.array([[-1], [0]]), normal(2, 4))
    yield "ScatterElements_negative", trap("ScatterElements", x, np.array([[-1], [0], [-4]]), normal(3, 1), axis=-1)
    yield "OneHot_outside", trap("OneHot", np.array([0, -1, 5, -9, 2]), 3, [0.0, 1.0], oracle=run_onnxruntime)
    for step in 2, -1, -2:
        start, end = (-LONGEST, LONGEST) if step > 0 else (LONGEST, -LONGEST)
        yield f"Slice_by_{step}".replace("-", "minus_"), trap("Slice", x, [start], [end], [1], [step])
    yield "Slice_at_run_time", trap("Slice", x, np.array([-3]), np.array([LONGEST]), [1])
    yield "Pad_negative", trap("Pad", x, [-1, 1, 0, -2], oracle=run_onnxruntime)
    yield "Pad_reflect", trap("Pad", x, [2, 1, 0, 3], mode="reflect")
    yield "Range_empty", trap("Range", np.array(5), 2, 1)
    yield "ReduceSum_noop", trap("ReduceSum", x, noop_with_empty_axes=1)
    yield "ReduceSumSquare_noop", trap("ReduceSumSquare", x, noop_with_empty_axes=1)
    yield "TopK_middle", trap("TopK", normal(2, 5, 3), [2], axis=1, outputs=2)
    yield "Einsum_weights", trap("Einsum", x, normal(4), equation="nc,c->n")
    yield "Einsum_broadcast", trap("Einsum", normal(1, 3, 4), normal(2, 4, 2), equation="...ij,...jk->...ik")


def layers():
    image = normal(2, 4, 7, 6)
    yield (
        "Conv_grouped",
        trap("Conv", image, weight(6, 2, 3, 2), weight(6), group=2, dilations=[2, 1], pads=[1, 0, 2, 1]),
    )
    yield "Conv_same_lower", trap("Conv", image, weight(2, 4, 2, 3), auto_pad="SAME_LOWER", strides=[2, 2])
    yield "Conv_1d", trap("Conv", normal(2, 3, 7), weight(2, 3, 3), strides=[2])
    yield "Conv_3d", trap("Conv", normal(1, 2, 4, 4, 4), weight(2, 2, 2, 2, 2))
    options = {"strides": [2, 2], "pads": [1, 0, 0, 1], "oracle": run_onnxruntime}
    yield "ConvTranspose_bias", trap("ConvTranspose", image, weight(4, 3, 3, 3), weight(3), **options)
    yield "MaxPool_negative", trap("MaxPool", image - 9, kernel_shape=[3, 3], **options)
    yield "AveragePool_ceil", trap("AveragePool", image, kernel_shape=[3, 2], ceil_mode=1, **options)
    for kind in "MaxPool", "AveragePool":
        window = {"kernel_shape": [2, 3], "oracle": run_onnxruntime}
        yield f"{kind}_dilated", trap(kind, image, dilations=[2, 2], pads=[1, 1, 1, 2], **window)
        yield f"{kind}_same", trap(kind, image, auto_pad="SAME_LOWER", strides=[2, 2], **window)
    options = {"strides": [2, 3], "output_padding": [1, 2], "dilations": [1, 2], "oracle": run_onnxruntime}
    yield "ConvTranspose_grouped", trap("ConvTranspose", image, weight(4, 3, 3, 2), weight(6), group=2, **options)
    yield "LRN_even", trap("LRN", normal(4, 4, 2, 2), size=2, alpha=0.5)
    yield "PRelu_by_channel", trap("PRelu", normal(2, 3, 3, 3), weight(3, 1, 1))
    yield "PRelu_by_column", trap("PRelu", normal(2, 3, 3, 3), weight(3))
    yield "LayerNormalization_broadcast", trap("LayerNormalization", normal(2, 3, 4), weight(4), weight(1, 4), axis=1)
    yield "GroupNormalization_3d", trap("GroupNormalization", normal(2, 4, 3), *weight(2, 4), num_groups=2, opset=21)
    yield (
        "GroupNormalization_18",
        trap("GroupNormalization", image, *weight(2, 2), num_groups=2, oracle=run_onnxruntime),
    )
    for name, shape in {"shared": (1, 3, 2), "own": (2, 3, 2)}.items():
        yield f"RotaryEmbedding_{name}", trap("RotaryEmbedding", normal(2, 2, 3, 4), *normal(2, *shape), opset=23)
    heads = normal(3, 2, 2, 3, 4)
    yield "Attention_right_window", trap("Attention", *heads, right_window_size=1, opset=25)
    scales = np.abs(normal(3, 2)) / 20 + 0.01
    yield "QuantizeLinear_blocks", trap("QuantizeLinear", np.abs(normal(3, 4)), scales.tolist(), block_size=2, opset=21)
    yield "Attention_masked_row", trap("Attention", *heads, np.tri(3, k=-1, dtype=bool), opset=23)


def recurrences():
    variations = {
        "lengths": {},
        "bidirectional": {"direction": "bidirectional"},
        "reverse": {"direction": "reverse"},
        "clip": {"clip": 0.3},
    }
    for kind, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
        own = {"GRU": {"linear_before_reset": {"linear_before_reset": 1}}, "LSTM": {"coupled": {"input_forget": 1}}}
        for name, attributes in (variations | own.get(kind, {})).items():
            directions, rows = 1 + (name == "bidirectional"), gates * 3
            weights = weight(directions, rows, 2), weight(directions, rows, 3), weight(directions, 2 * rows)
            lengths = np.array([4, 2], "i4") if name == "lengths" else None
            options = {"hidden_size": 3, "outputs": 2, "oracle": run_onnxruntime, **attributes}
            yield f"{kind}_{name}", trap(kind, normal(4, 2, 2), *weights, lengths, normal(directions, 2, 3), **options)


def resizes():
    modes = [("linear", None), ("cubic", None)]
    modes += [("nearest", rounding) for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")]
    for (mode, rounding), grid in itertools.product(
        modes, ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    ):
        options = {"mode": mode, "nearest_mode": rounding, "coordinate_transformation_mode": grid}
        name = f"Resize_{rounding or mode}_{grid}"
        yield f"{name}_sizes", trap("Resize", normal(1, 2, 4, 6), None, None, [1, 2, 8, 3], **options)
        yield f"{name}_scales", trap("Resize", normal(1, 2, 4, 8), None, [1, 1, 2.5, 0.5], **options)
    for (kind, opset), mode in itertools.product((("Upsample", 9), ("Resize", 10)), ("nearest", "linear")):
        options = {"mode": mode, "opset": opset, "oracle": run_onnxruntime}
        yield f"{kind}_{mode}_opset{opset}", trap(kind, normal(1, 2, 4, 4), [1, 1, 1.5, 2], **options)
    yield "Resize_linear_1d", trap("Resize", normal(1, 2, 4), None, [1, 1, 2.0], mode="linear")
    yield "Resize_linear_3d", trap("Resize", normal(1, 2, 2, 3, 2), None, [1, 1, 2.0, 2, 2], mode="linear")


def traps():
    families = integers, casts, special_values, shapes_and_indices, layers, recurrences, resizes
    return {name: found for family in families for name, found in family()}
