"""Splitting bytes into their fields by look-ups in tables, which needs no bit operators."""

import numpy as np

from prism_passes.dialect.types import FLOAT32, INT32, Array
from prism_passes.rewrite.tensor import Tensor, constant, op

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
