"""onnxruntime's attention operators, as its CPU kernels compute them."""

from collections.abc import Sequence

import numpy as np

from prism_passes.dialect.types import INT64, DType
from prism_passes.errors import Refusal
from prism_passes.rewrite import MICROSOFT, Size, Tensor, arange, concat, constant, decomposition, op, require
from prism_passes.rules.idioms import consecutive_parts, plus
from prism_passes.rules.layers.attention import merge_heads, per_batch, rotated, scaled_scores, split_heads

MASKED = -10000.0


def _padding_bias(mask: Tensor, batch: Size, keys: Size, masked: float, dtype: DType) -> Tensor:
    """A mask holds a flag for each key, or else the end of each sample's keys, and then perhaps their start."""
    require(mask.rank <= 3, "a mask of rank 4 has no rule")
    if mask.rank > 1:
        is_kept = (mask > 0).unsqueeze([1, 2] if mask.rank == 2 else [1])
        return op.Where(is_kept, constant(0, dtype), masked)
    bounds = mask.cast(INT64)
    is_kept = arange(keys) < per_batch(bounds.slice(0, 0, batch))
    has_starts = op.Equal(mask.size(0), 2 * batch)
    if has_starts.constant is None or has_starts.constant:
        starts = op.Where(has_starts, bounds.slice(0, mask.shape[0] - batch), 0)
        is_kept &= per_batch(starts - 1) < arange(keys)
    return op.Where(is_kept, constant(0, dtype), masked)


def _masked_scores(
    scores: Tensor, mask: Tensor | None, masked: float, bias: Tensor | None, *, past: Size, unidirectional: int
) -> Tensor:
    """These masks are finite, so a query whose keys are all masked still attends to them."""
    batch, _, queries, keys = scores.shape
    total = None if mask is None else _padding_bias(mask, batch, keys, masked, scores.dtype)
    if unidirectional == 1:
        # The last query sees every key, even where there are more new keys than queries.
        row = arange(queries).unsqueeze(1)
        is_earlier = arange(keys) < op.Where(row < queries - 1, row + (past + 1), keys)
        total = op.Where(is_earlier, constant(0, scores.dtype) if total is None else total, np.finfo("f4").min.item())
    return plus(scores, bias if total is None else plus(total, bias))


@decomposition("MultiHeadAttention", domain=MICROSOFT, widen=True)
def attention_of_projections(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = MASKED,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Attention over separate or packed projections, with a key-value cache that grows."""
    grows = past_sequence_length is None and cache_indirection is None
    require(grows, "a cache that is updated in place has no rule", "export without past_present_share_buffer")
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    q, k, v = _unpacked(query, key, value, num_heads)
    if bias is not None:
        biases = consecutive_parts(bias, [num_heads * x.shape[3] for x in (q, k, v)])
        bq, bk, bv = (op.Reshape(part, [num_heads, 1, -1]) for part in biases)
        is_projected = key is not None and key.rank == 4  # and so has its bias already
        q, k, v = (q + bq, k, v) if is_projected else (q + bq, k + bk, v + bv)
    past: Size = 0
    if past_key is not None and past_value is not None:
        k = concat([past_key, k], 2)
        v = concat([past_value, v], 2)
        past = past_key.shape[2]
    raw = scaled_scores(q, k, scale or None)
    scores = _masked_scores(
        raw, key_padding_mask, mask_filter_value, attention_bias, past=past, unidirectional=unidirectional
    )
    return merge_heads(op.Softmax(scores, axis=3) @ v), k, v, scores


def _unpacked(query: Tensor, key: Tensor | None, value: Tensor | None, heads: int) -> list[Tensor]:
    def unstacked(x: Tensor, count: int) -> list[Tensor]:
        return [op.Gather(x, index, axis=3).swap(1, 2) for index in range(count)]

    if key is not None and value is not None:
        return [split_heads(x, heads) for x in (query, key, value)]
    if key is None and query.rank == 5:
        return unstacked(query, 3)
    if key is not None and key.rank == 5:
        return [split_heads(query, heads), *unstacked(key, 2)]
    raise Refusal("without a value, its last input must be packed, with rank 5")


@decomposition("Attention", domain=MICROSOFT, widen=True)
def projected_self_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    mask_filter_value: float = MASKED,
    unidirectional: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor | None]:
    """One projection to queries, keys and values, and then attention."""
    require(not do_rotary and not past_present_share_buffer, "do_rotary and past_present_share_buffer have no rule")
    projected = plus(x @ weights, bias)
    query, key, value = consecutive_parts(projected, qkv_hidden_sizes or [weights.shape[1] // 3] * 3)
    past_key, past_value = (None if past is None else op.Gather(past, index) for index in (0, 1))
    result, k, v, _ = attention_of_projections(
        query,
        key,
        value,
        key_padding_mask=mask_index,
        attention_bias=attention_bias,
        past_key=past_key,
        past_value=past_value,
        num_heads=num_heads,
        scale=scale,
        mask_filter_value=mask_filter_value,
        unidirectional=unidirectional,
    )
    return result, concat([k.unsqueeze(0), v.unsqueeze(0)], 0) if any(wanted[1:]) else None


def rotated_at(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """The tables' width says how many features turn."""
    tables = (op.Gather(table, positions).unsqueeze(1) for table in (cos, sin))
    return rotated(x, *tables, interleaved=interleaved == 1, width=2 * cos.shape[1])


@decomposition("RotaryEmbedding", domain=MICROSOFT, widen=True)
def rotated_pairs_at_positions(
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A single position is that of the first token."""
    require(scale == 1, "onnxruntime ignores its scale, whose meaning is therefore unknown")
    fits = not rotary_embedding_dim or cos_cache.type.size(1) in (None, rotary_embedding_dim // 2)
    require(fits, "its tables must be half as wide as rotary_embedding_dim")
    heads = split_heads(x, num_heads or x.shape[-1] // (2 * cos_cache.shape[1]))
    positions = position_ids if position_ids.rank == 2 else arange(heads.shape[2]).unsqueeze(0) + position_ids
    result = rotated_at(heads, positions, cos_cache, sin_cache, interleaved)
    return merge_heads(result) if x.rank == 3 else result
