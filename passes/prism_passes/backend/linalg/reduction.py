"""Reductions, scans and sums of products. Half precision accumulates in float32."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from prism_passes.analysis import Dim, dims
from prism_passes.analysis.shaped import Shaped, around, axes_in, placed, size_at, without
from prism_passes.analysis.shapes.reductions import reduced_axes, subscripts
from prism_passes.backend.codegen.expressions import I64, Expr
from prism_passes.backend.emit import views
from prism_passes.backend.emit.broadcasting import broadcast_read, broadcast_to, elementwise
from prism_passes.backend.emit.folds import Combine, fold, limits, read_along, takes_blocks
from prism_passes.backend.emit.function import FunctionBuilder, Read, TensorValue, lowers
from prism_passes.dialect import types
from prism_passes.dialect.types import INT64, DType

_LONGEST_FLOAT32_SUM = 4096
"""Beyond this a running float32 sum loses digits that other runtimes keep by adding pairwise."""


_REDUCTIONS: dict[str, tuple[Combine, Callable[[DType], float]]] = {
    "ReduceSum": (operator.add, lambda _: 0),
    "ReduceMean": (operator.add, lambda _: 0),
    "ReduceProd": (operator.mul, lambda _: 1),
    "ReduceMax": (Expr.maximum, lambda dtype: limits(dtype)[0]),
    "ReduceMin": (Expr.minimum, lambda dtype: limits(dtype)[1]),
}


def _reduce(f: FunctionBuilder, kind: str, x: TensorValue, axes: Sequence[Dim]) -> TensorValue:
    combine, identity = _REDUCTIONS[kind]
    count, wide = dims.product(size_at(x.shape, axis) for axis in axes), types.widened(x.dtype)
    is_long_sum = combine is operator.add and wide == types.FLOAT32 and dims.at_most(count, _LONGEST_FLOAT32_SUM) != 1
    if is_long_sum and f.processor is not None:
        wide = types.FLOAT64

    def folded(terms: TensorValue, fixed_axes: Sequence[int]) -> TensorValue:
        total = fold(f, terms, fixed_axes, wide, identity(x.dtype), combine)
        if total.count == 0 or not takes_blocks(f, count):
            return total
        # Fused with what reads it, the reduction would leave a whole row to one thread.
        return views.reshape(f, views.unfused(f, total, [total.count, 1]), total.shape)

    if dims.are_static(axes):
        total = folded(x, axes)
    else:
        total, shape = x, list(x.shape)
        for axis in axes:
            total, shape = folded(views.reshape(f, total, around(shape, axis)), [1]), placed([1], [axis], shape)
        total = views.reshape(f, total, without(x.shape, axes))
    if kind != "ReduceMean":
        return f.cast(total, x.dtype)
    divisor = count if x.dtype in types.FLOATS else dims.maximum(count, 1)
    return elementwise(f, x.dtype, lambda value: value / f.scalar(divisor).to(value.element), total)


def _register(kind: str) -> None:
    @lowers(kind)
    def lower(
        f: FunctionBuilder,
        x: TensorValue,
        axes: TensorValue | None,
        *,
        noop_with_empty_axes: int,
        result: Shaped,
        **_: Any,
    ) -> TensorValue:
        listed = reduced_axes(f, x, axes, noop_with_empty_axes)
        return views.reshape(f, _reduce(f, kind, x, listed), result.shape) if listed else x


def _register_search(kind: str, reduction: str) -> None:
    @lowers(kind)
    def lower(
        f: FunctionBuilder, x: TensorValue, *, axis: int, select_last_index: int, result: Shaped, **_: Any
    ) -> TensorValue:
        axis %= x.rank
        extreme = _reduce(f, reduction, x, [axis])
        prefer, nowhere = (Expr.maximum, -1) if select_last_index else (Expr.minimum, limits(INT64)[1])

        def body(best: Expr, value: Expr, sought: Expr) -> Expr:
            is_hit = value.equals(sought) | value.is_nan()  # NaN wins, as in NumPy
            return prefer(best, is_hit.select(f.position(extreme.rank).to(I64), nowhere))

        reads = [read_along(x, [axis]), (extreme, range(extreme.rank))]
        found = f.accumulate(f.full(INT64, extreme.shape, nowhere), body, reads)
        return views.reshape(f, found, result.shape)


for _kind in _REDUCTIONS:
    _register(_kind)
_register_search("ArgMax", "ReduceMax")
_register_search("ArgMin", "ReduceMin")


@lowers("CumSum")
def cumulative_sum(
    f: FunctionBuilder, x: TensorValue, axis: TensorValue, *, exclusive: int, reverse: int
) -> TensorValue:
    f.require_equal(axis.count, 1, "its axis must be a scalar")
    # IREE keeps a tile of running sums on the stack, which more than two other axes would overflow.
    shape = around(x.shape, *axes_in(f, axis, x.rank))
    if x.count == 0:
        return x

    def in_order(tensor: TensorValue) -> TensorValue:
        return views.flipped(f, tensor, 1) if reverse else tensor

    terms = views.unfused(f, f.cast(in_order(views.reshape(f, x, shape)), types.widened(x.dtype)), shape)
    sums, carry = f.empty(terms.dtype, shape), f.full(terms.dtype, shape[::2], 0)
    block = f.block([terms, terms], operator.add, "iree_linalg_ext")
    text = (
        f"iree_linalg_ext.scan dimension(1) inclusive({str(not exclusive).lower()}) "
        f"ins({terms.name} : {terms.type}) outs({sums.name}, {carry.name} : {sums.type}, {carry.type}) "
        f"{block} -> {sums.type}, {carry.type}"
    )
    name, _ = f.code.assign_many(text, 2)
    return views.reshape(f, in_order(f.cast(TensorValue(terms.dtype, shape, name), x.dtype)), x.shape)


def _contract(f: FunctionBuilder, shape: Sequence[Dim], reads: Sequence[Read]) -> TensorValue:
    def body(total: Expr, *factors: Expr) -> Expr:
        return total + functools.reduce(operator.mul, [factor.to(total.element) for factor in factors])

    dtype = reads[0][0].dtype
    return f.cast(f.accumulate(f.full(types.widened(dtype), shape, 0), body, reads), dtype)


@lowers("MatMul")
def matmul(f: FunctionBuilder, a: TensorValue, b: TensorValue, *, result: Shaped) -> TensorValue:
    batch = f.broadcast(a.shape[:-2], b.shape[:-2]) if b.rank > 2 else []
    rows, columns = dims.product(a.shape[-2 if batch else 0 : -1]), dims.product(b.shape[1:][-1:])
    left, right = stacked(f, a, batch, [rows, a.shape[-1]]), stacked(f, b, batch, [b.shape[-2:][0], columns])
    product = _contract(f, [*left.shape[:2], columns], [(left, [0, 1, 3]), (right, [0, 3, 2])])
    return views.reshape(f, product, result.shape)


def stacked(f: FunctionBuilder, x: TensorValue, batch: Sequence[Dim], matrix: Sequence[Dim]) -> TensorValue:
    """With one batch axis."""
    if batch and x.shape[:-2] != tuple(batch):
        x = broadcast_to(f, x, [*batch, *matrix])
    return views.reshape(f, x, [dims.product(batch), *matrix])


@lowers("Einsum")
def einsum(f: FunctionBuilder, *operands: TensorValue, equation: str) -> TensorValue:
    inputs, output, sizes = subscripts(f, equation, operands)
    loops = [*output, *(letter for letter in sizes if letter not in output)]
    reads = [
        broadcast_read(f, x, [sizes[letter] for letter in letters], [loops.index(letter) for letter in letters])
        for x, letters in zip(operands, inputs, strict=True)
    ]
    return _contract(f, [sizes[letter] for letter in output], reads)
