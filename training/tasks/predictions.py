"""Patients as statistics see them, and a model's predictions for them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from eigenslide.core.arrays import Array


@dataclass(frozen=True)
class Patients:
    """What predictions are judged against. Every array has an entry for each patient."""

    ids: Array
    targets: Array
    folds: Array
    """Which model scored each patient."""
    hospitals: Array
    """Names, or empty text where no hospitals are known."""
    clinical: Array
    """Places in `clinical_values`."""
    clinical_values: tuple[str | None, ...]
    covariates: Array
    """As numbers, (patients, columns)."""

    @classmethod
    def of(
        cls,
        targets: Array,
        *,
        ids: Sequence[str] | None = None,
        folds: Array | None = None,
        hospitals: Sequence[str] | None = None,
        clinical: Sequence[str | None] | None = None,
        covariates: Array | None = None,
    ) -> Self:
        count = len(targets)
        clinical = clinical or (None,) * count
        place = {value: index for index, value in enumerate(dict.fromkeys(clinical))}
        return cls(
            ids=np.array(ids or ("",) * count, object),
            targets=targets,
            folds=np.zeros(count, int) if folds is None else folds,
            hospitals=np.array(hospitals or ("",) * count, object),
            clinical=np.array([place[value] for value in clinical], int),
            clinical_values=tuple(place),
            covariates=np.empty((count, 0)) if covariates is None else covariates,
        )

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: Array) -> Self:
        columns = self.ids, self.targets, self.folds, self.hospitals, self.clinical
        ids, targets, folds, hospitals, clinical = (column[rows] for column in columns)
        return type(self)(
            ids, targets, folds, hospitals, clinical, self.clinical_values, self.covariates[rows]
        )

    def in_one_fold(self) -> Self:
        return replace(self, folds=np.zeros_like(self.folds))

    def once(self) -> Array:
        """The weighting, (1, patients), in which each patient counts once."""
        return np.ones((1, len(self)))

    def by_fold(self) -> Array:
        """A weighting for each fold, (folds, patients), in which only its patients count."""
        return np.asarray(self.folds == np.unique(self.folds)[:, None], float)


@dataclass(frozen=True)
class Predictions:
    """A model's answers. Where bag sizes are matched, each sub-bag of a patient is one draw."""

    patients: Patients
    scores: Array
    """(patients, draws, scores), such as each class's probability."""
    calls: Array
    """(patients, draws): the class or group that each score puts a patient in."""
    image_only: Predictions | None = None
    """Without the prior or the covariates, if the model has either."""
    covariates_only: Predictions | None = None

    @classmethod
    def of(cls, patients: Patients, scores: Array) -> Self:
        """Scores that put nobody in a group."""
        return cls(patients, scores, np.zeros(scores.shape[:2], int))

    def __len__(self) -> int:
        return len(self.patients)

    @property
    def draws(self) -> int:
        return int(self.scores.shape[1])

    @property
    def image_alone(self) -> Predictions:
        return self.image_only or self

    def parts(self) -> list[Predictions]:
        """These, then those of the image alone and the covariates alone, where they exist."""
        return [each for each in (self, self.image_only, self.covariates_only) if each is not None]

    def take(self, rows: Array) -> Self:
        parts = (each and each.take(rows) for each in (self.image_only, self.covariates_only))
        return type(self)(self.patients.take(rows), self.scores[rows], self.calls[rows], *parts)
