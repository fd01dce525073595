"""Building a tensor by writing blocks in place, which IREE does too eagerly."""

from collections.abc import Sequence

from prism_passes.codegen.elements import I32
from prism_passes.codegen.scalars import Scalar
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.function import Function
from prism_passes.lowering.tensor import Tensor


def own_copy(f: Function, x: Tensor) -> Tensor:
    """For an update in place. IREE updates even an input or a shared tensor, and drops any copy that it recognises."""
    hidden = f.code.value(f"util.optimization_barrier {f.code.constant(1, I32).name} : i32", I32)

    def copied(value: Scalar) -> Scalar:
        """The other choice is never taken. A constant there would fold away when `x` is full of the same."""
        return hidden.equals(1).select(value, hidden.to(value.element))

    return f.compute(x.dtype, x.shape, copied, [(x, range(x.rank))])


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
    f.host.require_room(shape)
    whole = Tensor(dtype, shape, f.code.assign(f"flow.tensor.alloca : {f.shaped_type(dtype, shape)}"))
    for part in parts:
        whole = inserted(f, whole, starts, part)
        starts[axis] += part.shape[axis]
    return whole
