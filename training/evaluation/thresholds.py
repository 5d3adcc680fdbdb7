"""The operating point of a two-class model: a patient at or above it is called positive."""

import numpy as np

from eigenslide.training.aggregators.bags import Array


def choose_threshold(
    scores: Array, positive: Array, weights: Array, *, sensitivity: float | None
) -> float:
    """The threshold of best F1, or the highest that reaches `sensitivity`.

    `scores` is (patients, draws). The threshold lies midway between two scores, so that rounding
    can't move a patient across it.
    """
    draws = scores.shape[1]
    levels, level = np.unique(scores.ravel(), return_inverse=True)
    called = np.bincount(level, weights.repeat(draws))[::-1].cumsum()
    true = np.bincount(level, (weights * positive).repeat(draws))[::-1].cumsum()
    if sensitivity is None:
        chosen = np.argmax(true / (called + true[-1]))
    else:
        chosen = np.argmax(true / true[-1] >= sensitivity)
    return float(np.append(levels[::-1], 0)[chosen : chosen + 2].mean())


def predictions(probabilities: Array, threshold: float | None) -> Array:
    """The class of each row of (..., classes) probabilities. Past two classes, the likeliest."""
    if threshold is None:
        return np.asarray(probabilities.argmax(axis=-1))
    return np.asarray(probabilities[..., 1] >= threshold, np.intp)
