"""The softmax family, on its kernels."""

import numpy as np

from prism_passes.codegen.elements import INDEX
from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.kernels.softmax import SoftmaxErrorKernel, SoftmaxKernel
from prism_passes.lowering import views
from prism_passes.lowering.broadcasting import broadcast_to, elementwise
from prism_passes.lowering.dispatch import along_axis, dispatch
from prism_passes.lowering.folds import forbid
from prism_passes.lowering.function import Function
from prism_passes.lowering.indices import from_the_front, is_outside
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

    def class_of(label: Scalar) -> Scalar:
        label = label.to(INDEX)
        return is_outside(label, classes).select(-1, from_the_front(label, classes))

    if is_one_hot:
        index = views.reshape(f, index, [*index.shape[:1], 1, *index.shape[1:]])
    else:
        forbid(f, index, lambda label: is_outside(label.to(INDEX), classes), "an index is outside its axis")
    per_position = [
        elementwise(f, types.INT32, class_of, index, shape=positions),
        broadcast_to(f, scale, positions, types.widened(scores.dtype)),
        broadcast_to(f, ignored or f.known(np.array(False)), positions, np.dtype(np.int8)),
    ]
    mismatch = "the gradient of a loss needs one label and one scale for each position"
    for x in index, *per_position:
        f.host.require_shape(x.shape, positions, mismatch)
    layout, groups, sizes = along_axis(f, scores, 1)
    kernel = SoftmaxErrorKernel(scores.dtype, dtype, layout)
    return dispatch(f, kernel, groups, sizes, [scores, *per_position], [(dtype, scores.shape)])[0]
