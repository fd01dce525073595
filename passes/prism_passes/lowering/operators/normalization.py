"""Normalisations over the last axes, on their kernel. The planner routes the other cases through their rules."""

from collections.abc import Sequence

from prism_passes.dialect import types
from prism_passes.errors import Refusal
from prism_passes.kernels.normalization import NormalizationKernel
from prism_passes.lowering import dims, views
from prism_passes.lowering.dispatch import along_axis, dispatch
from prism_passes.lowering.function import Function
from prism_passes.lowering.registry import lowers
from prism_passes.lowering.tensor import Tensor, checked_axis


@lowers("LayerNormalization")
def layer_normalization(
    f: Function,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
    wanted: Sequence[bool],
) -> Tensor:
    if any(wanted[1:]):
        raise Refusal("its kernel does not store the statistics")
    return _normalized(f, x, [scale] if bias is None else [scale, bias], axis, epsilon, stash_type, is_centered=True)


@lowers("RMSNormalization")
def root_mean_square(f: Function, x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    return _normalized(f, x, [scale], axis, epsilon, stash_type, is_centered=False)


def _normalized(
    f: Function, x: Tensor, weights: Sequence[Tensor], axis: int, epsilon: float, stash_type: int, *, is_centered: bool
) -> Tensor:
    axis = checked_axis(axis, x.rank)
    row = x.shape[axis:]
    if not dims.are_static(row) or any((each.dtype, each.shape) != (x.dtype, row) for each in weights):
        raise Refusal("its kernel needs a scale and a bias of the rows' static shape and type")
    if x.count == 0 or (types.dtype_of(stash_type) == types.FLOAT64 and x.dtype != types.FLOAT64):
        raise Refusal("its kernel takes no empty tensor, and no statistics in a wider type")
    rows = views.reshape(f, x, [dims.product(x.shape[:axis]), dims.product(row)])
    layout, groups, sizes = along_axis(f, rows, 1)
    kernel = NormalizationKernel(x.dtype, layout, epsilon, is_centered, len(weights) == 2)
    return dispatch(f, kernel, groups, sizes, [rows, *weights], [(x.dtype, x.shape)])[0]
