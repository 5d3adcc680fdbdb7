"""From a clinical table to labelled patients."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import tcga_barcode
from eigenslide.core.table_files import name_key
from eigenslide.core.tables import Table, is_missing, read_table
from eigenslide.training.cohorts.patients import (
    ID_COLUMNS,
    Patients,
    find_id_column,
    group_by_patient,
    read_sides,
    read_slide_names,
    read_texts,
    samples_of_rows,
)
from eigenslide.training.cohorts.settings import LabelSettings
from eigenslide.training.cohorts.slide_types import is_normal
from eigenslide.training.cohorts.spellings import (
    SPLITS,
    Split,
    natural_order,
    usual_spellings,
    value_key,
)
from eigenslide.training.tasks.classes import order_classes, read_labels

T = TypeVar("T")


UNKNOWN_HOSPITAL = "unknown"
NO_FOLD = -1

_LEAK = "a model would be scored on a patient that it learned from, so give each patient one value"

# "site" alone isn't among them: it as often holds the tumour's place in the body.
_HOSPITAL_NAMES = [
    re.compile(rf"({stem})s?(id|name|code|no|nr|number)?")
    for stem in (
        "(source|referring|submitting)?hospital",
        "(medical|clinical|study|trial|source|submitting)?(cent(er|re)|institut(e|ion))|clinic",
        "(tissuesource|source|study|trial|clinical|submitting)site|tss|site(?=id$)",
    )
]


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


def read_cohort(table_uri: str, settings: LabelSettings) -> Cohort:
    """Read the patients who have a label. Show `notes` to the user: they say what was chosen."""
    everyone = _read_patients(table_uri, settings)
    table = everyone.table
    cells, samples = table.cells(settings.target), samples_of_rows(table, everyone.id_column)
    everyone, sample_notes = _one_sample_where_they_differ(everyone, samples, settings)
    with_id = [cells[row] for rows in everyone.rows.values() for row in rows]
    labelling = read_labels(with_id, settings)
    # A value that the options leave out still contradicts another label of the same patient.
    stated = {c: labelling.class_of.get(c) or (None if is_missing(c) else "") for c in set(cells)}
    labels = everyone.merge(settings.target, [stated[cell] for cell in cells])
    excluded = {
        patient: _why_unlabelled(settings.target, [cells[row].strip() for row in rows])
        for patient, rows in everyone.rows.items()
        if not labels.get(patient)
    }

    patients = _without(everyone, excluded)
    splits = _read_splits(patients, settings.split_column) if settings.split_column else None
    if splits is not None:
        excluded |= {p: "no split" for p in patients.rows if p not in splits}
    tested = {patient for patient, split in (splits or {}).items() if split == "test"}
    folds = _read_folds(patients, settings.fold_column, tested) if settings.fold_column else None
    if folds is not None:
        excluded = {p: "no fold" for p in patients.rows if p not in folds} | excluded

    patients = _without(everyone, excluded)
    ids = tuple(patients.rows)
    classes, notes = order_classes(
        [labels[patient] for patient in ids],
        training_labels=[labels[patient] for patient in ids if patient not in tested],
        positive=labelling.positive,
        target=settings.target,
    )
    place = {name: index for index, name in enumerate(classes)}
    hospital_column = settings.hospital_column or _find_hospital_column(patients, settings)
    if hospital_column != settings.hospital_column:
        notes.append(f"column {hospital_column!r} names the hospitals")
    labelled = {p: {samples[r] for r in patients.rows[p] if stated[cells[r]]} for p in ids}
    return Cohort(
        patient_ids=ids,
        labels=np.array([place[labels[patient]] for patient in ids], dtype=np.int64),
        classes=classes,
        hospitals=_read_hospitals(patients, hospital_column),
        clinical=_read_prior_values(patients, settings),
        splits=None if splits is None else tuple(splits[patient] for patient in ids),
        folds=None if folds is None else np.array([folds[p] for p in ids], dtype=np.int64),
        excluded=dict(sorted(excluded.items())),
        slide_names=read_slide_names(everyone, settings.slide_table),
        samples={p: frozenset(filter(None, own)) for p, own in labelled.items() if all(own)},
        id_column=everyone.id_column,
        notes=(
            *sample_notes,
            *labelling.notes,
            *notes,
            *_left_out(table, everyone.rows_without_id, excluded),
        ),
    )


def _read_patients(table_uri: str, settings: LabelSettings) -> Patients:
    if settings.side_column and settings.prior_column:
        raise InputError("a model has one prior; pass --side-column or --prior-column, not both")
    others = [
        settings.side_column,
        settings.prior_column,
        settings.hospital_column,
        settings.split_column,
        settings.fold_column,
    ]
    named = [settings.target, *filter(None, others)]
    ids = [settings.id_column] if settings.id_column else ID_COLUMNS
    table = read_table(table_uri, wanted=[*named, *ids], sheet=settings.sheet)
    target, *columns = map(table.column, named)
    if not table.rows:
        raise InputError(f"{table.source} has a header and no rows; add one for each patient")
    id_column = find_id_column(table, named=settings.id_column, taken=[target, *columns])
    if target in (id_column, *columns):
        raise InputError(f"column {target!r} is the target, so it can't also serve another option")
    return group_by_patient(table, id_column)


def _one_sample_where_they_differ(
    patients: Patients, samples: Sequence[str | None], settings: LabelSettings
) -> tuple[Patients, list[str]]:
    """A patient has one bag, so of samples with different labels the primary tumour's stays."""
    cells, rows = patients.table.cells(settings.target), dict(patients.rows)
    for patient, own in patients.rows.items():
        labelled = [(samples[r], value_key(cells[r])) for r in own if not is_missing(cells[r])]
        named = {sample for sample, _ in labelled if sample}
        if len(named) > 1 and len({label for _, label in labelled}) > 1:
            kept = min(named, key=lambda s: (is_normal(s) != (settings.slide_type == "normal"), s))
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


def _without(patients: Patients, excluded: dict[str, str]) -> Patients:
    return replace(patients, rows={p: r for p, r in patients.rows.items() if p not in excluded})


def _why_unlabelled(target: str, cells: list[str]) -> str:
    cell = min(cells, key=is_missing)
    return f"{target} is {cell!r}" if cell else f"{target} is empty"


def _read_splits(patients: Patients, column: str) -> dict[str, Split]:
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


def _read_folds(patients: Patients, column: str, tested: set[str]) -> dict[str, int]:
    cells = patients.table.cells(column)
    usual = {c: None if is_missing(c) else text for c, text in usual_spellings(cells).items()}
    names = patients.merge(column, [usual[cell] for cell in cells], advice=_LEAK)
    names = {patient: name for patient, name in names.items() if patient not in tested}
    order = sorted(set(names.values()), key=natural_order)
    if len(order) < 2:
        raise InputError(f"column {column!r} must name at least two folds outside the test split")
    number = {name: index for index, name in enumerate(order)}
    return {p: number[name] for p, name in names.items()} | dict.fromkeys(tested, NO_FOLD)


def _find_hospital_column(patients: Patients, settings: LabelSettings) -> str | None:
    table = patients.table
    found = (
        column
        for pattern in _HOSPITAL_NAMES
        for column in table.columns
        if pattern.fullmatch(name_key(column))
        and column not in (table.column(settings.target), patients.id_column)
        and not all(map(is_missing, table.cells(column)))
    )
    return next(found, None)


def _read_hospitals(patients: Patients, column: str | None) -> tuple[str, ...] | None:
    if column:
        known = read_texts(patients, column)
    else:
        known = {p: barcode.hospital for p in patients.rows if (barcode := tcga_barcode(p))}
    return (
        tuple(known.get(patient, UNKNOWN_HOSPITAL) for patient in patients.rows) if known else None
    )


def _read_prior_values(
    patients: Patients, settings: LabelSettings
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
