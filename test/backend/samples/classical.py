"""The operators of ai.onnx.ml, most of which have no node test."""

from dataclasses import replace

import numpy as np
from onnx import numpy_helper

from samples import Sample, ints, normal, sampler


def classical(kind, *inputs, opset=1, **attributes):
    return Sample(kind, list(inputs), attributes, opset=opset, domain="ai.onnx.ml")


@sampler("Scaler")
def per_feature(kind, random):
    yield classical(kind, normal(random, 2, 3), offset=[1.0, 2.0, 3.0], scale=[2.0, 0.5, -1.0])
    yield classical(kind, ints(1, 2, 3), offset=[1.0], scale=[3.0])


@sampler("FeatureVectorizer")
def cut_and_filled(kind, random):
    parts = [normal(random, 2, 3), normal(random, 2, 1), normal(random, 2, 2)]
    sample = classical(kind, *parts, inputdimensions=[2, 2, 2])
    # onnxruntime aborts on an empty batch.
    yield replace(sample, formula=lambda a, b, c: np.hstack([a[:, :2], b, np.zeros_like(b), c]))


@sampler("Imputer")
def missing_values(kind, random):
    x = np.array([[1, np.nan], [np.nan, 0]], "f4")
    yield classical(kind, x, imputed_value_floats=[5.0, 6.0], replaced_value_float=np.nan)
    yield classical(kind, ints([1, -1], [-1, 0]), imputed_value_int64s=[7], replaced_value_int64=-1)


@sampler("Normalizer")
def with_a_row_of_zeros(kind, random):
    for norm in "MAX", "L1", "L2":
        yield classical(kind, np.array([[1, -2, 3], [0, 0, 0]], "f4"), norm=norm)


@sampler("LinearRegressor")
def two_targets(kind, random):
    coefficients = normal(random, 6).tolist()
    yield classical(kind, normal(random, 4, 3), coefficients=coefficients, intercepts=[1.0, 2.0], targets=2)


@sampler("OneHotEncoder")
def with_an_unknown_category(kind, random):
    yield classical(kind, ints([4, 1], [9, 2]), cats_int64s=[1, 4, 2])


@sampler("LabelEncoder")
def numbers_to_numbers(kind, random):
    yield classical(kind, ints(3, 5, 1), opset=2, keys_int64s=[1, 3], values_floats=[0.5, 2.0], default_float=9.0)
    yield classical(kind, np.array([np.nan, 2, 1], "f4"), opset=4, keys_floats=[1.0, np.nan], values_int64s=[4, 5])


@sampler("TreeEnsemble")
def every_comparison(kind, random):
    """Two trees of three inner nodes, on values that often equal the splits."""
    x = random.choice([-1, 0, 1, np.nan], (40, 3)).astype("f4")
    trees = {
        "tree_roots": [0, 3],
        "nodes_modes": numpy_helper.from_array(np.arange(6, dtype="u1")),
        "nodes_splits": numpy_helper.from_array(np.zeros(6, "f4")),
        "nodes_featureids": [0, 1, 2, 2, 1, 0],
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 1, 1],
        "nodes_truenodeids": [1, 0, 2, 4, 4, 6],
        "nodes_falsenodeids": [2, 1, 3, 5, 5, 7],
        "nodes_trueleafs": [0, 1, 1, 0, 1, 1],
        "nodes_falseleafs": [0, 1, 1, 0, 1, 1],
        "leaf_targetids": [0, 1, 0, 1, 0, 0, 1, 1],
        "leaf_weights": numpy_helper.from_array(normal(random, 8)),
    }
    for function in range(4):
        yield classical(kind, x, opset=5, n_targets=2, aggregate_function=function, **trees)
