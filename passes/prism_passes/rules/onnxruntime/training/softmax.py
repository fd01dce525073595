"""onnxruntime's gradients of Softmax and LogSoftmax. Each takes the result of the forward operator, not its input."""

from prism_passes.rewrite.rule import MICROSOFT, decomposition
from prism_passes.rewrite.tensor import Tensor
from prism_passes.rules.gradients.softmax import log_softmax_gradient, softmax_gradient
from prism_passes.rules.idioms.axes import axes_from
from prism_passes.rules.idioms.refusals import require


@decomposition("SoftmaxGrad_13", domain=MICROSOFT, widen=True)
def centered_by_probabilities(dy: Tensor, y: Tensor, *, axis: int = -1) -> Tensor:
    """Y * (dY - sum(dY * Y)), along one axis."""
    return softmax_gradient(dy, y, _checked(y, axis))


@decomposition("SoftmaxGrad", domain=MICROSOFT, widen=True)
def centered_over_trailing_axes(dy: Tensor, y: Tensor, *, axis: int = 1) -> Tensor:
    """Y * (dY - sum(dY * Y)), over `axis` and every axis after it."""
    return softmax_gradient(dy, y, axes_from(y, _checked(y, axis)))


@decomposition("LogSoftmaxGrad_13", domain=MICROSOFT, widen=True)
def less_share_of_total(dy: Tensor, y: Tensor, *, axis: int = -1) -> Tensor:
    """dY - exp(Y) * sum(dY), along one axis."""
    return log_softmax_gradient(dy, y, _checked(y, axis))


@decomposition("LogSoftmaxGrad", domain=MICROSOFT, widen=True)
def less_share_of_trailing_total(dy: Tensor, y: Tensor, *, axis: int = 1) -> Tensor:
    """dY - exp(Y) * sum(dY), over `axis` and every axis after it."""
    return log_softmax_gradient(dy, y, axes_from(y, _checked(y, axis)))


def _checked(y: Tensor, axis: int) -> int:
    require(y.type.rank is None or -y.rank <= axis < y.rank, f"its axis {axis} is outside an input of rank {y.rank}")
    return axis
