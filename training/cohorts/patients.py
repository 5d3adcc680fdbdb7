"""Which patient each row of a table is about, with their slides and clinical values.

CLAM lists them in the label table (`case_id`, `slide_id`), and STAMP in a second table
(`PATIENT`, `FILENAME`).
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import IdIndex, patient_id_of, tcga_barcode
from eigenslide.core.table_files import name_key
from eigenslide.core.tables import Table, is_missing, read_table
from eigenslide.training.cohorts.spellings import (
    are_bands,
    numbers_in,
    side_of,
    usual_spellings,
    value_key,
)

SLIDE_COLUMNS = ("slide_id", "filename", "slide", "slide_name", "slide_file", "wsi")
ID_COLUMNS = ("patient_id", "patient", "case_id", "id")

_ID_WORD = "(id|ids|identifier|barcode|code|no|nr|number|name|uuid|submitterid)?"
# From the widest unit to the narrowest, since folds must keep a whole person together.
_ID_NAMES = [
    re.compile(pattern)
    for pattern in (
        rf"(tcga|bcr)?(patient|participant|subject|donor){_ID_WORD}|pid|pat?id|ptid|mrn",
        rf"(tcga|bcr)?cases?{_ID_WORD}|submitterid",
        rf"id|identifier|barcode|(tcga|bcr)?(sample|specimen|bag){_ID_WORD}",
        rf"(slide|wsi|image|file){_ID_WORD}",
    )
]
_ROUNDED = re.compile(r"\d[.,]\d+E\+(1[1-9]|[2-9]\d)", re.IGNORECASE)


def find_id_column(table: Table, *, named: str | None, taken: Collection[str] = ()) -> str:
    """The user's choice, else the one column whose name or content says that it is the id."""
    if named is not None:
        return table.column(named)
    free = [column for column in table.columns if column not in taken]
    for pattern in _ID_NAMES:
        candidates = [column for column in free if pattern.fullmatch(name_key(column))]
        # TCGA's own tables have a `patient_id` that is only the barcode's last four characters.
        candidates = _with_barcodes(table, candidates) or candidates
        if candidates:
            break
    else:
        candidates = _with_barcodes(table, free) or (free if len(free) == 1 else [])
    if len({tuple(_row_ids(table, column)) for column in candidates}) == 1:
        return candidates[0]
    raise InputError(
        f"can't tell which column of {table.source} holds the patient id; "
        f"pass --id-column with one of {some_of(candidates or free, most=12)}"
    )


def names_patients(id_column: str) -> bool:
    """Whether the column's name says that it holds patients or cases, and not slides or samples."""
    return any(pattern.fullmatch(name_key(id_column)) for pattern in _ID_NAMES[:2])


def samples_of_rows(table: Table, id_column: str) -> list[str | None]:
    """The two digits of the TCGA sample that each row is about, where the table says so."""
    named = [c for c in table.columns if any(p.fullmatch(name_key(c)) for p in _ID_NAMES[2:])]
    for column in (id_column, *named):
        barcodes = map(tcga_barcode, table.cells(column))
        samples = [
            barcode.sample[:2] if barcode and barcode.sample else None for barcode in barcodes
        ]
        if any(samples):
            return samples
    return [None] * len(table)


def _with_barcodes(table: Table, columns: Sequence[str]) -> list[str]:
    return [
        column
        for column in columns
        if 2 * sum(tcga_barcode(cell) is not None for cell in table.cells(column)) > len(table)
    ]


def _row_ids(table: Table, column: str) -> list[str]:
    return [patient_id_of(cell.strip()) for cell in table.cells(column)]


@dataclass(frozen=True)
class PatientTable:
    """A table's rows by patient."""

    table: Table
    id_column: str
    rows: dict[str, list[int]]
    rows_without_id: list[int]

    def without(self, patients: Collection[str]) -> Self:
        return replace(self, rows={p: rows for p, rows in self.rows.items() if p not in patients})

    def merge[T](
        self, column: str, values: Sequence[T | None], *, advice: str = ""
    ) -> dict[str, T]:
        """One of the rows' `values` for each patient who has any. Rows that differ are refused."""
        merged: dict[str, T] = {}
        conflicts: dict[str, list[int]] = {}
        for patient, rows in self.rows.items():
            if len(rows) == 1:
                if (value := values[rows[0]]) is not None:
                    merged[patient] = value
                continue
            distinct = {value: row for row in reversed(rows) if (value := values[row]) is not None}
            if len(distinct) > 1:
                conflicts[patient] = sorted(distinct.values())
            elif distinct:
                merged[patient] = next(iter(distinct))
        if conflicts:
            (patient, rows), *others = conflicts.items()
            cells = self.table.cells(column)
            said = " and ".join(f"{cells[r]!r} on line {self.table.lines[r]}" for r in rows[:3])
            more = f" (also conflicting: {some_of(p for p, _ in others)})" if others else ""
            raise InputError(
                f"patient {patient!r} has conflicting values of {column!r} in {self.table.source}: "
                f"{said}{more}; {advice or 'correct or remove the wrong rows'}"
            )
        return merged


def group_by_patient(table: Table, id_column: str) -> PatientTable:
    """Ids lose only the spaces around them, and TCGA samples become their patient."""
    rows: dict[str, list[int]] = {}
    for index, patient in enumerate(_row_ids(table, id_column)):
        if _ROUNDED.fullmatch(patient):
            raise InputError(
                f"{table.where(index)}: the id {patient!r} is a long number that a spreadsheet "
                "has rounded; format the column as text and enter the ids again"
            )
        rows.setdefault(patient, []).append(index)
    without_id = rows.pop("", [])
    return PatientTable(table, id_column, dict(sorted(rows.items())), without_id)


def read_texts(patients: PatientTable, column: str) -> dict[str, str]:
    """Each patient's value in its usual spelling. Patients without one are absent."""
    cells = patients.table.cells(column)
    usual = {c: None if is_missing(c) else text for c, text in usual_spellings(cells).items()}
    return patients.merge(column, [usual[cell] for cell in cells])


def read_numbers(patients: PatientTable, column: str) -> dict[str, float]:
    """Each patient's number. Patients without one are absent."""
    cells = patients.table.cells(column)
    numbers = numbers_in(cells)
    for rows in patients.rows.values():
        for row in rows:
            if numbers[cells[row]] is None and not is_missing(cells[row]):
                raise InputError(
                    f"{patients.table.where(row)}: column {column!r} has {cells[row]!r}, which "
                    "isn't plainly a number; correct or empty it"
                )
    return patients.merge(column, [numbers[cell] for cell in cells])


def read_values(patients: PatientTable, column: str) -> dict[str, str]:
    """As `read_texts`, but a column of numbers is spelled so that each cell can be read alone.

    Beside other words, `None` is a category, as it is in a column of treatments.
    """
    cells = patients.table.cells(column)
    known = [cell for cell in set(cells) if not is_missing(cell)]
    numbers = numbers_in(known)
    if None not in numbers.values() and not are_bands(known):
        return {p: f"{number:.15g}" for p, number in read_numbers(patients, column).items()}
    nones = patients.merge(column, ["None" if value_key(c) == "none" else None for c in cells])
    return nones | read_texts(patients, column)


def read_sides(patients: PatientTable, column: str) -> dict[str, str]:
    """Each patient's side. Patients without one are absent."""
    cells = patients.table.cells(column)
    sides: dict[str, str | None] = {}
    unknown: dict[str, int] = {}
    for row in sorted(row for rows in patients.rows.values() for row in rows):
        if cells[row] not in sides:
            try:
                sides[cells[row]] = side_of(cells[row])
            except KeyError:
                unknown.setdefault(cells[row], row)
    if unknown:
        raise InputError(
            f"{patients.table.where(min(unknown.values()))}: column {column!r} has "
            f"{some_of(unknown, most=12)}, which is no colorectal site that is known here; "
            "write left, right or unknown, a site such as 'sigmoid colon', or an ICD-O code"
        )
    return patients.merge(column, [sides.get(cell) for cell in cells])


class ClinicalValues(Mapping[str, str | None]):
    """Values by patient. An id is found in any spelling that fits only one patient."""

    def __init__(self, values: Mapping[str, str | None]) -> None:
        self._values = values
        self._index = IdIndex(values)

    def __getitem__(self, patient_id: str) -> str | None:
        found = self._index.candidates(patient_id_of(patient_id))
        if len(found) != 1:
            raise KeyError(patient_id)
        return self._values[found[0]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def read_clinical(
    table_uri: str, columns: Sequence[str], *, sides: bool = False, id_column: str | None = None
) -> list[ClinicalValues]:
    """For each column, every patient's side or value. None where it is unknown."""
    table = read_table(table_uri, wanted=[*columns, *([id_column] if id_column else ID_COLUMNS)])
    columns = list(map(table.column, columns))
    patients = group_by_patient(table, find_id_column(table, named=id_column, taken=columns))
    read = [(read_sides if sides else read_values)(patients, column) for column in columns]
    return [ClinicalValues({p: values.get(p) for p in patients.rows}) for values in read]


def read_slide_names(patients: PatientTable, slide_table: str | None) -> dict[str, tuple[str, ...]]:
    """Each patient's slides by name. Empty when the tables don't list slides."""
    if slide_table is None:
        column = patients.table.find(*SLIDE_COLUMNS)
        return {} if column in (None, patients.id_column) else _names(patients, str(column))

    table = read_table(slide_table, wanted=(patients.id_column, *ID_COLUMNS, *SLIDE_COLUMNS))
    column = table.find(*SLIDE_COLUMNS, "file", "path")
    if column is None:
        raise InputError(
            f"{table.source} has no column of slides; name it 'slide_id' or 'FILENAME'"
        )
    if not any(map(str.strip, table.cells(column))):
        raise InputError(f"{table.source} lists no slides in {column!r}; add a row for each")
    id_column = find_id_column(table, named=table.find(patients.id_column), taken=[column])
    known = IdIndex(patients.rows)
    names: dict[str, tuple[str, ...]] = {}
    for spelling, slides in _names(group_by_patient(table, id_column), column).items():
        found = known.candidates(spelling)
        patient = found[0] if len(found) == 1 else spelling
        names[patient] = names.get(patient, ()) + slides
    return names


def _names(patients: PatientTable, column: str) -> dict[str, tuple[str, ...]]:
    """STAMP's file names may start with folders, which slide ids don't have."""
    cells = [re.sub(r".*[/\\](?=.*\.\w+$)", "", c.strip()) for c in patients.table.cells(column)]
    return {
        patient: tuple(sorted({cells[row] for row in rows} - {""}))
        for patient, rows in patients.rows.items()
    }
