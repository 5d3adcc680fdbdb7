"""Making one table of patients from several files, and keeping the rows that the user asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import IdIndex, patient_id_of, tcga_barcode
from eigenslide.core.table_files import name_key
from eigenslide.core.tables import Table, is_missing, read_table
from eigenslide.training.cohorts.patients import (
    ID_COLUMNS,
    PatientTable,
    find_id_column,
    group_by_patient,
)
from eigenslide.training.cohorts.settings import TableSettings
from eigenslide.training.cohorts.spellings import numbers_in, usual_spellings

_WORKBOOK_SUFFIXES = (".ods", ".xls", ".xlsb", ".xlsm", ".xlsx")
_SEALED: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "1GB",
    "lock_configuration": True,
}


def read_tables(
    uris: str | Sequence[str], settings: TableSettings, named: Sequence[str]
) -> list[Table]:
    """`named` are the columns that the options name. They help to find each header."""
    uris = [uris] if isinstance(uris, str) else list(dict.fromkeys(uris))
    wanted = [*named, *([settings.id_column] if settings.id_column else ID_COLUMNS)]
    tables = []
    for uri in uris:
        has_sheets = len(uris) == 1 or uri.lower().endswith(_WORKBOOK_SUFFIXES)
        tables.append(
            table := read_table(uri, wanted=wanted, sheet=settings.sheet if has_sheets else None)
        )
        if not table.rows:
            raise InputError(f"{table.source} has a header and no rows; add one for each patient")
    return tables


def patient_table(
    tables: Sequence[Table], settings: TableSettings, named: Sequence[str]
) -> PatientTable:
    """Several tables are put under one another, so a patient has their rows from each."""
    id_columns = []
    for table in tables:
        chosen = settings.id_column
        if chosen and not table.find(chosen) and any(other.find(chosen) for other in tables):
            chosen = None
        taken = [column for name in named if (column := table.find(name))]
        if len(tables) == 1:
            taken = list(map(table.column, named))
        id_columns.append(find_id_column(table, named=chosen, taken=taken))
    table = tables[0] if len(tables) == 1 else _stacked(tables, id_columns)
    return group_by_patient(table, id_columns[0])


def _stacked(tables: Sequence[Table], id_columns: Sequence[str]) -> Table:
    """A column that two tables name alike is one column. Ids take the first table's spelling."""
    first, id_column = tables[0], id_columns[0]
    columns, rows = list(first.columns), [list(row) for row in first.rows]
    ids = set(map(patient_id_of, map(str.strip, first.cells(id_column))))
    for table, own_id in zip(tables[1:], id_columns[1:], strict=True):
        known, place_of = IdIndex(ids), {name_key(c): place for place, c in enumerate(columns)}
        places, id_place = {}, columns.index(id_column)
        for index, column in enumerate(table.columns):
            if (place := place_of.pop(name_key(column), None)) is None and column != own_id:
                place = len(columns)
                columns.append(column)
            if place is not None and place != id_place and column != own_id:
                places[index] = place
        shared = False
        for cells, cell in zip(table.rows, table.cells(own_id), strict=True):
            rows.append(row := [""] * len(columns))
            for index, place in places.items():
                row[place] = cells[index]
            found = known.candidates(patient_id_of(cell.strip()))
            row[id_place] = found[0] if len(found) == 1 and not tcga_barcode(cell) else cell
            ids.add(patient_id_of(row[id_place].strip()))
            shared |= bool(found)
        # Tables of the same columns may well hold other patients.
        if not shared and not any(place < len(first.columns) for place in places.values()):
            raise InputError(
                f"no id in column {own_id!r} of {table.source} is in {first.source}, so they can't "
                "be joined; check --id-column"
            )
    return Table(
        source=" and ".join(table.source for table in tables),
        columns=tuple(columns),
        rows=[row + [""] * (len(columns) - len(row)) for row in rows],
        lines=[line for table in tables for line in table.lines],
        other_names={k: v for table in tables for k, v in table.other_names.items()},
        sources=[table.source for table in tables for _ in table.rows],
    )


def matching(patients: PatientTable, expression: str) -> PatientTable:
    """The rows for which an SQL condition holds. A missing cell has the patient's value."""
    import duckdb

    table, text = patients.table, expression.casefold()
    names = {c.casefold(): c for c in table.columns if c.casefold() in text.replace('""', '"')}
    columns = {column: _typed(patients, column) for column in names.values()}
    try:
        with duckdb.connect(config=_SEALED) as database:
            typed = database.from_arrow(pa.table({"#": range(len(table)), **columns}))
            kept = {row for (row,) in typed.filter(expression).project('"#"').fetchall()}
    except duckdb.Error as error:
        raise InputError(
            f"--where can't be read ({str(error).splitlines()[0]:.200}). Put text in single quotes "
            "and a column with spaces in double quotes, as in: \"tumour stage\" = 'II' and age > "
            "50. "
            f"The columns are {some_of(table.columns, most=12)}"
        ) from None
    rows = {patient: [row for row in own if row in kept] for patient, own in patients.rows.items()}
    if not any(rows.values()):
        raise InputError(
            f"no row of {table.source} matches --where; mind the letter case of values"
        )
    return replace(patients, rows={patient: own for patient, own in rows.items() if own})


def _typed(patients: PatientTable, column: str) -> pa.Array:
    """Numbers if every cell is one, and otherwise each value's usual spelling. Ids stay text."""
    cells = patients.table.cells(column)
    known = {cell for cell in set(cells) if not is_missing(cell)}
    numbers = numbers_in(known)
    numeric = column != patients.id_column and None not in numbers.values()
    value_of: Mapping[str, object] = (
        numbers if numeric else usual_spellings(c for c in cells if c in known)
    )
    if column == patients.id_column:
        value_of = {cell: cell.strip() for cell in known}
    values = [value_of.get(cell) for cell in cells]
    for rows in patients.rows.values():
        if len(own := {values[row] for row in rows} - {None}) == 1:
            for row in rows:
                values[row] = next(iter(own))
    return pa.array(values, pa.float64() if numeric else pa.string())
