"""Windows within each channel of an image that has its channels last. The lanes are channels; padding is skipped."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect.types import DType
from prism_passes.kernels.epilogue import Epilogue, Output
from prism_passes.kernels.executable import Workgroup

Kind: TypeAlias = Literal["copy", "maximum", "weighted_sum", "overlap"]
"""A copy has one tap, and pads with zeros. A weighted sum is a depthwise convolution.

In an overlap, each pixel of the image holds a whole window, which is added to its place in the result.
"""
_Walk: TypeAlias = tuple[Scalar, Scalar, Callable[[Scalar], tuple[Scalar, Scalar]]]
"""The bounds of a loop along an axis, and for each of its turns the place in the image and the tap."""

_MOST_VECTORS_IN_FLIGHT = 8


class Slide(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int
    dilation: int
    padding_before: int


@dataclass(frozen=True)
class PoolKernel:
    """Sizes: rows, rows per workgroup, the image's spatial sizes, the result's. A row is all of the last such axis.

    Buffers: the image; for a weighted sum, weights [taps, channels]; and the epilogue's.
    """

    kind: Kind
    dtype: DType
    channels: int
    slides: tuple[Slide, ...]
    register_lanes: int
    epilogue: Epilogue

    @property
    def name(self) -> str:
        return f"window_{self.kind}"

    def write(self, workgroup: Workgroup) -> None:
        _Rows(self, workgroup).write()


class _Rows:
    """The part of the result that one workgroup computes."""

    def __init__(self, kernel: PoolKernel, workgroup: Workgroup) -> None:
        self.kernel, self.code, rank = kernel, workgroup.code, len(kernel.slides)
        rows, rows_per_group, *sizes = workgroup.sizes
        self.rows, self.sizes, self.counts = workgroup.share_of(rows, rows_per_group), sizes[:rank], sizes[rank:]
        self.image = workgroup.next_buffer(kernel.dtype)
        self.weights = workgroup.next_buffer(kernel.dtype) if kernel.kind == "weighted_sum" else None
        self.output = Output(kernel.epilogue, workgroup, kernel.dtype)
        # Vectors overlap where the channels do not divide into them, which needs no masks.
        self.lanes = min(kernel.register_lanes, 2 ** (kernel.channels.bit_length() - 1))
        passes = math.ceil(kernel.channels / (self.lanes * _MOST_VECTORS_IN_FLIGHT))
        self.width = min(math.ceil(kernel.channels / (self.lanes * passes)) * self.lanes, kernel.channels)

    def write(self) -> None:
        def write_row(row: Scalar) -> None:
            sample, *place = row.unraveled([0, *self.counts[:-1]])
            first, columns = row * self.counts[-1], (0, self.counts[-1], 1)
            self.code.each(columns, lambda column: self._write_pixel(sample, [*place, column], first + column))

        self.code.each(self.rows, write_row)

    def _write_pixel(self, sample: Scalar, place: Sequence[Scalar], pixel: Scalar) -> None:
        channels, lanes = self.kernel.channels, self.lanes
        identity = self.code.constant(-math.inf if self.kernel.kind == "maximum" else 0, self.image.element, lanes)

        def write_channels(start: Scalar) -> None:
            start = start.minimum(channels - self.width)
            vectors = [start + min(offset, self.width - lanes) for offset in range(0, self.width, lanes)]
            totals = self._fold(place, vectors, sample, sample.like(0), [identity] * len(vectors))
            for channel, total in zip(vectors, totals, strict=True):
                self.output.store(total, pixel * channels + channel, channel, channel.like(lanes))

        self.code.each((0, channels, self.width), write_channels)

    def _fold(
        self, place: Sequence[Scalar], vectors: Sequence[Scalar], source: Scalar, tap: Scalar, totals: Sequence[Scalar]
    ) -> list[Scalar]:
        """Over the last axes, which `place` is on. `source` and `tap` count through the axes before them."""
        if not place:
            return [self._include(total, source, tap, channel) for channel, total in zip(vectors, totals, strict=True)]
        slide, size = self.kernel.slides[-len(place)], self.sizes[-len(place)]
        walk = _covering_windows if self.kernel.kind == "overlap" else _taps_inside
        first, end, locate = walk(slide, size, place[0])

        def include(turn: Scalar, *so_far: Scalar) -> list[Scalar]:
            own_source, own_tap = locate(turn)
            return self._fold(place[1:], vectors, source * size + own_source, tap * slide.taps + own_tap, so_far)

        return self.code.loop((first, end, 1), totals, include)

    def _include(self, total: Scalar, source: Scalar, tap: Scalar, channel: Scalar) -> Scalar:
        if self.kernel.kind == "overlap":
            source = source * math.prod(slide.taps for slide in self.kernel.slides) + tap
        values = self.image.load(source * self.kernel.channels + channel, self.lanes)
        if self.weights is not None:
            weights = self.weights.load(tap * self.kernel.channels + channel, self.lanes)
            return values.apply("vector.fma", weights, total)
        if self.kernel.kind == "copy":
            return values
        return total.maximum(values) if self.kernel.kind == "maximum" else total + values


def _taps_inside(slide: Slide, size: Scalar, place: Scalar) -> _Walk:
    origin = place * slide.stride - slide.padding_before
    first, end = (-origin).steps_of(slide.dilation), (size - origin).steps_of(slide.dilation)
    return first, end.minimum(slide.taps), lambda tap: (origin + tap * slide.dilation, tap)


def _covering_windows(slide: Slide, size: Scalar, place: Scalar) -> _Walk:
    """They are not dilated."""
    at = place + slide.padding_before
    first, end = (at + 1 - slide.taps).steps_of(slide.stride), (at + 1).steps_of(slide.stride)
    return first, end.minimum(size), lambda source: (source, at - source * slide.stride)
