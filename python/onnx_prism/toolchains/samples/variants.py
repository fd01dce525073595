"""Calls with each attribute and each optional operand. The first of an operator is its plainest."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnx_prism.toolchains.samples.operands import (
    IMAGE,
    SHAPES,
    Fixed,
    Sample,
    bits,
    call,
    codes,
    flags,
    indices,
    positive,
    sprinkled,
    steps,
    weight,
    x,
    y,
)
from onnx_prism.toolchains.samples.plainest import BROADCASTING, OF_ANY_RANK, REDUCTIONS

_END = 2**63 - 1


def samples() -> Iterator[Sample]:
    yield from (make(IMAGE) for make in OF_ANY_RANK.values())
    yield from itertools.chain(_elementwise(), _layouts(), _indexing(), _reductions(), _products(), _linear_layers())
    yield from itertools.chain(_windows(), _resampling(), _layers(), _quantised())


def _elementwise() -> Iterator[Sample]:
    image = x(*IMAGE)
    for kind, make in BROADCASTING.items():
        for first, second in (IMAGE, ()), (IMAGE, (5,)), ((2, 1, 6, 1), (1, 4, 1, 5)):
            yield call(kind, make(first).inputs[0], make(second).inputs[1], **make(()).attributes)
        yield call(kind, make(IMAGE).inputs[0], Fixed(make(()).inputs[1]), **make(()).attributes)
        yield call(kind, Fixed(make(()).inputs[0]), make(IMAGE).inputs[1], **make(()).attributes)
    yield from (
        call(kind, *[image, y(*IMAGE), positive(*IMAGE)][:count])
        for kind in ("Max", "Mean", "Min", "Sum")
        for count in (1, 3)
    )
    yield from (call("Pow", image, Fixed(np.array(exponent, "f4"))) for exponent in (2, 3))
    yield call("Mod", (image * 5).astype("i4"), bits(*IMAGE) // 4 + 2)
    yield from (call("Where", flags(*s), *values) for s in (IMAGE, (2, 1, 1, 5)) for values in ((0, image), (image, 1)))
    yield call("Where", flags(*IMAGE), Fixed(x()), Fixed(y()))
    yield from (
        call(kind, image, alpha=0.3)
        for kind in ("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "Swish", "ThresholdedRelu")
    )
    yield from (call("Gelu", image, approximate="tanh"), call("Shrink", image, bias=0.5, lambd=1.5))
    yield from (call("Clip", image, 0), call("Clip", image, None, 1), call("PRelu", image, weight(1)))
    yield from (call("PRelu", image, weight(5)), call("IsInf", sprinkled(-np.inf, *IMAGE), detect_negative=0))
    yield call("BitShift", codes(*IMAGE), codes(*IMAGE) % 2, direction="LEFT")
    sources = image, flags(*IMAGE), bits(*IMAGE), steps(*IMAGE).astype("i8")
    yield from (call("Cast", source, to=code) for source in sources for code in (1, 6, 7, 9))
    yield from (call("Cast", positive(*IMAGE), to=code) for code in (2, 3, 10, 11))
    yield call("Cast", np.arange(0, 256, 17, dtype=np.uint8).reshape(2, 8), to=1)


def _layouts() -> Iterator[Sample]:
    image = x(*IMAGE)
    yield from (call("Reshape", image, shape) for shape in ([0, -1], [-1], [2, 2, 2, 6, 5], [2, 2, 2, 3, 2, 5]))
    yield from (call("Reshape", image, [8, 30], allowzero=1), call("Reshape", x(1), Fixed(np.zeros(0, "i8"))))
    yield from (call("Reshape", x(*SHAPES[rank]), [2, -1]) for rank in (5, 6))
    yield from (call("Transpose", image), call("Transpose", image, perm=[0, 2, 3, 1]))
    yield from (call("Concat", image, y(*IMAGE), positive(*IMAGE), axis=axis) for axis in (0, 2, -1))
    yield from (call("Concat", image, axis=1), call("Concat", image, weight(2, 1, 6, 5), axis=1))
    yield from (call("Flatten", image, axis=axis) for axis in (0, 2, -1, 4))
    yield from (call("Squeeze", x(1, 4, 1, 5), *axes) for axes in ((), ([0, 2],), ([-2],)))
    yield from (call("Squeeze", x(1), [0]), call("Unsqueeze", x(3, 5), [0, 2]), call("Unsqueeze", x(2, 3, 5), [-1]))
    yield from (call("Expand", x(*shape), list(IMAGE)) for shape in ((), (5,), (1, 4, 1, 5), IMAGE))
    yield from (call("Expand", x(2, 1, 6, 5), [4, 1, 1]), call("Tile", image, [2, 1, 2, 1]))
    yield from (call("Shape", image, start=1), call("Shape", image, end=-1))
    yield from (
        call("Split", image, axis=axis, num_outputs=count, outputs=count) for axis, count in ((0, 2), (1, 2), (-1, 3))
    )
    yield from (call("Split", x(5, 7, 3, 3), axis=axis, num_outputs=2, outputs=2) for axis in (0, 1, 2))
    for bounds in (
        ([1], [_END], [0]),
        ([2], [_END], [3], [1]),
        ([0], [4], [2], [1]),
        ([-3], [-1], [-1]),
        ([0, 1], [1, 3]),
        ([0, 1], [6, 4], [2, 3], [2, 1]),
    ):
        yield call("Slice", image, *bounds)
    yield from (call("Slice", image, [-1], [-_END], [3], [-1]), call("Slice", image, [4], [1], [2], [-2]))
    spatial = [0, 0, 1, 2, 0, 0, 2, 1]
    yield from (call("Pad", image, spatial, mode=mode) for mode in ("constant", "edge", "reflect", "wrap"))
    yield from (call("Pad", image, spatial, 1.5), call("Pad", image, [1, 2], None, [2]))
    yield from (call("Pad", image, pads) for pads in ([1, 1, 0, 0, 0, 1, 0, 0], [0, 0, -1, 0, 0, 0, 0, 1], [0] * 8))
    yield from (call("DepthToSpace", x(2, 8, 3, 2), blocksize=2, mode=mode) for mode in ("DCR", "CRD"))
    yield call("SpaceToDepth", x(2, 3, 4, 6), blocksize=2)
    yield from (
        call("Trilu", image, 1),
        call("Trilu", image, upper=0),
        call("EyeLike", x(3, 4)),
        call("EyeLike", x(3, 4), k=1),
    )
    yield from (call("ConstantOfShape", np.array([2, 3]), value=np.ones(1, dtype)) for dtype in ("f4", "i8", "?"))
    yield call("Range", np.array(1), np.array(9), np.array(2))
    yield call("CenterCropPad", image, [4, 7], axes=[2, 3])


def _indexing() -> Iterator[Sample]:
    image, table = x(*IMAGE), x(9, 4)
    yield from (call("Gather", image, indices(4, 3), axis=axis) for axis in (1, 2, -1))
    yield from (call("Gather", image, fixed, axis=2) for fixed in (1, -1, [3, 0], [-1, 2], [[0, 1], [4, 2]]))
    for data in table, Fixed(table), table > 0:
        yield from (call("Gather", data, indices(9, *shape)) for shape in ((), (2, 3), (2, 1, 3, 2)))
    yield from (
        call("Gather", table, indices(9, 5).astype("i4")),
        *(call("Gather", x(7), indices(7, *s)) for s in ((2, 3), IMAGE)),
    )
    yield from (call("GatherElements", image, indices(2, 2, 3, 6, 5), axis=axis) for axis in (0, 1))
    yield call("GatherElements", image, indices(5, 2, 4, 6, 7), axis=-1)
    yield call("GatherElements", image, indices(5, 2, 4, 6, 2).astype("i4"), axis=3)
    yield from (call("GatherND", image, indices(2, *shape)) for shape in ((3, 1), (3, 4), (2, 1, 3, 2)))
    yield call("GatherND", image, indices(4, 2, 3, 1), batch_dims=1)
    yield call("GatherND", x(7), indices(7, *IMAGE, 1))
    for reduction in "add", "max", "min", "mul":
        yield call("ScatterElements", image, indices(4, 2, 6, 6, 5), y(2, 6, 6, 5), axis=1, reduction=reduction)
        yield call("ScatterND", table, np.array([[1], [4], [1]]), y(3, 4), reduction=reduction)
    yield from (call("ScatterElements", table, indices(4, *s), y(*s), axis=s.index(1)) for s in ((1, 4), (9, 1)))
    yield call("ScatterND", image, np.array([[1, 2, 3, 4], [0, 1, 0, 2]]), y(2))
    yield from (call("OneHot", indices(4, 3, 2), 4, Fixed(x(2)), axis=axis) for axis in (0, 1, -1))
    yield call("OneHot", np.array([1, -100, 7, -1]), 4, Fixed(x(2)))
    yield from (call("Compress", table, flags(9), axis=0), call("Unique", steps(9), outputs=4))
    yield call("ReverseSequence", x(5, 3, 2), np.array([5, 2, 3]))
    boxes = np.concatenate([positive(1, 6, 2), positive(1, 6, 2) + 2], 2)
    yield call("NonMaxSuppression", boxes, positive(1, 2, 6), [3], [0.4], [0.7])


def _reductions() -> Iterator[Sample]:
    image = x(*IMAGE)
    for kind in REDUCTIONS:
        data = OF_ANY_RANK[kind](IMAGE).inputs[0]
        yield from (call(kind, data, axes, keepdims=0) for axes in ([1], [-1], [0, 2], None))
        yield from (call(kind, data, [2, 3]), call(kind, data), call(kind, data, noop_with_empty_axes=1))
    for kind in "ArgMax", "ArgMin":
        yield from (call(kind, image, axis=axis, keepdims=0) for axis in (0, 1, -1))
        yield from (call(kind, steps(*IMAGE), axis=3, select_last_index=last) for last in (0, 1))
    yield from (call(kind, image, axis=axis) for kind in ("Hardmax", "LogSoftmax", "Softmax") for axis in (0, 1, 3))
    yield from (call("TopK", image, [2], axis=1, outputs=2), call("TopK", image, [2], largest=0, outputs=2))
    yield from (call("CumSum", image, 1), call("CumSum", image, 3, exclusive=1), call("CumSum", image, 3, reverse=1))
    for kind in "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss":
        scores, labels = x(6, 4), indices(4, 6)
        yield from (call(kind, scores, labels, reduction=reduction) for reduction in ("mean", "sum", "none"))
        yield from (call(kind, scores, labels, Fixed(positive(4))), call(kind, image, indices(4, 2, 6, 5)))
        yield from (call(kind, scores, np.array([0, each, 3, 1, each, 2]), ignore_index=each) for each in (-100, 1))
    yield call("SoftmaxCrossEntropyLoss", x(6, 4), indices(4, 6), outputs=2)


def _products() -> Iterator[Sample]:
    for a, b in (
        ((3, 5), (5, 4)),
        ((2, 3, 5), (5, 4)),
        ((2, 1, 3, 5), (1, 4, 5, 2)),
        ((3, 5), (2, 5, 4)),
        ((3, 5), (5,)),
    ):
        yield from (call("MatMul", x(*a), second) for second in (y(*b), weight(*b)))
    yield call("MatMul", weight(3, 5), x(2, 5, 4))


def _linear_layers() -> Iterator[Sample]:
    a, b, bias = x(3, 5), weight(5, 4), weight(4)
    yield from (call("Gemm", a, b, each) for each in (bias, None, weight(3, 4), weight(1, 4), weight(3, 1)))
    yield from (call("Gemm", a, weight(4, 5), bias, transB=1), call("Gemm", a.T, b, bias, transA=1))
    yield from (call("Gemm", a, b, bias, alpha=0.5), call("Gemm", a, b, bias, beta=0.5))
    yield from (call("Gemm", a, y(5, 4)), call("Gemm", a, y(4, 5), transB=1), call("Gemm", a.T, y(5, 4), transA=1))
    yield call("Einsum", x(2, 3, 5), y(2, 5, 4), equation="bij,bjk->bik")
    yield from (call("Einsum", x(*IMAGE), y(*IMAGE), equation="bhqd,bhkd->bhqk"), call("Det", x(2, 3, 3)))
    yield from (call("Einsum", x(3, 5), y(5), equation="nc,c->n"), call("Einsum", x(4, 4), equation="ii->i"))
    yield call("Einsum", x(2, 3, 5), y(5, 4), equation="...j,jk->...k")


def _windows() -> Iterator[Sample]:
    image, options = x(2, 4, 7, 6), list[dict[str, Any]]()
    options += [{}, {"strides": [2, 2]}, {"pads": [1, 1, 1, 1]}, {"pads": [0, 1, 1, 0]}, {"dilations": [2, 2]}]
    options += [{"dilations": [1, 1], "pads": [0, 0, 0, 0], "strides": [1, 1]}]  # as exporters write the defaults
    options += [{"auto_pad": mode, "strides": [2, 2]} for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")]
    yield call("Conv", image, weight(6, 4, 3, 3), weight(6))
    yield from (call("Conv", image, weight(6, 4, 3, 3), **each) for each in options)
    yield from (
        call("Conv", image, weight(*shape), group=4 // shape[1]) for shape in ((4, 1, 3, 3), (6, 2, 3, 3), (8, 1, 3, 3))
    )
    yield from (call("Conv", x(2, 4, *size), weight(6, 4, *[2] * len(size))) for size in ((9,), (3, 5, 4)))
    yield call("ConvTranspose", image, weight(4, 6, 3, 3), weight(6))
    further: list[dict[str, Any]] = [
        {"group": 2},
        {"strides": [2, 2], "output_padding": [1, 1]},
        {"strides": [2, 2], "output_shape": [14, 12]},
    ]
    yield from (call("ConvTranspose", image, weight(4, 6, 3, 3), **each) for each in [*options, *further])
    yield from (call("ConvTranspose", x(2, 4, *size), weight(4, 6, *[2] * len(size))) for size in ((9,), (3, 5, 4)))
    for kind in "AveragePool", "LpPool", "MaxPool":
        yield from (call(kind, image, kernel_shape=[3, 3], **each) for each in options)
        yield call(kind, image, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
        yield from (call(kind, x(2, 4, *size), kernel_shape=[2] * len(size)) for size in ((9,), (3, 5, 4)))
        yield from (call(f"Global{kind}", x(2, 4, *size)) for size in ((7, 6), (9,), (3, 5, 4)))
    padded: dict[str, Any] = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}
    yield from (call("AveragePool", image, count_include_pad=1, ceil_mode=ceil, **padded) for ceil in (0, 1))
    yield from (call("LpPool", image, kernel_shape=[3, 3], p=3), call("GlobalLpPool", image, p=1))
    yield call("MaxPool", image, kernel_shape=[3, 3], outputs=2)
    yield call("MaxUnpool", x(1, 1, 2, 2), np.array([[[[0, 3], [9, 14]]]]), kernel_shape=[2, 2], strides=[2, 2])
    yield call("Col2Im", x(1, 8, 9), [4, 4], [2, 2])
    yield call("DeformConv", x(1, 2, 5, 5), weight(3, 2, 2, 2), y(1, 8, 4, 4) / 2)
    yield from (call("LRN", image * 9, size=size, alpha=0.01) for size in (3, 5))


def _resampling() -> Iterator[Sample]:
    image, doubled = x(*IMAGE), [1.0, 1.0, 2.0, 2.0]
    uneven = [None, [2, 4, 9, 4]], [[1.0, 1.0, 1.5, 1.6]]
    for to in [doubled], *uneven:
        yield call(
            "Resize",
            image,
            None,
            *to,
            mode="nearest",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
    yield call("Resize", image, None, doubled)
    for mode in "nearest", "linear", "cubic":
        for coordinates in "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel":
            settings: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": coordinates}
            yield from (call("Resize", image, None, *to, **settings) for to in ([doubled], *uneven))
        yield call("Resize", image, None, [1.0, 1.0, 1.7, 0.7], mode=mode)
    yield from (
        call("Resize", image, None, None, [2, 4, 11, 7], mode="nearest", nearest_mode=x)
        for x in ("floor", "ceil", "round_prefer_ceil")
    )
    yield from (call("Resize", image, None, None, [2, 4, 3, 3], mode="linear", antialias=1),)
    yield from (call("Resize", image, None, [2.0, 2.0], mode="linear", axes=[2, 3]),)
    yield from (
        call("Resize", x(2, 3, *s), None, [1.0, 1.0, *[2.0] * len(s)], mode="linear") for s in ((5,), (2, 3, 4))
    )
    yield call("Resize", image, None, [1.0, 2.0, 2.0, 1.0], mode="linear")
    grid = x(2, 3, 4, 2, low=-1.2, high=1.2)
    yield from (call("GridSample", image, grid, mode=mode) for mode in ("linear", "nearest", "cubic"))
    yield from (call("GridSample", image, grid, padding_mode=mode) for mode in ("border", "reflection"))
    yield from (
        call("GridSample", image, grid, align_corners=1),
        call("GridSample", x(1, 2, 3, 4, 5), x(1, 2, 2, 2, 3) / 3),
    )
    yield from (call("AffineGrid", x(2, 2, 3), list(IMAGE), align_corners=corners) for corners in (0, 1))
    regions = image, np.array([[0.5, 1, 3.5, 4], [1, 0.25, 4, 3]], "f4"), np.array([1, 0])
    sizes: dict[str, Any] = {"output_height": 2, "output_width": 2}
    for coordinates in "output_half_pixel", "half_pixel":
        yield from (
            call("RoiAlign", *regions, sampling_ratio=n, coordinate_transformation_mode=coordinates, **sizes)
            for n in (2, 0)
        )
    yield call("RoiAlign", *regions, sampling_ratio=2, mode="max", **sizes)


def _layers() -> Iterator[Sample]:
    image = x(*IMAGE)
    yield from (call("LayerNormalization", image, weight(5)), call("LayerNormalization", image, weight(5), outputs=3))
    yield call("LayerNormalization", image, weight(5), weight(5), epsilon=2.0)
    yield from (call(kind, image, weight(6, 5), axis=2) for kind in ("LayerNormalization", "RMSNormalization"))
    yield from (
        call("InstanceNormalization", x(2, 4, *size), weight(4), Fixed(y(4))) for size in ((6, 5), (9,), (3, 2, 4))
    )
    yield call("GroupNormalization", image, weight(4), Fixed(y(4)), num_groups=2)
    yield from (call("MeanVarianceNormalization", image), call("MeanVarianceNormalization", image, axes=[2, 3]))
    yield from (call("LpNormalization", image, p=1), call("LpNormalization", image, axis=1))
    yield call("BatchNormalization", image, *[weight(4)] * 3, Fixed(positive(4)), training_mode=1, outputs=3)
    for kind, gates in ("RNN", 1), ("GRU", 3), ("LSTM", 4):
        count = 3 if kind == "LSTM" else 2

        def layer(
            batch: int = 2, ways: int = 1, *more: Any, kind: str = kind, n: int = 4 * gates, **options: Any
        ) -> Sample:
            weights = weight(ways, n, 3), weight(ways, n, 4), weight(ways, 2 * n)
            return call(kind, x(5, batch, 3), *weights, *more, hidden_size=4, **options)

        yield from (layer(outputs=count), layer(1), layer(2, 1, None, *[y(1, 2, 4) / 3] * (count - 1), outputs=count))
        yield from (
            layer(direction="reverse"),
            layer(2, 2, direction="bidirectional"),
            layer(clip=0.4),
            layer(layout=1),
        )
        yield from (layer(2, 1, Fixed(np.array([5, 2], "i4"))), layer(activations=["Relu"] * min(gates - 1 or 1, 3)))
        if kind != "RNN":
            yield layer(input_forget=1) if kind == "LSTM" else layer(linear_before_reset=1)
        if kind == "LSTM":
            yield layer(2, 1, None, None, None, weight(1, 12))
    q, k, v = x(2, 4, 3, 8) / 3, y(2, 4, 3, 8), positive(2, 4, 3, 8)
    yield from (call("Attention", q, k, v, mask) for mask in (None, y(3, 3), np.tri(3, dtype=bool)))
    yield from (call("Attention", q, k, v, is_causal=1), call("Attention", q, k, v, scale=0.1))
    yield call("Attention", q, k, v, softcap=0.5)
    yield call("Attention", q, k[:, :2], v[:, :2])
    yield call("Attention", *(each.reshape(2, 3, 32) for each in (q, k, v)), q_num_heads=4, kv_num_heads=4)
    yield call("Attention", q, k, v, None, v, k, outputs=3)
    angles = np.cos(x(2, 3, 4)), np.sin(x(2, 3, 4))
    yield from (call("RotaryEmbedding", q, *angles, interleaved=interleaved) for interleaved in (0, 1))
    yield from (call("RotaryEmbedding", q, *(Fixed(each[:batch]) for each in angles)) for batch in (1, 2))
    yield call("RotaryEmbedding", q, weight(6, 4), Fixed(y(6, 4)), indices(6, 2, 3))
    yield from (call("DFT", x(2, 8, 1), None, 1, onesided=half) for half in (0, 1))
    yield from (call("DFT", x(2, 6, 2), None, 1, inverse=inverse) for inverse in (0, 1))
    yield from (call("STFT", x(1, 40, 1), 8, window, 16) for window in (Fixed(positive(16)), None))


def _quantised() -> Iterator[Sample]:
    image, scale, scales = x(*IMAGE), Fixed(np.array(0.05, "f4")), Fixed(positive(4) / 20)
    for dtype in "u1", "i1":
        zero, zeros = Fixed(np.array(3, dtype)), Fixed(np.zeros(4, dtype))
        for kind, data in ("QuantizeLinear", image), ("DequantizeLinear", codes(*IMAGE, dtype=dtype)):
            yield from (call(kind, data, scale, zero), call(kind, data, scales, zeros, axis=1))
        a, b, w = codes(3, 5, dtype=dtype), Fixed(codes(5, 4, dtype=dtype)), Fixed(codes(6, 4, 3, 3, dtype=dtype))
        wide = Fixed(np.array(4, "f4"))
        yield from (call("MatMulInteger", a, b, zero, zero), call("ConvInteger", codes(*IMAGE, dtype=dtype), w, zero))
        yield call("QLinearMatMul", a, scale, zero, b, scale, zero, wide, zero)
        yield call("QLinearConv", codes(*IMAGE, dtype=dtype), scale, zero, w, scale, zero, wide, zero)
    yield from (call("QuantizeLinear", image, scale), call("DynamicQuantizeLinear", image, outputs=3))
