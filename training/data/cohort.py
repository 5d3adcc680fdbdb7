"""From a clinical table to labelled patients."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.table_files import name_key
from eigenslide.core.tables import Table, is_missing
from eigenslide.training.cohorts.hospitals import read_hospitals
from eigenslide.training.cohorts.patients import (
    PatientTable,
    read_sides,
    read_slide_names,
    read_texts,
    read_values,
    samples_of_rows,
)
from eigenslide.training.cohorts.settings import LabelSettings
from eigenslide.training.cohorts.slide_types import preferred_sample
from eigenslide.training.cohorts.spellings import (
    SPLITS,
    Split,
    natural_order,
    usual_spellings,
    value_key,
)
from eigenslide.training.cohorts.tables import matching, patient_table, read_tables
from eigenslide.training.tasks.base import Strata, Task
from eigenslide.training.tasks.covariates import Covariate, design_matrix
from eigenslide.training.tasks.predictions import Patients
from eigenslide.training.tasks.registry import read_labels

NO_FOLD = -1
NOT_MATCHED = "doesn't match --where"

_LEAK = "a model would be scored on a patient that it learned from, so give each patient one value"


@dataclass(frozen=True, eq=False)
class Cohort:
    """One entry for each patient in every sequence, in order of patient id."""

    patient_ids: tuple[str, ...]
    task: Task
    targets: Array
    hospitals: tuple[str, ...] | None = None
    clinical: tuple[str | None, ...] | None = None
    """What the prior reads: "left" or "right", or the prior column's text. None is unknown."""
    covariates: Mapping[str, tuple[str | None, ...]] = field(default_factory=dict)
    splits: tuple[Split, ...] | None = None
    folds: NDArray[np.int64] | None = None
    """The user's folds, numbered from 0. Test patients have `NO_FOLD`."""
    excluded: Mapping[str, str] = field(default_factory=dict)
    """The table's other patients, each with the reason."""
    other_labels: frozenset[str] = frozenset()
    """Those of them who have a label, but one that the options leave out."""
    slide_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Each patient's slides, where the tables list them."""
    samples: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The TCGA samples that a patient's label is about. Absent, it is about the whole patient."""
    id_column: str = ""
    notes: tuple[str, ...] = ()
    """Choices that were made in reading the table, for the user to see."""
    task_notes: tuple[str, ...] = ()
    """Those of them that shaped the task, which a trained model has settled already."""

    def __len__(self) -> int:
        return len(self.patient_ids)

    def counts(self) -> dict[str, int]:
        return self.task.counts(self.targets)

    @cached_property
    def strata(self) -> Strata:
        return self.task.strata(self.targets)

    def in_split(self, split: Split) -> Array:
        return np.array([own == split for own in self.splits or ["train"] * len(self)])

    def patients(
        self, folds: Array | None = None, covariates: Sequence[Covariate] = ()
    ) -> Patients:
        return Patients.of(
            self.targets,
            ids=self.patient_ids,
            folds=folds,
            hospitals=self.hospitals,
            clinical=self.clinical,
            covariates=design_matrix(covariates, self.covariates, len(self)),
        )

    def take(self, indices: Iterable[int] | NDArray[np.integer] | NDArray[np.bool_]) -> Self:
        """The patients at `indices`, in that order, or those that a mask selects."""
        chosen = np.asarray(list(indices))
        at = np.flatnonzero(chosen) if chosen.dtype == bool else chosen.astype(np.int64)

        def pick[T](values: tuple[T, ...]) -> tuple[T, ...]:
            return tuple(values[index] for index in at.tolist())

        return replace(
            self,
            patient_ids=pick(self.patient_ids),
            targets=self.targets[at],
            hospitals=None if self.hospitals is None else pick(self.hospitals),
            clinical=None if self.clinical is None else pick(self.clinical),
            covariates={name: pick(values) for name, values in self.covariates.items()},
            splits=None if self.splits is None else pick(self.splits),
            folds=None if self.folds is None else self.folds[at],
        )


def read_cohort(tables: str | Sequence[str], settings: LabelSettings) -> Cohort:
    """Read the patients who have a label. Show `notes` to the user: they say what was chosen."""
    listed = _read_patients(tables, settings)
    everyone = matching(listed, settings.where) if settings.where else listed
    table = everyone.table
    cells, samples = table.cells(settings.target), samples_of_rows(table, everyone.id_column)
    everyone, notes = _one_sample_where_they_differ(everyone, samples, settings)
    task, labels, label_notes, reasons = read_labels(everyone, settings)
    excluded = {
        patient: reasons.get(patient)
        or _why_unlabelled(settings.target, [cells[row].strip() for row in rows])
        for patient, rows in everyone.rows.items()
        if patient not in labels
    }
    excluded |= {patient: NOT_MATCHED for patient in listed.rows if patient not in everyone.rows}
    patients = everyone.without(excluded)

    splits = read_splits(patients, settings.split_column) if settings.split_column else None
    if splits is not None:
        excluded |= {p: "no split" for p in patients.rows if p not in splits}
    tested = {patient for patient, split in (splits or {}).items() if split == "test"}
    folds = _read_folds(patients, settings.fold_column, tested) if settings.fold_column else None
    if folds is not None:
        excluded = {p: "no fold" for p in patients.rows if p not in folds} | excluded
    patients = everyone.without(excluded)

    ids = tuple(patients.rows)
    kept, training = [labels[p] for p in ids], [labels[p] for p in ids if p not in tested]
    task, task_notes = task.for_labels(kept, training, settings.target)
    hospitals, hospital_notes = read_hospitals(
        patients, settings, taken=[table.column(settings.target)]
    )
    covariates = {
        column: tuple(map(read_values(patients, column).get, ids))
        for column in map(table.column, settings.covariate)
    }
    notes += [
        f"covariate {name!r} is missing for {values.count(None):,} of {len(ids):,} patients"
        for name, values in covariates.items()
        if None in values
    ]
    return Cohort(
        patient_ids=ids,
        task=task,
        targets=task.targets(kept),
        hospitals=hospitals,
        clinical=_read_prior_values(patients, settings),
        covariates=covariates,
        splits=None if splits is None else tuple(splits[patient] for patient in ids),
        folds=None if folds is None else np.array([folds[p] for p in ids], dtype=np.int64),
        excluded=dict(sorted(excluded.items())),
        other_labels=frozenset(
            patient
            for patient, rows in everyone.rows.items()
            if patient not in labels and not all(is_missing(cells[row]) for row in rows)
        ),
        slide_names=read_slide_names(
            replace(listed, rows=listed.rows | everyone.rows), settings.slide_table
        ),
        samples=_labelled_samples(patients, cells, samples),
        id_column=everyone.id_column,
        task_notes=tuple(task_notes),
        notes=(
            *notes,
            *label_notes,
            *task_notes,
            *hospital_notes,
            *_left_out(table, everyone.rows_without_id, excluded),
        ),
    )


def _labelled_samples(
    patients: PatientTable, cells: Sequence[str], samples: Sequence[str | None]
) -> dict[str, frozenset[str]]:
    labelled = {
        # A cell such as "none" may be a label, where it is all that a patient has.
        patient: {samples[row] for row in [r for r in rows if not is_missing(cells[r])] or rows}
        for patient, rows in patients.rows.items()
    }
    return {p: frozenset(filter(None, own)) for p, own in labelled.items() if all(own)}


def _read_patients(uris: str | Sequence[str], settings: LabelSettings) -> PatientTable:
    if settings.side_column and settings.prior_column:
        raise InputError("a model has one prior; pass --side-column or --prior-column, not both")
    if settings.covariate and (prior := settings.side_column or settings.prior_column):
        raise InputError(f"a model has covariates or a prior; pass {prior!r} as a --covariate too")
    others = [
        *settings.covariate,
        settings.side_column,
        settings.prior_column,
        settings.hospital_column,
        settings.split_column,
        settings.fold_column,
    ]
    targets = [settings.target, *filter(None, [settings.event_column])]
    named = [*targets, *filter(None, others)]
    patients = patient_table(read_tables(uris, settings, named), settings, named)
    columns = [*map(patients.table.column, named), patients.id_column]
    if len(set(map(name_key, settings.covariate))) < len(settings.covariate):
        raise InputError("--covariate names a column twice; name it once")
    for target in columns[: len(targets)]:
        if columns.count(target) > 1:
            raise InputError(
                f"column {target!r} is the target, so it can't also serve another option"
            )
    return patients


def _one_sample_where_they_differ(
    patients: PatientTable, samples: Sequence[str | None], settings: LabelSettings
) -> tuple[PatientTable, list[str]]:
    """A patient has one bag, so of samples with different labels the primary tumour's stays."""
    cells, rows = patients.table.cells(settings.target), dict(patients.rows)
    for patient, own in patients.rows.items():
        labelled = [(samples[r], value_key(cells[r])) for r in own if not is_missing(cells[r])]
        named = {sample for sample, _ in labelled if sample}
        if len(named) > 1 and len({label for _, label in labelled}) > 1:
            kept = preferred_sample(named, settings.slide_type)
            rows[patient] = [row for row in own if samples[row] in (kept, None)]
    if (
        len({value_key(cells[r]) for own in rows.values() for r in own if not is_missing(cells[r])})
        < 2
    ):
        # The target is the kind of sample itself, which is refused as a conflict.
        return patients, []
    changed = [patient for patient in rows if rows[patient] != patients.rows[patient]]
    note = f"the samples of {some_of(changed)} have different labels, so one of each is used"
    return replace(patients, rows=rows), [note] * bool(changed)


def _why_unlabelled(target: str, cells: list[str]) -> str:
    cell = min(cells, key=is_missing)
    return f"{target} is {cell!r}" if cell else f"{target} is empty"


def read_splits(patients: PatientTable, column: str) -> dict[str, Split]:
    cells = patients.table.cells(column)
    splits = {cell: SPLITS.get(value_key(cell).removesuffix(" set")) for cell in set(cells)}
    unknown = {
        row: cells[row]
        for rows in patients.rows.values()
        for row in rows
        if splits[cells[row]] is None and not is_missing(cells[row])
    }
    if unknown:
        raise InputError(
            f"{patients.table.where(min(unknown))}: column {column!r} has "
            f"{some_of(sorted(set(unknown.values())))}; a split is train, val or test "
            "(for numbered folds, pass --fold-column)"
        )
    return patients.merge(column, [splits[cell] for cell in cells], advice=_LEAK)


def _read_folds(patients: PatientTable, column: str, tested: set[str]) -> dict[str, int]:
    cells = patients.table.cells(column)
    usual = {c: None if is_missing(c) else text for c, text in usual_spellings(cells).items()}
    names = patients.merge(column, [usual[cell] for cell in cells], advice=_LEAK)
    names = {patient: name for patient, name in names.items() if patient not in tested}
    order = sorted(set(names.values()), key=natural_order)
    if len(order) < 2:
        raise InputError(f"column {column!r} must name at least two folds outside the test split")
    number = {name: index for index, name in enumerate(order)}
    return {p: number[name] for p, name in names.items()} | dict.fromkeys(tested, NO_FOLD)


def _read_prior_values(
    patients: PatientTable, settings: LabelSettings
) -> tuple[str | None, ...] | None:
    column = settings.side_column or settings.prior_column
    if not column:
        return None
    values = (read_sides if settings.side_column else read_texts)(patients, column)
    if not values:
        raise InputError(f"column {column!r} gives a prior no value for any patient; fill it in")
    return tuple(map(values.get, patients.rows))


def _left_out(table: Table, rows_without_id: list[int], excluded: dict[str, str]) -> list[str]:
    notes = []
    if excluded:
        reasons = Counter(excluded.values()).most_common()
        notes.append("patients left out: " + "; ".join(f"{why} ({n:,})" for why, n in reasons[:8]))
    if rows_without_id:
        first = table.lines[rows_without_id[0]]
        notes.append(
            f"rows left out for want of an id: {len(rows_without_id):,}, from line {first}"
        )
    return notes
