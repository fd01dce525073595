"""The softmax family, on its kernels."""

import numpy as np

from prism_passes.codegen.scalars import I64, Scalar
from prism_passes.dialect import types
from prism_passes.kernels.softmax import SoftmaxErrorKernel, SoftmaxKernel
from prism_passes.lowering import views
from prism_passes.lowering.dispatch import along_axis, dispatch
from prism_passes.lowering.function import Function
from prism_passes.lowering.registry import lowers, lowers_fused
from prism_passes.lowering.tensor import Tensor, checked_axis


def _normalized(f: Function, x: Tensor, axis: int, *, is_log: bool) -> Tensor:
    layout, groups, sizes = along_axis(f, x, checked_axis(axis, x.rank))
    if x.count == 0:
        return x
    return dispatch(f, SoftmaxKernel(x.dtype, layout, is_log), groups, sizes, [x], [(x.dtype, x.shape)])[0]


@lowers("Softmax", since=13)
def softmax(f: Function, x: Tensor, *, axis: int) -> Tensor:
    return _normalized(f, x, axis, is_log=False)


@lowers("LogSoftmax", since=13)
def log_softmax(f: Function, x: Tensor, *, axis: int) -> Tensor:
    return _normalized(f, x, axis, is_log=True)


@lowers_fused("SoftmaxError")
def softmax_error(
    f: Function,
    scores: Tensor,
    index: Tensor,
    scale: Tensor,
    ignored: Tensor | None = None,
    *,
    to: int,
    is_one_hot: int,
) -> Tensor:
    """See `transforms/softmax_error.py`. Only a one-hot index may lie outside the classes."""
    dtype, positions = types.dtype_of(to), [scores.shape[0], 1, *scores.shape[2:]]
    if scores.count == 0:
        return f.empty(dtype, scores.shape)
    classes = f.host.scalar(scores.shape[1])

    def is_outside(label: Scalar) -> Scalar:
        return (label.to(I64) < -classes.to(I64)) | (label.to(I64) >= classes.to(I64))

    def from_the_front(label: Scalar) -> Scalar:
        wide = label.to(I64)
        return is_outside(label).select(-1, (wide < 0).select(wide + classes.to(I64), wide))

    if is_one_hot:
        index = views.reshape(f, index, [*index.shape[:1], 1, *index.shape[1:]])
    else:
        f.forbid(index, is_outside, "an index is outside its axis")
    per_position = [
        views.elementwise(f, types.INT32, from_the_front, index, shape=positions),
        views.elementwise(f, types.widened(scores.dtype), lambda x: x, scale, shape=positions),
        views.elementwise(f, np.dtype(np.int8), lambda x: x, ignored or f.known(np.array(False)), shape=positions),
    ]
    for x in index, *per_position:
        for size, expected in zip(x.shape, positions, strict=True):
            f.host.require_equal(
                size, expected, "the gradient of a loss needs one label and one scale for each position"
            )
    layout, groups, sizes = along_axis(f, scores, 1)
    kernel = SoftmaxErrorKernel(scores.dtype, dtype, layout)
    return dispatch(f, kernel, groups, sizes, [scores, *per_position], [(dtype, scores.shape)])[0]
