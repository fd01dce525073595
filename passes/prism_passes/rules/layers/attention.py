"""Attention. Heads are laid out as [batch, heads, sequence, head size]."""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from prism_passes.dialect import types
from prism_passes.errors import Refusal
from prism_passes.rewrite import Size, Tensor, arange, concat, constant, decomposition, full, op, require
from prism_passes.rewrite.trace import recur
from prism_passes.rules.idioms import at_least_float32, padded_at_end, plus, size_as
from prism_passes.rules.spatial.convolution import biased


def split_heads(x: Tensor, heads: "Size | None") -> Tensor:
    """From [batch, sequence, hidden], unless the heads are split already."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads is None or heads == 0:
        raise Refusal("it needs inputs of rank 4, or of rank 3 with a number of heads")
    return x.resized([None, None, heads, x.shape[2] // heads]).swap(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.swap(1, 2).resized([None, None, x.shape[1] * x.shape[3]])


def grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """The heads of `a` that share a head of `b` are stacked as rows, so that `b` is not copied."""
    _, heads, length, _ = a.shape
    shared = b.shape[1]
    if isinstance(shared, int) and (shared == 1 or (isinstance(heads, int) and heads == shared)):
        return a @ b
    return (a.resized([None, shared, heads // shared * length, None]) @ b).resized([None, heads, length, None])


def default_scale(head_size: Size, dtype: types.DType) -> Tensor:
    return 1 / op.Sqrt(size_as(head_size, dtype))


def scaled_scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    factor = default_scale(query.shape[3], query.dtype) if scale is None else scale
    return grouped_product(query if scale == 1 else query * factor, key.swap(2, 3))


def capped(scores: Tensor, softcap: float) -> Tensor:
    return op.Tanh(scores / softcap) * softcap if softcap > 0 else scores


def per_batch(values: Tensor) -> Tensor:
    """One integer for each sample, ready to broadcast against scores."""
    return op.Reshape(values.cast(types.INT64), [-1, 1, 1, 1])


def within_window(queries: Size, keys: Size, offset: Size, before: int, after: int) -> list[Tensor]:
    """Conditions for query i to see key j, which is at most so far from i + offset. A negative bound is none."""
    position = arange(queries).unsqueeze(1) + offset
    key = arange(keys)
    conditions = []
    if before >= 0:
        conditions.append(position - (before + 1) < key)
    if after >= 0:
        conditions.append(key < position + (after + 1))
    return conditions


def as_bias(conditions: Sequence[Tensor], bias: Tensor | None, dtype: types.DType) -> Tensor | None:
    """The bias where every condition holds, and minus infinity elsewhere."""
    if not conditions:
        return bias
    is_visible = functools.reduce(operator.and_, conditions)
    return op.Where(is_visible, constant(0, dtype) if bias is None else bias, -math.inf)


def softmax_or_zeros(scores: Tensor, bias: Tensor) -> Tensor:
    """A row without any visible key gives zeros. Its bias is dropped first, or the gradient would be NaN."""
    # Not the maximum of the bias itself, which OpenVINO never lets fall to minus infinity.
    is_blind = op.Where(bias < float(np.finfo(bias.dtype).min), constant(0, bias.dtype), 1).max(-1) < 1
    return op.Where(is_blind, 0, op.Softmax(scores + op.Where(is_blind, 0, bias), axis=3))


def _mask_as_bias(mask: Tensor, keys: Size, dtype: types.DType, *, may_be_short: bool) -> Tensor:
    bias = op.Where(mask, constant(0, dtype), -math.inf) if mask.dtype == types.BOOL else mask.cast(dtype)
    if bias.rank == 0:
        return bias.unsqueeze(0)
    missing = keys - bias.shape[-1]
    if isinstance(missing, int):
        may_be_short = missing > 0 and (may_be_short or bias.type.size(-1) != 1)
    if not may_be_short:
        return bias
    return padded_at_end(bias, -1, missing, -math.inf).sized([*bias.shape[:-1], keys])


@decomposition("Attention", since=23, widen=True)
def softmax_of_scaled_products(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    valid_keys: Tensor | None,
    *,
    is_causal: int,
    kv_num_heads: int | None,
    q_num_heads: int | None,
    left_window_size: int,
    right_window_size: int,
    qk_matmul_output_mode: int,
    scale: float | None,
    softcap: float,
    softmax_precision: int | None,
    opset: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """softmax(Q K' * scale + masks) V, and zeros for a query that sees no key."""
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    require(past_key is None or valid_keys is None, "past_key and past_value do not go with nonpad_kv_seqlen")
    q = split_heads(query, q_num_heads)
    k = split_heads(key, kv_num_heads)
    v = split_heads(value, kv_num_heads)
    offset: Size = 0 if valid_keys is None else per_batch(valid_keys) - q.shape[2]
    if past_key is not None and past_value is not None:
        k = concat([past_key, k], 2)
        v = concat([past_value, v], 2)
        offset = past_key.shape[2]
    raw = scaled_scores(q, k, scale)
    limited = capped(raw, softcap)
    scores = limited.cast(types.FLOAT64) if softmax_precision == types.code_of(types.FLOAT64) else limited

    keys = k.shape[2]
    visible = within_window(q.shape[2], keys, offset, left_window_size, 0 if is_causal else right_window_size)
    if valid_keys is not None and not is_causal:
        visible.append(arange(keys) < per_batch(valid_keys))
    stated = None if mask is None else _mask_as_bias(mask, keys, scores.dtype, may_be_short=opset >= 24)
    bias = as_bias(visible, stated, scores.dtype)
    biased = plus(scores, bias)
    if bias is None or (mask is None and valid_keys is None and left_window_size < 0):  # all see the first key
        probabilities = op.Softmax(biased, axis=3)
    else:
        probabilities = softmax_or_zeros(scores, bias)

    result = grouped_product(probabilities.cast(v.dtype), v)
    stage = (raw, limited, biased, probabilities)[qk_matmul_output_mode]
    return merge_heads(result) if query.rank == 3 else result, k, v, stage


def scores_of(query: Tensor, key: Tensor, scale: float | None, softmax_precision: int | None) -> Tensor:
    scores = scaled_scores(at_least_float32(query), at_least_float32(key), scale)
    return scores.cast(types.dtype_of(softmax_precision)) if softmax_precision else scores


def probabilities_of(scores: Tensor) -> Tensor:
    return op.Softmax(scores, axis=3)


def weighted_values(probabilities: Tensor, value: Tensor) -> Tensor:
    wide = types.widened(value.dtype)
    return grouped_product(probabilities.cast(wide), value.cast(wide)).cast(value.dtype)


@decomposition("FlexAttention")
def unmodified_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None,
    softmax_precision: int | None,
    score_mod: None,
    prob_mod: None,
) -> Tensor:
    return weighted_values(probabilities_of(scores_of(query, key, scale, softmax_precision)), value)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: int, width: "Size | None") -> Tensor:
    """Rotate pairs among the first `width` features of each head, or else among all of them."""
    end = x.shape[3] if width is None else width
    if interleaved:
        first, second = x.slice(3, 0, end, 2), x.slice(3, 1, end, 2)
    else:
        first, second = x.slice(3, 0, end // 2), x.slice(3, end // 2, end)
    parts = [first * cos - second * sin, first * sin + second * cos]
    if interleaved:
        parts = [concat([part.unsqueeze(4) for part in parts], 4).resized([None, None, None, end])]
    if width is not None and x.type.size(3) != width:
        parts.append(x.slice(3, width))
    return concat(parts, 3).sized(x.shape)


@decomposition("RotaryEmbedding", since=23, widen=True)
def rotated_pairs(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    *,
    interleaved: int,
    num_heads: int | None,
    rotary_embedding_dim: int,
) -> Tensor:
    """Each pair of features turns by its position's angle."""
    cos, sin = ((table if positions is None else op.Gather(table, positions)).unsqueeze(1) for table in (cos, sin))
    heads = split_heads(x, num_heads)
    result = rotated(heads, cos, sin, interleaved=interleaved, width=rotary_embedding_dim or None)
    return merge_heads(result) if x.rank == 3 else result


_HAS_DECAY_AND_BETA = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


@decomposition("LinearAttention", since=27, widen=True)
def state_updated_by_each_token(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None,
    decay: Tensor | None,
    beta: Tensor | None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int,
    update_rule: str,
    scale: float,
    chunk_size: int,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Each head's matrix decays, gains the outer product of a key and a value, and is read by the queries."""
    present = (decay is not None, beta is not None)
    require(
        _HAS_DECAY_AND_BETA.get(update_rule) == present,
        f"its decay and beta do not fit the update rule '{update_rule}'",
    )
    batch, tokens, _ = query.shape
    heads, readers = v_num_heads or kv_num_heads, q_num_heads // kv_num_heads
    key_size, value_size = key.shape[2] // kv_num_heads, value.shape[2] // heads

    def by_head(x: Tensor, count: Size, rows: Size, columns: Size) -> Tensor:
        return x.resized([None, None, count, rows, columns]).swap(0, 1)

    q = by_head(query * (scale or default_scale(key_size, query.dtype)), kv_num_heads, readers, key_size)
    k, v = by_head(key, kv_num_heads, 1, key_size), by_head(value, heads, 1, value_size)
    if heads != kv_num_heads:
        q, k = (op.Gather(x, [head * kv_num_heads // heads for head in range(heads)], axis=2) for x in (q, k))
    kept = None if decay is None else by_head(op.Exp(decay), heads, decay.shape[2] // heads, 1)
    rate = None if beta is None else by_head(beta, beta.shape[2], 1, 1)
    state_shape = [batch, heads, key_size, value_size]
    keeps_states = any(wanted[2:])

    def turn(time: Size, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        matrix = state[0] if kept is None else state[0] * op.Gather(kept, time)
        row, update = op.Gather(k, time), op.Gather(v, time)
        if rate is not None:
            update = op.Gather(rate, time) * (update - row @ matrix)
        matrix += row.swap(2, 3) * update
        output = op.Gather(q, time) @ matrix
        return [matrix], [output, matrix] if keeps_states else [output]

    first = full(state_shape, 0, query.dtype) if past_state is None else past_state
    output_shape = [batch, heads, readers, value_size]
    shapes = [output_shape, state_shape] if keeps_states else [output_shape]
    (last,), stacks = recur(tokens, [first], turn, shapes)
    output, *states = (x.swap(0, 1) for x in stacks)
    return [output.resized([None, None, heads * readers * value_size]), last, *states]


@decomposition("CausalConvWithState", since=27, widen=True)
def convolution_after_history(
    x: Tensor, weight: Tensor, bias: Tensor | None, past_state: Tensor | None, *, activation: str, dilation: int
) -> tuple[Tensor, Tensor]:
    """One spare sample at the end keeps the convolution valid for an input without any."""
    require(activation in ("none", "silu", "swish"), f"its activation '{activation}' is not none, silu or swish")
    batch = x.shape[0]
    channels = weight.type.size(0) or x.shape[1]
    length = x.shape[2]
    if past_state is None:
        past_state = full([batch, channels, (weight.shape[2] - 1) * dilation], 0, x.dtype)
    whole = concat([past_state, x], 2)
    if isinstance(channels, int):
        spare = int(not x.type.size(2))
        total = op.Conv(whole, weight, bias, dilations=[dilation], group=channels, pads=[0, spare]).sized([-1] * 3)
        total = total.slice(2, 0, -1) if spare else total
    else:  # the number of a Conv's groups is an attribute
        taps = op.Gather(whole, arange(length).unsqueeze(1) + arange(weight.shape[2]) * dilation, axis=2)
        total = biased((taps * weight).sum(3, keepdims=False), bias)
    return total if activation == "none" else total * op.Sigmoid(total), whole.slice(2, length)
