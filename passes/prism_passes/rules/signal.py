"""Fourier transforms, window functions, and the filters of MelWeightMatrix."""

import math
from collections.abc import Sequence

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import FLOAT32, FLOAT64, DType
from prism_passes.rewrite import Size, Tensor, arange, concat, constant, decomposition, only_if, op, require
from prism_passes.rules.idioms import as_size, from_front, is_exactly, padded_at_end, product, scalar, size_as

_LONGEST_DIRECT_TRANSFORM = 1024
_LARGEST_STORED_MATRIX = 2**21


def _cosine(steps: Tensor, period: Size, dtype: DType, quarters: int = 0) -> Tensor:
    """cos(2 pi (steps / period + quarters / 4)). The angle is reduced in integers, so zeros and ones are exact."""
    folded = op.Abs(op.Mod(4 * steps + quarters * period, 4 * period) - 2 * period) - period
    return op.Sin(folded.cast(dtype) / size_as(period, dtype) * (math.pi / 2))


def _waves(rows: Size, columns: Size, period: Size, dtype: DType, *, inverse: int) -> Tensor:
    """[row, column, 2]: the real and imaginary parts of exp(-2 pi i row column / period), or of its inverse."""
    quarters = (0, 3 if inverse else 1)
    match rows, columns, period:
        case int(height), int(width), int(steps) if 0 < height * width <= _LARGEST_STORED_MATRIX:
            turns = np.outer(np.arange(height), np.arange(width)) % steps / steps
            waves = np.cos(2 * math.pi * (turns[:, :, None] + np.array(quarters) / 4))
            return constant(np.where(np.abs(waves) < 1e-14, 0, waves), dtype)
    table = concat([_cosine(arange(period), period, dtype, each).unsqueeze(1) for each in quarters], 1)
    return op.Gather(table, op.Mod(arange(rows).unsqueeze(1) * arange(columns), period)).sized([rows, columns, 2])


def _times_i(z: Tensor) -> Tensor:
    return op.Gather(z, [1, 0], axis=z.rank - 1) * constant([-1, 1], z.dtype)


def _for_parts(waves: Tensor, parts: Size) -> Tensor:
    """[row, part, column, 2]: what a real part is multiplied by, and an imaginary part if there is one."""
    if is_exactly(parts, 1):
        return waves.unsqueeze(1)
    both = concat([waves.unsqueeze(1), _times_i(waves).unsqueeze(1)], 1)
    return both if isinstance(parts, int) else both.slice(1, 0, parts)


def _multiplied(x: Tensor, matrix: Tensor) -> Tensor:
    """[..., row, part] by [row, part, column, part], as one real product."""
    *_, rows, parts = x.shape
    *_, columns, result_parts = matrix.shape
    kept = [None] * (x.rank - 2)
    flat = x.resized([*kept, rows * parts]) @ matrix.reshape([rows * parts, columns * result_parts])
    return flat.resized([*kept, columns, result_parts])


def _transformed(x: Tensor, length: Size, bins: Size, *, inverse: int) -> Tensor:
    """The first bins of the unscaled transform of [..., sample, part]. Missing samples are zeros."""
    if isinstance(length, int) and length > _LONGEST_DIRECT_TRANSFORM:
        factor = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
        if factor > 1:
            whole = _in_two_steps(x, length // factor, factor, inverse=inverse)
            return whole if bins == length else whole.slice(-2, 0, bins)
    x = _at_most(x, length)
    return _multiplied(x, _for_parts(_waves(x.shape[-2], bins, length, x.dtype, inverse=inverse), x.shape[-1]))


def _at_most(x: Tensor, count: Size) -> Tensor:
    size = x.shape[-2]
    if size is count or (isinstance(size, int) and isinstance(count, int) and size <= count):
        return x
    return x.slice(x.rank - 2, 0, count)


def _in_two_steps(x: Tensor, rows: int, columns: int, *, inverse: int) -> Tensor:
    """Cooley and Tukey's: with the samples in a grid, transform its columns, turn them, and transform its rows."""
    length = rows * columns
    *batch, _, parts = x.shape
    x = _at_most(x, length)
    if x.type.size(-2) != length:
        x = padded_at_end(x, -2, length - x.shape[-2])
    grid = x.reshape([product(batch), rows, columns, parts]).swap(1, 2)
    first = _transformed(grid, rows, rows, inverse=inverse).swap(1, 2)
    twiddles = _waves(rows, columns, length, x.dtype, inverse=inverse)
    turned = first * twiddles.slice(2, 0, 1) + _times_i(first) * twiddles.slice(2, 1)
    return _transformed(turned, columns, columns, inverse=inverse).swap(1, 2).reshape([*batch, length, 2])


def _along_last_signal_axis(x: Tensor, dft_length: Tensor | None, *, inverse: int, onesided: int) -> Tensor:
    is_real = inverse and onesided
    usual_length = 2 * (x.shape[-2] - 1) if is_real else x.shape[-2]
    length = usual_length if dft_length is None else as_size(scalar(dft_length))
    if is_real:  # each bin stands for its mirror image too, unless it is its own
        x = _at_most(x, length // 2 + 1)
        doubled = 2 * arange(x.shape[-2]).unsqueeze(1)
        x *= op.Where((doubled > 0) & (doubled < length), constant(2, x.dtype), 1)
    result = _transformed(x, length, length // 2 + 1 if onesided and not inverse else length, inverse=inverse)
    result = result.slice(-1, 0, 1) if is_real else result
    return result / size_as(length, x.dtype) if inverse else result


@decomposition("DFT", since=17, widen=True)
def product_with_waves(
    x: Tensor, dft_length: Tensor | None, axis: Tensor | None, *, inverse: int, onesided: int
) -> Tensor:
    """A long transform of a static length is factored. Any other takes memory for the square of its length."""
    if axis is None or axis.constant is not None:
        place = -2 if axis is None else int(np.ravel(axis.known("its axis"))[0])
        last = x.move(place, -2)
        return _along_last_signal_axis(last, dft_length, inverse=inverse, onesided=onesided).move(-2, place)
    sizes = op.Shape(x)
    index = from_front(scalar(axis), x.rank)
    axes = arange(x.rank - 1)
    signal_sizes = sizes.slice(0, 0, -1)
    before, after = (
        op.ReduceProd(op.Where(side, signal_sizes, 1), keepdims=0) for side in (axes < index, axes > index)
    )
    last = x.reshape([before, op.Gather(sizes, index), after, x.shape[-1]]).swap(1, 2)
    result = _along_last_signal_axis(last, dft_length, inverse=inverse, onesided=onesided).swap(1, 2)
    result_sizes = op.Where(op.Equal(axes, index), result.size(1), signal_sizes)
    return result.reshape([*(op.Gather(result_sizes, each) for each in range(x.rank - 1)), result.shape[-1]])


def _with_parts(signal: Tensor) -> Tensor:
    """PyTorch exports a real signal without its last axis."""
    return signal.unsqueeze(2) if signal.rank == 2 else signal


@decomposition("STFT", since=17)
def of_signal_with_parts(
    signal: Tensor, frame_step: Tensor, window: Tensor | None, frame_length: Tensor | None, *, onesided: int
) -> Tensor:
    only_if(signal.rank == 2, "its signal has the standard's rank")
    return op.STFT(_with_parts(signal), frame_step, window, frame_length, onesided=onesided)


def _frame_length(signal: Tensor, window: Tensor | None, frame_length: Tensor | None) -> Size:
    if window is not None and (window.type.is_static or frame_length is None):
        return window.shape[0]
    return signal.shape[1] if frame_length is None else as_size(scalar(frame_length))


@decomposition("STFT", since=17, widen=True)
def transform_of_frames(
    signal: Tensor, frame_step: Tensor, window: Tensor | None, frame_length: Tensor | None, *, onesided: int
) -> Tensor:
    length = _frame_length(signal, window, frame_length)
    step = as_size(scalar(frame_step))
    starts = arange((signal.shape[1] - length + step) // step) * step
    frames = op.Gather(_with_parts(signal), starts.unsqueeze(1) + arange(length), axis=1)
    frames = frames if window is None else frames * window.unsqueeze(1)
    return _transformed(frames, length, length // 2 + 1 if onesided else length, inverse=0)


@decomposition("STFT", since=17, widen=True)
def convolution_with_waves(
    signal: Tensor, frame_step: Tensor, window: Tensor | None, frame_length: Tensor | None, *, onesided: int
) -> Tensor:
    """Each bin's windowed wave is a filter, so the frames are never stored."""
    signal = _with_parts(signal)
    length = _frame_length(signal, window, frame_length)
    parts = signal.static_size(2, "the last axis of its signal")
    require(signal.dtype == FLOAT32, "runtimes lack a convolution in float64")
    require(isinstance(length, int) and length <= _LONGEST_DIRECT_TRANSFORM, "its frames are not known to be short")
    bins = length // 2 + 1 if onesided else length
    waves = _for_parts(_waves(length, bins, length, FLOAT32, inverse=0), parts)
    filters = waves.transpose([2, 3, 1, 0]).reshape([2 * bins, parts, length])
    strides = np.ravel(frame_step.known("its frame step")).tolist()
    spectra = op.Conv(signal.swap(1, 2), filters if window is None else filters * window, strides=strides)
    return spectra.swap(1, 2).resized([None, None, bins, 2])


def _working_type(output_datatype: int) -> DType:
    return FLOAT64 if types.dtype_of(output_datatype) == FLOAT64 else FLOAT32


def _sum_of_cosines(size: Tensor, coefficients: Sequence[float], periodic: int, output_datatype: int) -> Tensor:
    """A symmetric window of one sample has no period, and the standard's formula makes it NaN."""
    dtype = _working_type(output_datatype)
    count = as_size(scalar(size))
    angles = arange(count).cast(dtype) * (2 * math.pi / size_as(count if periodic else count - 1, dtype))
    window = constant(coefficients[0], dtype)
    for multiple, coefficient in enumerate(coefficients[1:], 1):
        window += coefficient * op.Cos(angles if multiple == 1 else multiple * angles)
    return window


@decomposition("HannWindow", since=17)
def raised_cosine(size: Tensor, *, periodic: int, output_datatype: int) -> Tensor:
    return _sum_of_cosines(size, [0.5, -0.5], periodic, output_datatype)


@decomposition("HammingWindow", since=17)
def cosine_on_a_pedestal(
    size: Tensor, *, alpha: float, beta: float, periodic: int, output_datatype: int, opset: int
) -> Tensor:
    """Before opset 29 the coefficients were fixed, and not at today's defaults."""
    return _sum_of_cosines(size, [alpha, -beta] if opset >= 29 else [25 / 46, -21 / 46], periodic, output_datatype)


@decomposition("BlackmanWindow", since=17)
def two_cosines(size: Tensor, *, periodic: int, output_datatype: int) -> Tensor:
    return _sum_of_cosines(size, [0.42, -0.5, 0.08], periodic, output_datatype)


@decomposition("MelWeightMatrix", since=17)
def triangular_filters(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int,
) -> Tensor:
    """The corners are evenly spaced in log(700 + hertz) and rounded down to bins, for which float32 is too coarse."""
    corners = as_size(scalar(num_mel_bins)) + 2
    length = as_size(scalar(dft_length))
    low, high = (1 + scalar(edge).cast(FLOAT64) / 700 for edge in (lower_edge_hertz, upper_edge_hertz))
    hertz = 700 * (low * op.Pow(high / low, arange(corners).cast(FLOAT64) / size_as(corners, FLOAT64)) - 1)
    dtype = _working_type(output_datatype)
    bins = op.Floor(size_as(length + 1, FLOAT64) * hertz / scalar(sample_rate).cast(FLOAT64)).cast(dtype)
    left, peak, right = bins.slice(0, 0, -2), bins.slice(0, 1, -1), bins.slice(0, 2)
    distance = arange(length // 2 + 1).cast(dtype).unsqueeze(1) - peak
    width = op.Max(op.Where(distance < 0, peak - left, right - peak), 1)
    return op.Max(width - op.Abs(distance), 0) / width
