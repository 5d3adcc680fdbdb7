"""Finding the patients and the usable targets in the tables of a screen."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import IdIndex, loose_id, patient_id_of
from eigenslide.core.tables import Table
from eigenslide.store.feature_set import FeatureSet
from eigenslide.training.cohorts.events import event_column_of
from eigenslide.training.cohorts.hospitals import named_for_hospitals, read_hospitals
from eigenslide.training.cohorts.patients import (
    ID_COLUMNS,
    SLIDE_COLUMNS,
    PatientTable,
    read_slide_names,
    samples_of_rows,
)
from eigenslide.training.cohorts.settings import TableSettings, TargetSettings
from eigenslide.training.cohorts.slide_types import preferred_sample
from eigenslide.training.cohorts.spellings import MAX_NUMBERED_CATEGORIES, numbers_in, value_key
from eigenslide.training.cohorts.tables import matching, patient_table, read_tables
from eigenslide.training.data.cohort import Cohort, read_splits
from eigenslide.training.data.dataset import Dataset, Notes, checked_dataset
from eigenslide.training.settings import ScreenSettings
from eigenslide.training.tasks.base import Task
from eigenslide.training.tasks.classification import Classification
from eigenslide.training.tasks.registry import read_labels
from eigenslide.training.tasks.regression import Regression

MIN_PATIENTS, MIN_OF_A_CLASS = 20, 10


class Target(NamedTuple):
    name: str
    task: Task
    rows: Array
    """The patients who have a label, as places in the dataset."""
    targets: Array


class ScreenedTable:
    """The labelled patients who have tiles, outside any test split, and their rows."""

    def __init__(self, features: FeatureSet, settings: ScreenSettings, notes: Notes) -> None:
        self._settings, self._notes = settings, notes
        options = [c for c in (settings.hospital_column, settings.split_column) if c]
        named = [*settings.target, *filter(None, [settings.event_column]), *options]
        stored = IdIndex(
            {i for r in features.slides() for i in (r.slide_id, patient_id_of(r.patient_id))}
        )
        tables = [
            _with_patients_in_rows(t, stored, notes)
            for t in read_tables(settings.labels, settings, named)
        ]
        listed = patient_table(tables, settings, named)
        table = matching(listed, settings.where) if settings.where else listed
        table, samples = _one_sample_each(table, settings)
        if settings.split_column:
            splits = read_splits(table, settings.split_column)
            table = table.without({p for p in table.rows if splits.get(p, "test") == "test"})
        hospitals, hospital_notes = read_hospitals(table, settings)
        cohort = Cohort(
            patient_ids=tuple(table.rows),
            task=Regression(),
            targets=np.zeros(len(table.rows)),
            hospitals=hospitals,
            excluded={
                patient: "not screened" for patient in listed.rows if patient not in table.rows
            },
            slide_names=read_slide_names(listed, settings.slide_table),
            samples=samples,
            id_column=table.id_column,
            notes=tuple(hospital_notes),
        )
        self.dataset = checked_dataset(cohort, features, settings, notes)
        self._table = _as_in(self.dataset, table)
        self._row_of = {patient: row for row, patient in enumerate(self.dataset.patient_ids)}
        own = [table.id_column, *map(table.table.column, options), table.table.find(*SLIDE_COLUMNS)]
        self._not_targets = {*own, *named_for_hospitals(table, ())}

    def columns(self) -> dict[str, str | None]:
        """Each column to screen, with that of its events if it holds times."""
        table, settings = self._table.table, self._settings
        named = list(map(table.column, settings.target))
        if settings.event_column and len(named) != 1:
            raise InputError(
                "--event-column goes with one --target; pairs such as os_days and os_event are "
                "found without it"
            )
        wanted = named or [column for column in table.columns if column not in self._not_targets]
        events = {c: settings.event_column or event_column_of(table, c) for c in wanted}
        if pairs := [f"{c} with {event}" for c, event in events.items() if event]:
            self._notes.add(f"screened as times to an event: {some_of(pairs)}")
        paired = set() if named else set(events.values())
        return {column: event for column, event in events.items() if column not in paired}

    def target(self, column: str, event_column: str | None) -> Target:
        """Raises an `InputError` that says why the column can't be used."""
        held = set(map(value_key, set(self._table.table.cells(event_column or column))))
        positive = tuple(value for value in self._settings.positive if value_key(value) in held)
        if event_column and self._table.table.column(event_column) == column:
            raise InputError("its times can't be their own events")
        settings = TargetSettings(target=column, event_column=event_column, positive=positive)
        task, labels, *_ = read_labels(self._table, settings)
        if isinstance(task, Classification):
            counts = Counter(labels.values())
            if len(counts) > MAX_NUMBERED_CATEGORIES and None not in numbers_in(counts).values():
                task, labels, *_ = read_labels(self._table, replace(settings, task=Regression.name))
            else:
                labels = {
                    p: label for p, label in labels.items() if counts[label] >= MIN_OF_A_CLASS
                }
                if len(set(labels.values())) < 2:
                    raise InputError(
                        f"fewer than two of its classes have {MIN_OF_A_CLASS} patients"
                    )
        if len(labels) < MIN_PATIENTS:
            raise InputError(
                f"only {len(labels)} patients have a label, and a screen needs {MIN_PATIENTS}"
            )
        values = list(labels.values())
        task, _ = task.for_labels(values, values, column)
        targets = task.targets(values)
        if event_column and task.counts(targets)["event"] < MIN_OF_A_CLASS:
            raise InputError(f"fewer than {MIN_OF_A_CLASS} patients had the event")
        return Target(
            column, task, np.array([self._row_of[patient] for patient in labels]), targets
        )


def _with_patients_in_rows(table: Table, stored: IdIndex, notes: Notes) -> Table:
    """A matrix with a row for each gene and a column for each patient is turned round."""

    def matches(cells: Iterable[str]) -> int:
        return sum(bool(stored.candidates(patient_id_of(cell.strip()))) for cell in set(cells))

    in_rows = max(
        matches(row[place] for row in table.rows) for place in range(min(3, len(table.columns)))
    )
    if matches(table.columns) < max(MIN_PATIENTS, in_rows + 1):
        return table
    notes.add(f"{table.source} has a column for each patient, so its rows are the targets")
    rows = []
    others: dict[int, list[str]] = {}
    for place, (header, *cells) in enumerate(zip(table.columns, *table.rows, strict=True)):
        if matches([header]):
            rows.append([header, *cells])
        else:
            others[place] = cells
    names = next(filter(_are_names, others.values()), others.get(0, [""] * len(table.rows)))
    columns = ID_COLUMNS[0], *_made_unique(names, table.lines)
    return Table(table.source, columns, rows, [1] * len(rows))


def _made_unique(names: Iterable[str], lines: Iterable[int]) -> Iterator[str]:
    """A name that is empty or repeated gets its line's number."""
    seen = {""}
    for name, line in zip(map(str.strip, names), lines, strict=True):
        yield f"{name} (line {line})".strip() if name in seen else name
        seen.add(name)


def _are_names(cells: list[str]) -> bool:
    """Mostly different words, unlike the values of a patient whom the feature set lacks."""
    return sum(number is None for number in numbers_in(cells).values()) > len(cells) / 2


def _one_sample_each(
    patients: PatientTable, settings: TableSettings
) -> tuple[PatientTable, dict[str, frozenset[str]]]:
    """A patient has one bag, so of several TCGA samples the primary tumour's rows stay."""
    samples, rows, chosen = samples_of_rows(patients.table, patients.id_column), {}, {}
    for patient, own in patients.rows.items():
        kept = preferred_sample(filter(None, (samples[row] for row in own)), settings.slide_type)
        rows[patient] = [row for row in own if samples[row] in (kept, None)]
        if kept:
            chosen[patient] = frozenset([kept])
    return replace(patients, rows=rows), chosen


def _as_in(dataset: Dataset, table: PatientTable) -> PatientTable:
    """The rows under the dataset's patients, to whom several of the table's ids may belong."""
    owner = {each: p for p in dataset.patient_ids for each in dataset.table_ids[p]}
    loosely = {loose_id(each): patient for each, patient in owner.items()}
    rows: dict[str, list[int]] = {patient: [] for patient in dataset.patient_ids}
    for table_id, own in table.rows.items():
        is_other = table_id in dataset.excluded
        if patient := owner.get(table_id) or (not is_other and loosely.get(loose_id(table_id))):
            rows[patient] += own
    return replace(table, rows=rows)
