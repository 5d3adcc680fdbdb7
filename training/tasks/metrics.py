"""The arithmetic of metrics, under many weightings of the same patients at once.

`scores` is (patients, draws), with a column for each sub-bag drawn from a patient. `weights` is
(weightings, patients): how often a bootstrap sample holds each patient. An undefined value is NaN,
and an undefined test gives None. Every p-value is two-sided.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from eigenslide.core.arrays import Array, blocks
from eigenslide.core.settings import Frozen
from eigenslide.training.tasks.predictions import Patients, Predictions

INTERVAL_PERCENTILES = (2.5, 97.5)
_TEST_SAMPLES = 2000


class Metric(NamedTuple):
    title: str
    low: float = 0
    high: float = 1
    higher_is_better: bool = True
    one_sided: bool = False
    """It is about some of the patients, so a model that ignores the others would do best."""


class Difference(Frozen):
    test: str
    measure: str
    first: float | None
    second: float | None
    p_value: float | None


def defined(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def resamples(patients: int, count: int, seed: int) -> Array:
    """How often each of `count` bootstrap samples holds each patient, (count, patients)."""
    rng = np.random.default_rng(seed)
    samples = (rng.integers(patients, size=patients) for _ in range(count))
    return np.stack([np.bincount(s, minlength=patients).astype(np.float32) for s in samples])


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


def judged_classes(n_classes: int) -> list[int]:
    """Of two classes the positive one. More are each judged against the rest."""
    return [1] if n_classes == 2 else list(range(n_classes))


def in_mixed_folds(strata: Array, folds: Array) -> Array:
    """Which patients share their fold with another kind of patient, and so can be ranked."""
    return np.isin(folds, [fold for fold in np.unique(folds) if np.ptp(strata[folds == fold])])


def mean_auroc(probabilities: Array, patients: Patients, weights: Array) -> Array:
    """Of (patients, draws, classes) probabilities, over the judged classes."""
    each = [
        auroc(probabilities[..., c], patients.targets == c, weights, patients.folds)
        for c in judged_classes(probabilities.shape[-1])
    ]
    return np.asarray(np.mean(each, axis=0))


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


def correlation(
    scores: Array, values: Array, weights: Array, folds: Array, *, of_ranks: bool
) -> Array:
    """Pearson's, or with `of_ranks` Spearman's, within each fold and draw, as the AUROC is.

    Scores that are all alike have no correlation with values that differ.
    """
    sums = np.zeros((3, len(weights)))
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds == fold)
        own = weights[:, rows].astype(np.float64)
        y = _centred(values[rows], own, of_ranks=of_ranks)
        for draw in scores[rows].T:
            x = _centred(draw, own, of_ranks=of_ranks)
            sums += [np.einsum("wp,wp,wp->w", own, a, b) for a, b in ((x, y), (x, x), (y, y))]
    together, of_scores, of_values = sums
    return np.asarray(
        ratio(together, np.sqrt(np.where(of_scores, of_scores, 1) * of_values)).clip(-1, 1)
    )


def _centred(values: Array, weights: Array, *, of_ranks: bool) -> Array:
    """Less their mean under each weighting. Ranks are shares, so that folds of any size agree."""
    total = np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
    if not of_ranks:
        # From one of the values that count, so that equal values give exactly 0.
        values = values - values[weights.argmax(axis=1), None]
        return np.asarray(values - (weights * values).sum(axis=1, keepdims=True) / total)
    order = np.argsort(values)
    below = np.zeros((len(weights), len(values) + 1))
    np.cumsum(weights[:, order], axis=1, out=below[:, 1:])
    first, last = (np.searchsorted(values[order], values, side) for side in ("left", "right"))
    return np.asarray((below[:, first] + below[:, last]) / (2 * total) - 0.5)


def concordance(risks: Array, times: Array, events: Array, weights: Array, folds: Array) -> Array:
    """Harrell's C, within each fold and draw: how often the earlier event has the higher risk.

    A pair counts if the earlier time is an event, or if an event ties with a censored time. Tied
    risks count half.
    """
    ordered, pairs = np.zeros((2, len(weights)))
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds == fold)
        own, firsts = weights[:, rows].astype(np.float32), rows[events[rows]]
        for first in (firsts[block] for block in blocks(len(firsts), values_each=len(rows))):
            later = times[rows] > times[first, None]
            later |= (times[rows] == times[first, None]) & ~events[rows]
            lead = np.zeros(later.shape, np.float32)
            for draw in risks.T:
                lead += np.sign(draw[first, None] - draw[rows])
            counts = later.astype(np.float32)
            pairs += (weights[:, first] * (own @ counts.T)).sum(axis=1)
            ordered += (weights[:, first] * (own @ (counts * lead).T)).sum(axis=1)
    return np.asarray((1 + ratio(ordered / risks.shape[1], pairs)) / 2)


def paired_t_test(a: Sequence[float], b: Sequence[float]) -> float | None:
    """Over folds, as Hezi et al. do. Folds share training patients, so it errs on the bold side."""
    from scipy.stats import ttest_1samp

    differences = np.subtract(a, b)
    differences = differences[np.isfinite(differences)]
    if len(differences) < 2 or np.ptp(differences) < 1e-12:
        return None
    return float(ttest_1samp(differences, 0).pvalue)


def mcnemar(correct_a: Array, correct_b: Array) -> float | None:
    """The exact test, on the patients that only one of the models calls rightly."""
    from scipy.stats import binomtest

    only_a, only_b = int((correct_a & ~correct_b).sum()), int((correct_b & ~correct_a).sum())
    if not len(correct_a):
        return None
    return float(binomtest(only_a, only_a + only_b).pvalue) if only_a + only_b else 1.0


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
    return float(2 * ndtr(-abs(difference) / np.sqrt(variance)))


def bootstrap_test(
    title: str,
    metric: Callable[[Predictions, Array], Array],
    first: Predictions,
    second: Predictions,
) -> Difference:
    """Of any metric, by the spread of its difference over bootstrap samples that both share."""
    weights = np.vstack([first.patients.once(), resamples(len(first), _TEST_SAMPLES, seed=0)])
    a, b = metric(first, weights), metric(second, weights)
    difference, error = abs(a[0] - b[0]), np.nanstd(a[1:] - b[1:])
    p_value = 2 * ndtr(-difference / error) if error > 0 else np.nan if difference else 1
    return Difference(
        test="paired bootstrap",
        measure=title,
        first=defined(a[0]),
        second=defined(b[0]),
        p_value=defined(p_value),
    )


def roc_within(truth: Array, scores: Array, models: Array) -> tuple[Array, Array]:
    """The mean of each model's own ROC curve, weighted so that its area is the AUROC."""
    from sklearn.metrics import roc_curve

    each = [(truth[models == m], scores[models == m]) for m in np.unique(models)]
    pairs = np.array([own.sum() * (~own).sum() for own, _ in each])
    own_curves = [roc_curve(*own)[:2] for own, count in zip(each, pairs, strict=True) if count]
    if not own_curves:
        return np.empty(0), np.empty(0)
    # Just before and just after each corner, so that vertical steps stay vertical.
    corners = np.unique(np.concatenate([x for x, _ in own_curves]))
    x = (corners[:, None] + (-1e-9, 1e-9)).ravel()
    heights = [np.interp(x, *curve) for curve in own_curves]
    return x.clip(0, 1), np.average(heights, axis=0, weights=pairs[pairs > 0])
