"""Reductions and scans. Half precision accumulates in float32."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from prism_passes.codegen.elements import I64
from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import INT64, DType
from prism_passes.lowering import dims, views
from prism_passes.lowering.axes import around, axes_in, placed, size_at, without
from prism_passes.lowering.broadcasting import elementwise
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.folds import Combine, fold, limits, read_along, takes_blocks
from prism_passes.lowering.function import Function
from prism_passes.lowering.registry import lowers
from prism_passes.lowering.tensor import Tensor, checked_axis

_LONGEST_FLOAT32_SUM = 4096
"""Beyond this a running float32 sum loses digits that other runtimes keep by adding pairwise."""


_REDUCTIONS: dict[str, tuple[Combine, Callable[[DType], float]]] = {
    "ReduceSum": (operator.add, lambda _: 0),
    "ReduceMean": (operator.add, lambda _: 0),
    "ReduceProd": (operator.mul, lambda _: 1),
    "ReduceMax": (Scalar.maximum, lambda dtype: limits(dtype)[0]),
    "ReduceMin": (Scalar.minimum, lambda dtype: limits(dtype)[1]),
}


def _reduce(f: Function, kind: str, x: Tensor, axes: Sequence[Dim]) -> Tensor:
    if x.with_channels_last and dims.are_static(axes) and (1 in axes or set(range(2, x.rank)) <= set(axes)):
        stored = views.with_second_last(range(x.rank))  # the axes that are left keep their order
        return _reduce(f, kind, x.with_channels_last, [*map(stored.index, axes)])
    combine, identity = _REDUCTIONS[kind]
    count, wide = dims.product(size_at(x.shape, axis) for axis in axes), types.widened(x.dtype)
    is_long_sum = combine is operator.add and wide == types.FLOAT32 and dims.at_most(count, _LONGEST_FLOAT32_SUM) != 1
    if is_long_sum and f.processor is not None:
        wide = types.FLOAT64

    def folded(terms: Tensor, fixed_axes: Sequence[int]) -> Tensor:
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
    return elementwise(f, x.dtype, lambda value: value / f.host.scalar(divisor).to(value.element), total)


def _with_axes_kept(f: Function, reduced: Tensor, x: Tensor, axes: Sequence[Dim]) -> Tensor:
    return views.reshape(f, reduced, placed([1] * len(axes), axes, x.shape))


def _register(kind: str) -> None:
    @lowers(kind)
    def lower(f: Function, x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int) -> Tensor:
        listed = [] if axes is None else axes_in(f, axes, x.rank)
        if not listed and noop_with_empty_axes:
            return x
        listed = listed or list(range(x.rank))
        if kind == "ReduceProd" and x.known is not None and x.dtype == INT64 and dims.are_static(listed):
            # The element count of a shape stays on the host.
            reduced = f.known(np.asarray(np.prod(x.known.astype(object), tuple(listed)), object), INT64)
        else:
            reduced = _reduce(f, kind, x, listed)
        return _with_axes_kept(f, reduced, x, listed) if keepdims else reduced


def _register_search(kind: str, reduction: str) -> None:
    @lowers(kind)
    def lower(f: Function, x: Tensor, *, axis: int, keepdims: int, select_last_index: int) -> Tensor:
        axis = checked_axis(axis, x.rank)
        f.host.require(dims.less(0, x.shape[axis]), "the axis it searches is empty")
        extreme = _reduce(f, reduction, x, [axis])
        prefer, nowhere = (Scalar.maximum, -1) if select_last_index else (Scalar.minimum, limits(INT64)[1])

        def body(best: Scalar, value: Scalar, sought: Scalar) -> Scalar:
            is_hit = value.equals(sought) | value.is_nan()  # NaN wins, as in NumPy
            return prefer(best, is_hit.select(f.position(extreme.rank).to(I64), nowhere))

        reads = [read_along(x, [axis]), (extreme, range(extreme.rank))]
        found = f.accumulate(f.full(INT64, extreme.shape, nowhere), body, reads)
        return _with_axes_kept(f, found, x, [axis]) if keepdims else found


for _kind in _REDUCTIONS:
    _register(_kind)
_register_search("ArgMax", "ReduceMax")
_register_search("ArgMin", "ReduceMin")


@lowers("CumSum")
def cumulative_sum(f: Function, x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    f.host.require_equal(axis.count, 1, "its axis must be a scalar")
    # IREE keeps a tile of running sums on the stack, which more than two other axes would overflow.
    shape = around(x.shape, *axes_in(f, axis, x.rank))
    if x.count == 0:
        return x

    def in_order(tensor: Tensor) -> Tensor:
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
    return views.reshape(f, in_order(f.cast(Tensor(terms.dtype, shape, name), x.dtype)), x.shape)
