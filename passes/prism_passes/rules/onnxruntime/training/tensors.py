"""The gradient operators of activations and look-ups, and what onnxruntime's trainer puts between them."""

import numpy as np

from prism_passes.dialect.types import INT64
from prism_passes.errors import Refusal
from prism_passes.rewrite import Size, Tensor, constant, full, op, outputs_of, vector
from prism_passes.rewrite.rule import ATEN, MICROSOFT, Gradients, decomposition, require
from prism_passes.rules.elementwise.gradients import (
    SLOPES,
    leaking,
    masked_and_rescaled,
    of_gaussian_gate,
    of_quotient,
    where_positive,
)
from prism_passes.rules.idioms import plus, scalar
from prism_passes.rules.reductions.reduce import Reduction
from prism_passes.rules.tensors.gradients import added_at, embedding_gradient, moved_back, slices_added, unsliced


@decomposition("DropoutGrad", domain=MICROSOFT, widen=True)
def kept_and_rescaled(
    dy: Tensor, mask: Tensor, ratio: Tensor | None = None, training_mode: Tensor | None = None, *, seed: int = 0
) -> Tensor:
    return masked_and_rescaled(dy, mask, ratio)


@decomposition("ReluGrad", domain=MICROSOFT)
def relu_gradient(dy: Tensor, x: Tensor) -> Tensor:
    return where_positive(dy, x, x)


@decomposition("LeakyReluGrad", domain=MICROSOFT)
def leaky_relu_gradient(dy: Tensor, y: Tensor, *, alpha: float = 0.01) -> Tensor:
    return leaking(dy, y, y, alpha=alpha)


@decomposition("SigmoidGrad", domain=MICROSOFT, widen=True)
def sigmoid_gradient(dy: Tensor, y: Tensor) -> Tensor:
    return dy * SLOPES["Sigmoid"](y, y)


@decomposition("TanhGrad", domain=MICROSOFT, widen=True)
def tanh_gradient(dy: Tensor, y: Tensor) -> Tensor:
    return dy * SLOPES["Tanh"](y, y)


@decomposition("GeluGrad", domain=MICROSOFT, widen=True)
@decomposition("BiasGeluGrad_dX", domain=MICROSOFT, widen=True)
def gelu_gradient(dy: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return of_gaussian_gate(dy, dy, plus(x, bias), approximate="none")


@decomposition("FastGeluGrad", domain=MICROSOFT, widen=True)
@decomposition("BiasFastGeluGrad_dX", domain=MICROSOFT, widen=True)
def fast_gelu_gradient(dy: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return of_gaussian_gate(dy, dy, plus(x, bias), approximate="tanh")


@decomposition("QuickGeluGrad", domain=MICROSOFT, widen=True)
def quick_gelu_gradient(dy: Tensor, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    gate = op.Sigmoid(alpha * x)
    return dy * gate * (1 + alpha * x * (1 - gate))


@decomposition("DivGrad", domain=MICROSOFT, widen=True)
def division_gradient(dy: Tensor, a: Tensor, b: Tensor) -> Gradients:
    return of_quotient(dy, a / b, a, b)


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


@decomposition("ConcatTraining", domain=MICROSOFT)
def with_the_lengths(*parts: Tensor, axis: int) -> Gradients:
    """Concat, and the length of each part."""
    return op.Concat(*parts, axis=axis), vector([part.size(axis) for part in parts])


@decomposition("SplitTraining", domain=MICROSOFT)
def plain_split(x: Tensor, split: Tensor, *, axis: int = 0, wanted: tuple[bool, ...]) -> Gradients:
    return outputs_of("Split", len(wanted), x, split, axis=axis)


@decomposition("ReduceSumTraining", domain=MICROSOFT)
def plain_sum(x: Tensor, axes: Tensor, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    return Reduction(axes, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes).apply("ReduceSum", x)


@decomposition("BroadcastGradientArgs", domain=MICROSOFT)
def axes_that_were_broadcast(first: Tensor, second: Tensor) -> Gradients:
    """For each of two shapes, the axes of their broadcast that it lacks or repeats, last first."""
    rank = op.Max(first.size(0), second.size(0))
    axes = op.Range(rank - 1, -1, -1)

    def last_first(shape: Tensor) -> Tensor:
        """-1 stands for an axis that the shape lacks."""
        return op.Gather(op.Concat(full([rank - shape.size(0)], -1, INT64), shape, axis=0), axes)

    def repeated(own: Tensor, other: Tensor) -> Tensor:
        is_repeated = (own < 0) | (op.Equal(own, 1) & ~op.Equal(other, 1) & (other > -1))
        return op.Gather(axes, op.Reshape(op.NonZero(is_repeated), [-1]))

    require(first.type.rank in (None, 1) and second.type.rank in (None, 1), "its inputs must be shapes")
    return repeated(last_first(first), last_first(second)), repeated(last_first(second), last_first(first))


@decomposition("InPlaceAccumulatorV2", domain=MICROSOFT)
def as_a_pure_sum(buffer: Tensor, value: Tensor, overwrite: Tensor | None = None) -> Gradients:
    total = buffer + value.cast(buffer.dtype)
    if overwrite is not None:
        total = op.Where(scalar(overwrite), value.cast(buffer.dtype), total)
    return constant([True]), total


@decomposition("Scale", domain=MICROSOFT, widen=True)
def scaled(x: Tensor, scale: Tensor, *, scale_down: int = 0) -> Tensor:
    factor = scalar(scale.cast(x.dtype))
    return x / factor if scale_down else x * factor
