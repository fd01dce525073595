"""TfIdfVectorizer."""

import functools
import operator

import numpy as np

from prism_passes.dialect.types import FLOAT32, INT64, Array
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, concat, full, op
from prism_passes.rules.classical.features import with_batch_axis
from prism_passes.rules.idioms.element_types import is_integral
from prism_passes.rules.idioms.refusals import require


@decomposition("TfIdfVectorizer", since=9)
def counted_matches(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int] | None,
    pool_strings: list[str] | None,
    weights: list[float] | None,
) -> Tensor:
    """Every n-gram of the pool is compared with every place of the input."""
    require(pool_int64s and is_integral(x), "it counts strings")
    require(mode in ("TF", "IDF", "TFIDF"), f"'{mode}' is not a mode that it has")
    tokens = with_batch_axis(x).cast(INT64).unsqueeze(2)
    counts = []
    for length, pool in enumerate(np.split(np.array(pool_int64s), ngram_counts[1:]), 1):
        require(pool.size % length == 0, f"its pool ends within a {length}-gram")
        grams = pool.reshape(-1, length)
        count = full([tokens.size(0), len(grams)], 0, FLOAT32)
        if grams.size and min_gram_length <= length <= max_gram_length:
            for skipped in range(max_skip_count + 1 if length > 1 else 1):
                count += _occurrences(tokens, grams, skipped + 1)
        counts.append(count)
    found = concat([*counts, full([tokens.size(0), 1], 0, FLOAT32)], 1)
    source = np.full(max(ngram_indexes) + 1, len(ngram_indexes))
    source[ngram_indexes] = range(len(ngram_indexes))
    scores = op.Gather(op.Min(found, 1) if mode == "IDF" else found, source, axis=1)
    if weights and mode != "TF":
        by_output = np.append(weights, 0)[source]
        require(np.array_equal(by_output, weights), "runtimes and the standard disagree on the order of its weights")
        scores = scores * by_output
    return scores.squeeze(0) if x.rank == 1 else scores


def _occurrences(tokens: Tensor, grams: Array, stride: int) -> Tensor:
    span = stride * (grams.shape[1] - 1)
    matches = (
        op.Equal(tokens.slice(1, stride * place, stride * place - span or None), column)
        for place, column in enumerate(grams.T)
    )
    return functools.reduce(operator.and_, matches).cast(FLOAT32).sum(1, keepdims=False)
