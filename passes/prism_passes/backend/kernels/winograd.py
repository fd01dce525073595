"""A 3 x 3 convolution by Winograd's F(2 x 2, 3 x 3): 16 products for a square of 4 pixels, in place of 36.

In this form each result depends on its own window alone, and rounds about as the plain sum does. Larger squares do not.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from prism_passes.analysis import Constraints, Dim, Shaped, dims
from prism_passes.analysis.shapes.reductions import has_explicit_pads, positions
from prism_passes.backend.codegen.expressions import Expr
from prism_passes.backend.codegen.workgroup import Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch, shared_out
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels.epilogue import Output
from prism_passes.backend.kernels.pool import ImageKernel, channels_first, channels_last
from prism_passes.backend.kernels.products import in_panels
from prism_passes.backend.kernels.tile import (
    TILE_ROWS,
    Tile,
    add_products,
    blocks_of_tiles,
    prefetcher,
    tile_columns,
    tile_rows,
)
from prism_passes.backend.selection import Packing, selects, sizes_of
from prism_passes.dialect.types import FLOAT32, Array
from prism_passes.rewrite import Tensor, require
from prism_passes.rules.spatial.convolution import conv_windows
from prism_passes.rules.spatial.windows import Window

_SIDE, _POINTS = 4, 16
_OF_TAPS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], FLOAT32)
_FEWEST_CHANNELS, _FEWEST_PIXELS = 32, 4
_SQUARES_PER_WORKGROUP = 60
_PANEL_BYTES_PER_WORKGROUP = 2**18
_GAP = 16
"""Between squares. At a power of two apart, a tile's rows would compete for one set of the cache."""


@selects("Conv", cost=0.3)
def winograd(device: Device, x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    maps, depth, *taps = sizes_of(w)
    require(device.cpu and x.dtype == FLOAT32 and w.is_constant, "its kernel needs constant weights in float32")
    require(taps == [3, 3] and group == 1 and has_explicit_pads(**geometry), "it is not a plain 3 x 3 convolution")
    windows = conv_windows(x, w, **geometry)
    require(all(each.stride == each.dilation == 1 for each in windows), "it has strides or dilations")
    is_large = all(size is None or size >= _FEWEST_PIXELS for size in sizes_of(x)[2:]) and 0 not in sizes_of(x)
    assert maps is not None and depth is not None
    require(is_large and min(depth, 2 * maps) >= _FEWEST_CHANNELS, "the transforms would take longer than they save")
    pads = zip(*((each.before, each.after) for each in windows), strict=True)
    kernel = Winograd(maps, *pads, epilogue=("bias",) * (b is not None))
    return channels_first(kernel(channels_last(x), WinogradPanels(tile_columns(device.cpu, FLOAT32, maps))(w), b))


@dataclass(frozen=True)
class WinogradPanels(Packing, name="winograd_panels"):
    """[panels, points x depth, columns]"""

    columns: int

    def infer(self, c: Constraints, w: Shaped) -> Shaped:
        return w.with_shape([-(-w.shape[0] // self.columns), _POINTS * w.shape[1], self.columns])

    def pack(self, w: Array) -> Array:
        points = np.kron(_OF_TAPS, _OF_TAPS) @ w.reshape(len(w), -1, 9).transpose(2, 1, 0).reshape(9, -1)
        return in_panels(points.reshape(-1, len(w)), self.columns)


def _along_both_axes(transform: Callable[..., Sequence[Expr]], square: Sequence[Expr]) -> list[Expr]:
    rows = [transform(*square[start : start + _SIDE]) for start in range(0, _POINTS, _SIDE)]
    columns = [transform(*column) for column in zip(*rows, strict=True)]
    return [x for row in zip(*columns, strict=True) for x in row]


@dataclass(frozen=True)
class _Points:
    """The first dispatch: the image as [squares, points, depth]."""

    lanes: int
    name: ClassVar[str] = "winograd_points"

    def write(self, workgroup: Workgroup) -> None:
        squares, each, down, across, height, width, top, left, depth = workgroup.sizes
        code, (image,), (points,), lanes = workgroup.code, workgroup.inputs, workgroup.results, self.lanes

        def write_square(square: Expr) -> None:
            sample, y, x = square.unraveled([0, down, across])
            y, x = y * 2 - top, x * 2 - left

            def write_channels(channel: Expr, *, is_inside: bool) -> None:
                channel = channel.minimum(depth - lanes)  # vectors that overlap need no masks

                def pixel(y: Expr, x: Expr) -> Expr:
                    def load() -> Expr:
                        return image.load(((sample * height + y) * width + x) * depth + channel, lanes)

                    if is_inside:
                        return load()
                    exists = (y >= 0) & (y < height) & (x >= 0) & (x < width)
                    return code.branch(exists, load, lambda: code.constant(0, image.element, lanes))

                pixels = [pixel(y + row, x + column) for row in range(_SIDE) for column in range(_SIDE)]
                values = _along_both_axes(lambda a, b, c, d: [a - c, b + c, c - b, b - d], pixels)
                for point, value in enumerate(values):
                    points.store(value, square * (depth * _POINTS + _GAP) + depth * point + channel)

            code.when(
                (y >= 0) & (y + _SIDE <= height) & (x >= 0) & (x + _SIDE <= width),
                lambda: code.each((0, depth, lanes), lambda channel: write_channels(channel, is_inside=True)),
                lambda: code.each((0, depth, lanes), lambda channel: write_channels(channel, is_inside=False)),
            )

        code.each(workgroup.share_of(squares, each), write_square)


@dataclass(frozen=True)
class Winograd(ImageKernel, name="winograd"):
    maps: int = field(compare=False)
    before: tuple[int, ...] = field(compare=False)
    after: tuple[int, ...] = field(compare=False)

    def infer(self, c: Constraints, image: Shaped, panels: Shaped, *operands: Shaped) -> Shaped:
        batch, *sizes, channels = image.shape
        c.require_equal(channels * _POINTS, panels.shape[1], "its input's channels do not fit its weights")
        counts = [
            positions(c, Window(size, 3, 1, 1, *pads))
            for size, *pads in zip(sizes, self.before, self.after, strict=True)
        ]
        return self.finished(c, image.with_shape([batch, *counts, self.maps]), operands)

    def work(self, result: Shaped, image: Shaped, *_: Shaped) -> Dim:
        return result.count * image.shape[-1] * _SIDE

    def launch(self, f: FunctionBuilder, result: Shaped, image: TensorValue, *inputs: TensorValue) -> TensorValue:
        (batch, *counts, _), (panels, length, columns) = result.shape, inputs[0].shape
        down, across = (dims.quotient(count + 1, 2) for count in counts)
        squares, depth = batch * down * across, length // _POINTS
        groups, each = shared_out(squares, 2 * length)
        sizes = [squares, each, down, across, *image.shape[1:3], *self.before, depth]
        transform = _Points(f.device.cpu.lanes(FLOAT32))
        (points,) = dispatch(f, transform, groups, sizes, [image], [image.with_shape([squares, length + _GAP])])
        blocks, rows = blocks_of_tiles(squares, _SQUARES_PER_WORKGROUP)
        each = max(_PANEL_BYTES_PER_WORKGROUP // (length * columns * FLOAT32.itemsize), 1)
        sizes = [squares, blocks, rows, each * columns, down, across, *counts, depth, self.maps]
        return dispatch(f, self, blocks * -(-panels // each), sizes, [points, *inputs], [result], columns)[0]

    def write(self, workgroup: Workgroup, columns: int) -> None:
        squares, blocks, rows, span, down, across, height, width, depth, maps = workgroup.sizes
        code, (points, weights, *_), output = workgroup.code, workgroup.inputs, Output(self, workgroup)
        tile, length = Tile(workgroup, points.element, columns, _POINTS), depth * _POINTS
        start, first_column = workgroup.number % blocks * rows, workgroup.number / blocks * span
        end = (start + rows).minimum(squares)
        tiles = (end - start).steps_of(TILE_ROWS).maximum(1)

        def multiply(first: Expr, column: Expr, point: Expr, zeros: list[Expr]) -> list[Expr]:
            starts = [row * (length + _GAP) + point * depth for row in tile_rows(first, end, len(zeros))]
            prefetch = prefetcher(
                weights, (column + span) * length, columns, length, (first - start) / TILE_ROWS, tiles
            )
            return add_products(
                zeros,
                depth,
                lambda row, step: points.load(starts[row] + step),
                lambda step: weights.load(column * length + (point * depth + step) * columns, columns),
                lambda step: prefetch(point * depth + step),
            )

        def write_square(first: Expr, column: Expr, row: Expr) -> None:
            sums = [tile.row(row, point) for point in range(_POINTS)]
            for pixel, total in enumerate(_along_both_axes(lambda a, b, c, d: [a + b + c, b - c - d], sums)):
                pixels.store(total, row.like(pixel * columns))
            sample, top, left = (first + row).unraveled([0, down, across])

            def store(pixel: Expr) -> None:
                y, x = top * 2 + (pixel >> 1), left * 2 + (pixel & 1)
                total, at = pixels.load(pixel * columns, columns), ((sample * height + y) * width + x) * maps + column
                code.when((y < height) & (x < width), lambda: output.store(total, at, column, maps - column))

            code.each((0, 4, 1), store)

        def write_tile(first: Expr, column: Expr) -> None:
            count = (end - first).minimum(TILE_ROWS)
            code.each(
                (0, _POINTS, 1),
                lambda point: tile.fill(count, lambda zeros: multiply(first, column, point, zeros), point),
            )
            code.each((0, count, 1), lambda row: write_square(first, column, row))

        pixels = workgroup.stack_buffer(points.element, 4 * columns)
        panels = first_column, (first_column + span).minimum(maps), columns
        code.each((start, end, TILE_ROWS), lambda first: code.each(panels, lambda column: write_tile(first, column)))
