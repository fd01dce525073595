"""What a Resize does to each axis: the size that it gets, and where in the input each of its elements lies."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.errors import Refusal
from prism_passes.rewrite import Size, Tensor, arange, constant, op, require
from prism_passes.rules.idioms import as_size, given, larger, size_as

CROP = "tf_crop_and_resize"


@dataclass(frozen=True, eq=False)
class Stretch:
    """One axis. Its scale is the fraction `up / down`, so that rounding cannot move a position across a tie."""

    axis: int
    size: Size
    new_size: Size
    up: Tensor
    down: Tensor
    roi: tuple[Tensor, Tensor] | None = None

    def is_unscaled(self) -> Tensor:
        return op.Equal(self.up, self.down)

    def changes_nothing(self) -> bool:
        """False if that is not known."""
        is_whole = self.roi is None or [end.constant for end in self.roi] == [0, 1]
        return is_whole and bool(self.is_unscaled().constant)

    def positions(self, transformation: str) -> Tensor:
        """The input coordinate of each output element."""
        dtype, up, down = self.up.dtype, self.up, self.down
        index = arange(self.new_size).cast(dtype)
        size, new_size, gaps = (size_as(n, dtype) for n in (self.size, self.new_size, larger(self.new_size - 1, 1)))
        centred = ((index + 0.5) * down) / up - 0.5
        if self.roi:
            start, end = self.roi
            spread = start * (size - 1) + index * (end - start) * (size - 1) / gaps
            return op.Where(new_size > 1, spread, (start + end) * (size - 1) / 2)
        match transformation:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return (index - (new_size - 1) / 2) * down / up + (size - 1) / 2
            case "pytorch_half_pixel":
                return op.Where(new_size > 1, centred, 0)
            case "align_corners":
                return index * (size - 1) / gaps
            case "asymmetric":
                return index * down / up
            case "tf_half_pixel_for_nn":
                return (index + 0.5) * down / up
        raise Refusal(f"'{transformation}' is not a coordinate transformation")


def stretches_of(
    x: Tensor,
    roi: Tensor | None,
    scales: Tensor | None,
    sizes: Tensor | None,
    axes: Sequence[int] | None,
    policy: str,
    dtype: DType,
) -> list[Stretch]:
    """For each axis that the call names, with coordinates in `dtype`. `roi` is given only if it takes effect."""
    named = [axis % x.rank for axis in axes or range(x.rank)]
    old = [x.shape[axis] for axis in named]
    if (sizes := given(sizes)) is not None:
        new = [as_size(op.Gather(sizes, index)) for index in range(len(named))]
        fractions = [(size_as(up, dtype), size_as(down, dtype)) for up, down in zip(new, old, strict=True)]
        if policy != "stretch":
            up, down = _common_fraction(fractions, policy)
            fractions = [(up, down)] * len(named)
            new = [(2 * as_size(up) * size + as_size(down)) // (2 * as_size(down)) for size in old]
    elif (scales := given(scales)) is not None:
        factors = [op.Gather(scales, index) for index in range(len(named))]
        new = list(map(_scaled_size, old, factors))
        fractions = [(factor.cast(dtype), constant(1, dtype)) for factor in factors]
    else:
        raise Refusal("it has neither scales nor sizes")
    ends = [] if roi is None else [op.Gather(roi, index).cast(dtype) for index in range(2 * len(named))]
    return [
        Stretch(axis, old[i], new[i], *fractions[i], (ends[i], ends[i + len(named)]) if ends else None)
        for i, axis in enumerate(named)
    ]


def _scaled_size(size: Size, scale: Tensor) -> Size:
    """In float32, as runtimes do: 10 * 0.7 is 7, although the stored scale is a little below 0.7."""
    if scale.constant == 1:
        return size
    scaled = as_size(size_as(size, types.FLOAT32) * scale)
    if isinstance(scaled, int) and isinstance(size, int) and scaled != int(size * scale.known("its scale")):
        raise Refusal(
            f"a size of {size} at a scale of {np.float32(scale.known('its scale'))!s} becomes {scaled} in runtimes "
            f"and {scaled - 1} in ONNX's shape inference; export it with sizes, not scales"
        )
    return scaled


def _common_fraction(fractions: Sequence[tuple[Tensor, Tensor]], policy: str) -> tuple[Tensor, Tensor]:
    require(policy in ("not_larger", "not_smaller"), f"'{policy}' is not an aspect ratio policy")

    def chosen(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        is_smaller = a[0] * b[1] < b[0] * a[1]
        first, second = (a, b) if policy == "not_larger" else (b, a)
        return op.Where(is_smaller, first[0], second[0]), op.Where(is_smaller, first[1], second[1])

    return functools.reduce(chosen, fractions)
