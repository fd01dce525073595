"""Computing in the element types for which runtimes have kernels."""

import math

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import FLOAT32, FLOAT64, INT32, INT64, DType
from prism_passes.rewrite.tensor import Like, Tensor, constant, op


def is_integral(x: Tensor) -> bool:
    return x.dtype.kind in "biu"


def common(x: Tensor) -> Tensor:
    """The same values, in a type for which runtimes have kernels."""
    if not is_integral(x) or x.dtype in (INT32, np.uint64):
        return x
    return x.cast(INT32 if x.dtype.itemsize < 4 else INT64)


def select(condition: Tensor, chosen: Tensor, other: Like) -> Tensor:
    """Where, also in the types for which onnxruntime lacks it."""
    carrier = INT64 if chosen.dtype == np.uint64 else common(chosen).dtype
    carried = other.cast(carrier) if isinstance(other, Tensor) else other
    return op.Where(condition, chosen.cast(carrier), carried).cast(chosen.dtype)


def zero(dtype: DType) -> Tensor:
    return constant("" if dtype.kind == "O" else 0, dtype)


def is_known_zero(x: Tensor) -> bool:
    return x.constant is not None and not x.constant.astype(FLOAT64).any()


def lowest(dtype: DType) -> Tensor:
    return constant(np.iinfo(dtype).min if dtype.kind in "iu" else -math.inf, dtype)


def mirrored(x: Tensor) -> Tensor:
    """Reverses the order of all values of a type, and is its own inverse. Neg fails the lowest integer."""
    if x.dtype == types.BOOL:
        return ~x
    if is_integral(x):
        all_ones = ~np.zeros((), x.dtype)
        return constant(all_ones) - x
    return -x


def at_least_float32(x: Tensor) -> Tensor:
    return x.cast(types.widened(x.dtype))


def as_float(x: Tensor) -> Tensor:
    """Integers become the narrowest float that holds them, or float64."""
    if not is_integral(x):
        return x
    return x.cast(FLOAT32 if x.dtype.itemsize < 4 else FLOAT64)
