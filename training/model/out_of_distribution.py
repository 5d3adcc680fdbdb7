"""Whether a slide is like those that a model learned from.

A slide's profile is the mean of some of its tiles. The training profiles are described by a
Gaussian with a few principal axes and equal variance in every other direction.
"""

from typing import NamedTuple, Self

import numpy as np

from eigenslide.core.arrays import Array, mean_tile
from eigenslide.store.feature_set import FeatureSet
from eigenslide.training.aggregators.pooling import usable_scale
from eigenslide.training.aggregators.summaries import principal_components
from eigenslide.training.data.bags import read_thinned
from eigenslide.training.data.dataset import Dataset

MIN_SLIDES, MAX_SLIDES = 15, 300

_MAX_AXES, _SLIDES_PER_AXIS = 16, 5
_PARTS = 5
_USUAL_SHARE, _MARGIN = 0.99, 1.25


class OutOfDistributionDetector(NamedTuple):
    centre: Array
    scale: Array
    axes: Array
    variances: Array
    """Along each axis, and last in every other direction."""
    limit: Array
    """The greatest distance that is still usual, (1,)."""

    @classmethod
    def fit(cls, profiles: Array) -> Self:
        """The limit comes from slides that were left out of the fit, as a new slide is."""
        parts = np.arange(len(profiles)) % _PARTS
        left_out = [
            cls._gaussian(profiles[parts != part]).distances(profiles[parts == part])
            for part in range(_PARTS)
        ]
        limit = _MARGIN * np.quantile(np.concatenate(left_out), [_USUAL_SHARE])
        return cls._gaussian(profiles)._replace(limit=limit)

    def is_outlier(self, profile: Array) -> bool:
        return bool((self.distances(profile[None]) > self.limit).any())

    def distances(self, profiles: Array) -> Array:
        """Mahalanobis distances."""
        standard = (profiles - self.centre) / self.scale
        along = standard @ self.axes.T
        across = np.square(standard - along @ self.axes).sum(axis=1)
        return np.asarray(np.sqrt(np.column_stack([along**2, across]) @ (1 / self.variances)))

    @classmethod
    def _gaussian(cls, profiles: Array) -> Self:
        centre = profiles.mean(axis=0)
        scale = usable_scale(centre, profiles.var(axis=0))
        standard, width = (profiles - centre) / scale, profiles.shape[1]
        count = min(_MAX_AXES, len(profiles) // _SLIDES_PER_AXIS, width - 1)
        _, axes, spreads = principal_components(standard, count)
        rest = (standard.var(axis=0).sum() - np.square(spreads).sum()) / (width - len(axes))
        variances = np.maximum(np.append(spreads**2, rest), np.finfo(np.float16).eps)
        return cls(centre, scale, axes, variances, np.full(1, np.inf))


def fit_detector(
    train: Dataset, folds: Array, features: FeatureSet, *, seed: int
) -> OutOfDistributionDetector | None:
    """None for tile probabilities, which say nothing of a slide's look, and for too few slides."""
    # A fine-tuned network's vectors of the patients that it trained on are not like new ones.
    fair = train.take(folds == 0) if features.recipe.folds else train
    slides = [record for patient in fair.patient_ids for record in fair.slides[patient]]
    if features.recipe.holds == "probabilities" or len(slides) < MIN_SLIDES:
        return None
    chosen = np.random.default_rng(seed).permutation(len(slides))[:MAX_SLIDES]
    samples = read_thinned(features, [slides[index] for index in chosen])
    return OutOfDistributionDetector.fit(np.stack([mean_tile(sample) for sample in samples]))
