"""Tests of whether two models differ on the same patients. Each gives a two-sided p-value.

None stands for a test that these data leave undefined.
"""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from eigenslide.training.aggregators.bags import Array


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


def delong(positive: Array, scores_a: Array, scores_b: Array) -> float | None:
    """For two AUROCs (DeLong, DeLong and Clarke-Pearson 1988), by ranks (Sun and Xu 2014)."""
    if min(positive.sum(), (~positive).sum()) < 2:
        return None
    by_class = [
        _placements(scores_a, members) - _placements(scores_b, members)
        for members in (positive, ~positive)
    ]
    difference = by_class[0].mean()
    variance = sum(each.var(ddof=1) / len(each) for each in by_class)
    if variance < 1e-24:
        return 1.0 if abs(difference) < 1e-12 else None
    return float(2 * stats.norm.sf(abs(difference) / np.sqrt(variance)))


def _placements(scores: Array, members: Array) -> Array:
    """For each member of a class, the share of the other class that scores below it."""
    below = stats.rankdata(scores)[members] - stats.rankdata(scores[members])
    return np.asarray(below / (~members).sum())
