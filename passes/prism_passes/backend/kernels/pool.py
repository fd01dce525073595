"""Windows within each channel of an image that has its channels last. The lanes are channels; padding is skipped."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from prism_passes.analysis import Constraints, Shaped, dims
from prism_passes.analysis.shapes.reductions import has_explicit_pads, positions
from prism_passes.backend.codegen.expressions import Expr
from prism_passes.backend.codegen.workgroup import Workgroup
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, dispatch, shared_out
from prism_passes.backend.iree.devices import Device
from prism_passes.backend.kernels.activation import step_of
from prism_passes.backend.kernels.epilogue import EPILOGUE, Finishing, Output
from prism_passes.backend.linalg.windows import pool_windows
from prism_passes.backend.selection import selects, sizes_of
from prism_passes.dialect import types
from prism_passes.dialect.operators import KERNELS
from prism_passes.rewrite import Tensor, require
from prism_passes.rewrite.fusion import Fused, fusion
from prism_passes.rewrite.pattern import Capture, Found, either, op
from prism_passes.rules.spatial.windows import Window

Kind: TypeAlias = Literal["copy", "maximum", "overlap"]
"""A copy has one tap, and pads with zeros.

In an overlap, each pixel of the image holds a whole window, which is added to its place in the result.
"""
_Walk: TypeAlias = tuple[Expr, Expr, Callable[[Expr], tuple[Expr, Expr]]]
"""The bounds of a loop along an axis, and for each of its turns the place in the image and the tap."""

_MOST_VECTORS_IN_FLIGHT = 8
_LONGEST_RUNNING_SUM = 2**14
"""Beyond this it would lose digits. The gradient of a convolution's weights has such windows."""


@dataclass(frozen=True, kw_only=True)
class ImageKernel(Finishing):
    layout: str = "channels_last"


def channel_lanes(channels: int, register_lanes: int) -> int:
    """Vectors overlap where the channels do not divide into them, which needs no masks."""
    return min(register_lanes, 1 << channels.bit_length() - 1)


def channels_last(x: Tensor) -> Tensor:
    return x.move(1, -1)


def channels_first(image: Tensor) -> Tensor:
    return image.move(-1, 1)


def require_short_sums(device: Device, x: Tensor, terms: Sequence[int | None]) -> None:
    require(device.cpu and x.dtype in types.FLOATS and 0 not in sizes_of(x), "its kernel is for floats")
    is_short = 0 < math.prod(count or 0 for count in terms) <= _LONGEST_RUNNING_SUM
    require(is_short, f"its kernel needs windows of a fixed size, up to {_LONGEST_RUNNING_SUM}")


def geometry_of(windows: Sequence[Window]) -> Iterator[tuple[Any, ...]]:
    return zip(*((x.kernel, x.stride, x.dilation, x.before, x.after) for x in windows), strict=True)


def pooled(kind: Kind, image: Tensor, windows: Sequence[Window], bias: Tensor | None = None) -> Tensor:
    return Pool(kind, *geometry_of(windows), epilogue=("bias",) * (bias is not None))(image, bias)


@selects("MaxPool", cost=0.5)
def maximum(device: Device, x: Tensor, *, storage_order: int, wanted: Sequence[bool], **geometry: Any) -> Tensor:
    require_short_sums(device, x, geometry["kernel_shape"])
    is_plain = has_explicit_pads(**geometry) and x.type.size(1) and not any(wanted[1:])
    require(is_plain, "its kernel needs explicit pads and a fixed number of channels, and gives no Indices")
    return channels_first(pooled("maximum", channels_last(x), pool_windows(x, **geometry)))


@selects("Pad", cost=0.5, is_copy=True)
def frame(device: Device, x: Tensor, pads: Tensor, value: Tensor | None, axes: Tensor | None, *, mode: str) -> Tensor:
    """In one pass, where a fill and a copy would take two."""
    require_short_sums(device, x, [])
    adds_zeros = mode == "constant" and (value is None or not any(np.array(value.known("its value")).tobytes()))
    require(adds_zeros and x.rank > 2 and x.type.size(-1), "it does not frame an image with zeros")
    amounts = np.zeros((2, x.rank), int)
    amounts[:, range(x.rank) if axes is None else axes.known("its axes")] = np.reshape(pads.known("its pads"), (2, -1))
    require(amounts.min() >= 0 and not amounts[:, [0, -1]].any(), "it pads more than the spatial axes")
    windows = [Window(1, 1, before=before, after=after) for before, after in amounts.T[1:-1].tolist()]
    return pooled("copy", x, windows) if amounts.any() else x


_x = Capture("x")


@fusion(EPILOGUE, op["prism.pool"](either(op["prism.activation"](_x), op.Relu(_x))), domain=KERNELS, literal=True)
def rectified_in_its_frame(found: Found) -> Fused:
    """A rectifier leaves the zeros as they are, so the copy can apply it."""
    copy, rectifier = found.nodes
    step = step_of(rectifier, found[_x], found.reader)
    require(copy.attribute("kind") == "copy" and found.reader.float_type(found[_x]) == types.FLOAT32, "it is no copy")
    require(step and step.function in ("clip", "leaky_relu") and not copy.attribute("epilogue"), "it is no rectifier")
    assert step is not None
    kept = {name: copy.attribute(name) for name in copy.attributes}
    return Fused("pool", [_x], kept | {"epilogue": [step.function], "numbers": step.numbers})


@dataclass(frozen=True)
class Pool(ImageKernel, name="pool"):
    kind: Kind
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...] = field(compare=False)

    def infer(self, c: Constraints, image: Shaped, *operands: Shaped) -> Shaped:
        batch, *sizes, channels = image.shape
        windows = list(map(Window, sizes, self.taps, self.strides, self.dilations, self.before, self.after))
        if self.kind == "overlap":
            covered = [(each.size - 1) * each.stride + each.extent - each.before - each.after for each in windows]
            counts = [c.as_size(size, "its pads are larger than its result") for size in covered]
            channels //= math.prod(self.taps)
        else:
            counts = [each.padded_size if self.kind == "copy" else positions(c, each) for each in windows]
        return self.finished(c, image.with_shape([batch, *counts, channels]), operands)

    def launch(self, f: FunctionBuilder, result: Shaped, *inputs: TensorValue) -> TensorValue:
        batch, *counts, channels = result.shape
        rows = batch * dims.product(counts[:-1])  # each is all of the last spatial axis
        groups, rows_per_group = shared_out(rows, counts[-1] * channels * math.prod(self.taps))
        sizes = [rows, rows_per_group, *inputs[0].shape[1:-1], *counts]
        return dispatch(f, self, groups, sizes, inputs, [result], channels, f.device.cpu.lanes(result.dtype))[0]

    def write(self, workgroup: Workgroup, channels: int, lanes: int) -> None:
        _Rows(self, workgroup, channels, lanes).write()


class Slide(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int
    dilation: int
    padding_before: int


class _Rows:
    """The part of the result that one workgroup computes."""

    def __init__(self, kernel: Pool, workgroup: Workgroup, channels: int, register_lanes: int) -> None:
        self.kernel, self.code, self.channels, rank = kernel, workgroup.code, channels, len(kernel.taps)
        self.slides = list(map(Slide, kernel.taps, kernel.strides, kernel.dilations, kernel.before))
        rows, rows_per_group, *sizes = workgroup.sizes
        self.rows, self.sizes, self.counts = workgroup.share_of(rows, rows_per_group), sizes[:rank], sizes[rank:]
        self.image, self.output = workgroup.inputs[0], Output(kernel, workgroup)
        self.lanes = channel_lanes(channels, register_lanes)
        passes = math.ceil(channels / (self.lanes * _MOST_VECTORS_IN_FLIGHT))
        self.width = min(math.ceil(channels / (self.lanes * passes)) * self.lanes, channels)

    def write(self) -> None:
        def write_row(row: Expr) -> None:
            sample, *place = row.unraveled([0, *self.counts[:-1]])
            first, columns = row * self.counts[-1], (0, self.counts[-1], 1)
            self.code.each(columns, lambda column: self._write_pixel(sample, [*place, column], first + column))

        self.code.each(self.rows, write_row)

    def _write_pixel(self, sample: Expr, place: Sequence[Expr], pixel: Expr) -> None:
        channels, lanes = self.channels, self.lanes
        identity = self.code.constant(-math.inf if self.kernel.kind == "maximum" else 0, self.image.element, lanes)

        def write_channels(start: Expr) -> None:
            start = start.minimum(channels - self.width)
            vectors = [start + min(offset, self.width - lanes) for offset in range(0, self.width, lanes)]
            totals = self._fold(place, vectors, sample, sample.like(0), [identity] * len(vectors))
            for channel, total in zip(vectors, totals, strict=True):
                self.output.store(total, pixel * channels + channel, channel)

        self.code.each((0, channels, self.width), write_channels)

    def _fold(
        self, place: Sequence[Expr], vectors: Sequence[Expr], source: Expr, tap: Expr, totals: Sequence[Expr]
    ) -> list[Expr]:
        """Over the last axes, which `place` is on. `source` and `tap` count through the axes before them."""
        if not place:
            return [self._include(total, source, tap, channel) for channel, total in zip(vectors, totals, strict=True)]
        slide, size = self.slides[-len(place)], self.sizes[-len(place)]
        walk = _covering_windows if self.kernel.kind == "overlap" else taps_inside
        first, end, locate = walk(slide, size, place[0])

        def include(turn: Expr, *so_far: Expr) -> list[Expr]:
            own_source, own_tap = locate(turn)
            return self._fold(place[1:], vectors, source * size + own_source, tap * slide.taps + own_tap, so_far)

        return self.code.loop((first, end, 1), totals, include)

    def _include(self, total: Expr, source: Expr, tap: Expr, channel: Expr) -> Expr:
        if self.kernel.kind == "overlap":
            source = source * math.prod(self.kernel.taps) + tap
        values = self.image.load(source * self.channels + channel, self.lanes)
        if self.kernel.kind == "copy":
            return values
        return total.maximum(values) if self.kernel.kind == "maximum" else total + values


def taps_inside(slide: Slide, size: Expr, place: Expr) -> _Walk:
    origin = place * slide.stride - slide.padding_before
    first, end = (-origin).steps_of(slide.dilation), (size - origin).steps_of(slide.dilation)
    return first, end.minimum(slide.taps), lambda tap: (origin + tap * slide.dilation, tap)


def _covering_windows(slide: Slide, size: Expr, place: Expr) -> _Walk:
    """They are not dilated."""
    at = place + slide.padding_before
    first, end = (at + 1 - slide.taps).steps_of(slide.stride), (at + 1).steps_of(slide.stride)
    return first, end.minimum(size), lambda source: (source, at - source * slide.stride)
