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


def with_two_outputs(sample):
    return replace(sample, outputs=2, atol=1e-5)


def stumps(leaf, targets, weights):
    """Two trees of one split and three of two, with one entry for each target in each leaf."""
    leaves = [(0, 1), (0, 2), (1, 1), (1, 3), (1, 4)]
    entries = [(*each, target) for each in leaves for target in targets]
    return {
        "nodes_treeids": [0, 0, 0, 1, 1, 1, 1, 1],
        "nodes_nodeids": [0, 1, 2, 0, 1, 2, 3, 4],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF", "BRANCH_LT", "LEAF", "BRANCH_GT", "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 0, 1, 0, 2, 0, 0],
        "nodes_values": [0.0] * 8,
        "nodes_truenodeids": [1, 0, 0, 1, 0, 3, 0, 0],
        "nodes_falsenodeids": [2, 0, 0, 2, 0, 4, 0, 0],
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 1, 0, 0],
        **{
            f"{leaf}_{name}": list(x)
            for name, x in zip(("treeids", "nodeids", "ids"), zip(*entries, strict=True), strict=True)
        },
        f"{leaf}_weights": weights[: len(entries)].tolist(),
    }


@sampler("TreeEnsembleRegressor")
def every_aggregate(kind, random):
    x, trees = random.choice([-1, 0, 1, np.nan], (40, 3)).astype("f4"), stumps("target", [0, 1], normal(random, 10))
    for function in "AVERAGE", "SUM", "MIN", "MAX":
        yield classical(kind, x, opset=3, n_targets=2, aggregate_function=function, base_values=[1.0, -2.0], **trees)


@sampler("TreeEnsembleClassifier")
def of_two_and_three_classes(kind, random):
    x, weights = random.choice([-1, 0, 1, np.nan], (40, 3)).astype("f4"), normal(random, 15)
    for transform in "NONE", "LOGISTIC", "SOFTMAX":
        for labels, targets in ([4, 7], [0]), ([5, 2, 9], [0, 1, 2]):
            for given in weights, abs(weights) / 4:
                for base in {}, {"base_values": [0.1] * len(targets)}:
                    options = {"classlabels_int64s": labels, "post_transform": transform, **base}
                    yield with_two_outputs(classical(kind, x, opset=3, **options, **stumps("class", targets, given)))


@sampler("LinearClassifier")
def with_each_transform(kind, random):
    for transform, labels in ("NONE", [3, 1]), ("LOGISTIC", [0, 1]), ("SOFTMAX", [7, 8, 4]):
        rows = {
            "coefficients": normal(random, 4 * len(labels)).tolist(),
            "intercepts": normal(random, len(labels)).tolist(),
        }
        yield with_two_outputs(
            classical(kind, normal(random, 9, 4), classlabels_ints=labels, post_transform=transform, **rows)
        )


def machine(random, kernel, rows, pairs):
    numbers = {"support_vectors": 6 * 3, "coefficients": 6 * rows, "rho": pairs}
    drawn = {name: normal(random, count).tolist() for name, count in numbers.items()}
    return {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 2.0], **drawn}


KERNELS = "LINEAR", "POLY", "RBF", "SIGMOID"


@sampler("SVMRegressor")
def with_each_kernel(kind, random):
    for kernel in KERNELS:
        options = {"n_supports": 6, "one_class": int(kernel == "RBF"), **machine(random, kernel, 1, 1)}
        yield replace(classical(kind, normal(random, 9, 3), **options), atol=1e-5)


@sampler("SVMClassifier")
def with_margins_or_probabilities(kind, random):
    for kernel, counts in zip(KERNELS, ([2, 4], [1, 2, 3], [3, 3], [2, 2, 2]), strict=True):
        pairs = len(counts) * (len(counts) - 1) // 2
        options = machine(random, kernel, len(counts) - 1, pairs)
        options |= {"classlabels_ints": [5, 3, 8][: len(counts)], "vectors_per_class": counts}
        for platt in {}, {"prob_a": [-1.5] * pairs, "prob_b": [0.2] * pairs}:
            yield with_two_outputs(classical(kind, normal(random, 9, 3), **options, **platt))
