"""Operators that give elements another shape or order, cut a tensor down or pad it out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prism_passes.analysis import Dim, Shaped, dims
from prism_passes.analysis.shapes.indexing import margins, pieces, sliced
from prism_passes.analysis.shapes.layout import permutation
from prism_passes.backend.codegen.expressions import Expr
from prism_passes.backend.emit import views
from prism_passes.backend.emit.broadcasting import broadcast_to
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, guards, lowers
from prism_passes.backend.emit.views import inserted, own_copy
from prism_passes.backend.iree.devices import Device
from prism_passes.dialect.types import BOOL
from prism_passes.errors import Refusal
from prism_passes.rewrite import Tensor, require


@guards("Dropout")
def inference_only(device: Device, x: Tensor, ratio: Tensor | None, training_mode: Tensor | None, **_: Any) -> None:
    is_off = any(
        each is not None and each.constant is not None and not each.constant.any() for each in (ratio, training_mode)
    )
    require(is_off or training_mode is None, "only inference mode is compiled", "export the model in eval mode")


@lowers("Dropout")
def dropout(f: FunctionBuilder, x: TensorValue, *options: TensorValue | None, **_: Any) -> list[TensorValue]:
    return [x, f.full(BOOL, x.shape, 1)]


@lowers("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
def reshape(f: FunctionBuilder, x: TensorValue, *sizes: TensorValue | None, result: Shaped, **_: Any) -> TensorValue:
    return views.reshape(f, x, result.shape)


@lowers("Transpose")
def transpose(f: FunctionBuilder, x: TensorValue, *, perm: Sequence[int] | None) -> TensorValue:
    return views.transpose(f, x, permutation(perm, x.rank))


@lowers("Expand")
def expand(f: FunctionBuilder, x: TensorValue, shape: TensorValue, *, result: Shaped) -> TensorValue:
    return broadcast_to(f, x, result.shape)


@lowers("Tile")
def tile(f: FunctionBuilder, x: TensorValue, repeats: TensorValue, *, result: Shaped) -> TensorValue:
    counts = map(f.as_size, f.integers(repeats, "the repeats"))
    paired = [size for pair in zip(counts, x.shape, strict=True) for size in pair]
    copies = f.compute(x.dtype, paired, lambda value: value, [(x, range(1, 2 * x.rank, 2))])
    return views.reshape(f, copies, result.shape)


@lowers("Concat")
def concat(f: FunctionBuilder, *parts: TensorValue, axis: int, result: Shaped) -> TensorValue:
    return views.joined(f, parts, axis % result.rank, result.shape)


@lowers("Slice")
def slice_(f: FunctionBuilder, x: TensorValue, *bounds: Any) -> TensorValue:
    starts, shape, steps = sliced(f, x, *bounds)
    if all(step == 1 for step in steps):
        return views.window(f, x, starts, shape)
    return f.remap(x, shape, lambda axis, position: position * f.scalar(steps[axis]) + f.scalar(starts[axis]))


@lowers("Split")
def split(
    f: FunctionBuilder,
    x: TensorValue,
    sizes: TensorValue | None,
    *,
    axis: int,
    num_outputs: int | None,
    wanted: Sequence[bool],
) -> list[TensorValue]:
    return [views.window(f, x, each.starts, each.shape) for each in pieces(f, x, sizes, axis, num_outputs, len(wanted))]


@lowers("Pad")
def pad(
    f: FunctionBuilder,
    x: TensorValue,
    pads: TensorValue,
    value: TensorValue | None,
    axes: TensorValue | None,
    *,
    mode: str,
    result: Shaped,
) -> TensorValue:
    (before, after), shape = margins(f, x, pads, axes), result.shape
    # tensor.pad miscompiles negative amounts, so those are cut off first.
    starts = [dims.minimum(dims.maximum(-a, 0), size) for a, size in zip(before, x.shape, strict=True)]
    stops = [size + dims.minimum(b, 0) for size, b in zip(x.shape, after, strict=True)]
    x = views.window(f, x, starts, [dims.maximum(stop - start, 0) for start, stop in zip(starts, stops, strict=True)])
    before = [dims.minimum(dims.maximum(a, 0), size) for a, size in zip(before, shape, strict=True)]
    if mode == "constant":
        return _pad_with_value(f, x, before, shape, f.known(np.zeros((), x.dtype)) if value is None else value)
    f.require(dims.either(dims.less(0, x.count), dims.equal(dims.product(shape), 0)), "there is no edge to copy")

    def source(axis: int, position: Expr) -> Expr:
        if shape[axis] == x.shape[axis] and before[axis] == 0:
            return position
        return _inside(position - f.scalar(before[axis]), f.scalar(x.shape[axis]), mode)

    return f.remap(x, shape, source)


def _pad_with_value(
    f: FunctionBuilder, x: TensorValue, before: Sequence[Dim], shape: Sequence[Dim], value: TensorValue
) -> TensorValue:
    f.require_equal(value.count, 1, "its constant_value must be a scalar")
    filled = f.compute(x.dtype, shape, lambda scalar: scalar, [(views.reshape(f, value, []), [])])
    return inserted(f, own_copy(f, filled), before, x)


def _inside(position: Expr, size: Expr, mode: str) -> Expr:
    if mode == "edge":
        return position.minimum(size - 1).maximum(0)
    if mode not in ("wrap", "reflect"):
        raise Refusal(f"mode is '{mode}', but must be 'constant', 'edge', 'reflect' or 'wrap'")
    period = (size if mode == "wrap" else (size - 1) * 2).maximum(1)
    phase = (position % period + period) % period
    return (phase < size).select(phase, period - phase)


@lowers("Trilu")
def trilu(f: FunctionBuilder, x: TensorValue, k: TensorValue | None, *, upper: int) -> TensorValue:
    if x.rank < 2 or (k is not None and k.count != 1):
        raise Refusal("it needs matrices and a scalar k")
    diagonal = 0 if k is None else f.integers(k, "k")[0]

    def body(value: Expr) -> Expr:
        offset, limit = f.position(x.rank - 1) - f.position(x.rank - 2), f.scalar(diagonal)
        return (offset >= limit if upper else offset <= limit).select(value, 0)

    return f.compute(x.dtype, x.shape, body, [(x, range(x.rank))])
