"""Axes as host integers. They may be data, since only ranks have to be fixed; for constants all of this folds away."""

import itertools
from collections.abc import Sequence

from prism_passes.lowering import dims
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.function import Function
from prism_passes.lowering.tensor import Tensor, checked_axes


def axes_in(f: Function, given: Tensor, rank: int) -> list[Dim]:
    """Counted from the front, and checked."""
    listed = f.integers(given, "its axes")
    if dims.are_static(listed):
        return checked_axes(listed, rank)
    f.host.require(int(len(listed) <= rank), f"it has {len(listed)} axes for a tensor of rank {rank}")
    for axis in listed:
        f.host.require(dims.is_index(axis, rank), f"an axis is outside a tensor of rank {rank}")
    listed = [dims.from_the_front(axis, rank) for axis in listed]
    for a, b in itertools.combinations(listed, 2):
        f.host.require(dims.differs(a, b), "its axes repeat")
    return listed


def placed(values: Sequence[Dim], axes: Sequence[Dim], defaults: Sequence[Dim]) -> list[Dim]:
    """For every axis, its value if it is listed, and else its default."""
    result = list(defaults)
    for axis, value in zip(axes, values, strict=True):
        result = [dims.select(dims.equal(axis, other), value, old) for other, old in enumerate(result)]
    return result


def size_at(shape: Sequence[Dim], axis: Dim) -> Dim:
    size: Dim = 1
    for other, candidate in enumerate(shape):
        size = dims.select(dims.equal(axis, other), candidate, size)
    return size


def around(shape: Sequence[Dim], axis: Dim) -> list[Dim]:
    """The shape as three sizes: all that comes before the axis, its own, and all that comes after."""
    before = dims.product(dims.select(dims.less(other, axis), size, 1) for other, size in enumerate(shape))
    after = dims.product(dims.select(dims.less(axis, other), size, 1) for other, size in enumerate(shape))
    return [before, size_at(shape, axis), after]


def _among_the_rest(axis: int, axes: Sequence[Dim]) -> Dim:
    """Where an axis comes once the listed ones are gone; -1 if it is one of them."""
    is_listed = sum(dims.equal(listed, axis) for listed in axes)
    return dims.select(is_listed, -1, axis - sum(dims.less(listed, axis) for listed in axes))


def without(shape: Sequence[Dim], axes: Sequence[Dim]) -> list[Dim]:
    return placed(shape, [_among_the_rest(axis, axes) for axis in range(len(shape))], [1] * (len(shape) - len(axes)))


def with_ones(shape: Sequence[Dim], axes: Sequence[Dim]) -> list[Dim]:
    return [size_at(shape, _among_the_rest(axis, axes)) for axis in range(len(shape) + len(axes))]
