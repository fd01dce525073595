"""Swish in a training step. Each use computes it afresh, so that only its input has to last until the way back."""

from dataclasses import dataclass

from prism_passes.analysis import Constraints, Shaped
from prism_passes.backend.codegen import functions
from prism_passes.backend.codegen.expressions import Expr
from prism_passes.backend.codegen.workgroup import Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch, shared_out
from prism_passes.backend.selection import Kernel
from prism_passes.dialect.operators import KERNELS
from prism_passes.dialect.types import FLOAT32
from prism_passes.rewrite import require
from prism_passes.rewrite.fusion import Fused, fusion
from prism_passes.rewrite.pattern import Capture, Found, either, op

_x, _factor = Capture("x"), Capture("factor")
_gate = op.Sigmoid(_x).named("gate")
_slope = op.Add(op.Mul(_factor, _gate), op.Mul(op.Mul(_factor, _x), op.Mul(_gate, op.Sub(1, _gate))))


@fusion("times_swish", either(_slope, op.Mul(_factor, op.Mul(_x, _gate).named("swish"))), domain=KERNELS, literal=True)
def times_swish(found: Found) -> Fused:
    reader, is_slope = found.reader, "swish" not in found.values
    is_alike = all(reader.have_same_shape(found[_x], each) for each in (found[_factor], found.nodes[0].results[0]))
    require(is_alike and reader.float_type(found[_x]) == FLOAT32, "it is not of float32 in one shape")
    require(is_slope or not found.node("gate").only_user, "without a gradient, an epilogue does better")
    return Fused("times_swish", [_factor, _x], {"is_slope": int(is_slope)})


@dataclass(frozen=True)
class TimesSwish(Kernel, name="times_swish"):
    """A factor times Swish, or times its slope."""

    is_slope: int

    def infer(self, c: Constraints, factor: Shaped, x: Shaped) -> Shaped:
        c.require_shape(factor.shape, x.shape, "its operands differ in shape")
        return x.with_shape(x.shape)

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> TensorValue:
        groups, share = shared_out(result.count, 3)
        return dispatch(f, self, groups, [result.count, share], inputs, [result], 2 * f.device.cpu.lanes(FLOAT32))[0]

    def write(self, workgroup: Workgroup, lanes: int) -> None:
        start, end, _ = workgroup.share_of(*workgroup.sizes)

        def write_vector(at: Expr) -> None:
            factor, x = (each.load_first(at, end - at, lanes) for each in workgroup.inputs)
            gate = functions.sigmoid(x)
            value = gate + x * (gate * (1 - gate)) if self.is_slope else x * gate
            workgroup.results[0].store_first(factor * value, at, end - at)

        workgroup.code.each((start, end, lanes), write_vector)
