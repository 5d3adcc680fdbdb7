"""The clinical value that a prior reads, for training and for prediction."""

from collections.abc import Iterator, Mapping

from eigenslide.store.errors import InputError, some_of
from eigenslide.store.identifiers import IdIndex, patient_id_of
from eigenslide.store.tables import is_missing, read_table
from eigenslide.training.cohorts.patients import (
    ID_COLUMNS,
    Patients,
    find_id_column,
    group_by_patient,
)
from eigenslide.training.cohorts.sides import side_of
from eigenslide.training.cohorts.spellings import usual_spellings


def read_texts(patients: Patients, column: str) -> dict[str, str]:
    """Each patient's value in its usual spelling. Patients without one are absent."""
    cells = patients.table.cells(column)
    usual = {c: None if is_missing(c) else text for c, text in usual_spellings(cells).items()}
    return patients.merge(column, [usual[cell] for cell in cells])


def read_sides(patients: Patients, column: str) -> dict[str, str]:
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
    table_uri: str, *, column: str, sides: bool, id_column: str | None = None
) -> Mapping[str, str | None]:
    """Every patient's side, or text, from one column. None where it is unknown."""
    table = read_table(table_uri, wanted=[column, *([id_column] if id_column else ID_COLUMNS)])
    column = table.column(column)
    patients = group_by_patient(table, find_id_column(table, named=id_column, taken=[column]))
    values = (read_sides if sides else read_texts)(patients, column)
    return ClinicalValues({patient: values.get(patient) for patient in patients.rows})
