"""Noticing that the number of tiles predicts the label, and taking that clue away."""

from dataclasses import dataclass

import numpy as np

from eigenslide.training.aggregators.bags import Array, canonical_order

MOST_DRAWS = 16
LEAST_DRAWS = 2
_ENOUGH_SUB_BAGS = 4000
_BINS_LEVEL_SHARE = 0.2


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
