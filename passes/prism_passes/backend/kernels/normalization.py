"""LayerNormalization and RMSNormalization. A row comes from memory once, and then from the cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from prism_passes.analysis import dims
from prism_passes.analysis.shaped import Constraints, Shaped, checked_axis
from prism_passes.backend.codegen.expressions import Expr
from prism_passes.backend.codegen.workgroup import Buffer, Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels.class_axis import ClassAxis, Row, along_axis
from prism_passes.backend.selection import Kernel, selects, sizes_of
from prism_passes.dialect import types
from prism_passes.rewrite import Tensor, require


@selects("LayerNormalization", cost=0.5)
def centered(
    device: Device, x: Tensor, scale: Tensor, bias: Tensor | None, *, wanted: Sequence[bool], **options: Any
) -> Tensor:
    require(not any(wanted[1:]), "its kernel does not store the statistics")
    return _normalized(device, x, [scale] if bias is None else [scale, bias], is_centered=1, **options)


@selects("RMSNormalization", cost=0.5)
def root_mean_square(device: Device, x: Tensor, scale: Tensor, **options: Any) -> Tensor:
    return _normalized(device, x, [scale], is_centered=0, **options)


def _normalized(
    device: Device, x: Tensor, weights: Sequence[Tensor], *, axis: int, stash_type: int, **options: Any
) -> Tensor:
    row = types.TensorType(x.dtype, sizes_of(x)[checked_axis(axis, x.rank) :])
    fits = row.is_static and all(each.type == row for each in weights)
    require(device.cpu and fits, "its kernel needs a scale and a bias of the rows' static shape and type")
    is_wider = types.dtype_of(stash_type) == types.FLOAT64 and x.dtype != types.FLOAT64
    require(not is_wider and 0 not in sizes_of(x), "its kernel takes no empty tensor, and no wider statistics")
    return Normalization(**options)(x, *weights)


@dataclass(frozen=True)
class Normalization(Kernel, name="normalization"):
    """Of rows, a scale, and a bias if there is one."""

    epsilon: float
    is_centered: int

    def infer(self, c: Constraints, x: Shaped, scale: Shaped, *bias: Shaped) -> Shaped:
        c.require_shape(x.shape[-scale.rank :], scale.shape, "its scale does not fit its rows")
        return x.with_shape(x.shape)

    def launch(self, f: FunctionBuilder, result: Shaped, x: TensorValue, *weights: TensorValue) -> TensorValue:
        axis, groups, sizes = along_axis(f, [dims.product(x.shape[: -weights[0].rank]), weights[0].count], 1, x.dtype)
        return dispatch(f, self, groups, sizes, [x, *weights], [result], axis)[0]

    def write(self, workgroup: Workgroup, axis: ClassAxis) -> None:
        (x, scale, *bias), (result,) = workgroup.inputs, workgroup.results

        def run_row(row: Row) -> list[Expr]:
            def mean_of(term: Callable[[Expr], Expr]) -> Expr:
                return row.total(term) / row.classes.to(x.element)

            mean = mean_of(lambda value: value) if self.is_centered else row.code.constant(0, x.element)
            variance = mean_of(lambda value: (value - mean) * (value - mean))
            inverse_deviation = 1 / (variance + self.epsilon).apply("math.sqrt")

            def normalized(value: Expr, beside: Callable[[Buffer], Expr]) -> Expr:
                scaled = (value - mean) * inverse_deviation * beside(scale)
                return scaled + beside(*bias) if bias else scaled

            row.store_with_columns(result, normalized)
            return []

        axis.run_tasks(workgroup, x, run_row)
