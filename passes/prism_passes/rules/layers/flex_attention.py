"""FlexAttention in three stages, between which `transforms.flex_attention` puts the node's subgraphs."""

from prism_passes.dialect import types
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, op
from prism_passes.rules.idioms.element_types import at_least_float32
from prism_passes.rules.layers.attention import grouped_product, scaled_scores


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
