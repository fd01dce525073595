"""RotaryEmbedding."""

from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Size, Tensor, concat, op
from prism_passes.rules.layers.attention import merge_heads, split_heads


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
