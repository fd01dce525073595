"""Resize as a simpler Resize, for older opsets and for targets that take only some forms of it; and its ancestors."""

import itertools
from typing import Any

from prism_passes.dialect import types
from prism_passes.errors import Inapplicable
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, concat, constant, op, vector
from prism_passes.rules.idioms.optional import given
from prism_passes.rules.idioms.refusals import only_if
from prism_passes.rules.spatial.resize_axes import CROP, stretches_of
from prism_passes.rules.spatial.windows import repeated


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
