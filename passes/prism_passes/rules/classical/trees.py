"""TreeEnsemble, as look-ups in tables of its nodes. Every input walks down every tree at once."""

import operator
from collections.abc import Callable

import numpy as np

from prism_passes.dialect.types import Array
from prism_passes.errors import Refusal
from prism_passes.rewrite.rule import decomposition
from prism_passes.rewrite.tensor import Tensor, constant, op
from prism_passes.rules.idioms.element_types import select
from prism_passes.rules.idioms.refusals import require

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
    """Leaves are numbered after the inner nodes, and lead to themselves."""
    require(n_targets, "it does not state its number of targets")
    require(not post_transform, "runtimes disagree on its post_transform")
    inner = len(nodes_featureids)
    leaves = inner + np.arange(len(leaf_targetids))
    if_true, if_false = (
        np.concatenate([np.array(ids) + inner * np.array(is_leaf), leaves])
        for ids, is_leaf in ((nodes_truenodeids, nodes_trueleafs), (nodes_falsenodeids, nodes_falseleafs))
    )

    def at(table: Array, nodes: Tensor) -> Tensor:
        for_leaves = np.zeros((leaves.size, *table.shape[1:]), table.dtype)
        return op.Gather(constant(np.concatenate([table, for_leaves])), nodes)

    def passes(value: Tensor, nodes: Tensor, mode: int) -> Tensor:
        if mode != _MEMBER:
            return _COMPARISONS[mode](value, at(nodes_splits.astype(x.dtype), nodes))
        members = at(_members(membership_values, nodes_modes).astype(x.dtype), nodes)
        return op.ReduceMax(op.Equal(value.unsqueeze(2), members), [2], keepdims=0)

    nodes = constant(tree_roots).expand([x.size(0), len(tree_roots)])
    for _ in range(_depth(np.array(tree_roots), if_true, if_false, inner)):
        value = op.GatherElements(x, at(np.array(nodes_featureids), nodes), axis=1)
        is_true = op.IsNaN(value) & at(np.array(nodes_missing_value_tracks_true or [0] * inner, bool), nodes)
        for mode in np.unique(nodes_modes).tolist():
            is_true = is_true | (passes(value, nodes, mode) & at(nodes_modes == mode, nodes))
        nodes = op.Where(is_true, op.Gather(constant(if_true), nodes), op.Gather(constant(if_false), nodes))
    leaf = (nodes - inner).unsqueeze(2)
    is_target = op.Equal(op.Gather(constant(leaf_targetids), leaf), np.arange(n_targets or 0))
    return _aggregated(op.Gather(constant(leaf_weights, x.dtype), leaf), is_target, aggregate_function)


def _depth(roots: Array, if_true: Array, if_false: Array, inner: int) -> int:
    level = roots
    for depth in range(inner + 1):
        if level.min() >= inner:
            return depth
        level = np.union1d(if_true[level], if_false[level])
    raise Refusal("its nodes form a cycle")


def _members(values: Array | None, modes: Array) -> Array:
    """A row for each node, filled up with NaN, which also ends each node's part of `values`."""
    listed = np.zeros(0) if values is None else values
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)[:-1]
    require(len(sets) == np.sum(modes == _MEMBER), "it does not list the members for each of its nodes")
    table = np.full((modes.size, max(map(len, sets))), np.nan)
    for node, members in zip(np.flatnonzero(modes == _MEMBER), sets, strict=True):
        table[node, : members.size] = members
    return table


def _aggregated(weights: Tensor, is_target: Tensor, function: int) -> Tensor:
    """Over the trees. A target that no tree names gets 0."""
    if function in (_SUM, _AVERAGE):
        total = select(is_target, weights, 0).sum(1, keepdims=False)
        return total if function == _SUM else total / weights.size(1).cast(total.dtype)
    sign = 1 if function == _MAX else -1
    best = sign * select(is_target, sign * weights, -np.inf).max(1, keepdims=False)
    return select(op.ReduceMax(is_target, [1], keepdims=0), best, 0)
