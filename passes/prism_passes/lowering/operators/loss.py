"""The two losses, on the cross-entropy kernel."""

from collections.abc import Sequence

from prism_passes.codegen.elements import I32, I64
from prism_passes.codegen.scalars import Scalar
from prism_passes.dialect import types
from prism_passes.dialect.types import DType
from prism_passes.errors import Refusal
from prism_passes.kernels import cross_entropy
from prism_passes.kernels.cross_entropy import LossKernel
from prism_passes.lowering import dims, views
from prism_passes.lowering.broadcasting import elementwise
from prism_passes.lowering.dims import Dim
from prism_passes.lowering.dispatch import along_axis, dispatch
from prism_passes.lowering.folds import forbid
from prism_passes.lowering.function import Function
from prism_passes.lowering.registry import lowers
from prism_passes.lowering.tensor import Tensor


@lowers("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    f: Function,
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    *,
    reduction: str,
    ignore_index: int | None,
    wanted: Sequence[bool],
) -> list[Tensor]:
    return _loss(f, scores, labels, weights, reduction, ignore_index, normalize=True, log_prob=any(wanted[1:]))


@lowers("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    f: Function, log_prob: Tensor, labels: Tensor, weights: Tensor | None, *, reduction: str, ignore_index: int | None
) -> list[Tensor]:
    return _loss(f, log_prob, labels, weights, reduction, ignore_index, normalize=False, log_prob=False)


def _loss(
    f: Function,
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    reduction: str,
    ignore_index: int | None,
    *,
    normalize: bool,
    log_prob: bool,
) -> list[Tensor]:
    _check_shapes(f, scores, labels, weights)
    axis, groups, sizes = along_axis(f, scores, 1)
    kernel = LossKernel(
        dtype=scores.dtype,
        label_dtype=labels.dtype,
        axis=axis,
        ignore_index=ignore_index,
        weighted=weights is not None,
        normalize=normalize,
        stores_losses=reduction == "none",
        stores_log_prob=log_prob,
    )
    results: list[tuple[DType, tuple[Dim, ...]]] = [(types.FLOAT64, (groups, len(cross_entropy.TOTALS)))]
    if kernel.stores_losses:
        results.append((scores.dtype, labels.shape))
    if log_prob:
        results.append((scores.dtype, scores.shape))
    inputs = [scores, labels] if weights is None else [scores, labels, weights]
    partials, *stored = dispatch(f, kernel, groups, sizes, inputs, results)

    totals = f.accumulate(f.full(types.FLOAT64, partials.shape[1:], 0), lambda a, b: a + b, [(partials, [1, 0])])
    loss, weight, strays = (views.entry(f, totals, 0, n) for n in range(totals.shape[0]))
    flag = elementwise(f, types.INT32, lambda count: (count > 0).to(I32), strays)
    f.host.require_clear(flag.name, _stray_label(scores.shape[1], ignore_index))
    if reduction == "none":
        return stored
    reduced = elementwise(f, scores.dtype, lambda a, b: a / b if reduction == "mean" else a, loss, weight)
    return [reduced, *stored]


def check_labels(
    f: Function, scores: Tensor, labels: Tensor, weights: Tensor | None = None, *, ignore_index: int | None
) -> None:
    """What the kernel checks, for a loss that is computed without it."""
    _check_shapes(f, scores, labels, weights)

    def is_stray(label: Scalar) -> Scalar:
        label = label.to(I64)
        is_outside = (label < 0) | (label >= f.host.scalar(scores.shape[1]).to(I64))
        return is_outside if ignore_index is None else is_outside & label.differs(ignore_index)

    forbid(f, labels, is_stray, _stray_label(scores.shape[1], ignore_index))


def _stray_label(classes: Dim, ignore_index: int | None) -> str:
    allowed = f"0 to {classes - 1}" if dims.is_static(classes) else "0 to the class count less 1"
    ignored = "set ignore_index to skip it" if ignore_index is None else f"only {ignore_index} is ignored"
    return f"a label is outside the classes ({allowed}); {ignored}"


def _check_shapes(f: Function, scores: Tensor, labels: Tensor, weights: Tensor | None) -> None:
    if scores.rank < 2 or labels.rank != scores.rank - 1 or (weights is not None and weights.rank != 1):
        raise Refusal("it needs scores [N, C, ...], labels [N, ...] and weights [C]")
    positions = scores.shape[:1] + scores.shape[2:]
    f.host.require_shape(labels.shape, positions, "the labels must have the shape of the scores, less the class axis")
    if weights is not None:
        f.host.require_equal(weights.shape[0], scores.shape[1], "there must be one weight per class")
