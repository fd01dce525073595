"""Reductions, products, and sliding windows whose pads are explicit."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from prism_passes.analysis import Dim, dims
from prism_passes.analysis.shaped import Constraints, Shaped, axes_in, checked_axis, infers, placed, without
from prism_passes.dialect.types import INT32, INT64
from prism_passes.errors import Misfit
from prism_passes.rules.spatial.windows import Window, windows_of

REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")


def reduced_axes(c: Constraints, x: Shaped, axes: Shaped | None, noop_with_empty_axes: int) -> list[Dim]:
    listed = [] if axes is None else axes_in(c, axes, x.rank)
    return listed if listed or noop_with_empty_axes else list(range(x.rank))


def _reduced(x: Shaped, axes: Sequence[Dim], keepdims: int) -> list[Dim]:
    return placed([1] * len(axes), axes, x.shape) if keepdims else without(x.shape, axes)


def _register(kind: str) -> None:
    @infers(kind)
    def infer(c: Constraints, x: Shaped, axes: Shaped | None, *, keepdims: int, noop_with_empty_axes: int) -> Shaped:
        listed = reduced_axes(c, x, axes, noop_with_empty_axes)
        if kind == "ReduceProd" and x.known is not None and x.dtype == INT64 and dims.are_static(listed):
            counts = np.prod(x.known.astype(object), tuple(listed), keepdims=bool(keepdims))  # of a shape's elements
            return Shaped.of(np.asarray(np.frompyfunc(dims.as_int64, 1, 1)(counts), object), INT64)
        return x.with_shape(_reduced(x, listed, keepdims))


for _kind in REDUCTIONS:
    _register(_kind)


@infers("ArgMax", "ArgMin")
def search(c: Constraints, x: Shaped, *, axis: int, keepdims: int, **_: Any) -> Shaped:
    axis = checked_axis(axis, x.rank)
    c.require(dims.less(0, x.shape[axis]), "the axis it searches is empty")
    return Shaped(INT64, _reduced(x, [axis], keepdims))


@infers("MatMul")
def matmul(c: Constraints, a: Shaped, b: Shaped) -> Shaped:
    c.require(int(a.rank > 0 and b.rank > 0), "its inputs cannot be scalars")
    c.require_equal(a.shape[-1], b.shape[-2:][0], "the inner sizes of its inputs differ")
    return a.with_shape([*c.broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:]])


@infers("MatMulInteger")
def matmul_integer(c: Constraints, a: Shaped, b: Shaped, *zero_points: Shaped | None) -> Shaped:
    return Shaped(INT32, matmul(c, a, b).shape)


@infers("com.microsoft.MatMulNBits")
def matmul_of_blocks(c: Constraints, a: Shaped, *weights: Shaped | None, K: int, N: int, **_: Any) -> Shaped:
    return matmul(c, a, a.with_shape([K, N]))


@infers("Einsum")
def einsum(c: Constraints, *operands: Shaped, equation: str) -> Shaped:
    _, output, sizes = subscripts(c, equation, operands)
    return operands[0].with_shape([sizes[letter] for letter in output])


def subscripts(
    c: Constraints, equation: str, operands: Sequence[Shaped]
) -> tuple[list[list[str]], list[str], dict[str, Dim]]:
    """The names of the inputs' and the output's axes, and their sizes. Those of an ellipsis count from its end."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, ranks = [re.findall(r"\.\.\.|.", term) for term in left.split(",")], [x.rank for x in operands]

    def spelled_out(term: Sequence[str], width: int) -> list[str]:
        return [name for token in term for name in (map(str, range(-width, 0)) if token == "..." else [token])]

    widths = [rank - len(term) + 1 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=False)]
    inputs = list(map(spelled_out, terms, widths))
    counts = Counter(token for term in terms for token in term if token != "...")
    implicit = ["...", *sorted(letter for letter, count in counts.items() if count == 1)]
    output = spelled_out(re.findall(r"\.\.\.|.", right) if arrow else implicit, max(widths))
    names = {name for letters in inputs for name in letters}
    fits = len(terms) == len(ranks) and [*map(len, inputs)] == ranks and all(map(str.isalpha, counts))
    if not fits or not names.issuperset(output) or len(set(output)) != len(output):
        raise Misfit(f"the equation '{equation}' does not fit its inputs")
    sizes: dict[str, Dim] = {}
    for x, letters in zip(operands, inputs, strict=True):
        for letter, size in zip(letters, x.shape, strict=True):
            (sizes[letter],) = c.broadcast([sizes.get(letter, 1)], [size])
    return inputs, output, sizes


def has_explicit_pads(auto_pad: str, ceil_mode: int = 0, **_: Any) -> bool:
    return "SAME" not in auto_pad and not ceil_mode


def positions(c: Constraints, window: Window) -> Dim:
    """How many there are."""
    c.require(dims.less(0, window.kernel), "its kernel is empty")
    c.require(dims.at_most(window.extent, window.padded_size), "its kernel is larger than its padded input")
    return dims.maximum(dims.quotient(window.padded_size - window.extent + window.stride, window.stride), 0)


@infers("Conv")
def conv(
    c: Constraints, x: Shaped, w: Shaped, b: Shaped | None, *, group: int, kernel_shape: list[int] | None, **steps: Any
) -> Shaped | None:
    if not has_explicit_pads(**steps):
        return None
    is_valid = x.rank == w.rank >= 3 and group > 0
    c.require(int(is_valid), "it needs an input [N, C, ...], weights [M, C / group, ...] and a positive group")
    maps, depth, *kernel = w.shape
    c.require_equal(x.shape[1], depth * group, "its input's channels do not fit its weights")
    c.require_equal(maps, dims.quotient(maps, group) * group, "its output channels do not divide into its groups")
    c.require_shape(kernel, kernel_shape or kernel, "its kernel_shape is not that of its weights")
    c.require_shape(b.shape if b else [maps], [maps], "it needs one bias for each output channel")
    return x.with_shape([x.shape[0], maps, *(positions(c, each) for each in windows_of(x.shape[2:], kernel, **steps))])


@infers("MaxPool")
def max_pool(
    c: Constraints, x: Shaped, *, kernel_shape: Sequence[int], ceil_mode: int, storage_order: int, **steps: Any
) -> list[Shaped] | None:
    if not has_explicit_pads(ceil_mode=ceil_mode, **steps):
        return None
    shape = [*x.shape[:2], *(positions(c, each) for each in windows_of(x.shape[2:], kernel_shape, **steps))]
    return [Shaped(dtype, shape) for dtype in (x.dtype, INT64)]
