"""Ensembles of trees. Every input walks down all of them at once, a level at a time."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prism_passes.dialect.types import FLOAT32, FLOAT64, INT64, Array
from prism_passes.errors import Refusal
from prism_passes.rewrite import Tensor, concat, constant, decomposition, op, require
from prism_passes.rules.classical.features import with_batch_axis
from prism_passes.rules.classical.scores import best_class, labelled, transformed, with_opposite
from prism_passes.rules.idioms import select

# By the number of a node's mode. The next one tests for membership.
_COMPARISONS: list[Callable[[Tensor, Tensor], Tensor]] = [
    operator.le,
    operator.lt,
    operator.ge,
    operator.gt,
    op.Equal,
    lambda a, b: ~op.Equal(a, b),
]
_MEMBER = len(_COMPARISONS)
_AVERAGE, _SUM, _MIN, _MAX = range(4)
_MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
_FUNCTIONS = ["AVERAGE", "SUM", "MIN", "MAX"]


@dataclass(frozen=True)
class _Forest:
    """Each array but `roots` has an entry for every node. A leaf leads to itself."""

    roots: Array
    features: Array
    modes: Array
    splits: Array
    takes_missing: Array
    if_true: Array
    if_false: Array
    weights: Array
    """[nodes, targets], with NaN where a node says nothing of a target."""
    members: Array | None = None

    def scores(self, x: Tensor, function: int) -> Tensor:
        """Over the trees. A target that no tree names gets 0."""
        leaves = self._leaves(x)
        if function in (_SUM, _AVERAGE):
            total = op.Gather(constant(np.nan_to_num(self.weights), x.dtype), leaves).sum(1, keepdims=False)
            return total if function == _SUM else total / len(self.roots)
        sign = 1 if function == _MAX else -1
        signed = np.where(np.isnan(self.weights), -np.inf, sign * self.weights)
        best = op.Gather(constant(signed, x.dtype), leaves).max(1, keepdims=False)
        return select(best > -np.inf, sign * best, 0)

    def _leaves(self, x: Tensor) -> Tensor:
        is_inner = self.if_true != np.arange(self.if_true.size)
        modes = np.unique(self.modes[is_inner]).tolist()
        nodes = constant(self.roots).expand([x.size(0), len(self.roots)])
        children = constant(np.stack([self.if_false, self.if_true], 1).ravel())
        for _ in range(self._depth(is_inner)):
            value = op.GatherElements(x, op.Gather(constant(self.features), nodes), axis=1)
            tests = [self._passes(value, nodes, mode) for mode in modes]
            if len(modes) > 1:
                tests = [test & _flag(self.modes == mode, nodes) for test, mode in zip(tests, modes, strict=True)]
            if self.takes_missing[is_inner].any():
                tests.append(op.IsNaN(value) & _flag(self.takes_missing, nodes))
            nodes = op.Gather(children, 2 * nodes + functools.reduce(operator.or_, tests).cast(INT64))
        return nodes

    def _passes(self, value: Tensor, nodes: Tensor, mode: int) -> Tensor:
        if self.members is None or mode != _MEMBER:
            return _COMPARISONS[mode](value, op.Gather(constant(self.splits, value.dtype), nodes))
        members = op.Gather(constant(self.members, value.dtype), nodes)
        return op.ReduceMax(op.Equal(value.unsqueeze(2), members), [2], keepdims=0)

    def _depth(self, is_inner: Array) -> int:
        level = self.roots
        for depth in range(is_inner.size + 1):
            if not is_inner[level].any():
                return depth
            level = np.union1d(self.if_true[level], self.if_false[level])
        raise Refusal("its nodes form a cycle")


def _flag(table: Array, nodes: Tensor) -> Tensor:
    return op.Gather(constant(table, bool), nodes)


@decomposition("TreeEnsemble", widen=True)
def walked_level_by_level(
    x: Tensor,
    *,
    aggregate_function: int,
    leaf_targetids: list[int],
    leaf_weights: Array,
    membership_values: Array | None,
    n_targets: int | None,
    nodes_falseleafs: list[int],
    nodes_falsenodeids: list[int],
    nodes_featureids: list[int],
    nodes_hitrates: Array | None,
    nodes_missing_value_tracks_true: list[int] | None,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: list[int],
    nodes_truenodeids: list[int],
    post_transform: int,
    tree_roots: list[int],
) -> Tensor:
    """Leaves are numbered after the inner nodes."""
    require(n_targets, "it does not state its number of targets")
    require(not post_transform, "runtimes disagree on its post_transform")
    inner = len(nodes_featureids)
    leaves = inner + np.arange(len(leaf_targetids))

    def for_all(table: Any) -> Array:
        return np.concatenate([table, np.zeros((leaves.size, *np.shape(table)[1:]), np.asarray(table).dtype)])

    if_true, if_false = (
        np.concatenate([np.array(ids) + inner * np.array(is_leaf), leaves])
        for ids, is_leaf in ((nodes_truenodeids, nodes_trueleafs), (nodes_falsenodeids, nodes_falseleafs))
    )
    weights = np.full((inner + leaves.size, n_targets or 0), np.nan)
    weights[leaves, leaf_targetids] = leaf_weights
    members = for_all(_members(membership_values, nodes_modes)) if _MEMBER in nodes_modes else None
    tests = map(for_all, (nodes_featureids, nodes_modes, nodes_splits, nodes_missing_value_tracks_true or [0] * inner))
    features, modes, splits, missing = tests
    forest = _Forest(np.array(tree_roots), features, modes, splits, missing, if_true, if_false, weights, members)
    return forest.scores(x, aggregate_function)


def _members(values: Array | None, modes: Array) -> Array:
    """A row for each node, filled up with NaN, which also ends each node's part of `values`."""
    listed = np.zeros(0) if values is None else values
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)[:-1]
    require(len(sets) == np.sum(modes == _MEMBER), "it does not list the members for each of its nodes")
    table = np.full((modes.size, max(map(len, sets))), np.nan)
    for node, members in zip(np.flatnonzero(modes == _MEMBER), sets, strict=True):
        table[node, : members.size] = members
    return table


def _listed(attributes: dict[str, Any], name: str) -> Array:
    """Doubles come as a tensor."""
    tensor = attributes[f"{name}_as_tensor"]
    return np.ravel(attributes[name] or [] if tensor is None else tensor).astype(FLOAT64)


def _forest(attributes: dict[str, Any], leaf: str, width: int) -> _Forest:
    """From the older operators' lists, in which each tree numbers its own nodes. `leaf` starts the names for leaves."""
    trees, modes = attributes["nodes_treeids"] or [], attributes["nodes_modes"] or []
    require(trees and set(modes) <= {*_MODES, "LEAF"}, "it has no nodes, or nodes of an unknown mode")
    numbers = {node: index for index, node in enumerate(zip(trees, attributes["nodes_nodeids"], strict=True))}

    def children(ids: Sequence[int]) -> Array:
        nodes = enumerate(zip(trees, ids, modes, strict=True))
        return np.array([index if mode == "LEAF" else numbers[tree, child] for index, (tree, child, mode) in nodes])

    if_true, if_false = (children(attributes[f"nodes_{side}nodeids"]) for side in ("true", "false"))
    is_leaf = np.array(modes) == "LEAF"
    roots = np.setdiff1d(np.arange(len(trees)), [if_true[~is_leaf], if_false[~is_leaf]])
    require(len(roots) == len(set(trees)), "a tree of it does not have one root")
    places = [numbers[node] for node in zip(attributes[f"{leaf}_treeids"], attributes[f"{leaf}_nodeids"], strict=True)]
    weights, entries = np.full((len(trees), width), np.nan), (np.array(places), np.array(attributes[f"{leaf}_ids"]))
    weights[entries] = 0
    np.add.at(weights, entries, _listed(attributes, f"{leaf}_weights"))
    return _Forest(
        roots,
        np.where(is_leaf, 0, attributes["nodes_featureids"]),
        np.array([0 if mode == "LEAF" else _MODES.index(mode) for mode in modes]),
        _listed(attributes, "nodes_values"),
        np.array(attributes["nodes_missing_value_tracks_true"] or [0] * len(trees)),
        if_true,
        if_false,
        weights,
    )


def _rows(x: Tensor) -> Tensor:
    return with_batch_axis(x if x.dtype == FLOAT64 else x.cast(FLOAT32))


def _plus_base(scores: Tensor, attributes: dict[str, Any]) -> Tensor:
    base = _listed(attributes, "base_values")
    require(base.size in (0, scores.type.size(1)), "it does not have one base value for each of its scores")
    return scores + base if base.any() else scores


@decomposition("TreeEnsembleRegressor")
def aggregated_leaves(
    x: Tensor, *, aggregate_function: str, n_targets: int | None, post_transform: str, **attributes: Any
) -> Tensor:
    require(n_targets and aggregate_function in _FUNCTIONS, "it does not state its targets, or how to aggregate them")
    require(post_transform == "NONE" or n_targets != 1, "runtimes disagree on the post_transform of one target")
    scores = _forest(attributes, "target", n_targets or 0).scores(_rows(x), _FUNCTIONS.index(aggregate_function))
    return transformed(_plus_base(scores, attributes), post_transform)


@decomposition("TreeEnsembleClassifier")
def votes_of_leaves(
    x: Tensor,
    *,
    classlabels_int64s: list[int] | None,
    classlabels_strings: list[str] | None,
    post_transform: str,
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    """Trees of two classes give one score: a probability if no weight is negative, and else a margin."""
    count, named = len(classlabels_strings or classlabels_int64s or ()), set(attributes["class_ids"] or ())
    is_binary = count == 2 and named == {0}
    require(is_binary or (count > 2 and len(named) == count), "runtimes disagree on classes that its leaves name so")
    forest = _forest(attributes, "class", 1 if is_binary else count)
    scores = _plus_base(forest.scores(_rows(x), _SUM), attributes)
    if not is_binary:
        classes, scores = best_class(scores), transformed(scores, post_transform)
    elif post_transform == "NONE" and np.nanmin(forest.weights) >= 0:
        classes, scores = (scores > 0.5).squeeze(1).cast(INT64), concat([1 - scores, scores], 1)
    else:
        is_margin = post_transform in ("NONE", "LOGISTIC") and np.nanmin(forest.weights) < 0
        require(is_margin, f"runtimes disagree on its post_transform {post_transform} for such weights")
        classes, scores = (scores > 0).squeeze(1).cast(INT64), transformed(with_opposite(scores), post_transform)
    return labelled(classes, classlabels_int64s, classlabels_strings), scores
