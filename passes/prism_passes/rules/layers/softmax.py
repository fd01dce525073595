"""Softmax, LogSoftmax and Hardmax."""

from collections.abc import Callable, Sequence

from prism_passes.rewrite import decomposition, gradient, only_if
from prism_passes.rewrite.tensor import Axes, Tensor, op
from prism_passes.rules.elementwise.exponential import log1p_of_finite
from prism_passes.rules.idioms import axes_from, positions, product
from prism_passes.rules.reductions.ordering import first_position_of_maximum


@decomposition("Softmax", since=13, widen=True)
def normalized_exp(x: Tensor, *, axis: int) -> Tensor:
    """Shifting keeps exp from overflowing and the sum from reaching zero."""
    exps = op.Exp(x - x.max(axis))
    return exps / exps.sum(axis)


@decomposition("LogSoftmax", since=13, widen=True)
def shifted_by_max(x: Tensor, *, axis: int) -> Tensor:
    """The maximum's own term of 1 stays out of the sum, so that log-probabilities near 0 keep their digits."""
    shifted = x - x.max(axis)
    is_max = op.Equal(shifted, 0)
    others = op.Where(is_max, 0, op.Exp(shifted)).sum(axis) + (is_max.cast(x.dtype).sum(axis) - 1)
    return shifted - log1p_of_finite(others)


@decomposition("Hardmax", since=13, widen=True)
def one_at_arg_max(x: Tensor, *, axis: int) -> Tensor:
    arg_max = op.ArgMax if x.type.size(axis) else first_position_of_maximum  # ArgMax fails on an empty axis
    return op.Equal(positions(x, axis), arg_max(x, axis=axis % x.rank, keepdims=1, select_last_index=0))


@decomposition("Softmax", until=12, widen=True)
def normalized_exp_of_flattened(x: Tensor, *, axis: int) -> Tensor:
    return _over_trailing_axes(normalized_exp, x, axis)


@decomposition("LogSoftmax", until=12, widen=True)
def shifted_by_max_of_flattened(x: Tensor, *, axis: int) -> Tensor:
    return _over_trailing_axes(shifted_by_max, x, axis)


def _over_trailing_axes(rule: Callable[..., Tensor], x: Tensor, axis: int) -> Tensor:
    """Before opset 13, the softmax family spans `axis` and every axis after it."""
    return rule(x, axis=axes_from(x, axis))


def _register_other_layouts(kind: str) -> None:
    emit: Callable[..., Tensor] = getattr(op, kind)

    @decomposition(kind, since=13)
    def on_last_axis(x: Tensor, *, axis: int) -> Tensor:
        """Only there does it mean the same in every opset."""
        only_if(axis % x.rank != x.rank - 1, "it is on the last axis already")
        return emit(x.swap(axis, -1), axis=x.rank - 1).swap(axis, -1)

    @decomposition(kind, until=12)
    def on_merged_axes(x: Tensor, *, axis: int) -> Tensor:
        """Before opset 13, it spans `axis` and every axis after it."""
        axis %= x.rank
        only_if(axis != x.rank - 1, "it is on the last axis already")
        return emit(x.reshape([*x.shape[:axis], product(x.shape[axis:])]), axis=axis).reshape_like(x)

    @decomposition(kind, since=13)
    def in_batch_of_one(x: Tensor, *, axis: int) -> Tensor:
        only_if(x.type.size(0) != 1, "its batch size is 1 already")
        return emit(x.unsqueeze(0), axis=axis % x.rank + 1).squeeze(0)


for _kind in "Softmax", "LogSoftmax", "Hardmax":
    _register_other_layouts(_kind)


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
