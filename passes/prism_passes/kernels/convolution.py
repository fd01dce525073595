"""The convolution kernel: a matrix product whose left rows are an image's windows, read where they lie.

The image is padded and has its channels last, so a window is a few runs of neighbouring numbers. The weights come in
panels, each of a tile's columns and in the order of their use. A workgroup takes a block of pixels, and as many panels
as stay in the second-level cache.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.kernels.epilogue import Epilogue, Output
from prism_passes.kernels.executable import Workgroup
from prism_passes.kernels.tile import STEPS_UNROLLED, TILE_ROWS, add_products, tile_rows

_TILES_THAT_PREFETCH = 8


@dataclass(frozen=True)
class ConvolutionKernel:
    """Buffers: the image and the panels, in at least float32; and the epilogue's. The result has its channels last.

    Sizes: pixels, blocks, pixels in a block, panels in a workgroup; then for each axis of the result's pixels its
    length, and the image's step along it; then the image's step along each axis of taps.
    """

    dtype: DType
    columns: int
    groups: int
    depth: int
    """The image's channels in a group."""
    maps: int
    """The result's channels in a group."""
    pixel_axes: int
    taps: tuple[int, ...]
    """How many runs a window has along each axis."""
    run: int
    epilogue: Epilogue
    name = "convolution"

    @property
    def panels_in_a_group(self) -> int:
        return math.ceil(self.maps / self.columns)

    @property
    def panel_length(self) -> int:
        return math.prod(self.taps) * self.run * self.columns

    def first_map(self, panel: Scalar) -> Scalar:
        """The last panel of a group overlaps the one before, which is faster than a mask."""
        return (panel * self.columns).minimum(max(self.maps - self.columns, 0))

    def write(self, workgroup: Workgroup) -> None:
        _Block(self, workgroup).write()


class _Block:
    """The part of the result that one workgroup computes."""

    def __init__(self, kernel: ConvolutionKernel, workgroup: Workgroup) -> None:
        self.kernel, self.code, axes = kernel, workgroup.code, kernel.pixel_axes
        pixels, blocks, block_length, panels_each, *geometry = workgroup.sizes
        self.lengths, self.pixel_steps = geometry[:axes], geometry[axes : 2 * axes]
        self.tap_steps = geometry[2 * axes :]
        self.image, self.weights = (workgroup.next_buffer(types.widened(kernel.dtype)) for _ in range(2))
        self.output = Output(kernel.epilogue, workgroup, kernel.dtype)
        self.first_pixel = workgroup.number % blocks * block_length
        self.end_pixel = (self.first_pixel + block_length).minimum(pixels)
        self.first_panel = workgroup.number / blocks * panels_each
        self.end_panel = (self.first_panel + panels_each).minimum(kernel.groups * kernel.panels_in_a_group)

    def write(self) -> None:
        def write_pixels(first: Scalar) -> None:
            pixels = tile_rows(first, self.end_pixel)
            windows = [pixel.offset_in(self.lengths, self.pixel_steps) for pixel in pixels]
            self.code.each((self.first_panel, self.end_panel, 1), partial(self._write_tile, pixels, windows))

        self.code.each((self.first_pixel, self.end_pixel, TILE_ROWS), write_pixels)

    def _write_tile(self, pixels: Sequence[Scalar], windows: Sequence[Scalar], panel: Scalar) -> None:
        kernel = self.kernel
        group, column = panel / kernel.panels_in_a_group, kernel.first_map(panel % kernel.panels_in_a_group)
        channel, width = group * kernel.maps + column, column.like(kernel.maps)
        places = [pixel * (kernel.groups * kernel.maps) + channel for pixel in pixels]
        for place in places:
            self.output.prefetch(place, kernel.columns)
        starts = [window + group * kernel.depth for window in windows]
        sums = self._sums(starts, panel * kernel.panel_length, self._share_to_prefetch(pixels[0], panel))
        for place, total in zip(places, sums, strict=True):
            self.output.store(total, place, channel, width)

    def _share_to_prefetch(self, pixel: Scalar, panel: Scalar) -> Scalar:
        """The weights come from main memory. So each of the first tiles fetches a share of the next workgroup's."""
        tile = ((pixel - self.first_pixel) / TILE_ROWS).minimum(_TILES_THAT_PREFETCH - 1)
        later_panel = panel + (self.end_panel - self.first_panel)
        return later_panel * self.kernel.panel_length + tile * (self.kernel.panel_length // _TILES_THAT_PREFETCH)

    def _sums(self, windows: Sequence[Scalar], panel_start: Scalar, share: Scalar) -> list[Scalar]:
        kernel = self.kernel

        def add_run(tap: Scalar, *sums: Scalar) -> list[Scalar]:
            offset = tap.offset_in(kernel.taps, self.tap_steps)
            starts = [window + offset for window in windows]
            first_row = tap * kernel.run

            def prefetch(step: Scalar) -> None:
                at = share + (first_row + step) * max(kernel.columns // _TILES_THAT_PREFETCH, 1)
                self.weights.prefetch(at, math.ceil(kernel.columns * STEPS_UNROLLED / _TILES_THAT_PREFETCH), level=2)

            return add_products(
                sums,
                tap.like(kernel.run),
                lambda row, step: self.image.load(starts[row] + step),
                lambda step: self.weights.load(panel_start + (first_row + step) * kernel.columns, kernel.columns),
                prefetch,
            )

        zeros = [self.code.constant(0, self.image.element, kernel.columns)] * TILE_ROWS
        return self.code.loop((0, math.prod(kernel.taps), 1), zeros, add_run)
