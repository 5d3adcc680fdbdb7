"""Tests of whether two models differ on the same patients. Each gives a two-sided p-value.

None stands for a test that these data leave undefined.
"""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from eigenslide.training.aggregators.bags import Array
from eigenslide.training.evaluation.ranking import placements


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
