"""Changes of element type."""

import numpy as np

from prism_passes.codegen.elements import Element, is_small
from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import BOOL
from prism_passes.errors import Misfit
from prism_passes.lowering import dims, small_types
from prism_passes.lowering.broadcasting import elementwise
from prism_passes.lowering.function import Function
from prism_passes.lowering.operators.elementwise import apply
from prism_passes.lowering.registry import lowers
from prism_passes.lowering.tensor import Tensor, require_machine_type


@lowers("Cast")
def cast(f: Function, x: Tensor, *, to: int, saturate: int, round_mode: str) -> Tensor:
    dtype = types.dtype_of(to)
    require_machine_type(dtype)
    if dtype == x.dtype:
        return x
    if is_small(x.dtype):
        x = small_types.decoded(f, x, types.FLOAT32 if is_small(dtype) else dtype)
    if is_small(dtype):
        return small_types.encoded(f, x, dtype, saturate, round_mode)
    if x.constant is not None:
        with np.errstate(all="ignore"):
            return f.known(x.constant.astype(dtype))
    return apply(f, dtype, lambda value: value, lambda a: dims.differs(a, 0) if dtype == BOOL else a, x)


@lowers("BitCast")
def bit_cast(f: Function, x: Tensor, *, to: int) -> Tensor:
    dtype = types.dtype_of(to)
    require_machine_type(dtype)
    if len({small_types.bits_of(each) if is_small(each) else 8 * each.itemsize for each in (x.dtype, dtype)}) != 1:
        raise Misfit("its input and output types differ in width")

    def body(value: Scalar) -> Scalar:
        if dtype.itemsize == 1:
            return value.to(Element.of(np.dtype(np.uint8)))
        return value.reinterpreted(Element.of(dtype))

    return elementwise(f, dtype, body, x)
