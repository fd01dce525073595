"""GroupQueryAttention, as onnxruntime's CPU kernel computes it."""

from prism_passes.dialect.types import INT64
from prism_passes.errors import Refusal
from prism_passes.rewrite import MICROSOFT, Size, Tensor, arange, concat, constant, decomposition, full, op, require
from prism_passes.rules.idioms import consecutive_parts, flat, is_exactly, scalar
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
from prism_passes.rules.onnxruntime.attention import rotated_at


def _appended(past: Tensor, new: Tensor, start: Tensor, end: Tensor, capacity: Size) -> Tensor:
    """The first `start` rows of each sample's past, then the new rows up to `end`, then zeros."""
    batch, heads, old, size = past.shape
    rows = concat([past, new, full([batch, heads, 1, size], 0, past.dtype)], 2)
    length = old + new.shape[2] + 1
    slot = arange(capacity)
    source = op.Where(slot < start, slot, op.Where(slot < end, slot - start + old, length - 1))
    first_rows = (arange(batch * heads) * length).reshape([batch, heads, 1])
    cache = op.Gather(rows.reshape([batch * heads * length, size]), first_rows + source)
    return cache.sized([batch, heads, capacity, size])


def _given_positions(position_ids: Tensor, batch: Size, queries: Size, is_prompt: Tensor | None) -> Tensor:
    """onnxruntime reads as many ids as it needs, whatever their rows' length; in a first prompt, only the first."""
    ids = flat(position_ids)
    listed = ids.slice(0, 0, batch * queries).reshape([batch, queries])
    return listed if is_prompt is None else op.Where(is_prompt, ids.slice(0, 0, 1) + arange(queries), listed)


def _softmax_with_sink(scores: Tensor, head_sink: Tensor | None) -> Tensor:
    """One more score, 0 unless it is given, takes a share of each row."""
    sink = constant(0, scores.dtype) if head_sink is None else head_sink.unsqueeze([1, 2])
    with_sink = concat([scores, sink.expand([*scores.shape[:3], 1])], 3)
    return op.Softmax(with_sink, axis=3).slice(3, 0, -1)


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
    is_quantized = {k_quant_type, v_quant_type} != {"NONE"}
    require(not is_quantized and sliding_window_cache != 1, "a quantised or sliding cache has no rule")
    require(local_window_size != 0, "its local_window_size of 0 hides every key; -1 means that there is no window")
    require((q_norm_weight is None) == (k_norm_weight is None), "q_norm_weight and k_norm_weight go together")
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    is_packed = key is None or value is None
    if key is None or value is None:
        size = query.shape[2] // (num_heads + 2 * kv_num_heads)
        query, key, value = consecutive_parts(query, [num_heads * size, kv_num_heads * size, kv_num_heads * size])
    q = split_heads(query, num_heads)
    k = split_heads(key, kv_num_heads)
    v = split_heads(value, kv_num_heads)
    if q_norm_weight is not None and k_norm_weight is not None:
        q = op.RMSNormalization(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = op.RMSNormalization(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)

    queries = q.shape[2]
    # A layer that shares another's cache adds nothing to it.
    added = queries if is_packed else k.shape[2]
    keys = scalar(total_sequence_length.cast(INT64))
    ends = op.Gather(arange(keys + 1), per_batch(seqlens_k) + 1)  # fails on a sample that is longer than the total
    offset = op.Max(ends - (queries if query_seqlens is None else per_batch(query_seqlens)), 0)
    if do_rotary == 1:
        if cos_cache is None or sin_cache is None:
            raise Refusal("do_rotary needs cos_cache and sin_cache")
        if position_ids is None:
            positions = offset.squeeze([2, 3]) + arange(queries)
        else:
            is_prompt = op.Equal(keys, queries) if query_seqlens is None else None
            positions = _given_positions(position_ids, q.shape[0], queries, is_prompt)
        q = rotated_at(q, positions, cos_cache, sin_cache, rotary_interleaved)
        if not is_exactly(added, 0):
            own = positions if isinstance(added, int) else positions.slice(1, 0, added)
            k = rotated_at(k, own, cos_cache, sin_cache, rotary_interleaved)
    if past_key is not None and past_value is not None:
        start = (op.Max(ends - added, 0) if query_seqlens is None else offset).squeeze(3)
        capacity = op.Max(keys, past_key.shape[2])
        end = start + (added if query_seqlens is None else per_batch(query_seqlens).squeeze(3))
        k = _appended(past_key, k, start, end, capacity)
        v = _appended(past_value, v, start, end, capacity)

    scores = capped(scaled_scores(q, k.slice(2, 0, keys), scale or None), softcap)
    stated = None if attention_bias is None else attention_bias.slice(3, 0, keys).slice(2, 0, queries)
    visible = within_window(queries, keys, offset, max(local_window_size, 0) - 1, 0 if causal else -1)
    bias = as_bias([*visible, arange(keys) < ends], stated, scores.dtype)
    assert bias is not None
    if head_sink is not None or smooth_softmax == 1:
        probabilities = _softmax_with_sink(scores + bias, head_sink)
    elif local_window_size > 0 or stated is not None:
        probabilities = softmax_or_zeros(scores, bias)
    else:
        probabilities = op.Softmax(scores + bias, axis=3)
    result = merge_heads(grouped_product(probabilities, v.slice(2, 0, keys)))
    return result, k, v, probabilities if qk_output == 2 else None
