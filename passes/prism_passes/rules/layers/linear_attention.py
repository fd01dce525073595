"""LinearAttention, and the CausalConvWithState in front of it. Both hand a state from one call to the next."""

from collections.abc import Sequence

from prism_passes.rewrite.recurrence import recur
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Size, Tensor, arange, concat, full, op
from prism_passes.rules.idioms.refusals import require
from prism_passes.rules.layers.attention import default_scale
from prism_passes.rules.spatial.convolution import biased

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
