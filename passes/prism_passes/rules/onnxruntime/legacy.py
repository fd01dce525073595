"""Operators that onnxruntime had before the standard took them in, or kept after it dropped them."""

from collections.abc import Sequence

from prism_passes.rewrite import MICROSOFT, Tensor, constant, decomposition, op, require
from prism_passes.rules.idioms import scalar
from prism_passes.rules.layers.attention import convolution_after_history, state_updated_by_each_token


@decomposition("Trilu", domain=MICROSOFT)
def standard_triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return op.Trilu(x, None if k is None else scalar(k), upper=upper)


@decomposition("GridSample", domain=MICROSOFT)
def standard_grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "bilinear", padding_mode: str = "zeros"
) -> Tensor:
    return op.GridSample(x, grid, align_corners=align_corners, mode=mode.removeprefix("bi"), padding_mode=padding_mode)


@decomposition("LinearAttention", domain=MICROSOFT, widen=True)
def standard_linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> list[Tensor]:
    """Here kv_num_heads counts the values' heads. There may be fewer of keys, and of queries."""
    require(not state_window, "a window of states has no rule")
    query_width, key_width = (x.static_size(2, "the width of its queries and keys") for x in (query, key))
    key_size = query_width // q_num_heads

    def for_each_value_head(x: Tensor, heads: int) -> Tensor:
        if heads >= kv_num_heads:
            return x
        sources = [head * heads // kv_num_heads for head in range(kv_num_heads)]
        repeated = op.Gather(x.resized([None, None, heads, key_size]), sources, axis=2)
        return repeated.resized([None, None, kv_num_heads * key_size])

    q = for_each_value_head(query, q_num_heads)
    k = for_each_value_head(key, key_width // key_size)
    output, state = state_updated_by_each_token(
        q,
        k,
        value,
        past_state,
        decay,
        beta,
        q_num_heads=max(q_num_heads, kv_num_heads),
        kv_num_heads=kv_num_heads,
        v_num_heads=0,
        update_rule=update_rule,
        scale=scale,
        chunk_size=chunk_size,
        wanted=[True, True],
    )
    return [output, state]


@decomposition("CausalConvWithState", domain=MICROSOFT, widen=True)
def standard_causal_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
    state_channels_last: int = -1,
    input_channels: int = 0,
    input_channel_offset: int = 0,
    state_length: int = 0,
    state_update_capacity: int = 0,
    state_window: int = 0,
) -> tuple[Tensor, Tensor]:
    is_rearranged = channels_last or state_channels_last > 0 or input_channels or input_channel_offset
    has_other_state = state_length or state_update_capacity or state_window
    require(ndim == 1 and not is_rearranged and not has_other_state, "only the standard's layout has a rule")
    return convolution_after_history(x, weight, bias, past_state, activation=activation, dilation=dilation)


@decomposition("ImageScaler", domain="")
def scaled_and_shifted_channels(x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = (0.0,)) -> Tensor:
    return x * scale + constant(bias, x.dtype).unsqueeze([1, 2])


@decomposition("Affine", domain="")
def scaled_and_shifted(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return alpha * x + beta


@decomposition("ScaledTanh", domain="", widen=True)
def stretched_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return alpha * op.Tanh(beta * x)


@decomposition("ParametricSoftplus", domain="", widen=True)
def stretched_softplus(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return alpha * op.Softplus(beta * x)
