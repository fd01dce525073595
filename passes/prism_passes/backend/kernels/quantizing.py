"""DynamicQuantizeLinear: one pass for the range, and one that rounds, which a product of bytes takes over."""

from dataclasses import dataclass

import numpy as np

from prism_passes.analysis import Constraints, Shaped
from prism_passes.backend.codegen.expressions import F32, Expr
from prism_passes.backend.codegen.workgroup import Workgroup
from prism_passes.backend.emit.broadcasting import elementwise
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.selection import Kernel, selects
from prism_passes.dialect.types import FLOAT32
from prism_passes.rewrite import Tensor, require

_UINT8, _LARGEST = np.dtype(np.uint8), 255
_PARTS, _VECTORS_IN_FLIGHT = 8, 4


@selects("DynamicQuantizeLinear", cost=0.5)
def over_own_range(device: Device, x: Tensor) -> list[Tensor]:
    require(device.cpu, "its kernel is for CPUs")
    scale, zero = OwnScale().outputs(x)
    return [Quantize()(x, scale, zero), scale, zero]


def quantized(x: Expr, scale: Expr, zero: Expr) -> Expr:
    """As a float. NaN becomes 0."""
    steps = (x / scale).apply("math.roundeven") + zero
    steps = (steps > 0).select(steps, 0)
    return (steps < _LARGEST).select(steps, _LARGEST)


@dataclass(frozen=True)
class Quantize(Kernel, name="quantize"):
    def infer(self, c: Constraints, x: Shaped, scale: Shaped, zero: Shaped) -> Shaped:
        return Shaped(_UINT8, x.shape)

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> TensorValue:
        return elementwise(f, _UINT8, lambda x, scale, zero: quantized(x, scale, zero.to(F32)), *inputs)


@dataclass(frozen=True)
class OwnScale(Kernel, name="own_scale"):
    """The scale and the zero point of a range that includes zero. That of nothing but zeros has the scale 1."""

    def infer(self, c: Constraints, x: Shaped) -> list[Shaped]:
        return [Shaped(FLOAT32, ()), Shaped(_UINT8, ())]

    def launch(self, f: FunctionBuilder, result: Shaped, x: TensorValue) -> list[TensorValue]:
        lanes = f.device.cpu.lanes(FLOAT32) * _VECTORS_IN_FLIGHT
        ends = dispatch(f, self, _PARTS, [x.count], [x], [Shaped(FLOAT32, [_PARTS])] * 2, lanes)
        return dispatch(f, self, 1, [], ends, self.infer(f, x), None)

    def write(self, workgroup: Workgroup, lanes: int | None) -> None:
        """The ends of each part of the input; or without lanes, what follows from those."""
        code, zero = workgroup.code, workgroup.code.constant(0)
        if lanes is None:
            below, above = (ends.load(zero, _PARTS).across_lanes("maxnumf") for ends in workgroup.inputs)
            scale = (below + above > 0).select((above + below) / _LARGEST, 1)
            for result, value in zip(workgroup.results, (scale, quantized(below, scale, scale.like(0))), strict=True):
                result.store(value.to(result.element), zero)
            return
        (count,), (x,) = workgroup.sizes, workgroup.inputs

        def widen(at: Expr, *ends: Expr) -> list[Expr]:
            values = x.load_first(at, count - at, lanes)
            return [(new > old).select(new, old) for new, old in zip((-values, values), ends, strict=True)]

        first, end, _ = workgroup.share_of(count, count.steps_of(_PARTS * lanes) * lanes)
        ends = code.loop((first, end, lanes), [code.constant(0, F32, lanes)] * 2, widen)
        for result, each in zip(workgroup.results, ends, strict=True):
            result.store(each.across_lanes("maxnumf"), workgroup.number)
