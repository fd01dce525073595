"""The two losses in float64, one position at a time, sharing nothing with the product."""

import math

import numpy as np

# Relative error allowed by element type: a few units in the last place, or one rounding for the half types.
RTOL = {"float64": 1e-13, "float32": 3e-6, "float16": 1e-3, "bfloat16": 8e-3}


def log_softmax(row):
    if np.isnan(row).any() or not np.isfinite(row.max()):
        return np.full(row.shape, math.nan)
    shifted = row - row.max()
    return shifted - math.log1p(math.fsum(np.exp(np.delete(shifted, row.argmax()))))


def expected_loss(x, t, w=None, *, reduction="mean", ignore_index=None, normalize=True):
    """The loss, and the log-probabilities."""
    log_prob = np.moveaxis(x.astype("f8"), 1, -1).copy()
    losses, weights = np.zeros(t.shape), np.zeros(t.shape)
    for position in np.ndindex(t.shape):
        if normalize:
            log_prob[position] = log_softmax(log_prob[position])
        if (label := int(t[position])) != ignore_index:
            assert 0 <= label < x.shape[1]
            weights[position] = 1 if w is None else float(w[label])
            losses[position] = -log_prob[position][label] * weights[position]
    with np.errstate(invalid="ignore"):
        loss = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]
    return np.asarray(loss), np.moveaxis(log_prob, -1, 1)


def expected_gradient(dy, log_prob, t, w=None, *, reduction="mean", ignore_index=None):
    """Of the cross-entropy by its scores."""
    rows, gradient = np.moveaxis(log_prob.astype("f8"), 1, -1), np.zeros((*t.shape, log_prob.shape[1]))
    counted = [position for position in np.ndindex(t.shape) if t[position] != ignore_index]
    weights = {position: 1 if w is None else float(w[t[position]]) for position in counted}
    for position in counted:
        upstream = float(dy[position] if reduction == "none" else dy)
        gradient[position] = np.exp(rows[position])
        gradient[position][t[position]] -= 1
        gradient[position] *= weights[position] * upstream / (sum(weights.values()) if reduction == "mean" else 1)
    return np.moveaxis(gradient, -1, 1)
