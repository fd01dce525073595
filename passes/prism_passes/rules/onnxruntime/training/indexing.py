"""The gradient operators of gathers and Slice, and PyTorch's embedding."""

import numpy as np

from prism_passes.dialect.types import INT64
from prism_passes.errors import Refusal
from prism_passes.rewrite.rule import ATEN, MICROSOFT, decomposition
from prism_passes.rewrite.tensor import Size, Tensor, full, op, vector
from prism_passes.rules.gradients.indexing import embedding_gradient, slices_added
from prism_passes.rules.gradients.layout import added_at, moved_back, unsliced
from prism_passes.rules.idioms.axes import scalar


def _sizes_in(shape: Tensor, rank: int) -> list[Size]:
    return [op.Gather(shape.cast(INT64), axis) for axis in range(rank)]


@decomposition("GatherGrad", domain=MICROSOFT, widen=True)
def gather_gradient(shape: Tensor, indices: Tensor, dy: Tensor, *, axis: int = 0) -> Tensor:
    return slices_added(dy, _sizes_in(shape, dy.rank - indices.rank + 1), indices, axis)


@decomposition("GatherElementsGrad", domain=MICROSOFT, widen=True)
def gather_elements_gradient(dy: Tensor, shape: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return added_at(full(_sizes_in(shape, dy.rank), 0, dy.dtype), indices, dy, axis)


@decomposition("GatherNDGrad", domain=MICROSOFT, widen=True)
def gather_nd_gradient(shape: Tensor, indices: Tensor, dy: Tensor, *, batch_dims: int = 0) -> Tensor:
    if shape.type.size(0) is None:
        rank = dy.rank - indices.rank + 1 + batch_dims + indices.static_size(-1, "an index's length")
        shape = vector(_sizes_in(shape, rank))
    return moved_back(dy, shape.cast(INT64), lambda x: op.GatherND(x, indices.cast(INT64), batch_dims=batch_dims))


@decomposition("SliceGrad", domain=MICROSOFT)
def slice_gradient(
    dy: Tensor, shape: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    return unsliced(dy, shape, starts, ends, axes, steps)


@decomposition("ATen", domain=ATEN)
def embedding_as_look_up(*inputs: Tensor, operator: str = "", overload_name: str = "") -> Tensor:
    """`embedding`, whose padding_idx and scale_grad_by_freq move to the Gather's metadata, and its backward pass."""
    name = operator.removeprefix("aten::")
    if name == "embedding" and len(inputs) >= 2:
        return op.Gather(*inputs[:2])
    if name in ("embedding_backward", "embedding_dense_backward") and len(inputs) >= 5:
        dy, ids, rows, padding_idx, by_frequency = inputs[:5]
        table = full([scalar(rows), dy.size(-1)], 0, dy.dtype)
        row = np.ravel(padding_idx.known("padding_idx"))[0]
        is_scaled = bool(np.any(by_frequency.known("scale_grad_by_freq")))
        return embedding_gradient(dy, table, ids, None if row < 0 else int(row), is_scaled)
    raise Refusal(f"it calls PyTorch's '{operator}', and only 'embedding' and its backward pass have rules")
