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

from prism_passes.analysis import Constraints, Shaped, dims
from prism_passes.analysis.shapes.reductions import has_explicit_pads, positions
from prism_passes.backend.codegen.expressions import Expr
from prism_passes.backend.codegen.workgroup import Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels.epilogue import ImageKernel, Output
from prism_passes.backend.kernels.pool import channels_first, channels_last, pooled, require_short_sums
from prism_passes.backend.kernels.tile import (
    STEPS_UNROLLED,
    TILE_ROWS,
    add_products,
    blocks_of_tiles,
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

_TILES_THAT_PREFETCH = 8
_PANEL_BYTES_PER_WORKGROUP = 2**17
_PIXELS_PER_WORKGROUP = 120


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
    return channels_first(pooled("overlap", products, windows, bias=b))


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
    kernel = Convolution(maps, types.code_of(image.dtype), *geometry, epilogue=("bias",) * (b is not None))
    return kernel(*widened([image, panels]), b)


@dataclass(frozen=True)
class Convolution(ImageKernel, name="convolution"):
    """Of an image and panels [groups, panels, taps, depth, columns], in at least float32."""

    maps: int
    """The result's channels in a group."""
    to: int
    taps: tuple[int, ...]
    strides: tuple[int, ...] = field(compare=False)
    dilations: tuple[int, ...] = field(compare=False)
    weights_layout: str = field(default="panels", kw_only=True)

    def infer(self, c: Constraints, image: Shaped, panels: Shaped, *operands: Shaped) -> Shaped:
        (batch, *sizes, channels), (groups, _, _, depth, _) = image.shape, panels.shape
        c.require_equal(channels, groups * depth, "its input's channels do not fit its weights")
        counts = [positions(c, window) for window in map(Window, sizes, self.taps, self.strides, self.dilations)]
        return self.finished(c, Shaped(types.dtype_of(self.to), [batch, *counts, groups * self.maps]), operands)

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
        panels_each = max(_PANEL_BYTES_PER_WORKGROUP // (math.prod(inputs[1].shape[2:]) * inputs[1].dtype.itemsize), 1)
        blocks, block_length = blocks_of_tiles(pixels, _PIXELS_PER_WORKGROUP)
        workgroups = blocks * math.ceil(groups * panels / panels_each)
        sizes = [pixels, blocks, block_length, panels_each, *lengths, *pixel_steps, *tap_steps]
        return dispatch(f, self, workgroups, sizes, inputs, [result], inputs[1].shape, runs)[0]

    def write(self, workgroup: Workgroup, panels: Sequence[int], runs: Sequence[int]) -> None:
        _Block(self, workgroup, panels, runs).write()


class _Block:
    """The part of the result that one workgroup computes."""

    def __init__(self, kernel: Convolution, workgroup: Workgroup, panels: Sequence[int], runs: Sequence[int]) -> None:
        self.code, self.maps, self.runs = workgroup.code, kernel.maps, runs
        self.groups, self.panels_in_a_group, taps, self.depth, self.columns = panels
        self.run, self.panel_length = taps * self.depth // math.prod(runs), math.prod(panels[2:])
        pixels, blocks, block_length, panels_each, *geometry = workgroup.sizes
        axes = (len(geometry) - len(runs)) // 2
        self.lengths, self.pixel_steps, self.tap_steps = (
            geometry[:axes],
            geometry[axes : 2 * axes],
            geometry[2 * axes :],
        )
        self.image, self.weights, *operands = workgroup.inputs
        self.output = Output(kernel, operands, *workgroup.results)
        self.first_pixel = workgroup.number % blocks * block_length
        self.end_pixel = (self.first_pixel + block_length).minimum(pixels)
        self.first_panel = workgroup.number / blocks * panels_each
        self.end_panel = (self.first_panel + panels_each).minimum(self.groups * self.panels_in_a_group)

    def write(self) -> None:
        def write_pixels(first: Expr) -> None:
            pixels = tile_rows(first, self.end_pixel)
            windows = [pixel.offset_in(self.lengths, self.pixel_steps) for pixel in pixels]
            self.code.each((self.first_panel, self.end_panel, 1), partial(self._write_tile, pixels, windows))

        self.code.each((self.first_pixel, self.end_pixel, TILE_ROWS), write_pixels)

    def _write_tile(self, pixels: Sequence[Expr], windows: Sequence[Expr], panel: Expr) -> None:
        group, column = panel / self.panels_in_a_group, panel % self.panels_in_a_group * self.columns
        column = column.minimum(max(self.maps - self.columns, 0))
        channel, width = group * self.maps + column, column.like(self.maps)
        places = [pixel * (self.groups * self.maps) + channel for pixel in pixels]
        for place in places:
            self.output.prefetch(place, self.columns)
        starts = [window + group * self.depth for window in windows]
        sums = self._sums(starts, panel * self.panel_length, self._share_to_prefetch(pixels[0], panel))
        for place, total in zip(places, sums, strict=True):
            self.output.store(total, place, channel, width)

    def _share_to_prefetch(self, pixel: Expr, panel: Expr) -> Expr:
        """The weights come from main memory. So each of the first tiles fetches a share of the next workgroup's."""
        tile = ((pixel - self.first_pixel) / TILE_ROWS).minimum(_TILES_THAT_PREFETCH - 1)
        later_panel = panel + (self.end_panel - self.first_panel)
        return later_panel * self.panel_length + tile * (self.panel_length // _TILES_THAT_PREFETCH)

    def _sums(self, windows: Sequence[Expr], panel_start: Expr, share: Expr) -> list[Expr]:
        def add_run(tap: Expr, *sums: Expr) -> list[Expr]:
            offset = tap.offset_in(self.runs, self.tap_steps)
            starts = [window + offset for window in windows]
            first_row = tap * self.run

            def prefetch(step: Expr) -> None:
                at = share + (first_row + step) * max(self.columns // _TILES_THAT_PREFETCH, 1)
                self.weights.prefetch(at, math.ceil(self.columns * STEPS_UNROLLED / _TILES_THAT_PREFETCH), level=2)

            return add_products(
                sums,
                tap.like(self.run),
                lambda row, step: self.image.load(starts[row] + step),
                lambda step: self.weights.load(panel_start + (first_row + step) * self.columns, self.columns),
                prefetch,
            )

        zeros = [self.code.constant(0, self.image.element, self.columns)] * TILE_ROWS
        return self.code.loop((0, math.prod(self.runs), 1), zeros, add_run)
