"""CumSum, CumProd and LogCumSumExp. No route multiplies by a triangle of zeros, which would spread NaN backwards."""

import math
from collections.abc import Callable

from prism_passes.rewrite import Tensor, arange, concat, decomposition, full, only_if, op, vector
from prism_passes.rules.idioms import along, flipped, from_front, scalar, select, with_size
from prism_passes.rules.reductions.reduce import log_of_shifted_sum


def _known_axis(x: Tensor, axis: Tensor) -> int:
    return int(scalar(axis).known("its axis")) % x.rank


def _delayed(x: Tensor, axis: int, distance: int, filler: float, reverse: int) -> Tensor:
    """x, moved along an axis that is at least `distance` long."""
    blank = full(with_size(x, axis, distance), filler, x.dtype)
    return concat([x.slice(axis, distance), blank] if reverse else [blank, x.slice(axis, 0, -distance)], axis)


def _doubled(x: Tensor, axis: int, combine: Callable[[Tensor, Tensor], Tensor], neutral: float, reverse: int) -> Tensor:
    """log2(n) steps for a static length n."""
    for step in range(max(x.static_size(axis, "the length of its axis") - 1, 0).bit_length()):
        x = combine(x, _delayed(x, axis, 2**step, neutral, reverse))
    return x


def _prefixes(x: Tensor, axis: int, neutral: float, exclusive: int = 0, reverse: int = 0) -> Tensor:
    """Each element's terms, along a new next axis. For a dynamic length n, at the price of n copies of x."""
    index = arange(x.size(axis))
    term, result = along(index, axis + 1, x.rank + 1), along(index, axis, x.rank + 1)
    earlier, later = (result, term) if reverse else (term, result)
    return select(earlier < later + int(not exclusive), x.unsqueeze(axis), neutral)


def _register(kind: str, combine: Callable[..., Tensor], reduce: Callable[..., Tensor], neutral: int) -> None:
    accumulate: Callable[..., Tensor] = getattr(op, kind)

    @decomposition(kind)
    def along_the_middle_axis(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        """For an axis that is known only at run time."""
        only_if(not axis.is_constant, "its axis is constant already")
        if x.rank == 1:
            return accumulate(x, 0, exclusive=exclusive, reverse=reverse)
        side = op.Sign(arange(x.rank) - from_front(scalar(axis), x.rank))
        in_block = op.Equal(side, [[-1], [0], [1]])  # the axes before it, itself, and those after it
        sizes = op.ReduceProd(op.Where(in_block, op.Shape(x), 1), [1], keepdims=0)
        blocks = op.Reshape(x, sizes, allowzero=1).sized([-1] * 3)
        return accumulate(blocks, 1, exclusive=exclusive, reverse=reverse).reshape_like(x)

    @decomposition(kind)
    def forward_and_inclusive(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        """Subtracting x from the inclusive result would cancel, so x is moved by one place instead."""
        only_if(exclusive or reverse, "it is forward and inclusive already")
        known = _known_axis(x, axis)
        terms = flipped(x, known) if reverse else x
        if exclusive:
            terms = concat([full(with_size(x, known, 1), neutral, x.dtype), terms], known).slice(known, 0, -1)
        result = accumulate(terms, known)
        return flipped(result, known) if reverse else result

    @decomposition(kind, widen=True)
    def by_doubling(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        known = _known_axis(x, axis)
        if exclusive and x.static_size(known, "the length of its axis"):
            x = _delayed(x, known, 1, neutral, reverse)
        return _doubled(x, known, combine, neutral, reverse)

    @decomposition(kind, widen=True)
    def reduced_prefixes(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        known = _known_axis(x, axis)
        return reduce(_prefixes(x, known, neutral, exclusive, reverse), [known + 1], keepdims=0)


_register("CumSum", op.Add, op.ReduceSum, 0)
_register("CumProd", op.Mul, op.ReduceProd, 1)


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    """Equal infinities have no difference."""
    larger = op.Max(a, b)
    return larger + op.Softplus(op.Where(op.Equal(a, b), 0, -op.Abs(a - b)))


@decomposition("LogCumSumExp", widen=True)
def log_add_exp_by_doubling(x: Tensor, *, axis: int) -> Tensor:
    return _doubled(x, axis % x.rank, _log_add_exp, -math.inf, 0)


@decomposition("LogCumSumExp", widen=True)
def log_sum_exp_of_prefixes(x: Tensor, *, axis: int) -> Tensor:
    """Spelled out, since from opset 28 onnxruntime runs ReduceLogSumExp by the standard's body, which overflows."""
    prefixes = _prefixes(x, axis % x.rank, -math.inf)
    return log_of_shifted_sum(prefixes, vector([axis % x.rank + 1]), keepdims=0, noop_with_empty_axes=0)
