"""Which hospital each patient comes from."""

import re
from collections.abc import Collection

from eigenslide.core.identifiers import tcga_barcode
from eigenslide.core.table_files import name_key
from eigenslide.core.tables import is_missing
from eigenslide.training.cohorts.patients import PatientTable, read_texts
from eigenslide.training.cohorts.settings import TableSettings
from eigenslide.training.cohorts.spellings import usual_spellings

UNKNOWN_HOSPITAL = "unknown"
# "site" alone isn't among them: it as often holds the tumour's place in the body.
_HOSPITAL_NAMES = [
    re.compile(rf"({stem})s?(id|name|code|no|nr|number)?")
    for stem in (
        "(source|referring|submitting)?hospital",
        "(medical|clinical|study|trial|source|submitting)?(cent(er|re)|institut(e|ion))|clinic",
        "(tissuesource|source|study|trial|clinical|submitting)site|tss|site(?=id$)",
    )
]
_MIN_PATIENTS_TO_JUDGE = 10


def read_hospitals(
    patients: PatientTable, settings: TableSettings, *, taken: Collection[str] = ()
) -> tuple[tuple[str, ...] | None, list[str]]:
    """From the user's column, else from one that is named for them, else from TCGA barcodes."""
    barcodes = {p: barcode.hospital for p in patients.rows if (barcode := tcga_barcode(p))}
    known, notes = barcodes, []
    if settings.hospital_column:
        known = read_texts(patients, settings.hospital_column)
    else:
        for column in named_for_hospitals(patients, taken):
            stated = _first_texts(patients, column)
            # "Hospital No" is as often each patient's own record number.
            are_ids = len(set(stated.values())) > max(0.9 * len(stated), _MIN_PATIENTS_TO_JUDGE)
            if stated and not are_ids and len(stated) >= len(barcodes):
                known, notes = stated, [f"column {column!r} names the hospitals"]
                break
    hospitals = tuple(known.get(patient, UNKNOWN_HOSPITAL) for patient in patients.rows)
    return (hospitals if known else None), notes


def named_for_hospitals(patients: PatientTable, taken: Collection[str]) -> list[str]:
    table = patients.table
    return [
        column
        for pattern in _HOSPITAL_NAMES
        for column in table.columns
        if pattern.fullmatch(name_key(column)) and column not in (*taken, patients.id_column)
    ]


def _first_texts(patients: PatientTable, column: str) -> dict[str, str]:
    """A patient who was seen at several hospitals counts for the first by name."""
    cells = patients.table.cells(column)
    usual = usual_spellings(cell for cell in cells if not is_missing(cell))
    named = {
        p: [usual[cells[r]] for r in rows if cells[r] in usual] for p, rows in patients.rows.items()
    }
    return {patient: min(names) for patient, names in named.items() if names}
