"""CumSum and CumProd. No route multiplies by a triangle of zeros, which would spread NaN backwards."""

from collections.abc import Callable

from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, arange, concat, full, op
from prism_passes.rules.idioms import along, flipped, from_front, require, scalar, select, with_size


def _known_axis(x: Tensor, axis: Tensor) -> int:
    return int(scalar(axis).known("its axis")) % x.rank


def _delayed(x: Tensor, axis: int, distance: int, filler: int, reverse: int) -> Tensor:
    """x, moved along an axis that is at least `distance` long."""
    blank = full(with_size(x, axis, distance), filler, x.dtype)
    return concat([x.slice(axis, distance), blank] if reverse else [blank, x.slice(axis, 0, -distance)], axis)


def _register(kind: str, pairwise: str, reduction: str, neutral: int) -> None:
    accumulate: Callable[..., Tensor] = getattr(op, kind)

    @decomposition(kind)
    def along_the_middle_axis(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        """For an axis that is known only at run time."""
        require(not axis.is_constant, "its axis is constant already")
        if x.rank == 1:
            return accumulate(x, 0, exclusive=exclusive, reverse=reverse)
        side = op.Sign(arange(x.rank) - from_front(scalar(axis), x.rank))
        sizes = op.ReduceProd(op.Where(op.Equal(side, [[-1], [0], [1]]), op.Shape(x), 1), [1], keepdims=0)
        blocks = op.Reshape(x, sizes, allowzero=1).sized([-1] * 3)
        return accumulate(blocks, 1, exclusive=exclusive, reverse=reverse).reshape_like(x)

    @decomposition(kind)
    def forward_and_inclusive(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        """Subtracting x from the inclusive result would cancel, so x is moved by one place instead."""
        require(exclusive or reverse, "it is forward and inclusive already")
        known = _known_axis(x, axis)
        terms = flipped(x, known) if reverse else x
        if exclusive:
            terms = concat([full(with_size(x, known, 1), neutral, x.dtype), terms], known).slice(known, 0, -1)
        result = accumulate(terms, known)
        return flipped(result, known) if reverse else result

    @decomposition(kind, widen=True)
    def by_doubling(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        """log2(n) steps for a static length n, exact in integers."""
        known = _known_axis(x, axis)
        length = x.static_size(known, "the length of its axis")
        if exclusive and length:
            x = _delayed(x, known, 1, neutral, reverse)
        for step in range(max(length - 1, 0).bit_length()):
            x = getattr(op, pairwise)(x, _delayed(x, known, 2**step, neutral, reverse))
        return x

    @decomposition(kind, widen=True)
    def reduced_prefixes(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        """For a dynamic length n, and exact in integers. It holds n copies of its input."""
        known = _known_axis(x, axis)
        index = arange(x.size(known))
        term, result = along(index, known + 1, x.rank + 1), along(index, known, x.rank + 1)
        earlier, later = (result, term) if reverse else (term, result)
        terms = select(earlier < later + int(not exclusive), x.unsqueeze(known), neutral)
        reduced: Tensor = getattr(op, reduction)(terms, [known + 1], keepdims=0)
        return reduced


_register("CumSum", "Add", "ReduceSum", 0)
_register("CumProd", "Mul", "ReduceProd", 1)
