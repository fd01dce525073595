"""Operators that read or change a shape or pad a tensor, and keep the elements in order."""

import itertools
import operator
from collections.abc import Iterator

import numpy as np

from prism_passes.dialect.types import BOOL, INT64
from prism_passes.rewrite import Size, Tensor, arange, concat, decomposition, only_if, op, outputs_of, require, vector
from prism_passes.rules.idioms import (
    common,
    elements,
    is_among,
    is_exactly,
    larger,
    per_axis,
    product,
    scalar,
    size_as,
    with_size,
    zero,
)


@decomposition("Identity")
def unchanged(x: Tensor) -> Tensor:
    return x


@decomposition("Shape", since=15)
def slice_of_whole_shape(x: Tensor, *, start: int, end: int | None) -> Tensor:
    require(start or end is not None, "the shape of its input must be static", "fix it with --input-shape")
    return op.Shape(x).slice(0, start, end)


@decomposition("Size")
def product_of_shape(x: Tensor) -> Tensor:
    if x.type.rank is None:
        return op.ReduceProd(op.Shape(x), keepdims=0)
    return size_as(product(x.shape), INT64)


@decomposition("Reshape", since=14)
def without_allowzero(x: Tensor, shape: Tensor, *, allowzero: int) -> Tensor:
    """Without allowzero, a size of 0 copies the input's."""
    only_if(allowzero, "it has no allowzero to remove")
    if 0 in (x.type.shape or ()) or (shape.constant is not None and not shape.constant.all()):
        return op.Expand(zero(x.dtype), op.Max(shape, 0))
    if shape.constant is not None or x.type.is_static:
        return op.Reshape(x, shape)
    # The first 0 becomes -1, which an empty input makes 0 again. The others become 1, which broadcasts to 0.
    zeros = op.Equal(shape, 0).cast(INT64)
    is_first = op.Equal(op.CumSum(zeros, 0) * zeros, 1).cast(INT64)
    result = op.Expand(op.Reshape(x, shape + zeros - 2 * is_first), 1 - zeros)
    return result if (rank := shape.type.size(0)) is None else result.sized([-1] * rank)


@decomposition("Flatten")
def reshaped_to_matrix(x: Tensor, *, axis: int) -> Tensor:
    if x.type.rank is None:
        parts = op.Shape(x, end=axis), op.Shape(x, start=axis)
        return x.reshape([op.ReduceProd(part, keepdims=0) for part in parts])
    return _reshaped(x, [product(x.shape[:axis]), product(x.shape[axis:])])


def _reshaped(x: Tensor, sizes: list[Size]) -> Tensor:
    """The shape is a constant if only one size is dynamic."""
    if sum(isinstance(size, Tensor) for size in sizes) == 1 and not any(is_exactly(size, 0) for size in sizes):
        return op.Reshape(x, [-1 if isinstance(size, Tensor) else size for size in sizes])
    return x.reshape(sizes)


def _kept_so_far(axes: Tensor, rank: int) -> Tensor:
    """For each axis, how many of those up to it are not among `axes`."""
    return op.Where(np.tri(rank, dtype=BOOL), (~is_among(axes, rank)).cast(INT64), 0).sum(1, keepdims=False)


@decomposition("Squeeze")
def reshaped_without_axes(x: Tensor, axes: Tensor | None) -> Tensor:
    if axes is None:
        return x.reshape([size for axis in range(x.rank) if (size := x.static_size(axis, "its input's shape")) != 1])
    count = axes.static_size(0, "the number of axes")
    require(count, "runtimes disagree on what an empty list of axes means")
    if axes.constant is not None:
        return _reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in axes.constant % x.rank])
    kept = (_kept_so_far(axes, x.rank) <= arange(x.rank - count).unsqueeze(1)).cast(INT64).sum(1, keepdims=False)
    return op.Reshape(x, op.Gather(op.Shape(x), kept), allowzero=1).sized([-1] * (x.rank - count))


@decomposition("Unsqueeze")
def reshaped_with_axes(x: Tensor, axes: Tensor) -> Tensor:
    rank = x.rank + (1 if axes.type.rank == 0 else axes.static_size(0, "the number of axes"))
    if axes.constant is not None:
        sizes = iter(x.shape)
        return _reshaped(x, [1 if axis in axes.constant % rank else next(sizes) for axis in range(rank)])
    source = op.Where(is_among(axes, rank), 0, _kept_so_far(axes, rank))
    return op.Reshape(x, op.Gather(op.Concat([1], op.Shape(x), axis=0), source), allowzero=1).sized([-1] * rank)


@decomposition("Concat")
def along_channels(*parts: Tensor, axis: int) -> Tensor:
    """For targets that join only images."""
    first, axis = parts[0], axis % parts[0].rank
    only_if((first.rank, axis) != (4, 1), "it joins channels already")
    outer, inner = product(first.shape[:axis]), product(first.shape[axis + 1 :])
    joined = op.Concat(*(_reshaped(x, [outer, x.shape[axis], inner, 1]) for x in parts), axis=1)
    return _reshaped(joined, with_size(first, axis, sum(x.shape[axis] for x in parts)))


def _part_sizes(x: Tensor, split: Tensor | None, axis: int, count: int) -> list[Size]:
    if split is not None:
        return elements(split, "its split")
    size = x.size(axis)
    part = (size + (count - 1)) // count
    return [*[part] * (count - 1), size - part * (count - 1)]


@decomposition("Split")
def slices(
    x: Tensor, split: Tensor | None, *, axis: int, num_outputs: int | None, wanted: tuple[bool, ...]
) -> list[Tensor]:
    bounds = itertools.accumulate([0, *_part_sizes(x, split, axis, len(wanted))], operator.add)
    return [x.slice(axis, start, stop) for start, stop in itertools.pairwise(bounds)]


@decomposition("Split", since=18)
def with_listed_sizes(
    x: Tensor, split: Tensor | None, *, axis: int, num_outputs: int | None, wanted: tuple[bool, ...]
) -> list[Tensor]:
    """Before opset 18, parts are equal unless their sizes are listed."""
    only_if(split is None, "its sizes are listed already")
    return outputs_of("Split", len(wanted), x, vector(_part_sizes(x, split, axis, len(wanted))), axis=axis)


@decomposition("Expand", since=8)
def times_ones(x: Tensor, shape: Tensor) -> Tensor:
    require(x.dtype != object, "strings cannot be multiplied")
    ones = op.ConstantOfShape(shape, value=np.ones(1, common(x).dtype))
    return common(x) * ones


@decomposition("Expand", since=8)
def tiled_single_axes(x: Tensor, shape: Tensor) -> Tensor:
    length = shape.static_size(0, "the length of its shape")
    x = x.unsqueeze(range(length - x.rank))
    sizes = concat([vector([1] * (x.rank - length)), shape], 0) if x.rank > length else shape
    is_single = op.Equal(op.Shape(x), 1)
    return op.Tile(x, op.Where(is_single, sizes, 1)) if x.rank else x


@decomposition("Tile")
def expanded_axis_by_axis(x: Tensor, repeats: Tensor) -> Tensor:
    for axis, count in enumerate(elements(repeats.sized([x.rank]), "its repeats")):
        if not is_exactly(count, 1):
            copies = op.Expand(x.unsqueeze(axis), vector([*[1] * axis, count, *[1] * (x.rank - axis)]))
            x = _reshaped(copies, with_size(x, axis, count * x.shape[axis]))
    return x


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
