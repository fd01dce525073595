"""Operators that give the same elements another shape or order."""

from collections.abc import Sequence

import numpy as np

from prism_passes.dialect.node import LARGEST_INLINE_CONSTANT
from prism_passes.dialect.types import BOOL
from prism_passes.errors import Refusal
from prism_passes.lowering import dims, views
from prism_passes.lowering.axes import axes_in, size_at, with_ones, without
from prism_passes.lowering.broadcasting import broadcast_shape, broadcast_to
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.function import Function
from prism_passes.lowering.registry import lowers
from prism_passes.lowering.tensor import Tensor, checked_axes, checked_axis
from prism_passes.lowering.updates import joined


@lowers("Identity")
def identity(f: Function, x: Tensor) -> Tensor:
    return x


@lowers("Dropout")
def dropout(
    f: Function, x: Tensor, ratio: Tensor | None, training_mode: Tensor | None, *, seed: int | None
) -> tuple[Tensor, Tensor]:
    is_training = training_mode is not None and (training_mode.constant is None or training_mode.constant.any())
    if is_training and (ratio is None or ratio.constant is None or ratio.constant.any()):
        raise Refusal("only inference mode is compiled; export the model in eval mode")
    return x, f.full(BOOL, x.shape, 1)


@lowers("Reshape")
def reshape(f: Function, x: Tensor, shape: Tensor, *, allowzero: int) -> Tensor:
    mismatch = "the new shape does not hold the same number of elements"
    sizes = f.integers(shape, "the shape")
    if not allowzero:
        sizes = [_zero_copies(f, size, x.shape[axis] if axis < x.rank else None) for axis, size in enumerate(sizes)]
    inferred = [dims.equal(size, -1) for size in sizes]
    f.host.require(dims.at_most(sum(inferred), 1), "more than one size is -1")
    rest = dims.quotient(x.count, dims.product(map(dims.select, inferred, [1] * len(sizes), sizes)))
    sizes = [f.host.as_size(dims.select(flag, rest, size)) for flag, size in zip(inferred, sizes, strict=True)]
    f.host.require_room(sizes)
    f.host.require_equal(x.count, dims.product(sizes), mismatch)
    return views.reshape(f, x, sizes)


def _zero_copies(f: Function, size: Dim, original: Dim | None) -> Dim:
    """A size of 0 stands for the input's size on that axis."""
    if original is None:
        return size
    if not dims.is_static(size) and dims.is_nonnegative(size):
        # Exporters mean the size itself, and keeping its expression is what lets later sizes be proven equal.
        message = "a computed size of 0 would stand for the input's size; set allowzero"
        f.host.require(dims.either(dims.less(0, size), dims.equal(size, original)), message)
        return size
    return dims.select(dims.equal(size, 0), original, size)


@lowers("Flatten")
def flatten(f: Function, x: Tensor, *, axis: int) -> Tensor:
    cut = axis if axis == x.rank else checked_axis(axis, x.rank)
    return views.reshape(f, x, [dims.product(x.shape[:cut]), dims.product(x.shape[cut:])])


@lowers("Squeeze")
def squeeze(f: Function, x: Tensor, axes: Tensor | None) -> Tensor:
    if axes is None:
        dropped = [axis for axis, size in enumerate(x.shape) if size == 1]
        for size in x.shape:
            if not dims.is_static(size):
                f.host.require(dims.differs(size, 1), "a dynamic size of 1 would change the rank; give it axes")
    else:
        dropped = axes_in(f, axes, x.rank)
    for axis in dropped:
        f.host.require_equal(size_at(x.shape, axis), 1, "an axis that it drops is not of size 1")
    return views.reshape(f, x, without(x.shape, dropped))


@lowers("Unsqueeze")
def unsqueeze(f: Function, x: Tensor, axes: Tensor) -> Tensor:
    if not dims.is_static(axes.count):
        raise Refusal("the length of its axes must be fixed")
    return views.reshape(f, x, with_ones(x.shape, axes_in(f, axes, x.rank + axes.count)))


@lowers("Transpose")
def transpose(f: Function, x: Tensor, *, perm: Sequence[int] | None) -> Tensor:
    order = list(range(x.rank))[::-1] if perm is None else checked_axes(perm, x.rank)
    if len(order) != x.rank:
        raise Refusal(f"perm has {len(order)} entries for a tensor of rank {x.rank}")
    puts_channels_first = x.rank > 3 and views.with_second_last(order) == [*range(x.rank)]
    if puts_channels_first and f.processor and x.known is None and not x.with_channels_last:
        return views.channels_first(f, x)  # as in front of a Conv, in a model that has its channels last
    return views.transpose(f, x, order)


@lowers("Expand")
def expand(f: Function, x: Tensor, shape: Tensor) -> Tensor:
    full = broadcast_shape(f, x.shape, [f.host.as_size(size) for size in f.integers(shape, "the shape")])
    if x.known is not None and dims.are_static(full) and dims.product(full) <= LARGEST_INLINE_CONSTANT:
        return f.known(np.broadcast_to(x.known, full), x.dtype)
    expanded = broadcast_to(f, x, full)
    expanded.unexpanded = x.unexpanded or x
    return expanded


@lowers("Tile")
def tile(f: Function, x: Tensor, repeats: Tensor) -> Tensor:
    counts = [f.host.as_size(count) for count in f.integers(repeats, "the repeats")]
    if len(counts) != x.rank:
        raise Refusal(f"it has {len(counts)} repeats for a tensor of rank {x.rank}")
    paired = [size for pair in zip(counts, x.shape, strict=True) for size in pair]
    copies = f.compute(x.dtype, paired, lambda value: value, [(x, range(1, 2 * x.rank, 2))])
    return views.reshape(f, copies, [count * size for count, size in zip(counts, x.shape, strict=True)])


@lowers("Concat")
def concat(f: Function, *parts: Tensor, axis: int) -> Tensor:
    mismatch = "its inputs differ in shape on an axis that is not joined"
    axis, dtype, shape = checked_axis(axis, parts[0].rank), parts[0].dtype, list(parts[0].shape)
    for part in parts[1:]:
        if part.rank != len(shape):
            raise Refusal("its inputs differ in rank")
        for other, size in enumerate(part.shape):
            shape[other] = shape[other] + size if other == axis else f.host.require_equal(shape[other], size, mismatch)
    known = [part.known for part in parts if part.known is not None]
    if len(known) == len(parts):
        return f.known(np.concatenate(known, axis), dtype)
    if any(part.with_channels_last for part in parts):
        images, order = [views.channels_last(f, part) for part in parts], views.with_second_last(range(len(shape)))
        return views.channels_first(f, joined(f, images, order.index(axis), views.with_second_last(shape)))
    return joined(f, parts, axis, shape)
