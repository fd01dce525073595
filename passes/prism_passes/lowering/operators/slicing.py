"""Operators that cut a tensor down or pad it out."""

import itertools
from collections.abc import Sequence

import numpy as np

from prism_passes.codegen.scalars import Scalar
from prism_passes.errors import Refusal
from prism_passes.lowering import dims, images, views
from prism_passes.lowering.axes import axes_in, placed, size_at
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.function import Function
from prism_passes.lowering.registry import lowers
from prism_passes.lowering.tensor import Tensor, checked_axes, checked_axis
from prism_passes.lowering.updates import inserted, own_copy


@lowers("Slice")
def slice_(f: Function, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None, steps: Tensor | None) -> Tensor:
    # Where nothing fixes their length, it is taken to be 1, as in PyTorch's x[offsets[i]:offsets[i + 1]].
    length = next((each.count for each in (starts, ends, axes, steps) if each and dims.is_static(each.count)), 1)
    starts, ends = _of_length(f, starts, length), _of_length(f, ends, length)
    firsts, lasts = f.integers(starts, "the starts"), f.integers(ends, "the ends")
    sliced = checked_axes(range(len(firsts)), x.rank) if axes is None else axes_in(f, axes, x.rank)
    strides = [1] * len(firsts) if steps is None else f.integers(steps, "the steps")
    if not len(firsts) == len(lasts) == len(sliced) == len(strides):
        raise Refusal("its starts, ends, axes and steps differ in length")
    for step in strides:
        f.host.require(dims.differs(step, 0), "a step is 0")
    ranges = list(map(_clamped_range, [size_at(x.shape, axis) for axis in sliced], firsts, lasts, strides))
    offsets = placed([first for first, _ in ranges], sliced, [0] * x.rank)
    shape, gaps = placed([length for _, length in ranges], sliced, x.shape), placed(strides, sliced, [1] * x.rank)
    if all(gap == 1 for gap in gaps):
        return views.window(f, x, offsets, shape)
    if x.known is not None and dims.are_static((*offsets, *shape, *gaps)):
        picks = [[a + gap * n for n in range(size)] for a, gap, size in zip(offsets, gaps, shape, strict=True)]
        return f.known(x.known[np.ix_(*(np.array(pick, int) for pick in picks))], x.dtype)
    return f.remap(x, shape, lambda axis, position: position * f.host.scalar(gaps[axis]) + f.host.scalar(offsets[axis]))


def _of_length(f: Function, bounds: Tensor, length: int) -> Tensor:
    f.host.require_equal(bounds.count, length, f"its starts and its ends must have the length {length}")
    return views.reshape(f, bounds, [length])


def _clamped_range(size: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim]:
    """The first position and the length of a slice, clamped as the standard says."""
    start, end = dims.from_the_front(start, size), dims.from_the_front(end, size)
    backwards = dims.less(step, 0)
    start = dims.maximum(start, 0)
    first = dims.minimum(start, size - backwards)
    end = dims.minimum(dims.maximum(end, -backwards), size - backwards)
    # Forwards the unclamped start gives the same length, in an expression that x[1:] and x[:-1] share.
    distance = end - dims.select(backwards, first, start)
    return first, dims.steps_within(distance, step)


@lowers("Split")
def split(
    f: Function, x: Tensor, sizes: Tensor | None, *, axis: int, num_outputs: int | None, wanted: Sequence[bool]
) -> list[Tensor]:
    axis, count = checked_axis(axis, x.rank), num_outputs or len(wanted)
    total = x.shape[axis]
    if sizes is not None:
        lengths = f.integers(sizes, "the split")
    elif num_outputs:  # the last part may be shorter
        each = dims.quotient(total + count - 1, count)
        lengths = [*[each] * (count - 1), total - each * (count - 1)]
    else:
        lengths = [dims.quotient(total, count)] * count
    if len(lengths) != len(wanted):
        raise Refusal(f"it makes {len(lengths)} parts for {len(wanted)} outputs")
    lengths = [f.host.as_size(length) for length in lengths]
    for length in lengths:  # or their sum could wrap around
        f.host.require_room([length])
    f.host.require_equal(sum(lengths), total, "the parts do not add up to the axis")
    return [
        views.window(f, x, _on_axis([0] * x.rank, axis, start), _on_axis(x.shape, axis, length))
        for start, length in zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    ]


def _on_axis(values: Sequence[Dim], axis: int, value: Dim) -> list[Dim]:
    return [*values[:axis], value, *values[axis + 1 :]]


@lowers("Pad", since=11)
def pad(f: Function, x: Tensor, pads: Tensor, value: Tensor | None, axes: Tensor | None, *, mode: str) -> Tensor:
    padded = range(x.rank) if axes is None else axes_in(f, axes, x.rank)
    amounts = f.integers(pads, "the pads")
    if len(amounts) != 2 * len(padded):
        raise Refusal(f"it has {len(amounts)} pads for {len(padded)} axes")
    for amount in amounts:  # or their sum could wrap around
        f.host.require_room([dims.maximum(amount, -amount)])
    before, after = (placed(side, padded, [0] * x.rank) for side in (amounts[: len(padded)], amounts[len(padded) :]))
    shape = [f.host.as_size(a + size + b) for a, size, b in zip(before, x.shape, after, strict=True)]

    # tensor.pad miscompiles negative amounts, so those are cut off first.
    starts = [dims.minimum(dims.maximum(-a, 0), size) for a, size in zip(before, x.shape, strict=True)]
    stops = [size + dims.minimum(b, 0) for size, b in zip(x.shape, after, strict=True)]
    x = views.window(f, x, starts, [dims.maximum(stop - start, 0) for start, stop in zip(starts, stops, strict=True)])
    before = [dims.minimum(dims.maximum(a, 0), size) for a, size in zip(before, shape, strict=True)]
    if mode == "constant":
        return _pad_with_value(f, x, before, shape, f.known(np.zeros((), x.dtype)) if value is None else value)
    f.host.require(dims.either(dims.less(0, x.count), dims.equal(dims.product(shape), 0)), "there is no edge to copy")

    def source(axis: int, position: Scalar) -> Scalar:
        if dims.same(shape[axis], x.shape[axis]) and before[axis] == 0:
            return position
        return _inside(position - f.host.scalar(before[axis]), f.host.scalar(x.shape[axis]), mode)

    return f.remap(x, shape, source)


def _pad_with_value(f: Function, x: Tensor, before: Sequence[Dim], shape: Sequence[Dim], value: Tensor) -> Tensor:
    f.host.require_equal(value.count, 1, "its constant_value must be a scalar")
    if image := x.with_channels_last:
        adds_zeros = value.constant is not None and not any(value.constant.tobytes()) and dims.are_static(before)
        is_spatial = dims.same_shape(shape[:2], x.shape[:2])
        if adds_zeros and is_spatial and images.have_kernels(f, x, []):
            return views.channels_first(f, images.framed(f, image, before[2:], shape[2:]))
        before, shape = map(views.with_second_last, (before, shape))
        return views.channels_first(f, _pad_with_value(f, image, before, shape, value))
    filled = f.compute(x.dtype, shape, lambda scalar: scalar, [(views.reshape(f, value, []), [])])
    return inserted(f, own_copy(f, filled), before, x)


def _inside(position: Scalar, size: Scalar, mode: str) -> Scalar:
    if mode == "edge":
        return position.minimum(size - 1).maximum(0)
    if mode not in ("wrap", "reflect"):
        raise Refusal(f"mode is '{mode}', but must be 'constant', 'edge', 'reflect' or 'wrap'")
    period = (size if mode == "wrap" else (size - 1) * 2).maximum(1)
    phase = (position % period + period) % period
    return (phase < size).select(phase, period - phase)


@lowers("Trilu")
def trilu(f: Function, x: Tensor, k: Tensor | None, *, upper: int) -> Tensor:
    if x.rank < 2 or (k is not None and k.count != 1):
        raise Refusal("it needs matrices and a scalar k")
    diagonal = 0 if k is None else f.integers(k, "k")[0]

    def body(value: Scalar) -> Scalar:
        offset, limit = f.position(x.rank - 1) - f.position(x.rank - 2), f.host.scalar(diagonal)
        return (offset >= limit if upper else offset <= limit).select(value, 0)

    return f.compute(x.dtype, x.shape, body, [(x, range(x.rank))])
