"""Concat in one dispatch, where IREE takes one for each part."""

from dataclasses import dataclass, field

from prism_passes.analysis import Constraints, Shaped, dims
from prism_passes.analysis.shapes.layout import concat
from prism_passes.backend.codegen.expressions import Expr
from prism_passes.backend.codegen.workgroup import Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.selection import Kernel, selects
from prism_passes.dialect import types
from prism_passes.rewrite import Tensor, require

_MOST_PARTS, _VECTORS_IN_FLIGHT = 8, 2
_ELEMENTS_PER_WORKGROUP = 2**14


@selects("Concat", cost=0.5, is_copy=True)
def side_by_side(device: Device, *parts: Tensor, axis: int) -> Tensor:
    require(device.cpu and parts[0].dtype in (types.FLOAT32, types.FLOAT64), "its kernel is for floats")
    require(1 < len(parts) <= _MOST_PARTS and axis % parts[0].rank > 0, "plain copies are as fast")
    require(not all(x.is_constant for x in parts), "it is computed once, on loading")
    lengths = [x.type.size(-1) for x in parts]
    require(all(n is None or n >= device.cpu.lanes(parts[0].dtype) for n in lengths), "its runs are too short")
    return Concat(axis % parts[0].rank)(*parts)


@dataclass(frozen=True)
class Concat(Kernel, name="concat"):
    axis: int = field(compare=False)

    def infer(self, c: Constraints, *parts: Shaped) -> Shaped:
        return parts[0].with_shape(concat(c, *parts, axis=self.axis).shape)

    def launch(self, f: FunctionBuilder, result: Shaped, *parts: TensorValue) -> TensorValue:
        lengths = [dims.product(x.shape[self.axis :]) for x in parts]
        groups, lanes = dims.steps_within(result.count, _ELEMENTS_PER_WORKGROUP), f.device.cpu.lanes(result.dtype)
        sizes = [dims.product(result.shape[: self.axis]), *lengths]
        return dispatch(f, self, groups, sizes, parts, [result], lanes * _VECTORS_IN_FLIGHT)[0]

    def write(self, workgroup: Workgroup, lanes: int) -> None:
        """A workgroup fills a stretch of the result."""
        code, (rows, *lengths), (result,) = workgroup.code, workgroup.sizes, workgroup.results
        width = sum(lengths[1:], lengths[0])
        first, end, _ = workgroup.share_of(rows * width, rows.like(_ELEMENTS_PER_WORKGROUP))

        def write_row(row: Expr) -> None:
            start = row * width
            for part, length in zip(workgroup.inputs, lengths, strict=True):
                stop, shift = (start + length).minimum(end), row * length - start

                def copy(at: Expr) -> None:
                    result.store_first(part.load_first(at + shift, stop - at, lanes), at, stop - at)  # noqa: B023

                code.each((start.maximum(first), stop, lanes), copy)
                start += length

        code.each((first / width, (end + width - 1) / width, 1), write_row)
