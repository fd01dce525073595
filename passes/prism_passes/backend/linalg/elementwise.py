"""Elementwise operators and casts. A number of a small type takes a byte, in the encoding that ml_dtypes gives it."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from prism_passes.analysis import Shaped
from prism_passes.analysis.shapes.elementwise import DIVISION_BY_ZERO
from prism_passes.backend.codegen import functions
from prism_passes.backend.codegen.expressions import F32, F64, FLOAT_LAYOUTS, I32, INDEX, Element, Expr, is_small
from prism_passes.backend.emit import views
from prism_passes.backend.emit.broadcasting import broadcast_to, elementwise
from prism_passes.backend.emit.folds import forbid
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, lowers, require_machine_type
from prism_passes.dialect import types
from prism_passes.dialect.types import BOOL, DType
from prism_passes.errors import Misfit, Refusal

_Body = Callable[..., Expr]
_LARGEST_UNROLLED_EXPONENT = 64


def apply(f: FunctionBuilder, dtype: DType, body: _Body, *operands: TensorValue) -> TensorValue:
    if not is_small(dtype):
        operands = tuple(decoded(f, x, types.FLOAT32) if is_small(x.dtype) else x for x in operands)

    def in_full_precision(*values: Expr) -> Expr:
        return body(*(x.to(F32) if x.element.is_float and x.element.bits < 32 else x for x in values))

    return elementwise(f, dtype, in_full_precision, *operands)


def _math(name: str) -> _Body:
    def body(x: Expr) -> Expr:
        if not x.element.is_float:
            raise Refusal(f"{name} needs a float type")
        return x.apply(f"math.{name}")

    return body


def _chained(combine: Callable[..., object]) -> Callable[..., Expr]:
    return lambda *operands: functools.reduce(combine, operands)


_SAME_TYPE: dict[str, _Body] = {
    "Abs": abs,
    "Add": operator.add,
    "And": operator.and_,
    "Atan": functions.atan,
    "BitwiseAnd": operator.and_,
    "BitwiseNot": operator.invert,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Ceil": _math("ceil"),
    "Erf": functions.erf,
    "Exp": functions.exp,
    "Floor": _math("floor"),
    "Log": functions.log,
    "Max": _chained(Expr.maximum),
    "Min": _chained(Expr.minimum),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.invert,
    "Or": operator.or_,
    "Relu": lambda x: x.maximum(0),
    "Round": _math("roundeven"),
    "Sigmoid": functions.sigmoid,
    "Sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x)),
    "Sqrt": _math("sqrt"),
    "Sub": operator.sub,
    "Tanh": functions.tanh,
    "Xor": operator.xor,
}
_PREDICATES: dict[str, _Body] = {
    "Equal": Expr.equals,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "IsNaN": Expr.is_nan,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}


def _register(kind: str, body: _Body) -> None:
    @lowers(kind)
    def lower(f: FunctionBuilder, *operands: TensorValue) -> TensorValue:
        return apply(f, BOOL if kind in _PREDICATES else operands[0].dtype, body, *operands)


for _kind, _body in (_SAME_TYPE | _PREDICATES).items():
    _register(_kind, _body)


@lowers("Where")
def where(f: FunctionBuilder, condition: TensorValue, x: TensorValue, y: TensorValue, *, result: Shaped) -> TensorValue:
    if (
        condition.constant is not None and condition.count == 1
    ):  # IREE can fail on a loop that ignores one of its operands
        return broadcast_to(f, x if condition.constant.all() else y, result.shape)
    return apply(f, x.dtype, Expr.select, condition, x, y)


def _periodic(f: FunctionBuilder, x: TensorValue, body: _Body) -> TensorValue:
    def is_too_large(angle: Expr) -> Expr:
        return (abs(angle) > functions.LARGEST_FLOAT64_ANGLE) & (abs(angle) < math.inf)

    if x.dtype == types.FLOAT64:
        forbid(f, x, is_too_large, "a float64 angle is beyond 2^64")
    return apply(f, x.dtype, body, x)


@lowers("Sin")
def sin(f: FunctionBuilder, x: TensorValue) -> TensorValue:
    return _periodic(f, x, functions.sin)


@lowers("Cos")
def cos(f: FunctionBuilder, x: TensorValue) -> TensorValue:
    return _periodic(f, x, functions.cos)


@lowers("IsInf")
def is_inf(f: FunctionBuilder, x: TensorValue, *, detect_negative: int, detect_positive: int) -> TensorValue:
    def body(value: Expr) -> Expr:
        return (value.equals(math.inf) & bool(detect_positive)) | (value.equals(-math.inf) & bool(detect_negative))

    return apply(f, BOOL, body, x)


@lowers("Clip")
def clip(f: FunctionBuilder, x: TensorValue, low: TensorValue | None, high: TensorValue | None) -> TensorValue:
    for bound, body in (low, Expr.maximum), (high, Expr.minimum):
        if bound is not None:
            x = apply(f, x.dtype, body, x, views.reshape(f, bound, []))
    return x


def _integer_division(f: FunctionBuilder, a: TensorValue, b: TensorValue, body: _Body) -> TensorValue:
    if b.known is None:
        forbid(f, b, lambda divisor: divisor.equals(0), DIVISION_BY_ZERO)
    return apply(f, a.dtype, body, a, b)


@lowers("Div")
def div(f: FunctionBuilder, a: TensorValue, b: TensorValue) -> TensorValue:
    if a.dtype in types.FLOATS:
        return apply(f, a.dtype, operator.truediv, a, b)
    return _integer_division(f, a, b, Expr.safe_quotient)


@lowers("Mod")
def mod(f: FunctionBuilder, a: TensorValue, b: TensorValue, *, fmod: int) -> TensorValue:
    """With `fmod` the result has the dividend's sign, and otherwise the divisor's."""

    def body(x: Expr, y: Expr) -> Expr:
        rest = functions.remainder(x, y) if x.element.is_float else x - x.safe_quotient(y) * y
        if fmod:
            return rest
        rest = (rest.differs(0) & ((rest < 0) ^ (y < 0))).select(rest + y, rest)
        return rest.apply("math.copysign", y) if x.element.is_float else rest

    return apply(f, a.dtype, body, a, b) if a.dtype in types.FLOATS else _integer_division(f, a, b, body)


@lowers("Pow")
def power(f: FunctionBuilder, base: TensorValue, exponent: TensorValue) -> TensorValue:
    fixed = float(exponent.constant.item()) if exponent.constant is not None and exponent.count == 1 else math.nan
    if 0 <= fixed <= _LARGEST_UNROLLED_EXPONENT and fixed.is_integer():
        return apply(f, base.dtype, lambda x, _: functions.fixed_power(x, int(fixed)), base, exponent)
    body = functions.real_power if base.dtype in types.FLOATS else functions.integer_power
    return apply(f, base.dtype, body, base, exponent)


@lowers("Cast")
def cast(f: FunctionBuilder, x: TensorValue, *, to: int, saturate: int, round_mode: str) -> TensorValue:
    dtype = types.dtype_of(to)
    require_machine_type(dtype)
    if is_small(x.dtype):
        x = decoded(f, x, types.FLOAT32 if is_small(dtype) else dtype)
    if is_small(dtype):
        return encoded(f, x, dtype, saturate, round_mode)
    return apply(f, dtype, lambda value: value, x)


@lowers("BitCast")
def bit_cast(f: FunctionBuilder, x: TensorValue, *, to: int) -> TensorValue:
    dtype = types.dtype_of(to)
    require_machine_type(dtype)
    if len({bits_of(each) if is_small(each) else 8 * each.itemsize for each in (x.dtype, dtype)}) != 1:
        raise Misfit("its input and output types differ in width")

    def body(value: Expr) -> Expr:
        if dtype.itemsize == 1:
            return value.to(Element.of(np.dtype(np.uint8)))
        return value.reinterpreted(Element.of(dtype))

    return elementwise(f, dtype, body, x)


_BYTE = Element.of(np.dtype(np.uint8))


def _is_integer(dtype: DType) -> bool:
    return "int" in dtype.name


def _info(dtype: DType) -> Any:
    return (ml_dtypes.iinfo if _is_integer(dtype) else ml_dtypes.finfo)(dtype)


def bits_of(dtype: DType) -> int:
    return int(_info(dtype).bits)


def decoded(f: FunctionBuilder, x: TensorValue, dtype: DType) -> TensorValue:
    """Looked up in a table of every code's value."""
    codes = (np.arange(256) % 2 ** bits_of(x.dtype)).astype(np.uint8).view(x.dtype)
    with np.errstate(all="ignore"):
        table = f.known(codes.astype(np.int8 if _is_integer(x.dtype) else np.float32).astype(dtype))
    return elementwise(f, dtype, lambda code: f.extract(table, [code.to(_BYTE).to(INDEX)]), x)


def encoded(f: FunctionBuilder, x: TensorValue, dtype: DType, saturate: int, round_mode: str) -> TensorValue:
    def code(value: Expr) -> Expr:
        if _is_integer(dtype) and not value.element.is_float:
            return value.to(I32) & (1 << bits_of(dtype)) - 1
        value = value.to(F64 if value.element.bits == 64 else F32)
        if _is_integer(dtype):  # out of range is undefined; ONNX's tests expect 0
            fits: Expr = (value > _info(dtype).min - 1) & (value < _info(dtype).max + 1)
            return fits.select(value, 0).to(I32) & (1 << bits_of(dtype)) - 1
        if dtype == ml_dtypes.float8_e8m0fnu:
            return _power_of_two(value, saturate, round_mode)
        return _nearest_float(value, dtype, saturate)

    return elementwise(f, dtype, lambda value: code(value).to(_BYTE), x)


def _nearest_float(x: Expr, dtype: DType, saturate: int) -> Expr:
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


def _power_of_two(x: Expr, saturate: int, round_mode: str) -> Expr:
    integer, fraction_bits, bias = FLOAT_LAYOUTS[x.element]
    carries = {"down": 0, "nearest": 2 ** (fraction_bits - 1), "up": 2**fraction_bits - 1}
    if round_mode not in carries:
        raise Misfit(f"round_mode is '{round_mode}', but must be 'up', 'down' or 'nearest'")
    code: Expr = ((abs(x).reinterpreted(integer) + carries[round_mode]) >> fraction_bits) + (127 - bias)
    if saturate:
        return x.is_nan().select(255, code.maximum(0).minimum(254))
    return (x.is_nan() | x.equals(0) | (code < 0)).select(255, code.minimum(255))
