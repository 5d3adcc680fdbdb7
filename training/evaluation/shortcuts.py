"""What bag size, hospital and the prior achieve alone, and taking the clue of bag size away."""

from dataclasses import dataclass

import numpy as np

from eigenslide.core.arrays import Array, canonical_order
from eigenslide.training.evaluation.scores import Shortcuts, defined
from eigenslide.training.tasks.metrics import Patients, auroc, discrimination, judged_classes
from eigenslide.training.tasks.priors import Prior

MOST_DRAWS = 16
LEAST_DRAWS = 2
_ENOUGH_SUB_BAGS = 4000
_BINS_LEVEL_SHARE = 0.2

_FOLDS = 5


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


def size_predicts_label(sizes: Array, labels: Array, *, level: float) -> bool:
    """Whether the classes' sizes differ in rank (Kruskal-Wallis) or in shape (chi-squared)."""
    # Scoring and summarising need this module, and not the second that SciPy takes to load.
    from scipy.stats import chi2_contingency, kruskal

    classes, bins = np.unique(labels), size_bins(sizes)
    if len(classes) < 2 or np.ptp(sizes) == 0:
        return False
    counts = [np.bincount(bins[labels == c], minlength=bins.max() + 1) for c in classes]
    return bool(
        kruskal(*(sizes[labels == c] for c in classes)).pvalue < level
        or chi2_contingency(counts).pvalue < level * _BINS_LEVEL_SHARE
    )


def draw_count(patients: int) -> int:
    """Draws average away the luck of sampling. In a large cohort the patients do that."""
    return int(np.clip(_ENOUGH_SUB_BAGS // patients, LEAST_DRAWS, MOST_DRAWS))


def matched_draws(sizes: Array, labels: Array, *, draws: int, seed: int) -> list[Draws]:
    """Sub-bags whose sizes have one distribution in every class, dropping the fewest tiles.

    A patient at some quantile of its class's sizes gets the least size that any class has there.
    """
    rng = np.random.default_rng(seed)
    members = [np.flatnonzero(labels == c) for c in np.unique(labels)]
    quantiles = np.empty((len(sizes), draws))
    for rows in members:
        by_size = np.argsort(sizes[rows, None] + rng.random((len(rows), draws)), axis=0)
        ranks = np.argsort(by_size, axis=0)
        quantiles[rows] = (ranks + rng.random(ranks.shape)) / len(rows)
    at_quantile = [np.sort(sizes[rows])[(quantiles * len(rows)).astype(int)] for rows in members]
    matched, seeds = np.min(at_quantile, axis=0), rng.integers(2**63, size=len(sizes))
    return [Draws(tuple(row), s) for row, s in zip(matched.tolist(), seeds.tolist(), strict=True)]


def shortcuts(patients: Patients, sizes: Array, prior: Prior | None, n_classes: int) -> Shortcuts:
    """Each clue's AUROC within these patients."""
    labels, together = patients.labels, np.zeros(len(patients), int)
    rising = np.concatenate(
        [
            auroc(sizes[:, None], labels == c, np.ones((1, len(labels))), together)
            for c in judged_classes(n_classes)
        ]
    )
    size = np.fmax(rising, 1 - rising).mean()
    # The better of two noisy figures would overstate a relation that isn't there.
    if size_predicts_label(sizes, labels, level=0.05):
        size = np.fmax(size, _by_group(size_bins(sizes), labels, n_classes))

    hospital = np.nan
    if any(patients.hospitals):
        groups = np.unique(patients.hospitals.astype(str), return_inverse=True)[1]
        hospital = _by_group(groups, labels, n_classes)

    clinical = np.nan
    if prior and (prior.kind == "factors" or prior.trend):
        alone = prior.update(np.full((len(labels), 1, n_classes), 1 / n_classes), patients)
        clinical = discrimination(alone, Patients(labels, together, together))[0]
    elif prior:
        clinical = _by_group(patients.clinical, labels, n_classes)
    return Shortcuts(bag_size=defined(size), hospital=defined(hospital), prior=defined(clinical))


def _by_group(groups: Array, labels: Array, n_classes: int) -> float:
    """The cross-validated AUROC of each group's class shares, shrunk toward the cohort's."""
    from sklearn.model_selection import KFold

    if len(labels) < 2 * _FOLDS:
        return np.nan
    shares, folds = np.empty((len(labels), 1, n_classes)), np.empty(len(labels), int)
    splits = KFold(_FOLDS, shuffle=True, random_state=0).split(labels)
    for fold, (train, held) in enumerate(splits):
        counts = np.zeros((groups.max() + 1, n_classes))
        np.add.at(counts, (groups[train], labels[train]), 1)
        counts += counts.sum(axis=0) / len(train)
        shares[held, 0] = (counts / counts.sum(axis=1, keepdims=True))[groups[held]]
        folds[held] = fold
    return float(discrimination(shares, Patients(labels, folds, groups))[0])
