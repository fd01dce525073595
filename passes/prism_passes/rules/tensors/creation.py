"""Operators that make a tensor from sizes and positions."""

import math

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import BOOL, FLOAT32, FLOAT64, INT64, Array
from prism_passes.rewrite import Tensor, arange, constant, decomposition, full, only_if, op, require
from prism_passes.rules.idioms import along, from_front, is_integral, is_known_zero, positions, scalar, select, zero


@decomposition("ConstantOfShape")
def expanded_value(shape: Tensor, *, value: Array | None) -> Tensor:
    return op.Expand(zero(FLOAT32) if value is None else constant(value.reshape(())), shape)


@decomposition("Range")
def listed_values(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int) -> Tensor:
    is_known = all(x.constant is not None for x in (start, limit, delta))
    require(is_known, "its bounds must be constants", "fix the sizes that they come from with --input-shape")
    first, stop, step = (np.ravel(x.known("its bounds"))[0].item() for x in (start, limit, delta))
    require(step, "its delta is 0")
    count = -((first - stop) // step) if is_integral(start) else math.ceil((stop - first) / step)
    return constant(first + np.arange(max(count, 0)) * step, start.dtype)


@decomposition("Range", since=27)
def in_stash_type(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int) -> Tensor:
    """Before opset 27, it has no half precision."""
    only_if(start.dtype in types.HALVES, "it is not in half precision")
    return op.Range(*(x.cast(types.dtype_of(stash_type)) for x in (start, limit, delta)))


def _steps_between(first: Tensor, stop: Tensor, step: Tensor) -> Tensor:
    """Whole steps and remainders are subtracted apart, since the distance itself may overflow."""
    is_rising = step > 0
    step = op.Where(op.Equal(step, -1), 1, step)  # the lowest integer over -1 would crash

    def is_before(a: Tensor, b: Tensor | int) -> Tensor:
        return (is_rising & (a < b)) | (~is_rising & (a > b))

    def divided(x: Tensor) -> tuple[Tensor, Tensor]:
        x = op.Where(is_before(first, stop), x, 0)
        whole = x / step - is_before(x - x / step * step, 0).cast(INT64)
        return whole, x - whole * step

    (first_whole, first_rest), (stop_whole, stop_rest) = divided(first), divided(stop)
    return op.Abs(stop_whole - first_whole) + is_before(first_rest, stop_rest).cast(INT64)


@decomposition("Range")
def positions_of_ones(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int) -> Tensor:
    """NonZero counts where there is no Range."""
    only_if(start.dtype not in types.HALVES, "it is in half precision")
    if is_integral(start):
        first, stop, step = (scalar(x).cast(INT64) for x in (start, limit, delta))
        count = stop if first.constant == 0 and step.constant == 1 else _steps_between(first, stop, step)
    else:  # the count has to round as in float64, where runtimes divide
        first, step = scalar(start), scalar(delta)
        count = op.Ceil((scalar(limit).cast(FLOAT64) - first.cast(FLOAT64)) / step.cast(FLOAT64)).cast(INT64)
    count = op.Max(count, 0)
    steps = op.NonZero(full([count], 1, FLOAT32)).squeeze(0).sized([count]).cast(first.dtype)
    return steps if first.constant == 0 and step.constant == 1 else first + steps * step


@decomposition("OneHot")
def equal_to_each_class(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    count, rank = scalar(depth).cast(INT64), indices.rank + 1
    is_hot = op.Equal(from_front(indices, count).unsqueeze(axis % rank), along(arange(count), axis, rank))
    return select(is_hot, op.Gather(values, 1), op.Gather(values, 0))


@decomposition("EyeLike")
def ones_on_a_diagonal(x: Tensor, *, dtype: int | None, k: int) -> Tensor:
    return op.Equal(arange(x.size(0)).unsqueeze(1) + k, arange(x.size(1)))


@decomposition("Trilu")
def masked_by_diagonal(x: Tensor, k: Tensor | None, *, upper: int) -> Tensor:
    offsets = positions(x, -1) - positions(x, -2)
    diagonal = 0 if k is None else scalar(k)
    is_dropped = offsets < diagonal if upper else offsets > diagonal
    return select(is_dropped, zero(x.dtype), x)


@decomposition("Dropout")
def nothing_dropped(
    x: Tensor, ratio: Tensor | None, training_mode: Tensor | None, *, seed: int | None
) -> tuple[Tensor, Tensor]:
    """In inference mode, or with a ratio of 0."""
    is_off = training_mode is None or is_known_zero(training_mode) or (ratio is not None and is_known_zero(ratio))
    require(is_off, "it may drop elements at random", "export the model in eval mode")
    return x, op.Expand(constant(True, BOOL), op.Shape(x))


@decomposition("Bernoulli", since=15, widen=True)
def uniform_below(probability: Tensor, *, dtype: int | None, seed: float | None) -> Tensor:
    """The standard's body has the comparison the wrong way round, and gives 1 with the probability of 0."""
    return op.RandomUniformLike(probability, seed=seed) < probability
