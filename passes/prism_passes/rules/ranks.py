"""Operators in fewer axes, for targets that stop at some rank.

Neighbouring axes that an operator treats alike become one. The Reshapes on both sides cancel those of the nodes around.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from prism_passes.dialect import operators
from prism_passes.rewrite import Tensor, decomposition, only_if, op, outputs_of
from prism_passes.rewrite.folding import ELEMENTWISE
from prism_passes.rewrite.rule import HIGH_RANK


def _sizes(*tensors: Tensor) -> list[list[int]]:
    """Each with as many axes as any."""
    only_if(all(x.type.is_static and 0 not in (x.type.shape or ()) for x in tensors), "its sizes are not all static")
    rank = max(x.rank for x in tensors)
    only_if(rank >= HIGH_RANK, "it has few axes already")
    return [[*[1] * (rank - x.rank), *(size or 0 for size in x.type.shape or ())] for x in tensors]


def _runs(sizes: Sequence[int], role: Callable[[int], Hashable]) -> list[list[int]]:
    """Neighbouring axes of one role, without those of size 1."""
    return [list(run) for _, run in itertools.groupby((i for i, size in enumerate(sizes) if size != 1), role)]


def _merged(sizes: Sequence[int], runs: Sequence[Sequence[int]]) -> list[int]:
    return [math.prod(sizes[axis] for axis in run) for run in runs]


def _on_one_axis(x: Tensor, axis: int, sizes: list[int], compute: Callable[[Tensor], Tensor]) -> Tensor:
    """`compute` works on the middle one of three axes. `sizes` stands for the shape of x, and follows the result."""
    result = compute(x.reshape([math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])]))
    sizes[axis] = result.static_size(1, "the size of its result")
    return result


def _register_elementwise(kind: str) -> None:
    def in_merged_axes(*inputs: Tensor | None, **attributes: Any) -> Tensor:
        given = [x for x in inputs if x is not None and x.rank]
        only_if(given, "it has no axes")
        shapes = dict(zip(given, _sizes(*given), strict=True))
        whole = [max(sizes) for sizes in zip(*shapes.values(), strict=True)]
        runs = _runs(whole, lambda axis: tuple(sizes[axis] == 1 for sizes in shapes.values()))
        if len(runs) >= min(HIGH_RANK, len(whole)):  # they broadcast in turns
            operands = [x.expand(whole).reshape([math.prod(whole)]) if x in shapes else x for x in inputs]
        else:
            operands = [x.reshape(_merged(shapes[x], runs) or [1]) if x in shapes else x for x in inputs]
        result: Tensor = getattr(op, kind)(*operands, **attributes)
        return result.reshape(whole)

    decomposition(kind, since=max(operators.history(kind)[0].since_version, 7))(in_merged_axes)


for _kind in sorted(ELEMENTWISE):
    _register_elementwise(_kind)


@decomposition("Transpose")
def of_merged_axes(x: Tensor, *, perm: list[int] | None) -> Tensor:
    (sizes,) = _sizes(x)
    order = [axis for axis in perm or range(x.rank)[::-1] if sizes[axis] != 1]
    kept = sorted(order)
    runs = _runs(sizes, lambda axis: order.index(axis) - kept.index(axis))
    only_if(len(runs) < x.rank, "no axes stay together")
    moved = sorted(range(len(runs)), key=lambda index: order.index(runs[index][0]))
    return (
        x.reshape(_merged(sizes, runs)).transpose(moved).reshape([sizes[axis] for axis in perm or range(x.rank)[::-1]])
    )


@decomposition("Transpose")
def block_by_block(x: Tensor, *, perm: list[int] | None) -> Tensor:
    """Each step brings some axes forward, which takes four axes at most."""
    (sizes,), wanted, order = _sizes(x), perm or list(range(x.rank))[::-1], list(range(x.rank))
    for place in range(x.rank):
        if (start := order.index(wanted[place])) > place:
            pairs = zip(order[start:], wanted[place:], strict=False)
            stop = start + sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
            blocks = order[:place], order[place:start], order[start:stop], order[stop:]
            x = x.reshape(_merged(sizes, blocks)).transpose([0, 2, 1, 3])
            order = [*blocks[0], *blocks[2], *blocks[1], *blocks[3]]
    return x.reshape([sizes[axis] for axis in wanted])


def _axis_by_axis(x: Tensor, sizes: list[int], steps: dict[int, Callable[[Tensor], Tensor]]) -> Tensor:
    for axis, compute in steps.items():
        x = _on_one_axis(x, axis % len(sizes), sizes, compute)
    return x.reshape(sizes)


@decomposition("Expand", since=8)
def one_axis_at_a_time(x: Tensor, shape: Tensor) -> Tensor:
    wanted = shape.known("its shape")
    only_if(max(len(wanted), x.rank) >= HIGH_RANK and x.type.is_static, "it has few axes already")
    sizes = [*[1] * (len(wanted) - x.rank), *(size or 0 for size in x.type.shape or ())]
    grown = {axis: size for axis, size in enumerate(wanted, len(sizes) - len(wanted)) if sizes[axis] == 1 != size}
    return _axis_by_axis(x, sizes, {axis: _bound(op.Expand, [1, size, 1]) for axis, size in grown.items()})


def _bound(operator: Callable[..., Tensor], *arguments: Any, **attributes: Any) -> Callable[[Tensor], Tensor]:
    return lambda x: operator(x, *arguments, **attributes)


@decomposition("Tile")
def one_repeat_at_a_time(x: Tensor, repeats: Tensor) -> Tensor:
    (sizes,), counts = _sizes(x), enumerate(repeats.known("its repeats"))
    return _axis_by_axis(x, sizes, {axis: _bound(op.Tile, [1, count, 1]) for axis, count in counts if count != 1})


@decomposition("Slice", since=10)
def one_cut_at_a_time(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None, steps: Tensor | None) -> Tensor:
    (sizes,), first, last = _sizes(x), starts.known("its starts"), ends.known("its ends")
    listed = range(len(first)) if axes is None else axes.known("its axes")
    strides = [1] * len(first) if steps is None else steps.known("its steps")
    cuts = zip(listed, first, last, strides, strict=True)
    return _axis_by_axis(x, sizes, {axis: _bound(Tensor.slice, 1, *cut) for axis, *cut in cuts})


@decomposition("Pad", since=11)
def one_side_at_a_time(x: Tensor, pads: Tensor, value: Tensor | None, axes: Tensor | None, *, mode: str) -> Tensor:
    (sizes,), amounts = _sizes(x), pads.known("its pads")
    listed = range(x.rank) if axes is None else axes.known("its axes")
    sides = zip(listed, amounts, amounts[len(listed) :], strict=False)
    steps = {axis: _bound(op.Pad, [0, a, 0, 0, b, 0], value, mode=mode) for axis, a, b in sides if a or b}
    return _axis_by_axis(x, sizes, steps)


@decomposition("Concat")
def in_three_axes(*parts: Tensor, axis: int) -> Tensor:
    shapes, axis = _sizes(*parts), axis % parts[0].rank
    flattened = (_on_one_axis(x, axis, sizes, lambda x: x) for x, sizes in zip(parts, shapes, strict=True))
    return op.Concat(*flattened, axis=1).reshape(
        [*shapes[0][:axis], sum(x[axis] for x in shapes), *shapes[0][axis + 1 :]]
    )


@decomposition("Gather")
def from_three_axes(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    only_if(x.type.is_static and indices.type.is_static, "its sizes are not all static")
    only_if(max(x.rank, x.rank + indices.rank - 1) >= HIGH_RANK, "it has few axes already")
    sizes, axis = [size or 0 for size in x.type.shape or ()], axis % x.rank
    listed = indices.reshape([math.prod(size or 0 for size in indices.type.shape or ())])
    return _on_one_axis(x, axis, sizes, _bound(op.Gather, listed, axis=1)).reshape(
        [*sizes[:axis], *indices.shape, *sizes[axis + 1 :]]
    )


@decomposition("MatMul")
def in_one_batch(a: Tensor, b: Tensor) -> Tensor:
    only_if(min(a.rank, b.rank) > 1, "it multiplies a vector")
    left, right = _sizes(a, b)
    batch = list(map(max, left[:-2], right[:-2]))

    def stacked(x: Tensor, sizes: list[int]) -> Tensor:
        is_shared = math.prod(sizes[:-2]) == 1
        return (
            x.reshape(sizes[-2:])
            if is_shared
            else x.expand([*batch, *sizes[-2:]]).reshape([math.prod(batch), *sizes[-2:]])
        )

    return (stacked(a, left) @ stacked(b, right)).reshape([*batch, left[-2], right[-1]])


def _register_reduction(kind: str) -> None:
    @decomposition(kind)
    def run_by_run(x: Tensor, axes: Tensor | None, *, keepdims: int, noop_with_empty_axes: int) -> Tensor:
        (sizes,), listed = _sizes(x), [] if axes is None else axes.known("its axes")
        only_if(listed or not noop_with_empty_axes, "it reduces nothing")
        reduced = {axis % x.rank for axis in listed or range(x.rank)}
        runs = _runs(sizes, reduced.__contains__)
        only_if(kind != "ReduceMean" or x.dtype.kind not in "iu", "a mean of whole means is another")
        steps = {index: _bound(getattr(op, kind), [1]) for index, run in enumerate(runs) if run[0] in reduced}
        kept = [1 if axis in reduced else size for axis, size in enumerate(sizes) if keepdims or axis not in reduced]
        return _axis_by_axis(x, _merged(sizes, runs), steps).reshape(kept)


def _register_along_an_axis(kind: str) -> None:
    @decomposition(kind, since=13)
    def in_three_axes(x: Tensor, *, axis: int, **attributes: Any) -> Tensor:
        (sizes,), axis, keeps = _sizes(x), axis % x.rank, attributes.pop("keepdims", 1)
        result = _on_one_axis(x, axis, sizes, _bound(getattr(op, kind), axis=1, **attributes))
        return result.reshape([size for index, size in enumerate(sizes) if keeps or index != axis])


for _kind in "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum":
    _register_reduction(_kind)
for _kind in "ArgMax", "ArgMin", "LogSoftmax", "Softmax":
    _register_along_an_axis(_kind)


@decomposition("TopK", since=11)
def among_three_axes(x: Tensor, k: Tensor, *, axis: int, largest: int, sorted: int) -> list[Tensor]:
    (sizes,), axis = _sizes(x), axis % x.rank
    results = outputs_of(
        "TopK", 2, _on_one_axis(x, axis, sizes, lambda x: x), k, axis=1, largest=largest, sorted=sorted
    )
    return [result.reshape([*sizes[:axis], result.shape[1], *sizes[axis + 1 :]]) for result in results]
