"""Sliding windows on their kernels, which take and give images with the channels last."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.kernels.convolution import ConvolutionKernel
from prism_passes.kernels.epilogue import Epilogue
from prism_passes.kernels.pool import Kind, PoolKernel, Slide
from prism_passes.kernels.tile import tile_columns
from prism_passes.lowering import dims, views
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.dispatch import blocks_of_tiles, dispatch, processor_of, shared_out
from prism_passes.lowering.function import Function
from prism_passes.lowering.tensor import Tensor
from prism_passes.rules.spatial.windows import Window

_LONGEST_RUNNING_SUM = 2**14
"""Beyond this it would lose digits. The gradient of a convolution's weights has such windows."""
_PANEL_BYTES_PER_WORKGROUP = 2**17
_PIXELS_PER_WORKGROUP = 120


def have_kernels(f: Function, x: Tensor, windows: Sequence[Window], depth: Dim = 1) -> bool:
    """For an image [N, C, ...], of which each sum takes `depth` channels."""
    terms = depth * dims.product(window.kernel for window in windows)
    is_fixed = dims.are_static([x.shape[1], terms]) and terms <= _LONGEST_RUNNING_SUM
    return f.processor is not None and x.dtype in types.FLOATS and is_fixed and x.count != 0


@dataclass(frozen=True)
class Finish:
    """The operands of an `Epilogue`. The addend has the result's shape."""

    bias: Tensor | None = None
    addend: Tensor | None = None
    low: float | None = None
    high: float | None = None

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.bias is not None, self.addend is not None, self.low, self.high)

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in (self.bias, self.addend) if x is not None]


_AS_IT_IS = Finish()


def pooled(
    f: Function,
    kind: Kind,
    image: Tensor,
    windows: Sequence[Window],
    counts: Sequence[Dim],
    *weights: Tensor,
    finish: Finish = _AS_IT_IS,
) -> Tensor:
    batch, *sizes, channels = image.shape
    slides = tuple(Slide(*map(dims.plain, (each.kernel, each.stride, each.dilation, each.before))) for each in windows)
    rows, taps = batch * dims.product(counts[:-1]), math.prod(slide.taps for slide in slides)
    channels //= taps if kind == "overlap" else 1
    kernel = PoolKernel(kind, image.dtype, channels, slides, processor_of(f).lanes(image.dtype), finish.epilogue)
    groups, rows_per_group = shared_out(rows, counts[-1] * channels * taps)
    result = image.dtype, [batch, *counts, channels]
    inputs = [image, *weights, *finish.tensors]
    return dispatch(f, kernel, groups, [rows, rows_per_group, *sizes, *counts], inputs, [result])[0]


def convolved(
    f: Function, w: Tensor, windows: Sequence[Window], counts: Sequence[Dim], image: Tensor, finish: Finish
) -> Tensor:
    """The weights are [groups, maps, depth, *taps]."""
    groups, maps, depth, *taps = w.shape
    if depth == maps == 1:
        by_tap = views.transpose(f, views.reshape(f, w, [groups, math.prod(taps)]), [1, 0])
        return pooled(f, "weighted_sum", image, windows, counts, by_tap, finish=finish)
    image = framed(f, image, [window.before for window in windows], [window.padded_size for window in windows])
    return _by_panels(f, image, w, windows, counts, finish)


def convolved_back(
    f: Function, w: Tensor, windows: Sequence[Window], counts: Sequence[Dim], image: Tensor, finish: Finish
) -> Tensor:
    """The weights are [depth, maps, *taps], and the windows those of the convolution that this transposes."""
    (depth, maps, *taps), sizes = w.shape, image.shape[1:-1]
    by_tap = views.transpose(f, views.reshape(f, w, [depth, maps, math.prod(taps)]), [2, 1, 0])
    by_tap = views.reshape(f, by_tap, [1, math.prod(taps) * maps, depth, *[1] * len(taps)])
    products = _by_panels(f, image, by_tap, [Window(size, 1) for size in sizes], sizes, _AS_IT_IS)
    return pooled(f, "overlap", products, windows, counts, finish=finish)


def framed(f: Function, image: Tensor, before: Sequence[Dim], sizes: Sequence[Dim]) -> Tensor:
    """Padded with zeros to these spatial sizes, in one pass."""
    if dims.same_shape(sizes, image.shape[1:-1]):
        return image
    return pooled(f, "copy", image, [Window(1, 1, before=pad) for pad in before], sizes)


def _panels(f: Function, w: Tensor, kernel: ConvolutionKernel) -> Tensor:
    """[groups, panels, taps, depth, columns]. In a panel that is wider than its group, the last map repeats."""
    (groups, maps, depth, *taps), panels, columns = w.shape, kernel.panels_in_a_group, kernel.columns

    def source(axis: int, at: Scalar) -> Scalar:
        return (kernel.first_map(at / columns) + at % columns).minimum(maps - 1) if axis == 1 else at

    w = views.reshape(f, w, [groups, maps, depth * math.prod(taps)])
    if maps % columns:
        w = f.remap(w, [groups, panels * columns, w.shape[2]], source)
    return views.transpose(f, views.reshape(f, w, [groups, panels, columns, depth, math.prod(taps)]), [0, 1, 4, 3, 2])


def _by_panels(
    f: Function, image: Tensor, w: Tensor, windows: Sequence[Window], counts: Sequence[Dim], finish: Finish
) -> Tensor:
    (groups, maps, depth, *taps), lengths = w.shape, [image.shape[0], *counts]
    sample_step, *steps = (dims.product(image.shape[axis:]) for axis in range(1, image.rank))
    pixel_steps = [sample_step, *(step * window.stride for step, window in zip(steps, windows, strict=True))]
    tap_steps = [step * window.dilation for step, window in zip(steps, windows, strict=True)]
    pixels, run = dims.product(lengths), depth
    if all(window.kernel == window.stride == 1 for window in windows):  # spares the kernel its divisions
        lengths, pixel_steps = [pixels], pixel_steps[-1:]
    if tap_steps[-1] == depth:  # neighbouring taps make one run
        run *= taps.pop()
        tap_steps.pop()

    columns = tile_columns(processor_of(f), image.dtype, maps)
    kernel = ConvolutionKernel(w.dtype, columns, groups, depth, maps, len(lengths), tuple(taps), run, finish.epilogue)
    panels_each = max(_PANEL_BYTES_PER_WORKGROUP // (kernel.panel_length * types.widened(w.dtype).itemsize), 1)
    blocks, block_length = blocks_of_tiles(pixels, _PIXELS_PER_WORKGROUP)
    workgroups = blocks * math.ceil(groups * kernel.panels_in_a_group / panels_each)
    sizes = [pixels, blocks, block_length, panels_each, *lengths, *pixel_steps, *tap_steps]
    result = image.dtype, [image.shape[0], *counts, groups * maps]
    inputs = [f.cast(x, types.widened(x.dtype)) for x in (image, _panels(f, w, kernel))]
    return dispatch(f, kernel, workgroups, sizes, [*inputs, *finish.tensors], [result])[0]
