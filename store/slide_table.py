"""A table that says whose each slide is, as STAMP and CLAM use, and perhaps its pixel size."""

import re
from typing import NamedTuple

from eigenslide.store.errors import InputError, some_of
from eigenslide.store.identifiers import IdIndex, patient_id_of, slide_id_of
from eigenslide.store.slide_facts import MPP_COLUMNS, PATIENT_COLUMNS, mpp_in
from eigenslide.store.tables import read_table

SLIDE_COLUMNS = ("slide_id", "slide", "slide_name", "wsi")
_FILE_COLUMNS = ("filename", "slide_file", "file", "path")


class Listed(NamedTuple):
    patient_id: str | None = None
    mpp: float | None = None


class SlideTable:
    """Without a URI it lists no slide."""

    def __init__(self, uri: str | None) -> None:
        self._listed = _read(uri) if uri else {}
        self._index = IdIndex(self._listed)
        self.lists_patients = any(row.patient_id for row in self._listed.values())

    def row(self, name: str) -> Listed:
        """What the table says of the slide or file of this name."""
        names = self._index.candidates(slide_id_of(name)) if self._listed else []
        rows = {self._listed[listed] for listed in names}
        if len(rows) > 1:
            raise InputError(
                f"{name!r} could be any of {some_of(names)} in the slide table; spell it exactly"
            )
        return rows.pop() if rows else Listed()


def without_folders(cell: str) -> str:
    """STAMP's file names may start with folders, which slide ids don't have."""
    return re.sub(r".*[/\\](?=.*\.\w+$)", "", cell.strip())


def _read(uri: str) -> dict[str, Listed]:
    kinds = ((*SLIDE_COLUMNS, *_FILE_COLUMNS), PATIENT_COLUMNS, MPP_COLUMNS)
    table = read_table(uri, wanted=[name for names in kinds for name in names])
    columns = [table.find(*names) for names in kinds]
    others = [column for column in table.columns if column not in columns]
    if columns[1] is None and columns[2] is None and len(others) == 1:
        columns[1] = others[0]
    if columns[0] is None or not any(columns[1:]):
        raise InputError(
            f"{table.source} is not a slide table: its header has {some_of(table.columns)}. It "
            "needs slide_id or FILENAME, and case_id, PATIENT or mpp"
        )
    cells = [map(str.strip, table.cells(c)) if c else [""] * len(table) for c in columns]
    listed: dict[str, Listed] = {}
    for index, (name, patient, mpp) in enumerate(zip(*cells, strict=True)):
        slide_id = slide_id_of(without_folders(name))
        row = Listed(patient_id_of(patient) or None, mpp_in(mpp, table.where(index)))
        if slide_id and listed.setdefault(slide_id, row) != row:
            raise InputError(
                f"{table.where(index)} lists {name!r} again, with another patient or mpp; "
                "remove the wrong row"
            )
    return listed
