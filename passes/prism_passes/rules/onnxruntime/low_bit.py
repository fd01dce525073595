"""onnxruntime's operators on weights of a few bits, with a scale for each block."""

import numpy as np

from prism_passes.dialect.types import FLOAT32, INT32, INT64
from prism_passes.rewrite import MICROSOFT, Tensor, constant, decomposition, full, op, require
from prism_passes.rules.idioms import along, flat, from_front, plus, with_size
from prism_passes.rules.quantization.linear import broadcastable
from prism_passes.rules.quantization.packing import unpacked

# The value of each code in bitsandbytes' two formats. The second is made of quantiles of the normal distribution.
_FP4 = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
_NF4 = [
    *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
]
_BNB4_CODES = {0: [*_FP4, *(-value for value in _FP4)], 1: _NF4}


@decomposition("MatMulNBits", domain=MICROSOFT, widen=True)
def product_with_dequantized_blocks(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    block_of_row: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """accuracy_level only permits a runtime to round the input, which this never does."""
    require(bits in (2, 4, 8) and not weight_prepacked, "its weights must have 2, 4 or 8 bits, in the portable layout")
    blocks = -(-K // block_size)

    def per_weight(values: Tensor) -> Tensor:
        if block_of_row is None:
            return values.reshape([N, blocks, 1])
        return op.Gather(values.reshape([N, blocks]), block_of_row.slice(0, 0, K), axis=1)

    def by_column(values: Tensor) -> Tensor:
        matrix = values.reshape([N, blocks * block_size])
        return matrix if blocks * block_size == K else matrix.slice(1, 0, K)

    if 0 in (b.type.shape or ()):  # an omitted projection
        result = full(with_size(a, -1, N), 0, a.dtype)
    else:
        if zero_points is not None and zero_points.dtype == np.uint8:
            zero_points = unpacked(zero_points.reshape([N, -(-blocks * bits // 8)]), bits).slice(1, 0, blocks)
        codes = unpacked(b.reshape([N, blocks, block_size * bits // 8]), bits)
        codes = codes if block_of_row is None else by_column(codes)
        zero = 2 ** (bits - 1) if zero_points is None else per_weight(zero_points)
        weights = (codes - zero) * per_weight(scales)
        result = a @ (by_column(weights) if block_of_row is None else weights).swap(0, 1)
    return plus(result, bias)


@decomposition("GatherBlockQuantized", domain=MICROSOFT, widen=True)
def dequantized_rows(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only the chosen rows are dequantised. An index out of range gives zeros."""
    axis = gather_axis % data.rank
    blocked = quantize_axis % data.rank
    is_packed = data.dtype == np.uint8
    listed = flat(indices.cast(INT64))
    count = data.shape[axis]
    is_valid = (listed < count) & (listed > -1 - count)
    rows = from_front(listed, count) * is_valid.cast(INT64)

    def chosen(table: Tensor) -> Tensor:
        if table.dtype == np.uint8:
            return unpacked(op.Gather(table, rows, axis=axis), bits)
        return op.Gather(table.cast(FLOAT32), rows, axis=axis)

    codes = chosen(data)

    def per_code(table: Tensor) -> Tensor:
        if axis == blocked:
            return op.Gather(table.cast(FLOAT32), rows // (block_size or count), axis=axis)
        if "float" in data.dtype.name:  # whose scales may be shared between rows
            table = table.expand(with_size(table, axis, count))
        return broadcastable(chosen(table), codes, blocked, block_size)

    require(axis != blocked or not is_packed or bits == 8, "packed codes cannot be gathered along their blocks")
    middle = 2 ** (bits - 1) if is_packed else 0
    zero = middle if zero_points is None else per_code(zero_points)
    values = op.Where(along(is_valid, axis, data.rank), (codes - zero) * per_code(scales), 0)
    return values.reshape(with_size(codes, axis, *indices.shape))


@decomposition("MatMulBnb4", domain=MICROSOFT, widen=True)
def product_with_looked_up_codes(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    """The blocks run on through the flattened [N, K] weights. A byte holds two codes, the first in its high half."""
    require(quant_type in _BNB4_CODES, "its quant_type must be 0, for FP4, or 1, for NF4")
    require(block_size > 0 and block_size % 2 == 0, "its block_size must be positive and even")
    require(transB == 1, "with transB = 0, onnxruntime does not compute what its schema says")
    values = np.array(_BNB4_CODES[quant_type])
    pairs = constant(np.stack([values.repeat(16), np.tile(values, 16)], axis=1), a.dtype)
    blocks, stored = -(-N * K // block_size), (N * K + 1) // 2 * 2
    codes = op.Gather(pairs, flat(b).slice(0, 0, stored // 2).cast(INT32), axis=0).reshape([stored])
    if missing := blocks * block_size - stored:
        codes = op.Concat(codes, full([missing], 0, a.dtype), axis=0)
    scaled = codes.reshape([blocks, block_size]) * flat(absmax).slice(0, 0, blocks).reshape([blocks, 1])
    weights = (flat(scaled).slice(0, 0, N * K) if N * K % block_size else scaled).reshape([N, K])
    return a @ weights.swap(0, 1)
