"""Normalisations with a sum, a look-up or a gate fused in."""

from collections.abc import Sequence

from prism_passes.dialect import types
from prism_passes.rewrite import MICROSOFT, Tensor, arange, decomposition, full, op, outputs_of, require
from prism_passes.rules.idioms import at_least_float32, flat, plus
from prism_passes.rules.layers.normalization import groups_as_instances, root_mean_square

_ALSO_DEFAULT = (MICROSOFT, "")


def _skip_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    """onnxruntime goes round and round a skip of another batch size."""
    batch, given = x.type.size(0), skip.type.size(0) if skip.type.rank == x.type.rank else 1
    if batch is not None and given not in (None, 1, batch):
        skip = op.Gather(skip, op.Mod(arange(batch), given))
    total = plus(at_least_float32(x), skip, bias)
    if batch in (None, 1) and given != 1 and None in (batch, given):  # fails if the skip has made the batch larger
        total = op.Reshape(total, op.Shape(x))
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
    total = _skip_sum(x, skip, bias)
    count = 3 if any(wanted[1:3]) else 1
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
    inverse = 1 / root_mean_square(at_least_float32(x), axis, epsilon) if any(wanted[1:]) else None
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
    segment = 0 if segment_ids is None else segment_ids
    segments = None if segment_embedding is None else op.Gather(segment_embedding, segment)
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
    return result * op.Sigmoid(result) if activation else result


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
    scale = flat(scale)
    groups = x.resized([*[None] * (x.rank - 1), x.shape[-1] // scale.shape[0], scale.shape[0]])
    normalized = op.RMSNormalization(groups, scale, epsilon=epsilon).resized([*[None] * (x.rank - 1), x.shape[-1]])
    return normalized * (op.Sigmoid(gate) if activation == "sigmoid" else gate * op.Sigmoid(gate))
