"""Floats of up to 8 bits and integers of up to 4. Each number takes a byte, in the encoding that ml_dtypes gives it."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from prism_passes.codegen.elements import F32, F64, FLOAT_LAYOUTS, I32, INDEX, Element
from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect.types import DType
from prism_passes.errors import Misfit
from prism_passes.lowering.broadcasting import elementwise
from prism_passes.lowering.function import Function
from prism_passes.lowering.tensor import Tensor

_BYTE = Element.of(np.dtype(np.uint8))


def _is_integer(dtype: DType) -> bool:
    return "int" in dtype.name


def _info(dtype: DType) -> Any:
    return (ml_dtypes.iinfo if _is_integer(dtype) else ml_dtypes.finfo)(dtype)


def bits_of(dtype: DType) -> int:
    return int(_info(dtype).bits)


def decoded(f: Function, x: Tensor, dtype: DType) -> Tensor:
    """Looked up in a table of every code's value."""
    codes = (np.arange(256) % 2 ** bits_of(x.dtype)).astype(np.uint8).view(x.dtype)
    with np.errstate(all="ignore"):
        table = f.known(codes.astype(np.int8 if _is_integer(x.dtype) else np.float32).astype(dtype))
    return elementwise(f, dtype, lambda code: f.extract(table, [code.to(_BYTE).to(INDEX)]), x)


def encoded(f: Function, x: Tensor, dtype: DType, saturate: int, round_mode: str) -> Tensor:
    def code(value: Scalar) -> Scalar:
        if _is_integer(dtype) and not value.element.is_float:
            return value.to(I32) & (1 << bits_of(dtype)) - 1
        value = value.to(F64 if value.element.bits == 64 else F32)
        if _is_integer(dtype):  # out of range is undefined; ONNX's tests expect 0
            fits: Scalar = (value > _info(dtype).min - 1) & (value < _info(dtype).max + 1)
            return fits.select(value, 0).to(I32) & (1 << bits_of(dtype)) - 1
        if dtype == ml_dtypes.float8_e8m0fnu:
            return _power_of_two(value, saturate, round_mode)
        return _nearest_float(value, dtype, saturate)

    return elementwise(f, dtype, lambda value: code(value).to(_BYTE), x)


def _nearest_float(x: Scalar, dtype: DType, saturate: int) -> Scalar:
    def code_of(number: float) -> int:
        with np.errstate(all="ignore"):
            return int(np.array(number, np.float32).astype(dtype).view(np.uint8))

    info, (integer, fraction_bits, bias) = _info(dtype), FLOAT_LAYOUTS[x.element]
    size, largest = abs(x).minimum(2 * float(info.max)), code_of(float(info.max))
    exponent = ((size.reinterpreted(integer) >> fraction_bits) - bias).maximum(info.minexp)
    scale = ((info.nmant + bias - exponent) << fraction_bits).reinterpreted(x.element)
    # The significand's leading 1 raises the exponent's field by one, and so does rounding up to the next power.
    code = ((exponent - info.minexp) << info.nmant) + (size * scale).apply("math.roundeven").to(integer)
    code = (code > largest).select(largest if saturate else code_of(math.inf), code)
    has_sign = x.reinterpreted(integer) < 0
    if code_of(-0.0) == 0:
        has_sign = has_sign & code.differs(0)
    return x.is_nan().select(code_of(math.nan), has_sign.select(code | 2 ** (info.bits - 1), code))


def _power_of_two(x: Scalar, saturate: int, round_mode: str) -> Scalar:
    integer, fraction_bits, bias = FLOAT_LAYOUTS[x.element]
    carries = {"down": 0, "nearest": 2 ** (fraction_bits - 1), "up": 2**fraction_bits - 1}
    if round_mode not in carries:
        raise Misfit(f"round_mode is '{round_mode}', but must be 'up', 'down' or 'nearest'")
    code: Scalar = ((abs(x).reinterpreted(integer) + carries[round_mode]) >> fraction_bits) + (127 - bias)
    if saturate:
        return x.is_nan().select(255, code.maximum(0).minimum(254))
    return (x.is_nan() | x.equals(0) | (code < 0)).select(255, code.minimum(255))
