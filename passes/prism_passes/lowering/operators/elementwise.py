"""Elementwise operators. Those that shape arithmetic uses are done on the host when it knows their operands."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from prism_passes.codegen import functions
from prism_passes.codegen.elements import F32, is_small
from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.dialect.node import LARGEST_INLINE_CONSTANT
from prism_passes.dialect.types import BOOL, INT32, INT64, DType
from prism_passes.errors import Refusal
from prism_passes.lowering import dims, views
from prism_passes.lowering.broadcasting import broadcast_shape, broadcast_to, elementwise
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.folds import forbid
from prism_passes.lowering.function import Function
from prism_passes.lowering.registry import lowers, lowers_fused
from prism_passes.lowering.small_types import decoded
from prism_passes.lowering.tensor import Tensor

_Body = Callable[..., Scalar]
_OnHost = Callable[..., Dim]
_HOST_TYPES = (BOOL, INT32, INT64)
_LARGEST_UNROLLED_EXPONENT = 64


def apply(f: Function, dtype: DType, body: _Body, on_host: _OnHost | None, *operands: Tensor) -> Tensor:
    if on_host and dtype in _HOST_TYPES and all(x.known is not None and x.dtype in _HOST_TYPES for x in operands):
        shape = broadcast_shape(f, *(x.shape for x in operands))
        if dims.product(shape) <= LARGEST_INLINE_CONSTANT:
            return _apply_on_host(f, dtype, on_host, operands)
    if not is_small(dtype):
        operands = tuple(decoded(f, x, types.FLOAT32) if is_small(x.dtype) else x for x in operands)

    def in_full_precision(*values: Scalar) -> Scalar:
        return body(*(x.to(F32) if x.element.is_float and x.element.bits < 32 else x for x in values))

    return elementwise(f, dtype, in_full_precision, *operands)


def _apply_on_host(f: Function, dtype: DType, body: _OnHost, operands: Sequence[Tensor]) -> Tensor:
    compute = np.frompyfunc(lambda *numbers: dims.as_int64(body(*map(dims.plain, numbers))), len(operands), 1)
    results = np.asarray(compute(*(x.known for x in operands)), object)
    if dtype == INT32:  # an expression cannot wrap around as the type would
        for expression in itertools.filterfalse(dims.is_static, results.flat):
            f.host.require(dims.fits_int32(expression), "a size overflows int32")
    return f.known(results, dtype)


def _math(name: str) -> _Body:
    def body(x: Scalar) -> Scalar:
        if not x.element.is_float:
            raise Refusal(f"{name} needs a float type")
        return x.apply(f"math.{name}")

    return body


def _chained(combine: Callable[..., object]) -> Callable[..., Scalar]:
    return lambda *operands: functools.reduce(combine, operands)


# Each operator's body on the device, and on the host if shape arithmetic uses it.
_SAME_TYPE: dict[str, tuple[_Body, _OnHost | None]] = {
    "Abs": (abs, lambda a: dims.maximum(a, -a)),
    "Add": (operator.add, operator.add),
    "And": (operator.and_, operator.mul),
    "Atan": (functions.atan, None),
    "BitwiseAnd": (operator.and_, None),
    "BitwiseNot": (operator.invert, None),
    "BitwiseOr": (operator.or_, None),
    "BitwiseXor": (operator.xor, None),
    "Ceil": (_math("ceil"), None),
    "Erf": (functions.erf, None),
    "Exp": (functions.exp, None),
    "Floor": (_math("floor"), None),
    "Log": (functions.log, None),
    "Max": (_chained(Scalar.maximum), _chained(dims.maximum)),
    "Min": (_chained(Scalar.minimum), _chained(dims.minimum)),
    "Mul": (operator.mul, operator.mul),
    "Neg": (operator.neg, operator.neg),
    "Not": (operator.invert, lambda a: 1 - a),
    "Or": (operator.or_, dims.either),
    "Relu": (lambda x: x.maximum(0), None),
    "Round": (_math("roundeven"), None),
    "Sigmoid": (functions.sigmoid, None),
    "Sign": (lambda x: (x > 0).select(1, (x < 0).select(-1, x)), None),
    "Sqrt": (_math("sqrt"), None),
    "Sub": (operator.sub, operator.sub),
    "Tanh": (functions.tanh, None),
    "Xor": (operator.xor, dims.differs),
}
_PREDICATES: dict[str, tuple[_Body, _OnHost | None]] = {
    "Equal": (Scalar.equals, dims.equal),
    "Greater": (operator.gt, lambda a, b: dims.less(b, a)),
    "GreaterOrEqual": (operator.ge, lambda a, b: dims.at_most(b, a)),
    "IsNaN": (Scalar.is_nan, None),
    "Less": (operator.lt, dims.less),
    "LessOrEqual": (operator.le, dims.at_most),
}


def _register(kind: str, body: _Body, on_host: _OnHost | None) -> None:
    @lowers(kind)
    def lower(f: Function, *operands: Tensor) -> Tensor:
        return apply(f, BOOL if kind in _PREDICATES else operands[0].dtype, body, on_host, *operands)


for _kind, _bodies in (_SAME_TYPE | _PREDICATES).items():
    _register(_kind, *_bodies)


@lowers("Where")
def where(f: Function, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    is_settled = condition.constant is not None and condition.count == 1
    if is_settled and (x.known is None or y.known is None):  # IREE can fail on a loop that ignores one of its operands
        chosen = x if np.all(condition.constant) else y
        return broadcast_to(f, chosen, broadcast_shape(f, condition.shape, x.shape, y.shape))
    return apply(f, x.dtype, Scalar.select, dims.select, condition, x, y)


def _periodic(f: Function, x: Tensor, body: _Body) -> Tensor:
    def is_too_large(angle: Scalar) -> Scalar:
        return (abs(angle) > functions.LARGEST_FLOAT64_ANGLE) & (abs(angle) < math.inf)

    if x.dtype == types.FLOAT64:
        forbid(f, x, is_too_large, "a float64 angle is beyond 2^64")
    return apply(f, x.dtype, body, None, x)


@lowers("Sin")
def sin(f: Function, x: Tensor) -> Tensor:
    return _periodic(f, x, functions.sin)


@lowers("Cos")
def cos(f: Function, x: Tensor) -> Tensor:
    return _periodic(f, x, functions.cos)


@lowers("IsInf")
def is_inf(f: Function, x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    def body(value: Scalar) -> Scalar:
        return (value.equals(math.inf) & bool(detect_positive)) | (value.equals(-math.inf) & bool(detect_negative))

    return apply(f, BOOL, body, None, x)


@lowers("Clip")
def clip(f: Function, x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    for bound, body, on_host in (low, Scalar.maximum, dims.maximum), (high, Scalar.minimum, dims.minimum):
        if bound is not None:
            f.host.require_equal(bound.count, 1, "its bounds must be scalars")
            x = apply(f, x.dtype, body, on_host, x, views.reshape(f, bound, []))
    return x


@lowers_fused("AddAndClip")
def add_and_clip(
    f: Function, x: Tensor, addend: Tensor | None, low: Tensor | None, high: Tensor | None, *, is_relu: int
) -> Tensor:
    """Within the kernel that computes `x`, if that can."""
    low = f.known(np.zeros((), x.dtype)) if is_relu else low
    bounds = [bound.constant for bound in (low, high) if bound is not None]
    are_fixed = all(bound is not None and bound.size == 1 for bound in bounds)
    if x.added_and_clipped and are_fixed and (addend is None or dims.same_shape(addend.shape, x.shape)):
        return x.added_and_clipped(addend, _number(low), _number(high))
    return clip(f, x if addend is None else apply(f, x.dtype, operator.add, None, x, addend), low, high)


def _number(x: Tensor | None) -> float | None:
    return None if x is None or x.constant is None else float(x.constant.item())


def _integer_division(f: Function, a: Tensor, b: Tensor, body: _Body, on_host: _OnHost) -> Tensor:
    message = "integer division by zero"
    if b.known is None:
        forbid(f, b, lambda divisor: divisor.equals(0), message)
    else:
        for divisor in b.known.flat:
            f.host.require(dims.differs(dims.plain(divisor), 0), message)
    return apply(f, a.dtype, body, on_host, a, b)


@lowers("Div")
def div(f: Function, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in types.FLOATS:
        return apply(f, a.dtype, operator.truediv, None, a, b)
    return _integer_division(f, a, b, Scalar.safe_quotient, dims.quotient)


@lowers("Mod")
def mod(f: Function, a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    """With `fmod` the result has the dividend's sign, and otherwise the divisor's."""

    def body(x: Scalar, y: Scalar) -> Scalar:
        rest = functions.remainder(x, y) if x.element.is_float else x - x.safe_quotient(y) * y
        if fmod:
            return rest
        rest = (rest.differs(0) & ((rest < 0) ^ (y < 0))).select(rest + y, rest)
        return rest.apply("math.copysign", y) if x.element.is_float else rest

    def on_host(x: Dim, y: Dim) -> Dim:
        rest = x - dims.quotient(x, y) * y
        has_other_sign = dims.select(dims.less(y, 0), dims.less(0, rest), dims.less(rest, 0))
        return rest if fmod else dims.select(has_other_sign, rest + y, rest)

    return apply(f, a.dtype, body, None, a, b) if a.dtype in types.FLOATS else _integer_division(f, a, b, body, on_host)


@lowers("Pow")
def power(f: Function, base: Tensor, exponent: Tensor) -> Tensor:
    fixed = float(exponent.constant.item()) if exponent.constant is not None and exponent.count == 1 else math.nan
    if 0 <= fixed <= _LARGEST_UNROLLED_EXPONENT and fixed.is_integer():
        return apply(f, base.dtype, lambda x, _: functions.fixed_power(x, int(fixed)), None, base, exponent)
    body = functions.real_power if base.dtype in types.FLOATS else functions.integer_power
    return apply(f, base.dtype, body, None, base, exponent)
