"""The layers that onnxruntime's optimisers fuse, taken apart again."""

from collections.abc import Sequence

from prism_passes.dialect import types
from prism_passes.errors import Refusal
from prism_passes.rewrite.rule import MICROSOFT, decomposition
from prism_passes.rewrite.tensor import Tensor, arange, full, op, outputs_of
from prism_passes.rules.idioms import require
from prism_passes.rules.normalization import groups_as_instances, root_mean_square

_ALSO_DEFAULT = (MICROSOFT, "")
_ACTIVATION_ATTRIBUTES = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _plus(x: Tensor, *terms: Tensor | None) -> Tensor:
    for term in terms:
        x = x if term is None else x + term.cast(x.dtype)
    return x


def _wide(x: Tensor) -> Tensor:
    return x.cast(types.widened(x.dtype))


@decomposition("Gelu", domain=MICROSOFT)
def standard_gelu(x: Tensor) -> Tensor:
    return op.Gelu(x)


@decomposition("BiasGelu", domain=MICROSOFT, widen=True)
def gelu_of_sum(x: Tensor, bias: Tensor) -> Tensor:
    return op.Gelu(x + bias)


@decomposition("FastGelu", domain=MICROSOFT, widen=True)
def tanh_gelu_of_sum(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return op.Gelu(_plus(x, bias), approximate="tanh")


@decomposition("QuickGelu", domain=MICROSOFT, widen=True)
def sigmoid_gate(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * op.Sigmoid(x if alpha == 1 else alpha * x)


@decomposition("BiasSplitGelu", domain=MICROSOFT, widen=True)
def first_half_gated_by_second(x: Tensor, bias: Tensor) -> Tensor:
    total, half = x + bias, x.shape[-1] // 2
    return total.slice(-1, 0, half) * op.Gelu(total.slice(-1, half))


@decomposition("BiasAdd", domain=MICROSOFT, widen=True)
def sum_of_three(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@decomposition("FusedMatMul", domain=MICROSOFT)
def scaled_product_of_transposes(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    """transBatch moves the first axis behind the batch axes, before the last two are swapped."""

    def arranged(x: Tensor, swaps: int, moves_batch: int) -> Tensor:
        if not (swaps or moves_batch) or x.rank < 2:
            return x
        *batch, row, column = [*range(1, x.rank - 1), 0, -1] if moves_batch else range(x.rank)
        return x.transpose([*batch, column, row] if swaps else [*batch, row, column])

    left, right = arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)
    # The product may be too large for half precision until it is scaled.
    return left @ right if alpha == 1 else (_wide(left) @ _wide(right) * alpha).cast(a.dtype)


def _activated(x: Tensor, activation: str, values: Sequence[float | None]) -> Tensor:
    if not activation:
        return x
    if activation not in _ACTIVATION_ATTRIBUTES:
        raise Refusal(f"its activation {activation} has no rule")
    return outputs_of(activation, 1, x, **dict(zip(_ACTIVATION_ATTRIBUTES[activation], values, strict=False)))[0]


@decomposition("FusedGemm", domain=MICROSOFT)
def activated_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    product = op.Gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activated(product, activation, [activation_alpha, second])


@decomposition("FusedConv", domain=MICROSOFT)
def activated_convolution(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    convolved = op.Conv(x, weights, bias, auto_pad=None if auto_pad == "NOTSET" else auto_pad, group=group, **window)
    return _activated(_plus(convolved, residual), activation, activation_params)


def _skip_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    total = _plus(_wide(x), skip, bias)
    return total if x.type.shape is None else total.sized(x.shape)


@decomposition("SkipLayerNormalization", domain=_ALSO_DEFAULT)
def layer_norm_of_sum(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    total, count = _skip_sum(x, skip, bias), 3 if any(wanted[1:3]) else 1
    affine = [None if each is None else each.cast(total.dtype) for each in (gamma, beta)]
    result, *statistics = outputs_of("LayerNormalization", count, total, *affine, epsilon=epsilon)
    mean, inverse_deviation = statistics if statistics else (None, None)
    return [result.cast(x.dtype), mean, inverse_deviation, total.cast(x.dtype)]


@decomposition("SimplifiedLayerNormalization", domain=_ALSO_DEFAULT)
def standard_rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor | None]:
    dtype = x.dtype if x.dtype == scale.dtype else types.widened(x.dtype)
    result = op.RMSNormalization(x.cast(dtype), scale.cast(dtype), axis=axis, epsilon=epsilon, stash_type=stash_type)
    inverse = 1 / root_mean_square(_wide(x), axis, epsilon) if any(wanted[1:]) else None
    return result.cast(scale.dtype), None if inverse is None else inverse.cast(types.dtype_of(stash_type))


@decomposition("SkipSimplifiedLayerNormalization", domain=_ALSO_DEFAULT)
def rms_norm_of_sum(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Nothing is subtracted, so the mean that it reports is 0."""
    total = _skip_sum(x, skip, bias)
    result, inverse = standard_rms_norm(total, gamma.cast(total.dtype), epsilon=epsilon, wanted=[True, *wanted[1:3]])
    mean = None if inverse is None else full(inverse.shape, 0, inverse.dtype)
    return [result.cast(x.dtype), mean, inverse, total.cast(x.dtype)]


@decomposition("EmbedLayerNormalization", domain=MICROSOFT)
def layer_norm_of_embeddings(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    word_embedding: Tensor,
    position_embedding: Tensor,
    segment_embedding: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor | None]:
    """The second output counts the tokens that the mask keeps."""
    batch, length = input_ids.shape
    words = op.Gather(word_embedding, input_ids)
    positions = op.Gather(position_embedding, arange(length) if position_ids is None else position_ids)
    segments = None if segment_ids is None or segment_embedding is None else op.Gather(segment_embedding, segment_ids)
    result, *_, total = layer_norm_of_sum(words, positions, gamma, beta, segments, epsilon=epsilon, wanted=[True])
    kept = full([batch], 0, types.INT32) if mask is None else op.Equal(mask, 1).cast(types.INT32).sum(1, keepdims=False)
    return [result, kept, total]


@decomposition("GroupNorm", domain=MICROSOFT, widen=True)
def activated_group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    """The activation is SiLU."""
    channels_first = x.move(-1, 1) if channels_last else x
    result = groups_as_instances(
        channels_first, gamma, beta, epsilon=epsilon, num_groups=groups, stash_type=1, opset=21
    )
    result = result.move(1, -1) if channels_last else result
    return sigmoid_gate(result, alpha=1) if activation else result


@decomposition("SkipGroupNorm", domain=MICROSOFT, widen=True)
def group_norm_of_sum(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    require(channels_last, "onnxruntime defines it only with channels_last")
    total = _skip_sum(x, skip.unsqueeze([1, 2]) if skip.rank == 2 else skip, bias)
    return activated_group_norm(total, gamma, beta, groups=groups, activation=activation, epsilon=epsilon), total


@decomposition("GatedRMSNorm", domain=MICROSOFT, widen=True)
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    """Each stretch of the last axis that is as long as the scale is normalised by itself."""
    require(activation in ("silu", "swish", "sigmoid"), f"its activation {activation} has no rule")
    groups = x.resized([*[None] * (x.rank - 1), x.shape[-1] // scale.shape[0], scale.shape[0]])
    normalized = op.RMSNormalization(groups, scale, epsilon=epsilon).resized([*[None] * (x.rank - 1), x.shape[-1]])
    return normalized * (op.Sigmoid(gate) if activation == "sigmoid" else sigmoid_gate(gate, alpha=1))
