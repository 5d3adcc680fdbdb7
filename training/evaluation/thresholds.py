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


def calibrated_threshold(scores: Array, positive: Array, weights: Array) -> float:
    """For calibrated scores the F1 is best at half its own maximum (Lipton et al. 2014).

    The peak's height is far steadier than its place, which a few patients decide. The place is
    kept where calibration fits so poorly that half the height loses more than a standard error.
    """

    def f1(threshold: float) -> float:
        called = weights * (scores >= threshold).mean(axis=1)
        return float(2 * called[positive].sum() / (called.sum() + positives))

    positives = weights[positive].sum()
    peak = choose_threshold(scores, positive, weights, sensitivity=None)
    best = f1(peak)
    error = np.sqrt(max(best * (1 - best), 0) / positives)
    return best / 2 if f1(best / 2) >= best - error else peak


def predictions(probabilities: Array, threshold: float | None) -> Array:
    """The class of each row of (..., classes) probabilities. Past two classes, the likeliest."""
    if threshold is None:
        return np.asarray(probabilities.argmax(axis=-1))
    return np.asarray(probabilities[..., 1] >= threshold, np.intp)
