"""Linear models, and support vector machines, which are linear in a kernel."""

import itertools

import numpy as np

from prism_passes.dialect.types import FLOAT32, Array
from prism_passes.rewrite import Tensor, constant, decomposition, full, op, require
from prism_passes.rules.classical.features import with_batch_axis
from prism_passes.rules.classical.scores import best_class, labelled, transformed, with_opposite

_LEAST_PROBABILITY = 1e-7
_MOST_SWEEPS = 16
_STOPPING_ERROR = 0.005


@decomposition("LinearRegressor")
def product_plus_intercepts(
    x: Tensor, *, coefficients: list[float] | None, intercepts: list[float] | None, post_transform: str, targets: int
) -> Tensor:
    require(post_transform == "NONE", "runtimes disagree on its post_transform")
    require(targets > 0 and coefficients and len(coefficients) % targets == 0, "it lacks coefficients for some target")
    scores = with_batch_axis(x).cast(FLOAT32) @ np.reshape(coefficients or [], (targets, -1)).T
    return scores + np.array(intercepts) if intercepts else scores


@decomposition("LinearClassifier")
def best_of_products(
    x: Tensor,
    *,
    classlabels_ints: list[int] | None,
    classlabels_strings: list[str] | None,
    coefficients: list[float],
    intercepts: list[float] | None,
    multi_class: int,
    post_transform: str,
) -> tuple[Tensor, Tensor]:
    count = len(classlabels_strings or classlabels_ints or ())
    require(count > 1 and len(intercepts or ()) == count, "runtimes disagree unless it has an intercept for each class")
    scores = product_plus_intercepts(
        x, coefficients=coefficients, intercepts=intercepts, post_transform="NONE", targets=count
    )
    return labelled(best_class(scores), classlabels_ints, classlabels_strings), transformed(scores, post_transform)


def _kernel(x: Tensor, vectors: Array, kind: str, parameters: list[float] | None) -> Tensor:
    """[rows, vectors]."""
    x, (gamma, offset, degree) = with_batch_axis(x).cast(FLOAT32), parameters or (0, 0, 0)
    if kind == "RBF":  # from differences, since the expanded square cancels
        difference = x.unsqueeze(1) - vectors
        return op.Exp(-gamma * (difference * difference).sum(2, keepdims=False))
    require(kind in ("LINEAR", "POLY", "SIGMOID"), f"'{kind}' is not a kernel that it has")
    products = x @ vectors.T
    if kind == "LINEAR":
        return products
    return (
        op.Pow(gamma * products + offset, constant(degree, FLOAT32))
        if kind == "POLY"
        else op.Tanh(gamma * products + offset)
    )


@decomposition("SVMRegressor")
def weighted_kernels(
    x: Tensor,
    *,
    coefficients: list[float] | None,
    kernel_params: list[float] | None,
    kernel_type: str,
    n_supports: int,
    one_class: int,
    post_transform: str,
    rho: list[float] | None,
    support_vectors: list[float] | None,
) -> Tensor:
    require(post_transform == "NONE", "runtimes disagree on its post_transform")
    require(coefficients and rho, "it lacks coefficients or rho")
    features = with_batch_axis(x).cast(FLOAT32)
    if n_supports:
        features = _kernel(x, np.reshape(support_vectors or [], (n_supports, -1)), kernel_type, kernel_params)
    score = features @ np.reshape(coefficients or [], (-1, 1)) + (rho or [0])[0]
    return op.Where(score > 0, constant(1, FLOAT32), -1) if one_class else score


@decomposition("SVMClassifier")
def votes_of_pairs(
    x: Tensor,
    *,
    classlabels_ints: list[int] | None,
    classlabels_strings: list[str] | None,
    coefficients: list[float] | None,
    kernel_params: list[float] | None,
    kernel_type: str,
    post_transform: str,
    prob_a: list[float] | None,
    prob_b: list[float] | None,
    rho: list[float] | None,
    support_vectors: list[float] | None,
    vectors_per_class: list[int] | None,
) -> tuple[Tensor, Tensor]:
    """Each pair of classes has a margin, and gives the first its vote if that is positive."""
    count = len(classlabels_strings or classlabels_ints or ())
    require(
        count > 1 and len(vectors_per_class or ()) == count, "runtimes disagree unless each class has support vectors"
    )
    require(post_transform == "NONE" or count > 2 or prob_a, "runtimes disagree on the post_transform of one margin")
    owners = np.repeat(np.arange(count), vectors_per_class or [])
    rows, pairs = np.reshape(coefficients or [], (count - 1, owners.size)), [*itertools.combinations(range(count), 2)]
    weights = np.stack([rows[j - 1] * (owners == i) + rows[i] * (owners == j) for i, j in pairs], 1)
    kernels = _kernel(x, np.reshape(support_vectors or [], (owners.size, -1)), kernel_type, kernel_params)
    margins = kernels @ weights + np.array(rho)
    first, second = (np.eye(count)[list(side)] for side in zip(*pairs, strict=True))
    votes = (margins > 0).cast(FLOAT32) @ (first - second) + second.sum(0)
    if prob_a:
        wins = op.Sigmoid(-(margins * np.array(prob_a) + np.array(prob_b)))
        scores = _coupled(op.Clip(wins, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), first, second)
    else:
        scores = margins if count > 2 else with_opposite(margins)
    return labelled(best_class(votes), classlabels_ints, classlabels_strings), transformed(scores, post_transform)


def _coupled(wins: Tensor, first: Array, second: Array) -> Tensor:
    """The classes' probabilities from those of the pairs, by the iteration of Wu, Lin and Weng (2004).

    It stops where libsvm does, whose results these are. One that has not stopped by the last sweep is NaN.
    """
    count, losses = first.shape[1], 1 - wins
    diagonal = (losses * losses) @ first + (wins * wins) @ second
    ties = wins * losses

    def gaps(p: Tensor) -> Tensor:
        """Each is 0 at the solution."""
        slopes = diagonal * p - (ties * (p @ second.T)) @ first - (ties * (p @ first.T)) @ second
        return op.Sub((p * slopes).sum(1), slopes)

    def is_settled(p: Tensor) -> Tensor:
        return op.Less(op.Abs(gaps(p)).max(1), _STOPPING_ERROR / count)

    p = full([wins.size(0), count], 1 / count, FLOAT32)
    for _ in range(_MOST_SWEEPS):
        moved = p
        for unit in np.eye(count):
            moved += gaps(moved) / diagonal * unit
            moved /= moved.sum(1)
        p = op.Where(is_settled(p), p, moved)
    return op.Where(is_settled(p), p, np.nan)
