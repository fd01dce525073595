"""Reshaping, slicing and broadcasting, which most lowerings need on the way to their loops."""

from collections.abc import Callable, Sequence

from prism_passes.codegen.scalars import I32, Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.kernels.stretch import StretchKernel
from prism_passes.lowering import dims
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.dispatch import dispatch, shared_out
from prism_passes.lowering.function import Function, Read
from prism_passes.lowering.tensor import Tensor, spell_tensor

_CANNOT_BROADCAST = "the shapes of its inputs do not broadcast"


def reshape(f: Function, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """The caller knows that the element counts agree; IREE does not check."""
    shape = [dims.plain(size) for size in shape]
    if len(shape) == x.rank and all(map(dims.same, shape, x.shape)):
        return x
    if x.known is not None and all(map(dims.is_static, shape)):
        return f.known(x.known.reshape(shape), x.dtype)
    if x.count == 0 or 0 in shape:
        return f.empty(x.dtype, shape)
    result = _regrouped(f, x, shape)
    result.unreshaped = x.unreshaped or x
    return result


def _regrouped(f: Function, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    result = Tensor(x.dtype, shape, "")
    if not dims.same(x.count, result.count):
        return opaque_reshape(f, x, shape)
    # collapse_shape and expand_shape let IREE fuse across them.
    source_groups, result_groups = _common_groups(x.shape, shape)
    middle = spell_tensor(x.element, [dims.product(x.shape[axis] for axis in group) for group in source_groups])
    name = x.name
    if len(source_groups) != x.rank:
        name = f.code.assign(f"tensor.collapse_shape {name} {source_groups} : {x.type} into {middle}")
    if len(result_groups) != len(shape):
        sizes = f.mixed(shape)
        name = f.code.assign(
            f"tensor.expand_shape {name} {result_groups} output_shape {sizes} : {middle} into {result.type}"
        )
    return Tensor(x.dtype, shape, name)


def _common_groups(source: Sequence[Dim], result: Sequence[Dim]) -> tuple[list[list[int]], list[list[int]]]:
    """Cut both shapes into runs of axes with equal products."""
    if not source or not result:
        return [], []
    cuts = [(0, 0)]
    for i in range(1, len(source)):
        later = range(cuts[-1][1] + 1, len(result))
        j = next((j for j in later if dims.same(dims.product(source[:i]), dims.product(result[:j]))), None)
        if j is not None:
            cuts.append((i, j))
    ends = [*cuts[1:], (len(source), len(result))]
    first, second = ([list(range(a[side], b[side])) for a, b in zip(cuts, ends, strict=True)] for side in (0, 1))
    return first, second


def window(f: Function, x: Tensor, starts: Sequence[Dim], shape: Sequence[Dim]) -> Tensor:
    """A block that the caller knows to lie inside `x`."""
    if all(map(dims.same, shape, x.shape)):
        return x
    if x.known is not None and all(map(dims.is_static, (*starts, *shape))):
        return f.known(x.known[tuple(slice(a, a + n) for a, n in zip(starts, shape, strict=True))], x.dtype)
    if x.count == 0 or 0 in shape:
        return f.empty(x.dtype, shape)
    where = f"{f.mixed(starts)} {f.mixed(shape)} {[1] * x.rank}"
    text = f"tensor.extract_slice {x.name}{where} : {x.type} to {spell_tensor(x.element, shape)}"
    block = Tensor(x.dtype, shape, f.code.assign(text))
    innermost = [size for size, whole in zip(block.shape, x.shape, strict=True) if whole != 1][-1:]
    if innermost == [1] and block.count != 1:  # IREE cannot compile a look-up in a column that it has not copied out
        return reshape(f, opaque_reshape(f, block, [block.count]), shape)
    return block


def opaque_reshape(f: Function, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """A reshape that IREE fuses nothing across, if the rank changes.

    `util.optimization_barrier` will not do for that: it hides from IREE that a tensor updated in place is still in use.
    """
    text = f"flow.tensor.reshape {x.name} : {f.shaped_type(x)} -> {f.shaped_type(Tensor(x.dtype, shape, ''))}"
    return Tensor(x.dtype, shape, f.code.assign(text))


def own_copy(f: Function, x: Tensor) -> Tensor:
    """For an update in place. IREE updates even an input or a shared tensor, and drops any copy that it recognises."""
    hidden = f.code.value(f"util.optimization_barrier {f.code.constant(1, I32).name} : i32", I32)

    def copied(value: Scalar) -> Scalar:
        """The other choice is never taken. A constant there would fold away when `x` is full of the same."""
        return hidden.equals(1).select(value, hidden.to(value.element))

    return f.compute(x.dtype, x.shape, copied, [(x, range(x.rank))])


def transpose(f: Function, x: Tensor, order: Sequence[int]) -> Tensor:
    shape, moved = [x.shape[axis] for axis in order], [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(f, x, shape)
    if x.known is not None:
        return f.known(x.known.transpose(order), x.dtype)
    is_swap = list(order) == [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    if is_swap and x.untransposed:
        return x.untransposed
    result = f.compute(x.dtype, shape, lambda value: value, [(x, [order.index(axis) for axis in range(x.rank)])])
    result.untransposed = x if is_swap else None
    return result


def entry(f: Function, x: Tensor, axis: int, index: Dim) -> Tensor:
    """What `x` has at an index that the caller knows to be on the axis."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    block = window(f, x, [*[0] * len(before), index, *[0] * len(after)], [*before, 1, *after])
    return reshape(f, block, [*before, *after])


def flipped(f: Function, x: Tensor, axis: int) -> Tensor:
    if x.count == 0:
        return x
    return f.remap(x, x.shape, lambda other, at: f.host.scalar(x.shape[axis] - 1) - at if other == axis else at)


def inserted(f: Function, whole: Tensor, starts: Sequence[Dim], part: Tensor) -> Tensor:
    """Replaces a block in place, so nothing else may use `whole`, nor any tensor that IREE can tell is equal to it."""
    if 0 in (whole.count, part.count):
        return whole
    where = f"{f.mixed(starts)} {f.mixed(part.shape)} {[1] * part.rank}"
    text = f"tensor.insert_slice {part.name} into {whole.name}{where} : {part.type} into {whole.type}"
    return Tensor(whole.dtype, whole.shape, f.code.assign(text))


def joined(f: Function, parts: Sequence[Tensor], axis: int, shape: Sequence[Dim]) -> Tensor:
    """IREE would build two `tensor.concat` that start alike in one buffer."""
    dtype, starts = parts[0].dtype, [0] * len(shape)
    if 0 in shape:
        return f.empty(dtype, shape)
    whole = Tensor(dtype, shape, f.code.assign(f"flow.tensor.alloca : {f.shaped_type(Tensor(dtype, shape, ''))}"))
    for part in parts:
        whole = inserted(f, whole, starts, part)
        starts[axis] += part.shape[axis]
    return whole


def broadcast_shape(f: Function, *shapes: Sequence[Dim]) -> list[Dim]:
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            one_stretches = dims.either(dims.equal(size, 1), dims.equal(result[axis], 1))
            f.host.require(dims.either(dims.equal(size, result[axis]), one_stretches), _CANNOT_BROADCAST)
            result[axis] = dims.broadcast(result[axis], size)
    return result


def broadcast_read(f: Function, x: Tensor, sizes: Sequence[Dim], loops: Sequence[int]) -> Read:
    """How to read `x` in loops of these sizes, one for each of its axes, to which it is known to broadcast."""
    kept = [axis for axis in range(x.rank) if x.shape[axis] != 1 or sizes[axis] == 1]
    if f.processor is None and kept and len(kept) <= kept[-1] - kept[0] and x.count != 0 and 0 not in sizes:
        return _stretched(f, x, sizes), loops  # for Vulkan, IREE miscompiles a map that skips an inner axis
    x, sizes = reshape(f, x, [x.shape[axis] for axis in kept]), [sizes[axis] for axis in kept]
    if not all(map(dims.same, x.shape, sizes)):
        x = f.empty(x.dtype, sizes) if x.count == 0 or 0 in sizes else _stretched(f, x, sizes)
    return x, [loops[axis] for axis in kept]


def _stretched(f: Function, x: Tensor, sizes: Sequence[Dim]) -> Tensor:
    """Only at run time does it show whether an axis of unproven size has the full length or stretches from 1."""
    steps = [1 if dims.same(own, size) else dims.less(1, own) for own, size in zip(x.shape, sizes, strict=True)]
    if f.processor is None or x.dtype not in types.FLOATS:
        return f.remap(x, sizes, lambda axis, at: at if steps[axis] == 1 else at * f.host.scalar(steps[axis]))
    strides = [step * dims.product(x.shape[axis + 1 :]) for axis, step in enumerate(steps)]
    groups, rows_per_group = shared_out(rows := dims.product(sizes[:-1]), sizes[-1])
    kernel = StretchKernel(x.dtype, x.rank, f.processor.lanes(x.dtype))
    return dispatch(f, kernel, groups, [rows, rows_per_group, *sizes, *strides], [x], [(x.dtype, sizes)])[0]


def elementwise(
    f: Function, dtype: DType, body: Callable[..., Scalar], *operands: Tensor, shape: Sequence[Dim] = ()
) -> Tensor:
    """Apply `body` to operands that broadcast to each other and to `shape`."""
    full = broadcast_shape(f, shape, *(x.shape for x in operands))
    reads = [broadcast_read(f, x, full[len(full) - x.rank :], range(len(full) - x.rank, len(full))) for x in operands]
    return f.compute(dtype, full, body, reads)
