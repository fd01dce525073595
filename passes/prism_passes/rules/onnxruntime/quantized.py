"""The operators that onnxruntime's quantisers write."""

from collections.abc import Sequence

from prism_passes.dialect.types import FLOAT32
from prism_passes.errors import Refusal
from prism_passes.rewrite import MICROSOFT, Tensor, concat, constant, decomposition, op, outputs_of, require
from prism_passes.rules.idioms import plus, scalar
from prism_passes.rules.onnxruntime.attention import MASKED, projected_self_attention
from prism_passes.rules.onnxruntime.normalization import layer_norm_of_embeddings
from prism_passes.rules.quantization.linear import broadcastable, centered, requantized, rounded_and_saturated
from prism_passes.rules.spatial.windows import with_one_padding


def _dequantized(x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return op.DequantizeLinear(x, scalar(scale), None if zero_point is None else scalar(zero_point))


def _quantized(x: Tensor, scale: Tensor, zero_point: Tensor | None, like: Tensor) -> Tensor:
    return op.QuantizeLinear(x, scalar(scale), constant(0, like.dtype) if zero_point is None else scalar(zero_point))


@decomposition("QuantizeLinear", domain=MICROSOFT, widen=True)
def standard_quantization(x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1) -> Tensor:
    if zero_point is None or zero_point.dtype.itemsize == 1:
        return op.QuantizeLinear(x, scale, zero_point, axis=axis)
    # The standard has 16 bits only from opset 21, and this operator is used in order to do without it.
    return rounded_and_saturated(x, scale, zero_point, axis=axis, block_size=0, output_dtype=0, precision=0, saturate=1)


@decomposition("DequantizeLinear", domain=MICROSOFT, widen=True)
def standard_dequantization(x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1) -> Tensor:
    if x.dtype.itemsize == 2:
        return centered(x, zero_point, axis) * broadcastable(scale, x, axis)
    return op.DequantizeLinear(x, scale, zero_point, axis=axis)


@decomposition("MatMulIntegerToFloat", domain=MICROSOFT, widen=True)
def scaled_integer_product(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """A vector of scales applies to the columns, whichever operand it is given for."""
    result = op.MatMulInteger(a, b, a_zero_point, b_zero_point).cast(FLOAT32) * (a_scale * b_scale)
    return plus(result, bias)


@decomposition("DynamicQuantizeMatMul", domain=MICROSOFT, widen=True)
def product_of_quantized_input(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero_point: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, a_scale, a_zero_point = outputs_of("DynamicQuantizeLinear", 3, a)
    return scaled_integer_product(codes, b, a_scale, b_scale, a_zero_point, b_zero_point, bias)


@decomposition("QGemm", domain=MICROSOFT)
def requantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """Without a zero point the result is in float32, and is not rounded."""
    sums = op.MatMulInteger(a.swap(0, 1) if transA else a, b.swap(0, 1) if transB else b, a_zero_point, b_zero_point)
    sums, scale = plus(sums, c), alpha * a_scale * b_scale
    y_scale = constant(1, FLOAT32) if y_scale is None else y_scale
    if y_zero_point is None:
        return sums.cast(FLOAT32) * (scale / y_scale)
    return requantized(sums, scale, y_scale, y_zero_point)


def _register_binary(kind: str) -> None:
    @decomposition(f"QLinear{kind}", domain=MICROSOFT)
    def in_float32(
        a: Tensor,
        a_scale: Tensor,
        a_zero_point: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero_point: Tensor | None,
        c_scale: Tensor,
        c_zero_point: Tensor | None = None,
    ) -> Tensor:
        (result,) = outputs_of(kind, 1, _dequantized(a, a_scale, a_zero_point), _dequantized(b, b_scale, b_zero_point))
        return _quantized(result, c_scale, c_zero_point, a)


for _kind in "Add", "Mul":
    _register_binary(_kind)


@decomposition("QLinearSigmoid", domain=MICROSOFT)
def sigmoid_in_float32(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None, y_scale: Tensor, y_zero_point: Tensor | None = None
) -> Tensor:
    return _quantized(op.Sigmoid(_dequantized(x, x_scale, x_zero_point)), y_scale, y_zero_point, x)


@decomposition("QLinearLeakyRelu", domain=MICROSOFT)
def leaky_relu_in_float32(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _quantized(op.LeakyRelu(_dequantized(x, x_scale, x_zero_point), alpha=alpha), y_scale, y_zero_point, x)


@decomposition("QLinearSoftmax", domain=MICROSOFT)
def softmax_in_float32(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    """Its attribute `opset` says whose Softmax it is: before 13, that spans every axis from `axis` on."""
    values = _dequantized(x, x_scale, x_zero_point)
    if opset < 13:
        return _quantized(op.Softmax(op.Flatten(values, axis=axis), axis=1).reshape_like(x), y_scale, y_zero_point, x)
    return _quantized(op.Softmax(values, axis=axis), y_scale, y_zero_point, x)


@decomposition("QLinearGlobalAveragePool", domain=MICROSOFT)
def mean_in_float32(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor, y_scale: Tensor, y_zero_point: Tensor, *, channels_last: int = 0
) -> Tensor:
    values = _dequantized(x, x_scale, x_zero_point)
    means = values.mean(range(1, x.rank - 1)) if channels_last else op.GlobalAveragePool(values)
    return _quantized(means, y_scale, y_zero_point, x)


@decomposition("QLinearAveragePool", domain=MICROSOFT)
def pooling_in_float32(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    require(
        not (ceil_mode and count_include_pad), "onnxruntime's ceil_mode with count_include_pad is not the standard's"
    )
    values = _dequantized(x, x_scale, x_zero_point)
    means = op.AveragePool(
        values.move(-1, 1) if channels_last else values,
        kernel_shape=kernel_shape,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        strides=strides,
        **with_one_padding(auto_pad=auto_pad, pads=pads),
    )
    return _quantized(means.move(1, -1) if channels_last else means, y_scale, y_zero_point, x)


@decomposition("QLinearConcat", domain=MICROSOFT)
def concatenation_in_float32(y_scale: Tensor, y_zero_point: Tensor, *triples: Tensor, axis: int) -> Tensor:
    require(triples and len(triples) % 3 == 0, "each of its tensors needs a scale and a zero point")
    parts = [_dequantized(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _quantized(concat(parts, axis), y_scale, y_zero_point, y_zero_point)


@decomposition("QLinearWhere", domain=MICROSOFT)
def choice_in_float32(
    condition: Tensor,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    z_scale: Tensor,
    z_zero_point: Tensor,
) -> Tensor:
    chosen = op.Where(condition, _dequantized(x, x_scale, x_zero_point), _dequantized(y, y_scale, y_zero_point))
    return _quantized(chosen, z_scale, z_zero_point, x)


@decomposition("QAttention", domain=MICROSOFT, widen=True)
def attention_of_integer_projection(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    x_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = MASKED,
    unidirectional: int = 0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor | None]:
    return projected_self_attention(
        _dequantized(x, x_scale, x_zero_point),
        centered(weights, weight_zero_point, 1) * weight_scale,
        bias,
        mask_index,
        past,
        num_heads=num_heads,
        scale=scale,
        mask_filter_value=mask_filter_value,
        unidirectional=unidirectional,
        do_rotary=do_rotary,
        past_present_share_buffer=past_present_share_buffer,
        wanted=wanted,
    )


@decomposition("QEmbedLayerNormalization", domain=MICROSOFT)
def layer_norm_of_dequantized_embeddings(
    input_ids: Tensor, segment_ids: Tensor | None, *others: Tensor | None, epsilon: float = 1e-12
) -> list[Tensor | None]:
    require(len(others) == 16, "it needs 18 inputs")
    tables, mask, scales, zero_points = others[:5], others[5], others[6:11], others[11:]
    words, places, segments, gamma, beta = (
        None if table is None or scale is None else _dequantized(table, scale, zero_point)
        for table, scale, zero_point in zip(tables, scales, zero_points, strict=True)
    )
    if words is None or places is None or gamma is None or beta is None:
        raise Refusal("only its segments and its mask are optional")
    return layer_norm_of_embeddings(input_ids, segment_ids, words, places, segments, gamma, beta, mask, epsilon=epsilon)
