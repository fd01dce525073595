"""Pad. Negative pads crop."""

from collections.abc import Iterator

from prism_passes.dialect.types import INT64
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Size, Tensor, arange, concat, op
from prism_passes.rules.idioms.axes import per_axis, scalar
from prism_passes.rules.idioms.element_types import zero
from prism_passes.rules.idioms.refusals import only_if
from prism_passes.rules.idioms.sizes import elements, is_exactly, larger, with_size


def _for_every_axis(x: Tensor, pads: Tensor, axes: Tensor | None) -> Tensor:
    if axes is None:
        return pads.sized([2 * x.rank])
    count = axes.size(0)
    halves = pads.slice(0, 0, count), pads.slice(0, count)
    return concat([per_axis(half, axes, x.rank, 0) for half in halves], 0)


def _padded_axes(x: Tensor, pads: Tensor, axes: Tensor | None) -> Iterator[tuple[int, Size, Size]]:
    amounts = elements(_for_every_axis(x, pads, axes).cast(INT64), "its pads")
    for axis, (before, after) in enumerate(zip(amounts[: x.rank], amounts[x.rank :], strict=True)):
        if not (is_exactly(before, 0) and is_exactly(after, 0)):
            yield axis, before, after


def _cropped(x: Tensor, axis: int, before: Size, after: Size) -> Tensor:
    front, back = larger(0 - before, 0), larger(0 - after, 0)
    return x if is_exactly(front, 0) and is_exactly(back, 0) else x.slice(axis, front, x.shape[axis] - back)


@decomposition("Pad", since=18)
def over_every_axis(x: Tensor, pads: Tensor, value: Tensor | None, axes: Tensor | None, *, mode: str) -> Tensor:
    only_if(axes is not None, "it pads every axis already")
    return op.Pad(x, _for_every_axis(x, pads, axes), value, mode=mode)


@decomposition("Pad", since=11)
def between_blocks(x: Tensor, pads: Tensor, value: Tensor | None, axes: Tensor | None, *, mode: str) -> Tensor:
    only_if(mode == "constant", "it does not pad with a constant")
    filler = zero(x.dtype) if value is None else scalar(value)
    for axis, before, after in _padded_axes(x, pads, axes):
        parts = [*_block(filler, x, axis, before), x, *_block(filler, x, axis, after)]
        x = _cropped(concat(parts, axis), axis, before, after)
    return x


def _block(filler: Tensor, x: Tensor, axis: int, pad: Size) -> list[Tensor]:
    """What a pad adds to x, if anything."""
    size = larger(pad, 0)
    return [] if is_exactly(size, 0) else [filler.expand(with_size(x, axis, size))]


@decomposition("Pad", since=11)
def gathered_from_inside(x: Tensor, pads: Tensor, value: Tensor | None, axes: Tensor | None, *, mode: str) -> Tensor:
    """For the modes edge, reflect and wrap."""
    only_if(mode in ("edge", "reflect", "wrap"), "it does not pad with its own elements")
    for axis, before, after in _padded_axes(x, pads, axes):
        x = _cropped(x, axis, before, after)
        size = x.size(axis)
        before = larger(before, 0)
        after = larger(after, 0)
        x = op.Gather(x, _inside(arange(size + before + after) - before, size, mode), axis=axis)
    return x


def _inside(index: Tensor, size: Tensor, mode: str) -> Tensor:
    if mode == "edge":
        return op.Min(op.Max(index, 0), size - 1)
    if mode == "wrap":
        return op.Mod(index, op.Max(size, 1))
    return size - 1 - op.Abs(op.Mod(index, op.Max(2 * size - 2, 1)) - (size - 1))
