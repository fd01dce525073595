"""Cast and CastLike."""

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import FLOAT32, INT32
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, constant, op
from prism_passes.rules.idioms.refusals import only_if


@decomposition("CastLike", since=15)
def cast_to_known_type(x: Tensor, like: Tensor, *, saturate: int, round_mode: str) -> Tensor:
    return op.Cast(x, to=types.code_of(like.dtype), saturate=saturate, round_mode=round_mode)


@decomposition("Cast")
def through_signed_of_same_width(x: Tensor, *, to: int, saturate: int, round_mode: str) -> Tensor:
    """Both casts keep the low bits."""
    unsigned = types.dtype_of(to)
    signed = np.dtype(f"i{unsigned.itemsize}")
    only_if(unsigned.kind == "u" and x.dtype.kind in "bi" and x.dtype != signed, "it makes no integer unsigned")
    return x.cast(signed).cast(unsigned)


@decomposition("Cast")
def flags_through_float(x: Tensor, *, to: int, saturate: int, round_mode: str) -> Tensor:
    only_if(x.dtype == types.BOOL and types.dtype_of(to).kind in "iu", "it makes no integers of booleans")
    return x.cast(types.FLOAT32).cast(types.dtype_of(to))


@decomposition("Cast")
def dequantized_with_scale_one(x: Tensor, *, to: int, saturate: int, round_mode: str) -> Tensor:
    """For targets on which DequantizeLinear is the only reader of int8."""
    only_if(x.dtype == np.int8 and types.dtype_of(to) in (*types.FLOATS, INT32), "it does not widen int8")
    return op.DequantizeLinear(x, constant(1, FLOAT32))
