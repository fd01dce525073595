"""Reshaping, slicing and transposing, which most lowerings need on the way to their loops."""

import itertools
from collections.abc import Sequence

from prism_passes.analysis import Dim, dims
from prism_passes.backend.codegen.expressions import I32, Expr
from prism_passes.backend.emit.function import FunctionBuilder, TensorValue, spell_tensor


def reshape(f: FunctionBuilder, x: TensorValue, shape: Sequence[Dim]) -> TensorValue:
    """The caller knows that the element counts agree; IREE does not check."""
    if tuple(shape) == x.shape:
        return x
    if x.known is not None and dims.are_static(shape):
        return f.known(x.known.reshape(shape), x.dtype)
    if x.count == 0 or 0 in shape:
        return f.empty(x.dtype, shape)
    return TensorValue(x.dtype, shape, _regrouped(f, x, shape).name, storage=x.storage or x)


def _regrouped(f: FunctionBuilder, x: TensorValue, shape: Sequence[Dim]) -> TensorValue:
    if x.count != dims.product(shape):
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
    return TensorValue(x.dtype, shape, name)


def _common_groups(source: Sequence[Dim], result: Sequence[Dim]) -> tuple[list[list[int]], list[list[int]]]:
    """Cut both shapes into runs of axes with equal products."""
    if not source or not result:
        return [], []
    source_cuts, result_cuts = [0], [0]
    for cut in range(1, len(source)):
        for candidate in range(result_cuts[-1] + 1, len(result)):
            if dims.product(source[:cut]) == dims.product(result[:candidate]):
                source_cuts.append(cut)
                result_cuts.append(candidate)
                break
    return _runs([*source_cuts, len(source)]), _runs([*result_cuts, len(result)])


def _runs(cuts: Sequence[int]) -> list[list[int]]:
    return [list(range(start, stop)) for start, stop in itertools.pairwise(cuts)]


def window(f: FunctionBuilder, x: TensorValue, starts: Sequence[Dim], shape: Sequence[Dim]) -> TensorValue:
    """A block that the caller knows to lie inside `x`."""
    if tuple(shape) == x.shape:
        return x
    if x.count == 0 or 0 in shape:
        return f.empty(x.dtype, shape)
    where = f"{f.mixed(starts)} {f.mixed(shape)} {[1] * x.rank}"
    text = f"tensor.extract_slice {x.name}{where} : {x.type} to {spell_tensor(x.element, shape)}"
    block = TensorValue(x.dtype, shape, f.code.assign(text))
    innermost = [size for size, whole in zip(block.shape, x.shape, strict=True) if whole != 1][-1:]
    if innermost == [1] and block.count != 1:  # IREE cannot compile a look-up in a column that it has not copied out
        return reshape(f, opaque_reshape(f, block, [block.count]), shape)
    return block


def unfused(f: FunctionBuilder, x: TensorValue, shape: Sequence[Dim]) -> TensorValue:
    """Reshaped to two axes or more, and kept out of what reads it.

    What IREE fuses into a scatter, a scan or a search goes on the stack, however large.
    """
    return opaque_reshape(f, reshape(f, x, [x.count]), shape)


def opaque_reshape(f: FunctionBuilder, x: TensorValue, shape: Sequence[Dim]) -> TensorValue:
    """A reshape that IREE fuses nothing across, if the rank changes.

    `util.optimization_barrier` will not do for that: it hides from IREE that a tensor updated in place is still in use.
    """
    text = f"flow.tensor.reshape {x.name} : {f.shaped_type(x.dtype, x.shape)} -> {f.shaped_type(x.dtype, shape)}"
    return TensorValue(x.dtype, shape, f.code.assign(text))


def transpose(f: FunctionBuilder, x: TensorValue, order: Sequence[int]) -> TensorValue:
    shape, moved = [x.shape[axis] for axis in order], [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(f, x, shape)
    return f.compute(x.dtype, shape, lambda value: value, [(x, [order.index(axis) for axis in range(x.rank)])])


def entry(f: FunctionBuilder, x: TensorValue, axis: int, index: Dim) -> TensorValue:
    """What `x` has at an index that the caller knows to be on the axis."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    block = window(f, x, [*[0] * len(before), index, *[0] * len(after)], [*before, 1, *after])
    return reshape(f, block, [*before, *after])


def flipped(f: FunctionBuilder, x: TensorValue, axis: int) -> TensorValue:
    if x.count == 0:
        return x
    return f.remap(x, x.shape, lambda other, at: f.scalar(x.shape[axis] - 1) - at if other == axis else at)


def own_copy(f: FunctionBuilder, x: TensorValue) -> TensorValue:
    """For an update in place. IREE updates even an input or a shared tensor, and drops any copy that it recognises."""
    hidden = f.code.value(f"util.optimization_barrier {f.code.constant(1, I32).name} : i32", I32)

    def copied(value: Expr) -> Expr:
        """The other choice is never taken. A constant there would fold away when `x` is full of the same."""
        return hidden.equals(1).select(value, hidden.to(value.element))

    return f.compute(x.dtype, x.shape, copied, [(x, range(x.rank))])


def inserted(f: FunctionBuilder, whole: TensorValue, starts: Sequence[Dim], part: TensorValue) -> TensorValue:
    """Replaces a block in place, so nothing else may use `whole`, nor any tensor that IREE can tell is equal to it."""
    if 0 in (whole.count, part.count):
        return whole
    where = f"{f.mixed(starts)} {f.mixed(part.shape)} {[1] * part.rank}"
    text = f"tensor.insert_slice {part.name} into {whole.name}{where} : {part.type} into {whole.type}"
    return TensorValue(whole.dtype, whole.shape, f.code.assign(text))


def joined(f: FunctionBuilder, parts: Sequence[TensorValue], axis: int, shape: Sequence[Dim]) -> TensorValue:
    """IREE would build two `tensor.concat` that start alike in one buffer."""
    dtype, starts = parts[0].dtype, [0] * len(shape)
    if 0 in shape:
        return f.empty(dtype, shape)
    f.require_room(shape)
    whole = TensorValue(dtype, shape, f.code.assign(f"flow.tensor.alloca : {f.shaped_type(dtype, shape)}"))
    for part in parts:
        whole = inserted(f, whole, starts, part)
        starts[axis] += part.shape[axis]
    return whole
