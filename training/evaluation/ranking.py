"""AUROC and average precision under many weightings of the same patients at once.

`scores` is (patients, draws), with a column for each sub-bag drawn from a patient. `weights` is
(weightings, patients): how often a bootstrap sample holds each patient. Scores are sorted once,
so each weighting costs time linear in the patients. An undefined value is NaN.
"""

import numpy as np

from eigenslide.training.aggregators.bags import Array, blocks


def ratio(top: Array, bottom: Array) -> Array:
    """`top / bottom`, and NaN where there is nothing to divide by."""
    return np.asarray(top / np.where(bottom > 0, bottom, np.nan))


def auroc(scores: Array, positive: Array, weights: Array, folds: Array) -> Array:
    """The share of positive-negative pairs that are in the right order, ties counting half.

    A pair lies within one fold and one draw. Folds are scored by different models, whose offsets
    would bias a pooled curve (Forman and Scholz 2010). Draws are never averaged first, because a
    mean over draws is steadier for a larger bag, and so reveals its size.
    """
    draws = scores.shape[1]
    ranks = np.unique(scores, return_inverse=True)[1].reshape(scores.shape)
    floors = (folds[:, None] * draws + np.arange(draws)) * scores.size
    negative_keys = (floors + ranks)[~positive].ravel()
    order = np.argsort(negative_keys)
    floor, key = floors[positive].ravel(), (floors + ranks)[positive].ravel()
    edges = np.searchsorted(negative_keys[order], [floor, key, key + 1, floor + scores.size])
    negatives = np.flatnonzero(~positive).repeat(draws)[order]
    positives = np.flatnonzero(positive).repeat(draws)

    values = []
    for block in blocks(len(weights), values_each=scores.size):
        by_patient = np.ascontiguousarray(weights[block].T, np.float64)
        counts = np.zeros((len(negatives) + 1, by_patient.shape[1]))
        np.cumsum(by_patient[negatives], axis=0, out=counts[1:])
        first, below, through, last = counts[edges]
        own = by_patient[positives]
        ordered = (own * ((below + through) / 2 - first)).sum(axis=0)
        values.append(ratio(ordered, (own * (last - first)).sum(axis=0)))
    return np.concatenate(values)


def placements(scores: Array, positive: Array, folds: Array) -> tuple[Array, Array]:
    """For each patient, the pairs that it is part of, and how many are in the right order."""
    from scipy.stats import rankdata

    pairs, ordered = np.zeros(len(positive)), np.zeros(len(positive))
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds == fold)
        ranks = rankdata(scores[rows], axis=0)
        for sign in (True, False):
            own = positive[rows] == sign
            below = (ranks[own] - rankdata(scores[rows[own]], axis=0)).mean(axis=1)
            pairs[rows[own]] = (~own).sum()
            ordered[rows[own]] = below if sign else (~own).sum() - below
    return pairs, ordered


def average_precision(scores: Array, positive: Array, weights: Array) -> Array:
    """The area under the precision-recall curve, as scikit-learn sums it, over all draws."""
    descending = -scores.ravel()
    order = np.argsort(descending)
    patients = order // scores.shape[1]
    hits = positive[patients]
    last_tied = np.searchsorted(descending[order], descending[order][hits], side="right") - 1

    values = []
    for block in blocks(len(weights), values_each=scores.size):
        ranked = weights[block][:, patients].astype(np.float64)
        true, called = (np.cumsum(w, axis=1)[:, last_tied] for w in (ranked * hits, ranked))
        own = ranked[:, hits]
        area = ratio((own * true / np.maximum(called, 1)).sum(axis=1), own.sum(axis=1))
        values.append(np.where(ranked[:, ~hits].any(axis=1), area, np.nan))
    return np.concatenate(values)
