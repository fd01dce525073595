"""The machine types that numbers are computed in."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import DType


def is_small(dtype: DType) -> bool:
    """Whether it is one of the floats of up to 8 bits or the integers of up to 4, which NumPy holds in a byte each."""
    return dtype.itemsize == 1 and dtype.kind not in "biu"


@dataclass(frozen=True)
class Element:
    """A machine type. MLIR's integers are signless, so the sign lives here."""

    spelling: str
    bits: int
    is_float: bool = False
    is_signed: bool = True
    is_code: bool = False
    """A byte that holds a number of one of the small types. It can be moved, but not computed with."""

    @classmethod
    def of(cls, dtype: DType) -> Element:
        if is_small(dtype):
            return cls("i8", 8, is_signed=False, is_code=True)
        spelling = str(types.spell_element(types.code_of(dtype))).removeprefix("u")
        bits = 1 if dtype == types.BOOL else dtype.itemsize * 8
        return cls(spelling, bits, is_float=dtype in types.FLOATS, is_signed=dtype.kind not in "ub")

    def literal(self, value: float) -> str:
        if self.is_float:
            dtype = types.dtype_of(types.read_element(self.spelling) or 0)
            with np.errstate(over="ignore"):
                return f"0x{np.array(value, dtype).view(f'u{dtype.itemsize}').item():X}"
        half = 2 ** (self.bits - 1)
        return str(int(value) if self.bits == 1 else (int(value) + half) % (2 * half) - half)


INDEX = Element("index", 64)
I1, I32, I64, F32, F64 = map(Element.of, (types.BOOL, types.INT32, types.INT64, types.FLOAT32, types.FLOAT64))


def spell(element: Element, lanes: int | None) -> str:
    return element.spelling if lanes is None else f"vector<{lanes}x{element.spelling}>"


def beyond_32_bits(what: object) -> str:
    return f"{what} is beyond the 32 bits in which this device computes int64; choose another --device or --arch"


FLOAT_LAYOUTS = {F32: (I32, 23, 127), F64: (I64, 52, 1023)}
"""The integer of the same width, the bits of the fraction, and the bias of the exponent."""
