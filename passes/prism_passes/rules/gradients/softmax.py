"""Gradients of Softmax and LogSoftmax, from their results."""

from collections.abc import Sequence

from prism_passes.rewrite.gradient import gradient
from prism_passes.rewrite.tensor import Axes, Tensor, op
from prism_passes.rules.idioms.axes import axes_from


def softmax_gradient(dy: Tensor, y: Tensor, axes: Axes) -> Tensor:
    return y * (dy - (dy * y).sum(axes))


def log_softmax_gradient(dy: Tensor, y: Tensor, axes: Axes) -> Tensor:
    return dy - op.Exp(y) * dy.sum(axes)


def _softmax_axes(y: Tensor, axis: int, opset: int) -> Sequence[int]:
    return [axis] if opset >= 13 else axes_from(y, axis)


@gradient("Softmax", widen=True)
def from_probabilities(dy: Tensor, y: Tensor, x: Tensor, *, axis: int, opset: int) -> Tensor:
    return softmax_gradient(dy, y, _softmax_axes(y, axis, opset))


@gradient("LogSoftmax", widen=True)
def from_log_probabilities(dy: Tensor, y: Tensor, x: Tensor, *, axis: int, opset: int) -> Tensor:
    return log_softmax_gradient(dy, y, _softmax_axes(y, axis, opset))
