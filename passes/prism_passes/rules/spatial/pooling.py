"""Pools. A window's sum or maximum is taken one axis at a time, so the graph grows only with the kernel's sides."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.errors import Inapplicable
from prism_passes.rewrite import Size, Tensor, arange, constant, decomposition, full, only_if, op, outputs_of, require
from prism_passes.rules.idioms import along, as_float, elements, flat, is_integral, larger, product
from prism_passes.rules.spatial.windows import (
    Window,
    attributes_of,
    for_one_row,
    has_static_pads,
    padded,
    spatial_axes,
    unpadded,
    windows_of,
)

_GEOMETRY = ("auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "strides")


def pool_windows(
    sizes: Sequence[Size], *, kernel_shape: list[int], ceil_mode: int, auto_pad: str, **steps: Any
) -> list[Window]:
    """From a pool's attributes. What ceil_mode adds is part of the padding."""
    windows = windows_of(sizes, kernel_shape, auto_pad=auto_pad, **steps)
    return [window.rounded_up() for window in windows] if ceil_mode and "SAME" not in auto_pad else windows


def _folded(x: Tensor, window: Window, axis: int, pair: Callable[..., Tensor], reduce: Callable[..., Tensor]) -> Tensor:
    if taps := window.taps(x, axis):
        return functools.reduce(pair, taps)
    return reduce(op.Gather(x, window.positions(), axis=axis), axis, keepdims=False)


def window_sums(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Over the trailing axes."""
    total = padded(x, windows)
    for axis, window in enumerate(windows, x.rank - len(windows)):
        total = _folded(total, window, axis, op.Add, Tensor.sum)
    return total


def _padded_below_everything(x: Tensor, windows: Sequence[Window]) -> Tensor:
    return padded(as_float(x), windows, -math.inf)


@decomposition("MaxPool", widen=True)
def largest_tap(x: Tensor, *, storage_order: int, wanted: Sequence[bool], **geometry: Any) -> Tensor:
    """The maximum of strided slices."""
    only_if(not any(wanted[1:]), "its Indices are used")
    windows = pool_windows(x.shape[2:], **geometry)
    largest = _padded_below_everything(x, windows)
    for axis, window in enumerate(windows, 2):
        largest = _folded(largest, window, axis, op.Max, Tensor.max)
    return largest


@decomposition("MaxPool", widen=True)
def first_largest_tap(
    x: Tensor, *, storage_order: int, wanted: Sequence[bool], **geometry: Any
) -> tuple[Tensor, Tensor]:
    """With Indices, which name the first maximum of each window in row-major order.

    As in onnxruntime and ONNX's evaluator, nothing beats a NaN that comes first, and a later one beats nothing.
    """
    only_if(any(wanted[1:]), "its Indices are not used")
    windows = pool_windows(x.shape[2:], **geometry)
    sizes = x.shape[2:]
    area = product(sizes)
    # Each pixel carries its distance from the end of the image, so the first has the largest and padding has 0.
    largest = _padded_below_everything(x if is_integral(x) else op.Where(op.IsNaN(x), -math.inf, x), windows)
    first = padded((area - arange(area)).reshape(sizes), windows)
    distance = first.unsqueeze([0, 1])
    for axis, window in enumerate(windows, 2):
        values, distances = (op.Gather(each, window.positions(), axis=axis) for each in (largest, distance))
        top = values.max(axis)
        largest = top.squeeze(axis)
        distance = op.Where(values < top, 0, distances).max(axis, keepdims=False)
        first = op.Gather(first, window.positions(), axis=axis - 2).max(axis - 2, keepdims=False)
    if not is_integral(x):
        leader = op.Gather(x.resized([None, None, area]), area - op.Max(first, 1), axis=2)
        largest, distance = op.Where(op.IsNaN(leader), leader, largest), op.Where(op.IsNaN(leader), first, distance)
    index = area - distance
    if storage_order:
        column_major = arange(area).reshape(sizes[::-1]).transpose(range(len(sizes))[::-1])
        index = op.Gather(column_major.reshape([area]), index)
    plane_starts = arange(product(x.shape[:2])) * area
    return largest, index + plane_starts.reshape([*x.shape[:2], *[1] * len(sizes)])


def _pooled(kind: str, x: Tensor, windows: Sequence[Window], **options: Any) -> Tensor:
    """The operator with explicit pads, and on an image of one row if there is only one spatial axis."""
    if len(windows) == 1:
        return _pooled(kind, x.unsqueeze(2), [Window(1, 1), *windows], **options).squeeze(2)
    result: Tensor = getattr(op, kind)(x, kernel_shape=[w.kernel for w in windows], **attributes_of(windows), **options)
    return result


def _only_if_simpler(x: Tensor, windows: Sequence[Window], geometry: dict[str, Any]) -> None:
    has_pads = any(window.is_padded for window in windows) or geometry["auto_pad"] != "NOTSET"
    only_if(x.rank == 3 or has_pads or geometry["ceil_mode"], "it is as plain as a pool can be")


@decomposition("MaxPool")
def max_of_padded_image(x: Tensor, *, storage_order: int, wanted: Sequence[bool], **geometry: Any) -> Tensor:
    """A MaxPool of two or more axes, without pads, auto_pad or ceil_mode."""
    only_if(not any(wanted[1:]), "its Indices are used")
    windows = pool_windows(x.shape[2:], **geometry)
    _only_if_simpler(x, windows, geometry)
    return _pooled("MaxPool", _padded_below_everything(x, windows), unpadded(windows))


@decomposition("MaxPool")
def max_of_one_row(x: Tensor, *, storage_order: int, wanted: Sequence[bool], **geometry: Any) -> Tensor:
    """One spatial axis as two."""
    only_if(not any(wanted[1:]), "its Indices are used")
    return op.MaxPool(x.unsqueeze(2), **for_one_row(x, geometry)).squeeze(2)


def _register_without_ceil_mode(kind: str) -> None:
    @decomposition(kind, since=10)
    def padded_for_ceil_mode(x: Tensor, *, wanted: Sequence[bool], **attributes: Any) -> list[Tensor]:
        """The same pool, with pads in place of ceil_mode."""
        only_if(attributes["ceil_mode"], "it has no ceil_mode")
        geometry = {name: attributes.pop(name) for name in _GEOMETRY}
        windows = pool_windows(x.shape[2:], **geometry)
        only_if(has_static_pads(windows) and all(w.after < w.kernel for w in windows), "no pads can say the same")
        geometry["ceil_mode"] = 0
        stated = pool_windows(x.shape[2:], **geometry)
        overhangs = any(window.after > asked.after for window, asked in zip(windows, stated, strict=True))
        only_if(not (overhangs and attributes.get("count_include_pad")), "further pads would be counted")
        kernel = geometry["kernel_shape"]
        return outputs_of(kind, len(wanted), x, kernel_shape=kernel, **attributes_of(windows), **attributes)


for _kind in "AveragePool", "LpPool", "MaxPool":
    _register_without_ceil_mode(_kind)


def _is_dilated(geometry: dict[str, Any]) -> bool:
    return any(dilation > 1 for dilation in geometry["dilations"] or ())


@decomposition("AveragePool")
def average_of_one_row(x: Tensor, *, count_include_pad: int, **geometry: Any) -> Tensor:
    """One spatial axis as two."""
    is_disputed = "SAME" in geometry["auto_pad"] and _is_dilated(geometry)
    only_if(not is_disputed, "runtimes disagree on the automatic padding of a dilated window")
    return op.AveragePool(x.unsqueeze(2), count_include_pad=count_include_pad, **for_one_row(x, geometry)).squeeze(2)


def divisor(sizes: Sequence[Size], dtype: DType, count_include_pad: int, geometry: dict[str, Any]) -> Tensor:
    """How many elements each window averages.

    As in PyTorch, ceil_mode's overhang is not counted. ONNX's tests count it in dilated windows, which PyTorch lacks.
    """
    if count_include_pad and _is_dilated(geometry):
        return constant(math.prod(geometry["kernel_shape"]), dtype)
    without_overhang: dict[str, Any] = geometry | {"ceil_mode": 0}
    stated = pool_windows(sizes, **without_overhang)
    windows = pool_windows(sizes, **geometry)
    counts = []
    for axis, (kernel, asked, window) in enumerate(zip(geometry["kernel_shape"], stated, windows, strict=True)):
        overhang = 0 if "SAME" in geometry["auto_pad"] else larger(window.after - asked.after, 0)
        with_pads_inside = replace(window, size=window.padded_size - overhang, before=0, after=overhang)
        counted = with_pads_inside if count_include_pad else window
        if counted.is_padded:
            counts.append(along(window_sums(full([counted.size], 1, dtype), [counted]), axis, len(sizes)))
        else:
            counts.append(constant(kernel, dtype))
    return functools.reduce(op.Mul, counts)


@decomposition("AveragePool", widen=True)
def mean_of_taps(x: Tensor, *, count_include_pad: int, **geometry: Any) -> Tensor:
    """The sum of strided slices, divided by their number."""
    sums = window_sums(x, pool_windows(x.shape[2:], **geometry))
    return sums / divisor(x.shape[2:], x.dtype, count_include_pad, geometry)


@decomposition("AveragePool", widen=True)
def convolved_with_ones(x: Tensor, *, count_include_pad: int, **geometry: Any) -> Tensor:
    """A depthwise convolution sums the windows."""
    windows = pool_windows(x.shape[2:], **geometry)
    channels = x.type.size(1)
    only_if(x.dtype == types.FLOAT32, "onnxruntime has no Conv in float64")
    if not channels or not has_static_pads(windows):
        raise Inapplicable("a convolution needs static channels and pads")
    ones = constant(np.ones([channels, 1, *geometry["kernel_shape"]]), x.dtype)
    sums = op.Conv(x, ones, group=channels, **attributes_of(windows))
    return sums / divisor(x.shape[2:], x.dtype, count_include_pad, geometry)


@decomposition("AveragePool", widen=True)
def average_of_padded_image(x: Tensor, *, count_include_pad: int, **geometry: Any) -> Tensor:
    """An AveragePool of two or more axes, without pads, auto_pad or ceil_mode."""
    windows = pool_windows(x.shape[2:], **geometry)
    _only_if_simpler(x, windows, geometry)
    correction = math.prod(geometry["kernel_shape"]) / divisor(x.shape[2:], x.dtype, count_include_pad, geometry)
    return _pooled("AveragePool", padded(x, windows), unpadded(windows)) * correction


def _norm(x: Tensor, p: float, total: Callable[[Tensor], Tensor]) -> Tensor:
    require(p > 0, "p must be positive")
    if p == 1:
        return total(op.Abs(x))
    powers = total(x * x if p == 2 else op.Pow(op.Abs(x), constant(p, x.dtype)))
    # The root is guarded, because its derivative at 0 is infinite.
    is_zero = powers <= 0
    positive = op.Where(is_zero, 1, powers)
    return op.Where(is_zero, 0, op.Sqrt(positive) if p == 2 else op.Pow(positive, constant(1 / p, x.dtype)))


@decomposition("LpPool", widen=True)
def norm_of_windows(x: Tensor, *, p: int, **geometry: Any) -> Tensor:
    """The root of the sum of each window's powers."""
    return _norm(x, p, lambda powers: window_sums(powers, pool_windows(x.shape[2:], **geometry)))


@decomposition("GlobalLpPool", widen=True)
def norm_of_each_channel(x: Tensor, *, p: int) -> Tensor:
    """The root of the sum of each channel's powers."""
    return _norm(x, p, lambda powers: powers.sum(spatial_axes(x)))


@decomposition("LRN", widen=True)
def over_neighbouring_channels(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    """A pool of the squares along the channels."""
    channels = Window(x.shape[1], size).padded_by(size - 1, "SAME_UPPER")
    squares = window_sums(x * x, [channels, *(Window(length, 1) for length in x.shape[2:])])
    return x / op.Pow(bias + alpha / size * squares, constant(beta, x.dtype))


@decomposition("MaxUnpool")
def scattered_into_zeros(
    x: Tensor, indices: Tensor, output_shape: Tensor | None, *, kernel_shape: list[int], **steps: Any
) -> Tensor:
    """The indices count through the whole result."""
    if output_shape is None:
        windows = windows_of(x.shape[2:], kernel_shape, **steps)
        sizes = [*x.shape[:2], *((w.size - 1) * w.stride + (w.kernel - w.before - w.after) for w in windows)]
    else:
        sizes = elements(output_shape.sized([x.rank]), "its output_shape")
    return op.ScatterElements(full([product(sizes)], 0, x.dtype), flat(indices), flat(x), axis=0).reshape(sizes)


@decomposition("GlobalAveragePool")
def mean_of_each_channel(x: Tensor) -> Tensor:
    return x.mean(spatial_axes(x))


@decomposition("GlobalMaxPool")
def max_of_each_channel(x: Tensor) -> Tensor:
    return x.max(spatial_axes(x))
