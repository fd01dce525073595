"""Resize as one Gather and one weighting per axis or as a simpler Resize, and its gradient."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from prism_passes.dialect import types
from prism_passes.errors import Inapplicable
from prism_passes.rewrite import (
    Size,
    Tensor,
    arange,
    concat,
    constant,
    decomposition,
    full,
    gradient,
    only_if,
    op,
    require,
    vector,
)
from prism_passes.rules.idioms import along, as_float, as_size, flat, given, is_known_zero, product, size_as, with_size
from prism_passes.rules.spatial.interpolation import RADIUS, Taps, index_of, rounded, taps_around, weight_at
from prism_passes.rules.spatial.resize_axes import CROP, Stretch, stretches_of
from prism_passes.rules.spatial.windows import repeated
from prism_passes.rules.tensors.gradients import added_at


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


_LONGEST_AXIS_BY_MATRIX = 2048


def _by_matrix(dy: Tensor, stretch: Stretch, taps: Taps) -> Tensor:
    """Nearly all its entries are 0, and on an image it is still several times faster than a scatter."""
    terms = []
    for index, weight in taps:
        hot = op.Equal(index.unsqueeze(index.rank), arange(stretch.size)).cast(dy.dtype)
        term = hot if weight is None else hot * weight.unsqueeze(weight.rank)
        terms.append(term if index.rank == 1 else term.sum(0, keepdims=False))
    matrix = functools.reduce(op.Add, terms)
    axis = stretch.axis
    if axis == dy.rank - 1:
        return dy @ matrix
    columns = dy.reshape([product(dy.shape[:axis]), dy.shape[axis], product(dy.shape[axis + 1 :])])
    return (matrix.swap(0, 1) @ columns).reshape(with_size(dy, axis, stretch.size))


def _by_scatter(dy: Tensor, stretch: Stretch, taps: Taps) -> Tensor:
    axis = stretch.axis
    total = full(with_size(dy, axis, stretch.size), 0, dy.dtype)
    for index, weight in taps:
        rows = dy if index.rank == 1 else dy.unsqueeze(axis)
        terms = rows if weight is None else rows * along(weight, axis, dy.rank)
        updates = terms.reshape(with_size(dy, axis, product(index.shape)))
        total = added_at(total, along(flat(index), axis, dy.rank).expand_like(updates), updates, axis)
    return total


def _keeps_size(x: Tensor, y: Tensor, axis: int) -> bool:
    size = x.type.size(axis)
    return x.has_size_of(y, axis - x.rank) or (size is not None and size == y.type.size(axis))


@gradient("Resize", since=11, widen=True)
def back_along_each_axis(
    dy: Tensor,
    y: Tensor,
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
    sampler = Filter(**interpolation)
    positions = moved_axes(
        x, roi, scales, sizes, axes, keep_aspect_ratio_policy, coordinate_transformation_mode, sampler
    )
    # Sizes that the graph computes say nothing to a rule, but the result's shape may show that an axis stays as it is.
    is_told_by_shape = given(sizes) is not None and keep_aspect_ratio_policy == "stretch"
    moved = [each for each in positions if each.roi or not (is_told_by_shape and _keeps_size(x, y, each.axis))]
    for stretch in sorted(moved, key=lambda stretch: (stretch.axis < 2, -stretch.axis)):
        if stretch.roi:
            dy = op.Where(along(is_outside(positions[stretch], stretch), stretch.axis, x.rank), 0, dy)
        # A signal may be of any length, and the matrix would grow with its square.
        is_short = stretch.size <= _LONGEST_AXIS_BY_MATRIX if isinstance(stretch.size, int) else x.rank > 3
        taps = sampler.taps(stretch, positions[stretch])
        dy = _by_matrix(dy, stretch, taps) if is_short else _by_scatter(dy, stretch, taps)
    return dy.sized(x.shape) if moved else op.Identity(dy)


def _asymmetric(x: Tensor, scales: Tensor, mode: str, nearest_mode: str = "floor") -> Tensor:
    rounding = nearest_mode if mode == "nearest" else None
    return op.Resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


@decomposition("Upsample")
def enlarged(x: Tensor, scales: Tensor, *, mode: str) -> Tensor:
    """A Resize with asymmetric coordinates."""
    return _asymmetric(x, scales.cast(types.FLOAT32), mode.removeprefix("bi"))


@decomposition("Resize", since=10, until=10)
def with_asymmetric_coordinates(x: Tensor, scales: Tensor, *, mode: str) -> Tensor:
    """Opset 10 rounds to the nearest element downwards on axes that grow, and upwards on those that shrink."""
    if mode != "nearest" or (scales.constant is not None and scales.constant.min() >= 1):
        return _asymmetric(x, scales, mode)
    shrunk = _asymmetric(x, op.Min(scales, 1), mode, "ceil")
    if scales.constant is not None and scales.constant.max() <= 1:
        return shrunk
    return _asymmetric(shrunk, op.Max(scales, 1), mode)


def _spelled_out(values: Tensor | None, axes: list[int], defaults: list[Tensor]) -> Tensor | None:
    """A vector with an entry for each of `axes`, as one with an entry for each of `defaults`."""
    if (values := given(values)) is None:
        return None
    entries = [values.slice(0, axes.index(i), axes.index(i) + 1) if i in axes else x for i, x in enumerate(defaults)]
    return concat(entries, 0).sized([len(defaults)])


def _only_stretches(how: dict[str, Any]) -> bool:
    return bool(how["keep_aspect_ratio_policy"] == "stretch" and how["coordinate_transformation_mode"] != CROP)


@decomposition("Resize", since=18)
def on_every_axis(
    x: Tensor, roi: Tensor | None, scales: Tensor | None, sizes: Tensor | None, *, axes: list[int] | None, **how: Any
) -> Tensor:
    """Without `axes`."""
    only_if(axes and _only_stretches(how), "it has no axes, or does more than stretch them")
    named = [axis % x.rank for axis in axes or ()]
    all_scales = _spelled_out(scales, named, [constant([1], types.FLOAT32)] * x.rank)
    return op.Resize(x, None, all_scales, _spelled_out(sizes, named, [vector([size]) for size in x.shape]), **how)


@decomposition("Resize", since=11)
def as_one_row(
    x: Tensor, roi: Tensor | None, scales: Tensor | None, sizes: Tensor | None, *, axes: list[int] | None, **how: Any
) -> Tensor:
    """One spatial axis as two."""
    only_if(x.rank == 3 and not axes and _only_stretches(how), "it does not just stretch three axes")
    all_scales = _spelled_out(scales, [0, 1, 3], [constant([1], types.FLOAT32)] * 4)
    all_sizes = _spelled_out(sizes, [0, 1, 3], [vector([1])] * 4)
    return op.Resize(x.unsqueeze(2), None, all_scales, all_sizes, **how).squeeze(2)


# At a whole scale, these ways to find the nearest element all repeat each element.
_REPEATING = {
    *((transformation, "floor") for transformation in ("asymmetric", "tf_half_pixel_for_nn")),
    *itertools.product(
        ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"), ("round_prefer_floor", "round_prefer_ceil")
    ),
}


def _repetitions(x: Tensor, scales: Tensor | None, sizes: Tensor | None, how: dict[str, Any]) -> list[int] | None:
    """How often each element is repeated along each axis, if a Resize is known to do no more than that."""
    if how["mode"] != "nearest" or (how["coordinate_transformation_mode"], how["nearest_mode"]) not in _REPEATING:
        return None
    counts = [1] * x.rank
    for stretch in stretches_of(x, None, scales, sizes, how["axes"], how["keep_aspect_ratio_policy"], types.FLOAT64):
        scale = (stretch.up / stretch.down).constant
        if scale is None or not scale >= 1 or not float(scale).is_integer():
            return None
        counts[stretch.axis] = int(scale)
    return counts


@decomposition("Resize", since=11)
def each_element_repeated(
    x: Tensor, roi: Tensor | None, scales: Tensor | None, sizes: Tensor | None, **how: Any
) -> Tensor:
    """Nearest neighbours at whole scales need no Gather."""
    if (counts := _repetitions(x, scales, sizes, how)) is None or max(counts) == 1:
        raise Inapplicable("it does not enlarge by whole, constant scales")
    return repeated(x, counts)


@decomposition("Resize", since=11)
def by_asymmetric_scales(
    x: Tensor, roi: Tensor | None, scales: Tensor | None, sizes: Tensor | None, **how: Any
) -> Tensor:
    """Nearest neighbours at whole scales, in the one spelling that every target and opset has."""
    if (counts := _repetitions(x, scales, sizes, how)) is None:
        raise Inapplicable("it does not enlarge by whole, constant scales")
    return _asymmetric(x, constant(counts, types.FLOAT32), "nearest")
