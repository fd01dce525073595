"""The operators that onnxruntime's trainer puts between the gradients."""

from prism_passes.dialect.types import INT64
from prism_passes.rewrite.gradient import Gradients
from prism_passes.rewrite.rule import MICROSOFT, decomposition
from prism_passes.rewrite.tensor import Tensor, constant, full, op, outputs_of, vector
from prism_passes.rules.idioms.axes import scalar
from prism_passes.rules.idioms.refusals import require
from prism_passes.rules.reductions.axes import Reduction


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
