"""Reshaping, slicing and transposing, which most lowerings need on the way to their loops."""

import itertools
from collections.abc import Sequence

from prism_passes.dialect import types
from prism_passes.kernels.transpose import BLOCK_SIDE, TransposeKernel
from prism_passes.lowering import dims
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.dispatch import dispatch, processor_of, shared_out
from prism_passes.lowering.function import Function
from prism_passes.lowering.tensor import Tensor, spell_tensor


def reshape(f: Function, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """The caller knows that the element counts agree; IREE does not check."""
    shape = [dims.plain(size) for size in shape]
    if dims.same_shape(shape, x.shape):
        return x
    if x.known is not None and dims.are_static(shape):
        return f.known(x.known.reshape(shape), x.dtype)
    if x.count == 0 or 0 in shape:
        return f.empty(x.dtype, shape)
    result = _regrouped(f, x, shape)
    result.unreshaped = x.unreshaped or x
    return result


def _regrouped(f: Function, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    if not dims.same(x.count, dims.product(shape)):
        return opaque_reshape(f, x, shape)
    # collapse_shape and expand_shape let IREE fuse across them.
    source_groups, result_groups = _common_groups(x.shape, shape)
    middle = spell_tensor(x.element, [dims.product(x.shape[axis] for axis in group) for group in source_groups])
    name = x.name
    if len(source_groups) != x.rank:
        name = f.code.assign(f"tensor.collapse_shape {name} {source_groups} : {x.type} into {middle}")
    if len(result_groups) != len(shape):
        sizes, spelled = f.mixed(shape), spell_tensor(x.element, shape)
        text = f"tensor.expand_shape {name} {result_groups} output_shape {sizes} : {middle} into {spelled}"
        name = f.code.assign(text)
    return Tensor(x.dtype, shape, name)


def _common_groups(source: Sequence[Dim], result: Sequence[Dim]) -> tuple[list[list[int]], list[list[int]]]:
    """Cut both shapes into runs of axes with equal products."""
    if not source or not result:
        return [], []
    source_cuts, result_cuts = [0], [0]
    for cut in range(1, len(source)):
        for candidate in range(result_cuts[-1] + 1, len(result)):
            if dims.same(dims.product(source[:cut]), dims.product(result[:candidate])):
                source_cuts.append(cut)
                result_cuts.append(candidate)
                break
    return _runs([*source_cuts, len(source)]), _runs([*result_cuts, len(result)])


def _runs(cuts: Sequence[int]) -> list[list[int]]:
    return [list(range(start, stop)) for start, stop in itertools.pairwise(cuts)]


def window(f: Function, x: Tensor, starts: Sequence[Dim], shape: Sequence[Dim]) -> Tensor:
    """A block that the caller knows to lie inside `x`."""
    if dims.same_shape(shape, x.shape):
        return x
    if x.known is not None and dims.are_static((*starts, *shape)):
        return f.known(x.known[tuple(slice(a, a + n) for a, n in zip(starts, shape, strict=True))], x.dtype)
    if x.count == 0 or 0 in shape:
        return f.empty(x.dtype, shape)
    if x.with_channels_last:
        return channels_first(f, window(f, x.with_channels_last, with_second_last(starts), with_second_last(shape)))
    where = f"{f.mixed(starts)} {f.mixed(shape)} {[1] * x.rank}"
    text = f"tensor.extract_slice {x.name}{where} : {x.type} to {spell_tensor(x.element, shape)}"
    block = Tensor(x.dtype, shape, f.code.assign(text))
    innermost = [size for size, whole in zip(block.shape, x.shape, strict=True) if whole != 1][-1:]
    if innermost == [1] and block.count != 1:  # IREE cannot compile a look-up in a column that it has not copied out
        return reshape(f, opaque_reshape(f, block, [block.count]), shape)
    return block


def unfused(f: Function, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Reshaped to two axes or more, and kept out of what reads it.

    What IREE fuses into a scatter, a scan or a search goes on the stack, however large.
    """
    return opaque_reshape(f, reshape(f, x, [x.count]), shape)


def opaque_reshape(f: Function, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """A reshape that IREE fuses nothing across, if the rank changes.

    `util.optimization_barrier` will not do for that: it hides from IREE that a tensor updated in place is still in use.
    """
    text = f"flow.tensor.reshape {x.name} : {f.shaped_type(x.dtype, x.shape)} -> {f.shaped_type(x.dtype, shape)}"
    return Tensor(x.dtype, shape, f.code.assign(text))


def transpose(f: Function, x: Tensor, order: Sequence[int]) -> Tensor:
    if x.with_channels_last and list(order) != sorted(order):
        return transpose(f, x.with_channels_last, [with_second_last(range(x.rank)).index(axis) for axis in order])
    shape, moved = [x.shape[axis] for axis in order], [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(f, x, shape)
    if x.known is not None:
        return f.known(x.known.transpose(order), x.dtype)
    is_swap = list(order) == [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    if is_swap and x.untransposed:
        return x.untransposed

    def moved_copy() -> Tensor:
        return f.compute(x.dtype, shape, lambda value: value, [(x, [order.index(axis) for axis in range(x.rank)])])

    result = f.deferred(x.dtype, shape, moved_copy) if x.movable_contents else moved_copy()
    result.untransposed = x if is_swap else None
    return result


def with_second_last(entries: Sequence[Dim]) -> list[Dim]:
    """What belongs to each axis of an image, in the order that has the channels last."""
    return [entries[0], *entries[2:], entries[1]]


def channels_last(f: Function, x: Tensor) -> Tensor:
    return x.with_channels_last or _exchanged(f, x, 2, x.shape[1])


def channels_first(f: Function, x: Tensor) -> Tensor:
    """The inverse. What follows may go on with `x`, so the elements are not moved until something needs that."""
    moved = f.deferred(
        x.dtype, [x.shape[0], x.shape[-1], *x.shape[1:-1]], lambda: _exchanged(f, x, x.rank - 1, x.shape[-1])
    )
    moved.with_channels_last, moved.untransposed = x, x if x.rank == 3 else None
    return moved


def _exchanged(f: Function, x: Tensor, cut: int, channels: Dim) -> Tensor:
    """The axes from `cut` on change places with those between the first and `cut`."""
    order = [0, *range(cut, x.rank), *range(1, cut)]
    rows, columns = dims.product(x.shape[1:cut]), dims.product(x.shape[cut:])
    lanes = processor_of(f).lanes(x.dtype) if x.dtype in types.FLOATS else None
    if not lanes or x.known is not None or x.count == 0 or 1 in (rows, columns) or dims.less(channels, lanes) == 1:
        return transpose(f, x, order)
    blocks = x.shape[0] * dims.steps_within(rows, BLOCK_SIDE) * dims.steps_within(columns, BLOCK_SIDE)
    groups, blocks_per_group = shared_out(blocks, BLOCK_SIDE**2)
    sizes, result = [blocks, blocks_per_group, rows, columns], (x.dtype, [x.shape[axis] for axis in order])
    return dispatch(f, TransposeKernel(x.dtype, lanes), groups, sizes, [x], [result])[0]


def entry(f: Function, x: Tensor, axis: int, index: Dim) -> Tensor:
    """What `x` has at an index that the caller knows to be on the axis."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    block = window(f, x, [*[0] * len(before), index, *[0] * len(after)], [*before, 1, *after])
    return reshape(f, block, [*before, *after])


def flipped(f: Function, x: Tensor, axis: int) -> Tensor:
    if x.count == 0:
        return x
    return f.remap(x, x.shape, lambda other, at: f.host.scalar(x.shape[axis] - 1) - at if other == axis else at)
