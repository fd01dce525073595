"""From scores to labels and probabilities. Where the standard is silent, these follow onnxruntime."""

import numpy as np

from prism_passes.dialect.types import INT64
from prism_passes.rewrite import Tensor, concat, constant, op, require


def transformed(scores: Tensor, post_transform: str) -> Tensor:
    require(
        post_transform in ("NONE", "LOGISTIC", "SOFTMAX"), f"runtimes disagree on its post_transform {post_transform}"
    )
    return (
        op.Softmax(scores, axis=1)
        if post_transform == "SOFTMAX"
        else op.Sigmoid(scores)
        if post_transform == "LOGISTIC"
        else scores
    )


def with_opposite(score: Tensor) -> Tensor:
    """The two classes' scores, from the second one's."""
    return concat([-score, score], 1)


def best_class(scores: Tensor) -> Tensor:
    return op.ArgMax(scores, axis=1, keepdims=0)


def labelled(classes: Tensor, integers: list[int] | None, strings: list[str] | None) -> Tensor:
    require(integers or strings, "it has no labels")
    if not strings and integers == list(range(len(integers or ()))):
        return classes
    return op.Gather(constant(np.array(strings, object)) if strings else constant(integers or [], INT64), classes)
