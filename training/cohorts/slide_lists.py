"""Which slides make a patient, where the tables say so.

CLAM lists them in the label table (`case_id`, `slide_id`), and STAMP in a second table
(`PATIENT`, `FILENAME`).
"""

import re

from eigenslide.store.errors import InputError
from eigenslide.store.identifiers import IdIndex
from eigenslide.store.tables import read_table
from eigenslide.training.cohorts.patients import (
    ID_COLUMNS,
    SLIDE_COLUMNS,
    Patients,
    find_id_column,
    group_by_patient,
)


def read_slide_names(patients: Patients, slide_table: str | None) -> dict[str, tuple[str, ...]]:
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


def _names(patients: Patients, column: str) -> dict[str, tuple[str, ...]]:
    """STAMP's file names may start with folders, which slide ids don't have."""
    cells = [re.sub(r".*[/\\](?=.*\.\w+$)", "", c.strip()) for c in patients.table.cells(column)]
    return {
        patient: tuple(sorted({cells[row] for row in rows} - {""}))
        for patient, rows in patients.rows.items()
    }
