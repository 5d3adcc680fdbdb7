"""Classification metrics under many weightings of the same patients. Undefined values are NaN.

`scores` is (patients, draws), with a column for each sub-bag drawn from a patient. `weights` is
(weightings, patients): how often a bootstrap sample holds each patient. Scores are sorted once,
so each weighting costs time linear in the patients. An undefined value is NaN.

With two classes a metric is about the positive one. With more, it is the mean over the classes,
each against the rest.

None stands for a test that these data leave undefined.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy import stats

from eigenslide.core.arrays import Array, blocks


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


@dataclass(frozen=True)
class Patients:
    """What scores are judged against. Every array has an entry for each patient."""

    labels: Array
    folds: Array
    """Which model scored each patient."""
    clinical: Array
    """Places in `clinical_values`."""
    clinical_values: tuple[str | None, ...] = (None,)
    hospitals: Array = field(default_factory=lambda: np.empty(0, object))

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Array) -> Self:
        hospitals = self.hospitals[rows] if len(self.hospitals) else self.hospitals
        columns = self.labels[rows], self.folds[rows], self.clinical[rows]
        return type(self)(*columns, self.clinical_values, hospitals)


@dataclass(frozen=True)
class Calls:
    """A model's answers for each draw of each patient."""

    probabilities: Array
    """(patients, draws, classes)."""
    predictions: Array
    """(patients, draws)."""

    def take(self, rows: Array) -> Self:
        return type(self)(self.probabilities[rows], self.predictions[rows])


def judged_classes(n_classes: int) -> list[int]:
    return [1] if n_classes == 2 else list(range(n_classes))


def discrimination(probabilities: Array, patients: Patients, weights: Array | None = None) -> Array:
    """The AUROC of (patients, draws, classes) probabilities under each weighting."""
    weights = np.ones((1, len(patients))) if weights is None else weights
    each = [
        auroc(probabilities[..., c], patients.labels == c, weights, patients.folds)
        for c in judged_classes(probabilities.shape[-1])
    ]
    return np.asarray(np.mean(each, axis=0))


def measure(calls: Calls, patients: Patients, weights: Array) -> dict[str, Array]:
    """Every metric, by name, under each weighting."""
    n_classes = calls.probabilities.shape[-1]
    judged, one_hot = judged_classes(n_classes), np.eye(n_classes)
    truth, shares = one_hot[patients.labels], one_hot[calls.predictions].mean(axis=1)
    actual, called, right = weights @ truth, weights @ shares, weights @ (truth * shares)
    total = actual.sum(axis=1, keepdims=True)
    cleared = weights @ ((1 - truth) * (1 - shares))
    sensitivity = ratio(right, actual)
    accuracy = ratio(right, total).sum(axis=1)
    chance = ratio(actual * called, total**2).sum(axis=1)
    by_class = {
        "f1": ratio(2 * right, (actual + called) * (actual > 0)),
        "sensitivity": sensitivity,
        "specificity": ratio(cleared, total - actual),
        "npv": ratio(cleared, weights @ (1 - shares)),
    }
    precisions = [
        average_precision(calls.probabilities[..., c], patients.labels == c, weights)
        for c in judged
    ]
    return {
        "auroc": discrimination(calls.probabilities, patients, weights),
        "auprc": np.mean(precisions, axis=0),
        "kappa": ratio(accuracy - chance, (1 - chance) * ((actual > 0).sum(axis=1) > 1)),
        "accuracy": accuracy,
        "balanced_accuracy": sensitivity.mean(axis=1),
        **{name: values[:, judged].mean(axis=1) for name, values in by_class.items()},
    }


def paired_t_test(a: Sequence[float], b: Sequence[float]) -> float | None:
    """Over folds, as Hezi et al. do. Folds share training patients, so it errs on the bold side."""
    differences = np.subtract(a, b)
    differences = differences[np.isfinite(differences)]
    if len(differences) < 2 or np.ptp(differences) < 1e-12:
        return None
    return float(stats.ttest_1samp(differences, 0).pvalue)


def mcnemar(correct_a: Array, correct_b: Array) -> float | None:
    """The exact test, on the patients that only one of the models calls rightly."""
    only_a, only_b = int((correct_a & ~correct_b).sum()), int((correct_b & ~correct_a).sum())
    if not len(correct_a):
        return None
    return float(stats.binomtest(only_a, only_a + only_b).pvalue) if only_a + only_b else 1.0


def delong(
    positive: Array, scores: tuple[Array, Array], folds: tuple[Array, Array]
) -> float | None:
    """For two AUROCs (DeLong, DeLong and Clarke-Pearson 1988), by ranks (Sun and Xu 2014).

    Each model's scores are (patients, draws), and its pairs lie within one of its own folds.
    """
    aurocs, influences = [], []
    for own, own_folds in zip(scores, folds, strict=True):
        pairs, ordered = placements(own, positive, own_folds)
        if min(np.count_nonzero(pairs[members]) for members in (positive, ~positive)) < 2:
            return None
        aurocs.append(ordered.sum() / pairs.sum())
        influences.append((ordered - aurocs[-1] * pairs) / pairs[positive].sum())
    difference, influence = aurocs[0] - aurocs[1], influences[0] - influences[1]
    variance = sum(influence[each].var(ddof=1) * each.sum() for each in (positive, ~positive))
    if variance < 1e-24:
        return 1.0 if abs(difference) < 1e-12 else None
    return float(2 * stats.norm.sf(abs(difference) / np.sqrt(variance)))
