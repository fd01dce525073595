"""The gradient of Resize, which is linear along each axis."""

import functools
from typing import Any

from prism_passes.rewrite.gradient import gradient
from prism_passes.rewrite.tensor import Tensor, arange, full, op
from prism_passes.rules.gradients.layout import added_at
from prism_passes.rules.idioms.axes import along, flat
from prism_passes.rules.idioms.optional import given
from prism_passes.rules.idioms.sizes import product, with_size
from prism_passes.rules.spatial.interpolation import Taps
from prism_passes.rules.spatial.resize import Filter, is_outside, moved_axes
from prism_passes.rules.spatial.resize_axes import Stretch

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
