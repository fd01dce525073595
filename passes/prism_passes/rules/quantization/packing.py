"""Pack, Unpack and DequantizePacked. GGUF's blocks are decoded by looking their bytes up in tables."""

import math
from collections.abc import Callable

import numpy as np

from prism_passes.dialect.types import FLOAT32, INT32, INT64, Array, dtype_of
from prism_passes.rewrite import Tensor, concat, constant, decomposition, op, require
from prism_passes.rules.idioms import padded_at_end, product, with_size


def _layout(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    radix, group_size = (2**bits, 1) if bits else (radix or 0, group_size or 0)
    require(radix > 1 and group_size > 0, "it needs either bits, or radix and group_size")
    return radix, group_size, (radix**group_size - 1).bit_length()


def _split(numbers: Tensor, radix: int, count: int) -> Tensor:
    """Each number of the last axis becomes its digits, lowest first."""
    if count == 1:
        return numbers
    digits = op.Mod(numbers.unsqueeze(numbers.rank) // np.array([radix**place for place in range(count)]), radix)
    return digits.reshape(with_size(numbers, -1, numbers.shape[-1] * count))


def _joined(digits: Tensor, radix: int, count: int) -> Tensor:
    """The reverse of `_split`. Zeros complete the last number."""
    if count == 1:
        return digits
    length = (digits.shape[-1] + (count - 1)) // count
    padded = padded_at_end(digits, -1, length * count - digits.shape[-1])
    rows = padded.reshape([product(with_size(digits, -1, length)), count])
    return (rows @ np.array([[radix**place] for place in range(count)])).reshape(with_size(digits, -1, length))


@decomposition("Pack", since=29)
def bits_of_groups_as_words(
    x: Tensor, *, axis: int, bits: int | None, radix: int | None, group_size: int | None, output_type: int
) -> Tensor:
    radix, group_size, width = _layout(bits, radix, group_size)
    groups = _joined(x.cast(INT64).move(axis, -1), radix, group_size)
    return _joined(_split(groups, 2, width), 2, 8 * dtype_of(output_type).itemsize).move(-1, axis)


@decomposition("Unpack", since=29)
def bits_of_words_as_groups(
    x: Tensor, count: Tensor, *, axis: int, bits: int | None, radix: int | None, group_size: int | None
) -> Tensor:
    radix, group_size, width = _layout(bits, radix, group_size)
    groups = _joined(_split(x.cast(INT64).move(axis, -1), 2, 8 * x.dtype.itemsize), 2, width)
    return _split(groups, radix, group_size).slice(x.rank - 1, 0, count).move(-1, axis)


BYTES = np.arange(256)


def looked_up(table: Array, data: Tensor) -> Tensor:
    return op.Gather(constant(table, FLOAT32), data.cast(INT32))


def bit_fields(data: Tensor, bits: int, levels: Array | None = None) -> Tensor:
    """The bit fields of each byte along a new last axis, lowest first, or the levels that they stand for."""
    codes = (BYTES[:, None] >> np.arange(0, 8, bits)) % 2**bits
    return looked_up(codes if levels is None else levels[codes], data)


def unpacked(data: Tensor, bits: int) -> Tensor:
    """The last axis with its bytes split into fields, lowest first, as float32."""
    if bits == 8:
        return data.cast(FLOAT32)
    return bit_fields(data, bits).resized([*[None] * (data.rank - 1), data.shape[-1] * (8 // bits)])


_NONLINEAR_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_TWICE_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])


class _Blocks:
    """Reads the parts of a format one after the other, from all blocks at once. Each is a matrix, a row per block."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows.cast(INT32)
        self._offset = 0

    def raw(self, count: int) -> Tensor:
        self._offset += count
        return self._rows.slice(1, self._offset - count, self._offset)

    def signed(self, count: int) -> Tensor:
        return looked_up(BYTES.astype(np.int8), self.raw(count))

    def half(self) -> Tensor:
        """Under one high byte, float16 values are evenly spaced."""
        low, high = self.raw(1), self.raw(1)
        with np.errstate(invalid="ignore"):
            first, second = ((256 * BYTES + n).astype(np.uint16).view(np.float16).astype(FLOAT32) for n in (0, 1))
            base, step = looked_up(first, high), looked_up(second - first, high)
        return op.Where(low < 1, base, base + low.cast(FLOAT32) * step)

    def planes(self, count: int, bits: int, width: int, levels: Array | None = None) -> Tensor:
        """In each run of `width` bytes, the lowest fields of all come first, then the next."""
        runs = self.raw(count).resized([None, count // width, width])
        return bit_fields(runs, bits, levels).swap(2, 3).resized([None, count * 8 // bits])


def _scaled(codes: Tensor, scales: Tensor, minima: Tensor | None = None) -> Tensor:
    """Each scale and minimum covers an equal stretch of the block."""
    length, count = codes.shape[1], scales.shape[1]
    values = scales.unsqueeze(2) * codes.resized([None, count, length // count])
    return (values if minima is None else values - minima.unsqueeze(2)).resized([None, length])


def _five_bits(blocks: _Blocks) -> Tensor:
    return 16 * blocks.planes(4, 1, 1) + blocks.planes(16, 4, 16)


def _with_minimum(blocks: _Blocks, codes: Callable[[_Blocks], Tensor]) -> Tensor:
    scale, minimum = blocks.half(), blocks.half()
    return scale * codes(blocks) + minimum


def _q8_1(blocks: _Blocks) -> Tensor:
    scale, _ = blocks.half(), blocks.half()
    return scale * blocks.signed(32)


def _q2_k(blocks: _Blocks) -> Tensor:
    both, codes = blocks.planes(16, 4, 16), blocks.planes(64, 2, 32)
    return _scaled(codes, blocks.half() * both.slice(1, 0, 16), blocks.half() * both.slice(1, 16))


def _q3_k(blocks: _Blocks) -> Tensor:
    codes = 4 * blocks.planes(32, 1, 32) + blocks.planes(64, 2, 32) - 4
    scales = blocks.planes(8, 4, 8) + 16 * blocks.planes(4, 2, 4) - 32
    return _scaled(codes, blocks.half() * scales)


def _with_six_bit_scales(blocks: _Blocks, codes: Callable[[_Blocks], Tensor]) -> Tensor:
    """Four scales and four minima have a byte each. Its top bits belong to the other four, which share four bytes."""
    scale_unit, minimum_unit = blocks.half(), blocks.half()
    scale_bytes, minimum_bytes, shared = blocks.raw(4), blocks.raw(4), blocks.raw(4)

    def all_eight(own: Tensor, low_bits: Array) -> Tensor:
        last_four = looked_up(BYTES // 64 * 16, own) + looked_up(low_bits, shared)
        return concat([looked_up(BYTES % 64, own), last_four], 1)

    scales = scale_unit * all_eight(scale_bytes, BYTES % 16)
    minima = minimum_unit * all_eight(minimum_bytes, BYTES // 16)
    return _scaled(codes(blocks), scales, minima)


def _q5_k(blocks: _Blocks) -> Tensor:
    return _with_six_bit_scales(blocks, lambda b: 16 * b.planes(32, 1, 32) + b.planes(128, 4, 32))


def _q6_k(blocks: _Blocks) -> Tensor:
    codes = blocks.planes(128, 4, 64) + 16 * blocks.planes(64, 2, 32) - 32
    return _scaled(codes, blocks.signed(16) * blocks.half())


def _iq4_xs(blocks: _Blocks) -> Tensor:
    scales = blocks.half() * (16 * blocks.planes(2, 2, 1) + blocks.planes(4, 4, 1) - 32)
    return _scaled(blocks.planes(128, 4, 16, _NONLINEAR_LEVELS), scales)


def _nvfp4(blocks: _Blocks) -> Tensor:
    exponent, fraction = BYTES // 8 % 16, BYTES % 8 / 8
    halved = np.where(exponent == 0, fraction / 128, (1 + fraction) * 2.0 ** (exponent - 8)) * (BYTES != 127)
    scales = looked_up(halved, blocks.raw(4))
    return _scaled(blocks.planes(32, 4, 8, _TWICE_FLOAT4), scales)


# The elements and the bytes of a block, and how it is read.
FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Tensor]]] = {
    "gguf:q1_0": (128, 18, lambda b: b.half() * b.planes(16, 1, 1, np.array([-1, 1]))),
    "gguf:q2_0": (64, 18, lambda b: b.half() * (b.planes(16, 2, 1) - 1)),
    "gguf:q4_0": (32, 18, lambda b: b.half() * (b.planes(16, 4, 16) - 8)),
    "gguf:q4_1": (32, 20, lambda b: _with_minimum(b, lambda b: b.planes(16, 4, 16))),
    "gguf:q5_0": (32, 22, lambda b: b.half() * (_five_bits(b) - 16)),
    "gguf:q5_1": (32, 24, lambda b: _with_minimum(b, _five_bits)),
    "gguf:q8_0": (32, 34, lambda b: b.half() * b.signed(32)),
    "gguf:q8_1": (32, 36, _q8_1),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b: _with_six_bit_scales(b, lambda b: b.planes(128, 4, 32))),
    "gguf:q5_k": (256, 176, _q5_k),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:iq4_nl": (32, 18, lambda b: b.half() * b.planes(16, 4, 16, _NONLINEAR_LEVELS)),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq2_0": (256, 66, lambda b: (b.planes(64, 2, 32) - 1) * b.half()),
    "gguf:mxfp4": (32, 17, lambda b: looked_up(2.0 ** (BYTES - 128), b.raw(1)) * b.planes(16, 4, 16, _TWICE_FLOAT4)),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


@decomposition("DequantizePacked", since=29)
def decoded_blocks(x: Tensor, *, format: str, shape: list[int], output_dtype: int) -> Tensor:
    require(format in FORMATS, f"its format {format} has no rule")
    if 0 in shape:
        return constant(np.zeros(shape), FLOAT32)
    length, size, decode = FORMATS[format]
    return decode(_Blocks(x.reshape([math.prod(shape) // length, size]))).reshape(shape)
