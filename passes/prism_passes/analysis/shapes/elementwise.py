"""Elementwise operators. Those that shape arithmetic uses are followed element by element."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from prism_passes.analysis import Dim, dims
from prism_passes.analysis.polynomials import plain
from prism_passes.analysis.shaped import Constraints, Shaped, infers, is_small
from prism_passes.dialect import types
from prism_passes.dialect.types import BOOL, INT32, INT64, DType

_Formula = Callable[..., Dim]
_FOLLOWED_TYPES = (BOOL, INT32, INT64)
DIVISION_BY_ZERO = "integer division by zero"


def _applied(c: Constraints, dtype: DType, formula: _Formula | None, *operands: Shaped) -> Shaped:
    shape = c.broadcast(*(x.shape for x in operands))
    are_known = all(x.known is not None and x.dtype in _FOLLOWED_TYPES for x in operands)
    if not (formula and are_known and dtype in _FOLLOWED_TYPES and is_small(shape)):
        return Shaped(dtype, shape)
    compute = np.frompyfunc(lambda *numbers: dims.as_int64(formula(*map(plain, numbers))), len(operands), 1)
    results = np.asarray(compute(*(x.known for x in operands)), object)
    if dtype == INT32:  # an expression cannot wrap around as the type would
        for expression in itertools.filterfalse(dims.is_static, results.flat):
            c.require(dims.fits_int32(expression), "a size overflows int32")
    return Shaped.of(results, dtype)


_SAME_TYPE: dict[str, _Formula | None] = {
    **dict.fromkeys(("Atan", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Ceil", "Cos", "Erf", "Exp")),
    **dict.fromkeys(("Floor", "Log", "Pow", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sqrt", "Tanh")),
    "Abs": lambda a: dims.maximum(a, -a),
    "Add": operator.add,
    "And": operator.mul,
    "Max": lambda *operands: functools.reduce(dims.maximum, operands),
    "Min": lambda *operands: functools.reduce(dims.minimum, operands),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "Or": dims.either,
    "Sub": operator.sub,
    "Xor": dims.differs,
}
_PREDICATES: dict[str, _Formula | None] = {
    **dict.fromkeys(("IsInf", "IsNaN")),
    "Equal": dims.equal,
    "Greater": lambda a, b: dims.less(b, a),
    "GreaterOrEqual": lambda a, b: dims.at_most(b, a),
    "Less": dims.less,
    "LessOrEqual": dims.at_most,
}
ELEMENTWISE = (*_SAME_TYPE, *_PREDICATES, "Cast", "Clip", "Div", "Mod", "Where")


def _register(kind: str, formula: _Formula | None) -> None:
    @infers(kind)
    def infer(c: Constraints, *operands: Shaped, **_: Any) -> Shaped:
        return _applied(c, BOOL if kind in _PREDICATES else operands[0].dtype, formula, *operands)


for _kind, _formula in (_SAME_TYPE | _PREDICATES).items():
    _register(_kind, _formula)


@infers("Where")
def where(c: Constraints, condition: Shaped, x: Shaped, y: Shaped) -> Shaped:
    return _applied(c, x.dtype, dims.select, condition, x, y)


@infers("Clip", since=11)
def clip(c: Constraints, x: Shaped, low: Shaped | None, high: Shaped | None) -> Shaped:
    for bound, formula in (low, dims.maximum), (high, dims.minimum):
        if bound is not None:
            c.require_equal(bound.count, 1, "its bounds must be scalars")
            x = _applied(
                c,
                x.dtype,
                formula,
                x,
                Shaped(bound.dtype, (), None if bound.known is None else bound.known.reshape(())),
            )
    return x


def _divided(c: Constraints, a: Shaped, b: Shaped, formula: _Formula) -> Shaped:
    for divisor in b.known.flat if b.known is not None and b.dtype.kind in "iu" else ():
        c.require(dims.differs(plain(divisor), 0), DIVISION_BY_ZERO)
    return _applied(c, a.dtype, formula, a, b)


@infers("Div")
def div(c: Constraints, a: Shaped, b: Shaped) -> Shaped:
    return _divided(c, a, b, dims.quotient)


@infers("Mod")
def mod(c: Constraints, a: Shaped, b: Shaped, *, fmod: int) -> Shaped:
    def remainder(x: Dim, y: Dim) -> Dim:
        rest = x - dims.quotient(x, y) * y
        has_other_sign = dims.select(dims.less(y, 0), dims.less(0, rest), dims.less(rest, 0))
        return rest if fmod else dims.select(has_other_sign, rest + y, rest)

    return _divided(c, a, b, remainder)


def _cast(c: Constraints, x: Shaped, dtype: DType) -> Shaped:
    if dtype == x.dtype:
        return x
    if x.constant is not None and types.is_plain(x.dtype) and types.is_plain(dtype):
        with np.errstate(all="ignore"):
            return Shaped.of(x.constant.astype(dtype))
    return _applied(c, dtype, lambda a: dims.differs(a, 0) if dtype == BOOL else a, x)


@infers("Cast")
def cast(c: Constraints, x: Shaped, *, to: int, **_: Any) -> Shaped:
    return _cast(c, x, types.dtype_of(to))


@infers("CastLike")
def cast_like(c: Constraints, x: Shaped, like: Shaped, **_: Any) -> Shaped:
    return _cast(c, x, like.dtype)
