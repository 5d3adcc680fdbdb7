"""Labelled patients."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

Split = Literal["train", "val", "test"]

UNKNOWN_HOSPITAL = "unknown"
NO_FOLD = -1


@dataclass(frozen=True, eq=False)
class Cohort:
    """One entry for each patient in every sequence, in order of patient id."""

    patient_ids: tuple[str, ...]
    labels: NDArray[np.int64]
    """Places in `classes`."""
    classes: tuple[str, ...]
    """Of two classes, the second is the positive one."""
    hospitals: tuple[str, ...] | None = None
    clinical: tuple[str | None, ...] | None = None
    """What the prior reads: "left" or "right", or the prior column's text. None is unknown."""
    splits: tuple[Split, ...] | None = None
    folds: NDArray[np.int64] | None = None
    """The user's folds, numbered from 0. Test patients have `NO_FOLD`."""
    excluded: Mapping[str, str] = field(default_factory=dict)
    """The table's other patients, each with the reason."""
    slide_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Each patient's slides, where the tables list them."""
    samples: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The TCGA samples that a patient's label is about. Absent, it is about the whole patient."""
    id_column: str = ""
    notes: tuple[str, ...] = ()
    """Choices that were made in reading the table, for the user to see."""

    def __len__(self) -> int:
        return len(self.patient_ids)

    def class_counts(self) -> dict[str, int]:
        counts = np.bincount(self.labels, minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def take(self, indices: Iterable[int] | NDArray[np.integer] | NDArray[np.bool_]) -> Self:
        """The patients at `indices`, in that order, or those that a mask selects."""
        chosen = np.asarray(list(indices))
        at = np.flatnonzero(chosen) if chosen.dtype == bool else chosen.astype(np.int64)

        def pick(values: tuple[T, ...]) -> tuple[T, ...]:
            return tuple(values[index] for index in at.tolist())

        return replace(
            self,
            patient_ids=pick(self.patient_ids),
            labels=self.labels[at],
            hospitals=None if self.hospitals is None else pick(self.hospitals),
            clinical=None if self.clinical is None else pick(self.clinical),
            splits=None if self.splits is None else pick(self.splits),
            folds=None if self.folds is None else self.folds[at],
        )
