"""GroupQueryAttention, as onnxruntime's CPU kernel computes it."""

from prism_passes.dialect.types import INT64
from prism_passes.errors import Refusal
from prism_passes.rewrite.rule import MICROSOFT, decomposition
from prism_passes.rewrite.tensor import Size, Tensor, arange, concat, constant, full, op
from prism_passes.rules.layers.attention import (
    as_bias,
    capped,
    grouped_product,
    merge_heads,
    per_batch,
    scaled_scores,
    softmax_or_zeros,
    split_heads,
    within_window,
)
from prism_passes.rules.onnxruntime.attention import consecutive_parts, rotated_at


def _appended(past: Tensor, new: Tensor, start: Tensor, capacity: Size) -> Tensor:
    """The first `start` rows of each sample's past, then the new rows, then zeros."""
    (batch, heads, old, size), added = past.shape, new.shape[2]
    rows = concat([past, new, full([batch, heads, 1, size], 0, past.dtype)], 2)
    length, slot = old + added + 1, arange(capacity)
    source = op.Where(slot < start, slot, op.Where(slot < start + added, slot - start + old, length - 1))
    first_rows = (arange(batch * heads) * length).reshape([batch, heads, 1])
    return op.Gather(rows.reshape([batch * heads * length, size]), first_rows + source).sized(
        [batch, heads, capacity, size]
    )


def _not_negative(x: Tensor) -> Tensor:
    return op.Where(x < 0, 0, x)


@decomposition("GroupQueryAttention", domain=MICROSOFT, widen=True)
def attention_over_ragged_cache(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: int = 0,
    kv_cache_bit_width: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Each sample appends its keys and values at its own place in the cache, which may have room to spare."""
    if sliding_window_cache or {k_quant_type, v_quant_type} != {"NONE"}:
        raise Refusal("a quantised or sliding cache has no rule")
    if key is None or value is None:
        size = query.shape[2] // (num_heads + 2 * kv_num_heads)
        query, key, value = consecutive_parts(query, [num_heads * size, kv_num_heads * size, kv_num_heads * size])
    q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if q_norm_weight is not None and k_norm_weight is not None:
        q = op.RMSNormalization(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = op.RMSNormalization(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)

    queries, keys = q.shape[2], total_sequence_length.cast(INT64).reshape([])
    ends = per_batch(seqlens_k) + 1
    offset = _not_negative(ends - (queries if query_seqlens is None else per_batch(query_seqlens)))
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise Refusal("do_rotary needs cos_cache and sin_cache")
        positions = offset.squeeze([2, 3]) + arange(queries) if position_ids is None else position_ids
        if position_ids is not None and query_seqlens is None:  # a first prompt counts on from the first id
            counted = position_ids.slice(0, 0, 1).slice(1, 0, 1) + arange(queries)
            positions = op.Where(op.Equal(keys, queries), counted, position_ids)
        q, k = (rotated_at(x, positions, cos_cache, sin_cache, rotary_interleaved) for x in (q, k))
    if past_key is not None and past_value is not None:
        capacity = past_key.shape[2] + _not_negative(keys - past_key.shape[2])
        k, v = (_appended(past, new, offset.squeeze(3), capacity) for past, new in ((past_key, k), (past_value, v)))

    scores = capped(scaled_scores(q, k.slice(2, 0, keys), scale or None), softcap)
    if attention_bias is not None:
        scores += attention_bias.slice(3, 0, keys).slice(2, 0, queries)
    visible = within_window(queries, keys, offset, max(local_window_size, 0) - 1, 0 if causal else -1)
    bias = as_bias([*visible, arange(keys) < ends], None, scores.dtype)
    assert bias is not None
    if head_sink is not None or smooth_softmax == 1:
        sink = constant(0, scores.dtype) if head_sink is None else head_sink.unsqueeze([1, 2])
        with_sink = concat([scores + bias, sink.expand([*scores.shape[:3], 1])], 3)
        probabilities = op.Softmax(with_sink, axis=3).slice(3, 0, -1)
    else:
        probabilities = softmax_or_zeros(scores, bias) if local_window_size > 0 else op.Softmax(scores + bias, axis=3)
    result = merge_heads(grouped_product(probabilities, v.slice(2, 0, keys)))
    return result, k, v, probabilities if qk_output == 2 else None
