"""Bit operators, from BitwiseAnd and from arithmetic."""

import numpy as np

from prism_passes.dialect.types import INT32, INT64
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, constant, op
from prism_passes.rules.idioms.element_types import common, mirrored, select
from prism_passes.rules.idioms.refusals import only_if, require

_WORD = 2**32


@decomposition("BitwiseNot")
def all_ones_minus(x: Tensor) -> Tensor:
    return mirrored(common(x))


@decomposition("BitwiseOr")
def plus_missing_bits(a: Tensor, b: Tensor) -> Tensor:
    a, b = common(a), common(b)
    return a + (b - op.BitwiseAnd(a, b))


@decomposition("BitwiseXor")
def bits_of_only_one(a: Tensor, b: Tensor) -> Tensor:
    a, b = common(a), common(b)
    return (a - op.BitwiseAnd(a, b)) + (b - op.BitwiseAnd(a, b))


@decomposition("BitwiseAnd")
def remainder_for_low_bits(a: Tensor, b: Tensor) -> Tensor:
    only_if(b.type.rank == 0 and b.constant is not None, "its mask is not one constant")
    modulus = b.known("its mask") + 1
    only_if(modulus.bit_count() == 1 and 0 < modulus <= _WORD, "its mask is not a run of the lowest bits")
    return op.Mod(a.cast(INT64), modulus)


@decomposition("BitwiseAnd")
def sum_of_common_bits(a: Tensor, b: Tensor) -> Tensor:
    """32 bits at a time, since some runtimes sum integers in float64."""
    width = 8 * a.dtype.itemsize
    weights = 2 ** np.arange(min(width, 32))

    def common_bits(a: Tensor, b: Tensor) -> Tensor:
        first, second = (op.Mod(op.Mod(x, _WORD).unsqueeze(x.rank) / weights, 2) for x in (a, b))
        return (first * second * weights).sum(-1, keepdims=False)

    a, b = a.cast(INT64), b.cast(INT64)
    if width <= 32:
        return common_bits(a, b)
    high = common_bits(*((x - op.Mod(x, _WORD)) / _WORD for x in (a, b)))
    return high.cast(INT32).cast(INT64) * _WORD + common_bits(a, b)


@decomposition("BitShift")
def by_power_of_two(x: Tensor, places: Tensor, *, direction: str) -> Tensor:
    """A shift by less than 0, or by all the bits, leaves only the sign."""
    require(direction in ("LEFT", "RIGHT"), f"'{direction}' is not a direction")
    width, is_signed = 8 * x.dtype.itemsize, x.dtype.kind == "i"
    usable = width - 1 if is_signed and direction == "RIGHT" else width
    x = x if x.dtype == np.uint64 else x.cast(INT64)
    places = places.cast(INT64)
    is_usable = (places > -1) & (places < usable)
    powers = constant((1 << np.arange(usable, dtype=np.uint64)).astype(x.dtype))
    power = op.Gather(powers, op.Where(is_usable, places, 0))
    if direction == "LEFT":
        return select(is_usable, x * power, 0)
    if not is_signed:
        return select(is_usable, x / power, 0)
    return select(is_usable, (x - op.Mod(x, power)) / power, op.Where(x < 0, -1, 0))
