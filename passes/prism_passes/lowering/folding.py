"""Long reductions on a GPU, in blocks: one thread would be slow, and its float32 sum would lose digits."""

from collections.abc import Callable, Sequence

from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect.types import INT32, DType
from prism_passes.lowering import dims, views
from prism_passes.lowering.function import Function
from prism_passes.lowering.tensor import Tensor

_BLOCK = 2048


def in_blocks(
    f: Function, x: Tensor, kept: Sequence[int], dtype: DType, identity: float, combine: Callable[..., Scalar]
) -> Tensor:
    """Combine the elements along all but the kept axes, in `dtype`."""
    shape, reduced = [x.shape[axis] for axis in kept], [axis for axis in range(x.rank) if axis not in kept]
    width, length = dims.product(shape), dims.product(x.shape[axis] for axis in reduced)
    rows = views.reshape(f, views.transpose(f, x, [*kept, *reduced]), [width, length])
    if dims.at_most(length, _BLOCK) != 1 and x.count != 0:
        terms, blocks = rows, dims.steps_within(length, _BLOCK)

        def add_term(so_far: Scalar, _: Scalar) -> Scalar:
            at, end = f.position(2) * f.host.scalar(blocks) + f.position(1), f.host.scalar(length)
            term = f.extract(terms, [f.position(0), (at < end).select(at, 0)])
            return (at < end).select(combine(so_far, term.to(so_far.element)), so_far)

        steps = f.empty(INT32, [dims.minimum(length, _BLOCK)])  # only there to give the loop its length
        rows = f.accumulate(f.full(dtype, [width, blocks], identity), add_term, [(steps, [2])])
    initial = f.full(dtype, [width], identity)
    total = f.accumulate(initial, lambda so_far, term: combine(so_far, term.to(so_far.element)), [(rows, [0, 1])])
    return views.reshape(f, total, shape)
