"""Who each fold's tile classifier learns from."""

from collections.abc import Sequence

import numpy as np

from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.records import SlideRecord
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.cohorts.cohort import Cohort
from eigenslide.training.finetuning.settings import FoldSettings
from eigenslide.training.folds import assign_folds, set_test_aside
from eigenslide.training.learned_folds import without_val_split
from eigenslide.training.sample import Notes, Sample
from eigenslide.training.slides_as_patients import checked_sample


def divide(
    cohort: Cohort, slides: FeatureSet | Sequence[SlideRecord], settings: FoldSettings, notes: Notes
) -> tuple[Sample, Array]:
    """The patients outside the test split, and the fold of each."""
    seen, _ = set_test_aside(checked_sample(cohort, slides, settings, notes))
    seen = without_val_split(seen, notes)
    return seen, assign_folds(
        seen, notes, count=settings.folds, by_hospital=settings.hospital_folds, seed=settings.seed
    )


def set_aside(labels: Array, eligible: Array, *, share: float, seed: int) -> Array:
    """A share of each class's eligible patients, as a mask. Nobody, if a class has one alone."""
    rng, chosen = np.random.default_rng(seed), np.zeros(len(labels), bool)
    members = [np.flatnonzero(eligible & (labels == c)) for c in np.unique(labels)]
    if share and min(map(len, members)) > 1:
        for rows in members:
            chosen[rng.permutation(rows)[: max(1, int(share * len(rows)))]] = True
    return chosen
