"""A convolution within each channel. The lanes are channels, and neighbouring pixels share their loads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from prism_passes.analysis import Constraints, Dim, Shaped, dims
from prism_passes.analysis.shapes.reductions import has_explicit_pads, positions
from prism_passes.backend.codegen.expressions import FLOAT_LAYOUTS, Expr
from prism_passes.backend.codegen.workgroup import Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch, shared_out
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels.epilogue import Output
from prism_passes.backend.kernels.pool import (
    ImageKernel,
    Slide,
    channel_lanes,
    channels_first,
    channels_last,
    geometry_of,
    require_short_sums,
    taps_inside,
)
from prism_passes.backend.kernels.tile import fused
from prism_passes.backend.selection import selects, sizes_of
from prism_passes.rewrite import Tensor, require
from prism_passes.rules.idioms import product
from prism_passes.rules.spatial.convolution import conv_windows
from prism_passes.rules.spatial.windows import Window

_PIXELS = 7
"""Of a tile. It divides the widths that images of 224 pixels shrink to."""
_MOST_TAPS_UNROLLED = 9


@selects("Conv", cost=0.4)
def depthwise(device: Device, x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    require_short_sums(device, x, sizes_of(w)[2:])
    require(has_explicit_pads(**geometry) and sizes_of(w)[:2] == (group, 1), "it is not depthwise")
    by_tap = w.reshape([group, product(w.shape[2:])]).swap(0, 1)
    kernel = Depthwise(*geometry_of(conv_windows(x, w, **geometry)), epilogue=("bias",) * (b is not None))
    return channels_first(kernel(channels_last(x), by_tap, b))


@dataclass(frozen=True)
class Depthwise(ImageKernel, name="depthwise"):
    """Of an image, and weights [taps, channels]."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    def infer(self, c: Constraints, image: Shaped, weights: Shaped, *operands: Shaped) -> Shaped:
        batch, *sizes, channels = image.shape
        windows = map(Window, sizes, self.taps, self.strides, self.dilations, self.before, self.after)
        channels = c.require_equal(channels, weights.shape[1], "its input's channels do not fit its weights")
        return self.finished(
            c, image.with_shape([batch, *(positions(c, each) for each in windows), channels]), operands
        )

    def work(self, result: Shaped, *_: Shaped) -> Dim:
        return result.count * math.prod(self.taps)

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> TensorValue:
        batch, *counts, channels = result.shape
        rows = batch * dims.product(counts[:-1])  # each is all of the last spatial axis
        groups, rows_per_group = shared_out(rows, counts[-1] * channels * self.taps[-1])
        sizes = [rows, rows_per_group, channels, *inputs[0].shape[1:-1], *counts]
        lanes = channel_lanes(channels, f.device.cpu.lanes(result.dtype))
        return dispatch(f, self, groups, sizes, inputs, [result], lanes)[0]

    def write(self, workgroup: Workgroup, lanes: int) -> None:
        _Rows(self, workgroup, lanes).write()


class _Rows:
    """The part of the result that one workgroup computes."""

    def __init__(self, kernel: Depthwise, workgroup: Workgroup, lanes: int) -> None:
        self.code, self.lanes, rank = workgroup.code, lanes, len(kernel.taps)
        self.slides = list(map(Slide, kernel.taps, kernel.strides, kernel.dilations, kernel.before))
        self.padding_after = kernel.after[-1]
        rows, rows_per_group, self.channels, *sizes = workgroup.sizes
        self.rows, self.sizes, self.counts = workgroup.share_of(rows, rows_per_group), sizes[:rank], sizes[rank:]
        (self.image, self.weights, *_), self.output = workgroup.inputs, Output(kernel, workgroup)

    def write(self) -> None:
        self.code.when(
            self.counts[-1] >= _PIXELS, lambda: self._write_in_tiles(_PIXELS), lambda: self._write_in_tiles(1)
        )

    def _write_in_tiles(self, pixels: int) -> None:
        """Tiles overlap at the end of a row, and vectors at the last channel, which needs no masks."""
        code, width = self.code, self.counts[-1]

        def write_row(row: Expr) -> None:
            sample, *place = row.unraveled([0, *self.counts[:-1]])

            def write_tile(first: Expr, channel: Expr) -> None:
                first, channel = first.minimum(width - pixels), channel.minimum(self.channels - self.lanes)
                start = (row * width + first) * self.channels
                self.output.prefetch(start + (self.channels + channel) * pixels, self.lanes * pixels)
                zeros = [code.constant(0, self.image.element, self.lanes)] * pixels
                for pixel, total in enumerate(self._sums([*place, first], channel, sample, sample.like(0), zeros)):
                    self.output.store(total, start + self.channels * pixel + channel, channel)

            channels = 0, self.channels, self.lanes
            code.each((0, width, pixels), lambda first: code.each(channels, partial(write_tile, first)))

        code.each(self.rows, write_row)

    def _sums(self, place: Sequence[Expr], channel: Expr, source: Expr, tap: Expr, sums: Sequence[Expr]) -> list[Expr]:
        """Over the last axes, which `place` is on. `source` and `tap` count through the axes before them."""
        slide, size = self.slides[-len(place)], self.sizes[-len(place)]
        source, tap = source * size, tap * slide.taps
        if len(place) > 1:
            first, end, locate = taps_inside(slide, size, place[0])
            return self.code.loop(
                (first, end, 1),
                sums,
                lambda turn, *so_far: self._sums(place[1:], channel, source + locate(turn)[0], tap + turn, so_far),
            )
        unrolled = slide.taps if slide.taps <= _MOST_TAPS_UNROLLED else 1

        def add(turn: Expr, *before: Expr) -> list[Expr]:
            origin, totals = place[0] * slide.stride - slide.padding_before + turn * slide.dilation, list(before)
            weights = [
                self.weights.load((tap + turn + n) * self.channels + channel, self.lanes) for n in range(unrolled)
            ]
            uses = sorted(
                (pixel * slide.stride + n * slide.dilation, pixel, n)
                for pixel in range(len(sums))
                for n in range(unrolled)
            )
            reach = len(sums) * slide.stride  # each vector of channels fetches a share of the next tile's pixels
            self.image.prefetch((source + origin + reach) * self.channels + channel * reach, self.lanes * reach)
            values: dict[int, Expr] = {}
            for offset, pixel, n in uses:
                if offset not in values:
                    is_inside = (
                        unrolled == slide.taps and slide.padding_before <= offset <= uses[-1][0] - self.padding_after
                    )
                    values[offset] = (self._load if is_inside else self._padded)(source, origin + offset, channel)
                totals[pixel] = fused(values[offset], weights[n], totals[pixel])
            return totals

        return self.code.loop((0, slide.taps, unrolled), sums, add)

    def _load(self, start: Expr, x: Expr, channel: Expr) -> Expr:
        return self.image.load(start * self.channels + channel + x * self.channels, self.lanes)

    def _padded(self, start: Expr, x: Expr, channel: Expr) -> Expr:
        """Zeros outside the row, by a mask: small images are mostly edges, and branches would be slow there."""
        inside, (word, _, _) = x.minimum(self.sizes[-1] - 1).maximum(0), FLOAT_LAYOUTS[self.image.element]
        values = self._load(start, inside, channel)
        return (values.reinterpreted(word) & -inside.equals(x).to(word)).reinterpreted(self.image.element)
