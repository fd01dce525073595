"""Comparing the gradients of an export with PyTorch's, although the exporter changed the weights."""

from collections.abc import Iterator, Mapping

import numpy as np

Pair = tuple[np.ndarray, np.ndarray]
"""A weight and its gradient."""


def errors(ours: Mapping[str, Pair], theirs: Mapping[str, Pair]) -> dict[str, float]:
    """For each of PyTorch's weights that the export holds, the relative error of weight times gradient.

    That product stays the same when a BatchNorm's scale is folded into the weight. The parts of a tied weight add up.
    """
    lengths, differences = {}, {}
    for name, (weight, gradient) in theirs.items():
        if parts := [w * g for w, g in _copies(name, weight, ours)]:
            lengths[name] = np.linalg.norm(weight * gradient)
            differences[name] = np.linalg.norm(sum(parts) - weight * gradient)
    # Some gradients are zero but for rounding, as is that of the bias of an attention's keys.
    floor = np.median(list(lengths.values())) / 100
    return {name: float(differences[name] / max(lengths[name], floor)) for name in lengths}


def _copies(name: str, weight: np.ndarray, ours: Mapping[str, Pair]) -> Iterator[Pair]:
    for our_name, (w, g) in ours.items():
        if our_name == name or _same(w, weight):
            yield w, g
        elif _same(w.T, weight):
            yield w.T, g.T


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and a.flat[-1] == b.flat[-1] and np.array_equal(a, b)
