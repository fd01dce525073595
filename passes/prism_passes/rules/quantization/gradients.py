"""Gradients pass straight through rounding, as in PyTorch's fake quantisation. That of a code is in float32."""

from typing import Any

import ml_dtypes

from prism_passes.dialect.types import FLOAT32
from prism_passes.rewrite import Gradients, Tensor, arange, constant, full, gradient, op
from prism_passes.rules.idioms import scalar, unbroadcast
from prism_passes.rules.matrices import times_the_other_transposed
from prism_passes.rules.quantization.linear import broadcastable, centered, in_steps, is_integer_type, is_single
from prism_passes.rules.spatial.transposed_convolution import through_conv


def _of_scale(terms: Tensor, scale: Tensor, axis: int, block_size: int) -> Tensor:
    """The sum of the terms that each of its elements serves."""
    if is_single(scale) or terms.rank == 0:
        return terms.sum(keepdims=False).reshape(scale.shape)
    if not block_size:
        total = terms.sum([other for other in range(terms.rank) if other != axis % terms.rank], keepdims=False)
        return unbroadcast(total, scale, total)
    members = op.Equal(arange(terms.size(axis)).unsqueeze(1) // block_size, arange(scale.size(axis)))
    return (terms.move(axis, -1) @ members.cast(FLOAT32)).move(-1, axis)


@gradient("DequantizeLinear", since=10, widen=True)
def times_the_scale(
    dy: Tensor, y: Tensor, x: Tensor, scale: Tensor, zero: Tensor | None, *, axis: int, block_size: int, **_: Any
) -> Gradients:
    to_scale = _of_scale(dy * centered(x, zero, axis, FLOAT32, block_size), scale, axis, block_size)
    return dy * broadcastable(scale.cast(FLOAT32), x, axis, block_size), to_scale


@gradient("QuantizeLinear", since=10)
def straight_through_within_range(
    dy: Tensor, y: Tensor, x: Tensor, scale: Tensor, zero: Tensor | None, *, axis: int, block_size: int, **options: Any
) -> Gradients:
    is_whole = is_integer_type(y.dtype)
    limits = (ml_dtypes.iinfo if is_whole else ml_dtypes.finfo)(y.dtype)
    steps = in_steps(x, scale, zero, axis, block_size, options["precision"], is_whole=is_whole)
    step = broadcastable(scale.cast(FLOAT32), x, axis, block_size)
    is_inside = (steps >= float(limits.min)) & (steps <= float(limits.max))
    dx = op.Where(is_inside, dy / step, 0)
    return dx, _of_scale(op.Where(is_inside, -dx * x.cast(FLOAT32) / step, 0), scale, axis, block_size)


@gradient("DynamicQuantizeLinear", since=11, outputs=3)
def straight_through_own_range(dy: list[Tensor], y: list[Tensor], x: Tensor) -> Tensor:
    """The range counts as fixed."""
    return dy[0] / y[1]


@gradient("MatMulInteger", since=10)
def as_of_a_product_of_floats(
    dy: Tensor, y: Tensor, a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None
) -> Gradients:
    return times_the_other_transposed(dy, y, centered(a, a_zero, -2), _as_floats(b, b_zero, -1))


@gradient("ConvInteger", since=10)
def as_of_a_convolution_of_floats(
    dy: Tensor, y: Tensor, x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, **attributes: Any
) -> Gradients:
    return through_conv(dy, y, centered(x, x_zero, 1), _as_floats(w, w_zero, 0), None, **attributes)[:2]


def _as_floats(weights: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """By DequantizeLinear where that can be, since a runtime would fold anything else into a copy that stays."""
    if zero is not None and zero.rank > 1:
        return centered(weights, zero, axis)
    if zero is None or is_single(zero):
        return op.DequantizeLinear(weights, constant(1, FLOAT32), None if zero is None else scalar(zero))
    return op.DequantizeLinear(weights, full(zero.shape, 1, FLOAT32), zero, axis=axis % weights.rank)
