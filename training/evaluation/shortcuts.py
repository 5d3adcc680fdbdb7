"""What bag size, hospital and the prior achieve alone, and taking the clue of bag size away."""

from dataclasses import dataclass, replace

import numpy as np

from eigenslide.core.arrays import Array, canonical_order
from eigenslide.training.evaluation.scores import Shortcuts
from eigenslide.training.tasks.base import Task
from eigenslide.training.tasks.metrics import defined
from eigenslide.training.tasks.predictions import Patients
from eigenslide.training.tasks.priors import Prior

MAX_DRAWS = 16
MIN_DRAWS = 2
_ENOUGH_SUB_BAGS = 4000
_BINS_LEVEL_SHARE = 0.2

_FOLDS = 5
_TESTED_STRATA = 4


@dataclass(frozen=True)
class Draws:
    """The sub-bags of one patient."""

    sizes: tuple[int, ...]
    seed: int

    def rows(self, features: Array) -> list[Array]:
        """Each sub-bag's tiles. They are chosen by content, so the bag's order changes nothing."""
        order, rng = canonical_order(features), np.random.default_rng(self.seed)
        return [order[np.sort(rng.choice(len(order), size, replace=False))] for size in self.sizes]


def size_bins(sizes: Array) -> Array:
    """Group similar sizes, in bins narrow enough to show a relation that rises and falls."""
    count = int(np.clip(np.sqrt(len(sizes)), 2, 50))
    edges = np.quantile(sizes, np.linspace(0, 1, count + 1)[1:], method="lower")
    levels = np.unique(sizes)
    bins = np.searchsorted(levels if len(levels) <= count else edges, sizes)
    return np.unique(bins, return_inverse=True)[1]


def size_predicts(task: Task, targets: Array, sizes: Array, *, level: float) -> bool:
    """Whether the strata's sizes differ in rank (Kruskal-Wallis) or in shape (chi-squared)."""
    # Scoring and summarising need this module, and not the second that SciPy takes to load.
    from scipy.stats import chi2_contingency, kruskal

    strata = task.strata(targets, _TESTED_STRATA).codes
    kinds, bins = np.unique(strata), size_bins(sizes)
    if len(kinds) < 2 or np.ptp(sizes) == 0:
        return False
    counts = [np.bincount(bins[strata == c], minlength=bins.max() + 1) for c in kinds]
    return bool(
        kruskal(*(sizes[strata == c] for c in kinds)).pvalue < level
        or chi2_contingency(counts).pvalue < level * _BINS_LEVEL_SHARE
    )


def draw_count(patients: int) -> int:
    """Draws average away the luck of sampling. In a large cohort the patients do that."""
    return int(np.clip(_ENOUGH_SUB_BAGS // patients, MIN_DRAWS, MAX_DRAWS))


def matched_draws(sizes: Array, strata: Array, *, draws: int, seed: int) -> list[Draws]:
    """Sub-bags whose sizes have one distribution in every stratum, dropping the fewest tiles.

    A patient at some quantile of its stratum's sizes gets the least size that any has there.
    """
    rng = np.random.default_rng(seed)
    members = [np.flatnonzero(strata == c) for c in np.unique(strata)]
    quantiles = np.empty((len(sizes), draws))
    for rows in members:
        by_size = np.argsort(sizes[rows, None] + rng.random((len(rows), draws)), axis=0)
        ranks = np.argsort(by_size, axis=0)
        quantiles[rows] = (ranks + rng.random(ranks.shape)) / len(rows)
    at_quantile = [np.sort(sizes[rows])[(quantiles * len(rows)).astype(int)] for rows in members]
    matched, seeds = np.min(at_quantile, axis=0), rng.integers(2**63, size=len(sizes))
    return [Draws(tuple(row), s) for row, s in zip(matched.tolist(), seeds.tolist(), strict=True)]


def shortcuts(task: Task, patients: Patients, sizes: Array, prior: Prior | None) -> Shortcuts:
    """Each clue's main metric within these patients."""
    from scipy.stats import rankdata

    patients, ideal = patients.in_one_fold(), task.ideal_scores(patients.targets)

    def alone(scores: Array) -> float:
        return float(task.main_score(scores[:, None], patients, patients.once())[0])

    ranks = rankdata(sizes) - (len(sizes) + 1) / 2
    size = alone(ranks[:, None] * np.where(ranks @ ideal < 0, -1, 1))
    # The better of two noisy figures would overstate a relation that isn't there.
    if size_predicts(task, patients.targets, sizes, level=0.05):
        size = np.fmax(size, _by_group(task, patients, size_bins(sizes)))
    hospital = clinical = np.nan
    if any(patients.hospitals):
        hospital = _by_group(task, patients, np.unique(patients.hospitals, return_inverse=True)[1])
    if prior and (prior.kind == "factors" or prior.trend):
        clinical = alone(prior.update(np.full_like(ideal, ideal.mean())[:, None], patients)[:, 0])
    elif prior:
        clinical = _by_group(task, patients, patients.clinical)
    return Shortcuts(bag_size=defined(size), hospital=defined(hospital), prior=defined(clinical))


def _by_group(task: Task, patients: Patients, groups: Array) -> float:
    """The cross-validated score of each group's mean target, shrunk toward the cohort's."""
    from sklearn.model_selection import KFold

    if len(patients) < 2 * _FOLDS:
        return np.nan
    ideal = task.ideal_scores(patients.targets)
    scores, folds = np.empty_like(ideal), np.empty(len(patients), int)
    splits = KFold(_FOLDS, shuffle=True, random_state=0).split(ideal)
    for fold, (train, held) in enumerate(splits):
        sums = np.zeros((groups.max() + 1, ideal.shape[1]))
        np.add.at(sums, groups[train], ideal[train])
        counts = np.bincount(groups[train], minlength=len(sums))[:, None]
        scores[held] = ((sums + ideal[train].mean(axis=0)) / (counts + 1))[groups[held]]
        folds[held] = fold
    return float(
        task.main_score(scores[:, None], replace(patients, folds=folds), patients.once())[0]
    )
