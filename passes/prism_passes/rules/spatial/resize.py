"""Resize as one Gather and one weighting per axis."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from prism_passes.dialect import types
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Size, Tensor, arange, op
from prism_passes.rules.idioms.axes import along
from prism_passes.rules.idioms.element_types import as_float, is_known_zero
from prism_passes.rules.idioms.optional import given
from prism_passes.rules.idioms.refusals import require
from prism_passes.rules.idioms.sizes import as_size, size_as, with_size
from prism_passes.rules.spatial.interpolation import RADIUS, Taps, index_of, rounded, taps_around, weight_at
from prism_passes.rules.spatial.resize_axes import CROP, Stretch, stretches_of


@dataclass(frozen=True)
class Filter:
    """The attributes that say how an axis is interpolated."""

    mode: str
    nearest_mode: str
    cubic_coeff_a: float
    antialias: int
    exclude_outside: int

    def taps(self, stretch: Stretch, position: Tensor) -> Taps:
        """Each is a vector with an entry for every position, or a table of such rows."""
        if self.mode == "nearest":
            return [(index_of(rounded(position, self.nearest_mode), stretch.size), None)]
        is_widened = self.antialias and not is_known_zero(stretch.up < stretch.down)
        if self.mode in RADIUS and (is_widened or self.exclude_outside or _may_be_left_alone(stretch)):
            return [self._table(stretch, position)]
        return taps_around(position, self.mode, lambda index: index_of(index, stretch.size), self.cubic_coeff_a)

    def _table(self, stretch: Stretch, position: Tensor) -> tuple[Tensor, Tensor]:
        """All taps at once, so that their number may depend on run-time values."""
        radius: Size = RADIUS[self.mode]
        if self.antialias:
            narrowing = op.Min(stretch.up / stretch.down, 1)
            radius = as_size(op.Ceil(RADIUS[self.mode] / narrowing))
        offsets = arange(2 * radius) - (radius - 1)
        if _may_be_left_alone(stretch):
            is_moved = op.Where(_is_left_alone(stretch), 0, 1)
            offsets = op.Range((1 - radius) * is_moved, radius * is_moved + 1, 1)
        taps = op.Floor(position) + offsets.cast(position.dtype).unsqueeze(1)
        distance = op.Abs(taps - position)
        weights = weight_at(distance * narrowing if self.antialias else distance, self.mode, self.cubic_coeff_a)
        if self.exclude_outside:
            weights = op.Where(is_outside(taps, stretch), 0, weights)
        if self.exclude_outside or self.antialias:
            weights = weights / weights.sum(0)
        return index_of(taps, stretch.size), weights


def interpolated(x: Tensor, axis: int, taps: Taps) -> Tensor:
    terms = []
    for index, weight in taps:
        values = op.Gather(x, index, axis=axis)
        term = values if weight is None else values * along(weight, axis, x.rank)
        terms.append(term if index.rank == 1 else term.sum(axis, keepdims=False))
    return functools.reduce(op.Add, terms)


def _may_be_left_alone(stretch: Stretch) -> bool:
    """Batch and channels, if only the run will tell. They then get one tap, or a NaN would spread to other images."""
    is_known = stretch.is_unscaled().constant is not None and all(end.is_constant for end in stretch.roi or ())
    return stretch.axis < 2 and not is_known


def _is_left_alone(stretch: Stretch) -> Tensor:
    if stretch.roi is None:
        return stretch.is_unscaled()
    start, end = stretch.roi
    return stretch.is_unscaled() & op.Equal(start, 0) & op.Equal(end, 1)


def is_outside(position: Tensor, stretch: Stretch) -> Tensor:
    return (position < 0) | (position > size_as(stretch.size - 1, position.dtype))


def moved_axes(
    x: Tensor,
    roi: Tensor | None,
    scales: Tensor | None,
    sizes: Tensor | None,
    axes: list[int] | None,
    policy: str,
    transformation: str,
    sampler: Filter,
) -> dict[Stretch, Tensor]:
    """The axes that may change, each with the input coordinates of its new elements."""
    require(transformation != CROP or given(roi) is not None, "it crops, and has no roi")
    dtype = types.FLOAT32 if sampler.mode == "nearest" else x.dtype
    stretches = stretches_of(x, roi if transformation == CROP else None, scales, sizes, axes, policy, dtype)
    return {stretch: stretch.positions(transformation) for stretch in stretches if not stretch.changes_nothing()}


@decomposition("Resize", since=11, widen=True)
def gathered_and_weighted(
    x: Tensor,
    roi: Tensor | None,
    scales: Tensor | None,
    sizes: Tensor | None,
    *,
    axes: list[int] | None,
    keep_aspect_ratio_policy: str,
    coordinate_transformation_mode: str,
    extrapolation_value: float,
    **interpolation: Any,
) -> Tensor:
    """Each axis in turn gathers the neighbours of every position, and sums them by weight."""
    sampler = Filter(**interpolation)
    is_rounded = sampler.mode != "nearest" and x.dtype not in types.FLOATS
    y = as_float(x) if is_rounded else x
    positions = moved_axes(
        y, roi, scales, sizes, axes, keep_aspect_ratio_policy, coordinate_transformation_mode, sampler
    )
    # Gather is slowest along the last axes, so those go first, while an enlarged image is still small.
    for stretch in sorted(positions, key=lambda stretch: (stretch.axis > 1, -stretch.axis)):
        taps = sampler.taps(stretch, positions[stretch])
        y = interpolated(y, stretch.axis, taps).sized(with_size(y, stretch.axis, stretch.new_size))
    for stretch, position in positions.items():
        if stretch.roi:
            beyond = along(is_outside(position, stretch), stretch.axis, x.rank)
            y = op.Where(beyond, np.array(extrapolation_value).astype(y.dtype), y)
    if is_rounded:
        y = op.Clip(op.Round(y), float(np.iinfo(x.dtype).min), float(np.iinfo(x.dtype).max))
    return y if positions else op.Identity(x)
