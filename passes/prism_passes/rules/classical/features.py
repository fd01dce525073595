"""Preparing features, and counting n-grams."""

import functools
import math
import operator

import numpy as np

from prism_passes.dialect.types import FLOAT32, FLOAT64, INT64, Array
from prism_passes.rewrite import Tensor, concat, constant, decomposition, full, op, require
from prism_passes.rules.idioms import flat, is_integral

_NORMS = {"MAX": op.ReduceMax, "L1": op.ReduceL1, "L2": op.ReduceL2}


def with_batch_axis(x: Tensor) -> Tensor:
    return x.unsqueeze(0) if x.rank == 1 else x


@decomposition("Scaler")
def shifted_and_scaled(x: Tensor, *, offset: list[float] | None, scale: list[float] | None) -> Tensor:
    """One offset and one scale, or one for each feature on the last axis."""
    is_uniform = max(len(offset or ()), len(scale or ())) < 2
    require(is_uniform or x.type.rank in (1, 2), "its features' axis is not defined")
    x = x if x.dtype == FLOAT64 else x.cast(FLOAT32)
    return (x - np.squeeze(offset or 0.0)) * np.squeeze(scale or 1.0)


@decomposition("Binarizer")
def above_threshold(x: Tensor, *, threshold: float) -> Tensor:
    return x > (math.floor(threshold) if is_integral(x) else threshold)


@decomposition("ArrayFeatureExtractor")
def gathered_columns(x: Tensor, indices: Tensor) -> Tensor:
    return op.Gather(with_batch_axis(x), flat(indices), axis=-1)


@decomposition("FeatureVectorizer")
def joined_columns(*parts: Tensor, inputdimensions: list[int] | None) -> Tensor:
    """Each part is cut or filled with zeros to its stated width."""
    require(len(inputdimensions or ()) == len(parts), "it does not state the width of each input")
    fitted = []
    for part, width in zip(map(with_batch_axis, parts), inputdimensions or (), strict=True):
        rows = op.Flatten(part, axis=1).cast(FLOAT32)
        if rows.type.size(1) != width:
            rows = concat([rows, full([rows.size(0), width], 0, FLOAT32)], 1).slice(1, 0, width)
        fitted.append(rows)
    return concat(fitted, 1)


@decomposition("Imputer")
def replaced_where_missing(
    x: Tensor,
    *,
    imputed_value_floats: list[float] | None,
    imputed_value_int64s: list[int] | None,
    replaced_value_float: float,
    replaced_value_int64: int,
) -> Tensor:
    missing = replaced_value_int64 if is_integral(x) else replaced_value_float
    imputed = imputed_value_int64s if is_integral(x) else imputed_value_floats
    require(imputed, "it has no values of its input's type to impute")
    return op.Where(op.IsNaN(x) if math.isnan(missing) else op.Equal(x, missing), np.squeeze(imputed or 0), x)


@decomposition("Normalizer")
def over_norm_of_row(x: Tensor, *, norm: str) -> Tensor:
    require(norm in _NORMS, f"'{norm}' is not a norm that it has")
    x = x if x.dtype == FLOAT64 else x.cast(FLOAT32)
    divisor = _NORMS[norm](x, [x.rank - 1])
    return x / op.Where(op.Equal(divisor, 0), 1, divisor)


@decomposition("OneHotEncoder")
def equal_to_each_category(
    x: Tensor, *, cats_int64s: list[int] | None, cats_strings: list[str] | None, zeros: int
) -> Tensor:
    require(cats_int64s and x.dtype.kind != "O", "its categories are strings")
    is_hot = op.Equal(x.cast(INT64).unsqueeze(x.rank), cats_int64s).cast(FLOAT32)
    # Without `zeros`, an unknown category is an error: here an index out of range.
    return is_hot if zeros else is_hot * op.Gather(constant([1], FLOAT32), (1 - is_hot.max(-1)).cast(INT64))


@decomposition("LabelEncoder")
def value_of_last_equal_key(
    x: Tensor,
    *,
    classes_strings: list[str] | None,
    default_float: float,
    default_int64: int,
    default_string: str,
    default_tensor: Array | None,
    keys_floats: list[float] | None,
    keys_int64s: list[int] | None,
    keys_strings: list[str] | None,
    keys_tensor: Array | None,
    values_floats: list[float] | None,
    values_int64s: list[int] | None,
    values_strings: list[str] | None,
    values_tensor: Array | None,
) -> Tensor:
    keys = _listed(keys_tensor, keys_floats, keys_int64s)
    values = _listed(values_tensor, values_floats, values_int64s)
    require(keys.size and values.size and "O" not in (keys.dtype.kind, values.dtype.kind), "it maps strings")
    require(keys.size == values.size, "it does not have one value for each key")
    default = default_float if values.dtype.kind == "f" else default_int64
    fallback = np.ravel(default if default_tensor is None else default_tensor).astype(values.dtype)
    table = np.concatenate([fallback, values])
    is_key = op.Equal(x.unsqueeze(x.rank), keys)
    if np.isnan(keys).any():
        is_key = is_key | (op.IsNaN(x).unsqueeze(x.rank) & np.isnan(keys))
    return op.Gather(constant(table), op.Where(is_key, 1 + np.arange(keys.size), 0).max(-1, keepdims=False))


def _listed(tensor: Array | None, floats: list[float] | None, integers: list[int] | None) -> Array:
    if tensor is not None:
        return tensor.ravel()
    return np.array(floats, FLOAT32) if floats else np.array(integers or [], INT64)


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
