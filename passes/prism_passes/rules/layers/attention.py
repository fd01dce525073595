"""Attention. Heads are laid out as [batch, heads, sequence, head size]."""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from prism_passes.dialect import types
from prism_passes.errors import Refusal
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Size, Tensor, arange, concat, constant, op
from prism_passes.rules.idioms.axes import padded_at_end
from prism_passes.rules.idioms.optional import plus
from prism_passes.rules.idioms.refusals import require
from prism_passes.rules.idioms.sizes import size_as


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
