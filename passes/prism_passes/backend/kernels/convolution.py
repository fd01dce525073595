"""The convolution kernel: a matrix product whose left rows are an image's windows, read where they lie.

The image is padded and has its channels last, so a window is a few runs of neighbouring numbers. The weights come in
panels, each of a tile's columns and in the order of their use. A workgroup takes a block of pixels, and as many panels
as stay in the second-level cache.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from prism_passes.analysis import Constraints, Dim, Shaped, dims
from prism_passes.analysis.shapes.reductions import has_explicit_pads, positions
from prism_passes.backend.codegen.expressions import Expr
from prism_passes.backend.codegen.workgroup import Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels.epilogue import Output
from prism_passes.backend.kernels.pool import ImageKernel, channels_first, channels_last, pooled, require_short_sums
from prism_passes.backend.kernels.tile import (
    TILE_ROWS,
    Tile,
    add_products,
    blocks_of_tiles,
    prefetcher,
    tile_columns,
    tile_rows,
)
from prism_passes.backend.selection import selects, sizes_of
from prism_passes.dialect import types
from prism_passes.rewrite import Tensor, op, require, widened
from prism_passes.rules.idioms import product
from prism_passes.rules.spatial.convolution import conv_windows
from prism_passes.rules.spatial.transposed_convolution import transposed_windows
from prism_passes.rules.spatial.windows import Window, pads_of

_PANEL_BYTES_PER_WORKGROUP = 2**16
_PIXELS_PER_WORKGROUP = 60


@selects("Conv", cost=0.5)
def direct(device: Device, x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    require_short_sums(device, x, sizes_of(w)[1:])
    require(
        has_explicit_pads(**geometry) and w.type.size(0),
        "its kernel needs explicit pads, and weights of a static shape",
    )
    windows, image = conv_windows(x, w, **geometry), channels_last(x)
    if any(window.is_padded for window in windows):
        image = op.Pad(image, pads_of(windows), None, list(range(1, x.rank - 1)))
    return channels_first(_convolved(device, image, w, b, windows, group))


@selects("ConvTranspose", cost=0.5)
def overlapping(device: Device, x: Tensor, w: Tensor, b: Tensor | None, *, group: int, **geometry: Any) -> Tensor:
    """Each pixel times every tap, and then the sums of what overlaps. The rules would multiply zeros between pixels."""
    require_short_sums(device, x, [w.type.size(0)])
    is_plain = has_explicit_pads(**geometry) and not geometry["output_shape"] and group == 1
    require(is_plain and w.type.is_static and 0 not in w.shape, "its kernel needs pads, one group, and static weights")
    windows, (depth, maps, *taps) = transposed_windows(x, w, **geometry), w.shape
    is_strided = max(window.stride for window in windows) > 1 and all(window.dilation == 1 for window in windows)
    require(
        is_strided and x.dtype not in types.HALVES, "its kernel is for strides without dilations, in full precision"
    )
    by_tap = w.reshape([depth, maps, product(taps)]).swap(0, 2).reshape([product(taps) * maps, depth, *[1] * len(taps)])
    products = _convolved(device, channels_last(x), by_tap, None, [Window(1, 1)] * len(taps), 1)
    return channels_first(pooled("overlap", products, windows, b))


def _convolved(
    device: Device, image: Tensor, w: Tensor, b: Tensor | None, windows: Sequence[Window], groups: int
) -> Tensor:
    maps, depth = sizes_of(w)[:2]
    assert maps is not None and depth is not None
    require(maps % groups == 0, "its output channels do not divide into its groups")
    maps, count = maps // groups, product(w.shape[2:])
    columns = tile_columns(device.cpu, image.dtype, maps)
    # The last panel of a group overlaps the one before, which is faster than a mask. In a narrow group a map repeats.
    starts = np.minimum(np.arange(0, maps, columns), max(maps - columns, 0))
    panels = w.reshape([groups, maps, depth * count])
    if maps % columns:
        panels = panels.take(np.minimum(starts[:, None] + np.arange(columns), maps - 1).ravel(), 1)
    panels = panels.reshape([groups, len(starts), columns, depth, count]).transpose([0, 1, 4, 3, 2])
    geometry = zip(*((each.kernel, each.stride, each.dilation) for each in windows), strict=True)
    kernel = Convolution(maps, *geometry, epilogue=("bias",) * (b is not None))
    return kernel(*widened([image, panels, b]))


@dataclass(frozen=True)
class Convolution(ImageKernel, name="convolution"):
    """Of an image and panels [groups, panels, taps, depth, columns], in at least float32."""

    maps: int = field(compare=False)
    """The result's channels in a group."""
    taps: tuple[int, ...] = field(compare=False)
    strides: tuple[int, ...] = field(compare=False)
    dilations: tuple[int, ...] = field(compare=False)
    weights_layout: str = field(default="panels", kw_only=True)

    def infer(self, c: Constraints, image: Shaped, panels: Shaped, *operands: Shaped) -> Shaped:
        (batch, *sizes, channels), (groups, _, _, depth, _) = image.shape, panels.shape
        c.require_equal(channels, groups * depth, "its input's channels do not fit its weights")
        counts = [positions(c, window) for window in map(Window, sizes, self.taps, self.strides, self.dilations)]
        return self.finished(c, image.with_shape([batch, *counts, groups * self.maps]), operands)

    def work(self, result: Shaped, image: Shaped, panels: Shaped, *_: Shaped) -> Dim:
        return result.count * dims.product(panels.shape[2:4])

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> TensorValue:
        """A window is `runs` along each axis, each a run of neighbouring numbers."""
        (groups, panels, _, depth, _), lengths, runs = inputs[1].shape, result.shape[:-1], self.taps
        shape, pixels = [*inputs[0].shape[1:-1], groups * depth], dims.product(lengths)
        sample_step, *steps = (dims.product(shape[axis:]) for axis in range(len(shape)))
        pixel_steps = [sample_step, *map(operator.mul, steps, self.strides)]
        tap_steps = list(map(operator.mul, steps, self.dilations))
        if {*self.taps, *self.strides} == {1}:  # spares the kernel its divisions
            lengths, pixel_steps = (pixels,), pixel_steps[-1:]
        if tap_steps[-1] == depth:
            runs, tap_steps = runs[:-1], tap_steps[:-1]
        length = math.prod(inputs[1].shape[2:])
        panels_each = max(_PANEL_BYTES_PER_WORKGROUP // (length * inputs[1].dtype.itemsize), 1)
        blocks, block_length = blocks_of_tiles(pixels, _PIXELS_PER_WORKGROUP)
        workgroups, columns = blocks * math.ceil(groups * panels / panels_each), inputs[1].shape[-1]
        sizes = [pixels, blocks, block_length, panels_each, groups, panels, self.maps, depth, length // columns]
        sizes += [length // columns // math.prod(runs), *lengths, *pixel_steps, *runs, *tap_steps]
        return dispatch(f, self, workgroups, sizes, inputs, [result], columns, len(lengths), groups > 1)[0]

    def write(self, workgroup: Workgroup, columns: int, axes: int, is_grouped: bool) -> None:
        _Block(self, workgroup, columns, axes, is_grouped).write()


class _Block:
    """The part of the result that one workgroup computes."""

    def __init__(self, kernel: Convolution, workgroup: Workgroup, columns: int, axes: int, is_grouped: bool) -> None:
        self.code, self.columns, self.is_grouped = workgroup.code, columns, is_grouped
        pixels, blocks, block_length, panels_each, self.groups, self.panels_in_a_group, *rest = workgroup.sizes
        self.maps, self.depth, self.steps, self.run, *geometry = rest
        self.lengths, self.pixel_steps, taps = geometry[:axes], geometry[axes : 2 * axes], geometry[2 * axes :]
        self.runs = list(zip(taps[: len(taps) // 2], taps[len(taps) // 2 :], strict=True))
        (self.image, self.weights, *_), self.output = workgroup.inputs, Output(kernel, workgroup)
        self.tile = Tile(workgroup, self.image.element, columns)
        self.first_pixel = workgroup.number % blocks * block_length
        self.end_pixel = (self.first_pixel + block_length).minimum(pixels)
        self.first_panel = workgroup.number / blocks * panels_each
        self.end_panel = (self.first_panel + panels_each).minimum(self.groups * self.panels_in_a_group)

    def write(self) -> None:
        def write_pixels(first: Expr) -> None:
            windows = [pixel.offset_in(self.lengths, self.pixel_steps) for pixel in tile_rows(first, self.end_pixel)]
            self.code.each((self.first_panel, self.end_panel, 1), partial(self._write_tile, first, windows))

        self.code.each((self.first_pixel, self.end_pixel, TILE_ROWS), write_pixels)

    def _write_tile(self, first: Expr, windows: Sequence[Expr], panel: Expr) -> None:
        group, own = panel.unraveled([0, self.panels_in_a_group]) if self.is_grouped else (panel.like(0), panel)
        channel = group * self.maps + (own * self.columns).minimum((self.maps - self.columns).maximum(0))
        height, length = (self.end_pixel - first).minimum(TILE_ROWS), self.steps * self.columns

        def place(row: Expr | int) -> Expr:
            return (first + row) * (self.groups * self.maps) + channel

        for row in range(TILE_ROWS, 2 * TILE_ROWS):
            self.output.prefetch(place(row), self.columns)
        tiles = (self.end_pixel - self.first_pixel).steps_of(TILE_ROWS).maximum(1)
        later = (panel + self.end_panel - self.first_panel) * length  # the next workgroup's
        prefetch = prefetcher(
            self.weights, later, self.columns, self.steps, (first - self.first_pixel) / TILE_ROWS, tiles
        )

        def add_runs(axis: int, offset: Expr, run: Expr, sums: Sequence[Expr]) -> list[Expr]:
            if axis < len(self.runs):
                count, step = self.runs[axis]
                return self.code.loop(
                    (0, count, 1),
                    sums,
                    lambda n, *so_far: add_runs(axis + 1, offset + n * step, run * count + n, so_far),
                )
            return add_products(
                sums,
                self.run,
                lambda row, step: self.image.load(windows[row] + offset + step),
                lambda step: self.weights.load(panel * length + (run * self.run + step) * self.columns, self.columns),
                lambda step: prefetch(run * self.run + step),
            )

        self.tile.fill(height, partial(add_runs, 0, group * self.depth, panel.like(0)))
        self.code.each(
            (0, height, 1), lambda row: self.output.store(self.tile.row(row), place(row), channel, self.maps)
        )
