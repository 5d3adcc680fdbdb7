"""What users say of their slides, in patterns and in tables: whose each is, and its pixel size."""

import math
import re
from typing import NamedTuple

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import IdIndex, patient_id_of, slide_id_of
from eigenslide.core.settings import COARSEST_MPP, FINEST_MPP
from eigenslide.core.tables import is_missing, read_table

PATIENT_COLUMNS = (
    *("patient_id", "patient", "case_id", "case"),
    *("subject_id", "subject", "participant_id"),
)
MPP_COLUMNS = ("mpp", "slide_mpp", "mpp (µm)", "mpp (um)", "microns_per_pixel", "um_per_px")

SLIDE_COLUMNS = ("slide_id", "slide", "slide_name", "wsi")
_FILE_COLUMNS = ("filename", "slide_file", "file", "path")


def compile_patient_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise InputError(
            f"--patient-pattern {text!r} is not a regular expression ({error}); "
            "for names like P12_a it would be '^([^_]+)_'"
        ) from None


def patient_in(match: re.Match[str] | None) -> str | None:
    """The group `patient`, else the first group, else the whole match."""
    if match is None:
        return None
    found = match[match.re.groupindex.get("patient", min(match.re.groups, 1))]
    return patient_id_of(found) if found else None


def mpp_in(cell: str, where: str) -> float | None:
    """A table's pixel size, or None if the cell gives none."""
    if is_missing(cell):
        return None
    try:
        mpp = float(cell.replace(",", "."))
    except ValueError:
        mpp = math.nan
    if not FINEST_MPP <= mpp <= COARSEST_MPP:
        raise InputError(f"{where}: mpp is {cell!r}; give µm per pixel as a number, such as 0.25")
    return mpp


class SlideRow(NamedTuple):
    patient_id: str | None = None
    mpp: float | None = None


class SlideTable:
    """A table of slides, as STAMP and CLAM use. Without a URI it lists no slide."""

    def __init__(self, uri: str | None) -> None:
        self._listed = _read(uri) if uri else {}
        self._index = IdIndex(self._listed)
        self.lists_patients = any(row.patient_id for row in self._listed.values())

    def row(self, name: str) -> SlideRow:
        """What the table says of the slide or file of this name."""
        names = self._index.candidates(slide_id_of(name)) if self._listed else []
        rows = {self._listed[listed] for listed in names}
        if len(rows) > 1:
            raise InputError(
                f"{name!r} could be any of {some_of(names)} in the slide table; spell it exactly"
            )
        return rows.pop() if rows else SlideRow()


def _without_folders(cell: str) -> str:
    """STAMP's file names may start with folders, which slide ids don't have."""
    return re.sub(r".*[/\\](?=.*\.\w+$)", "", cell.strip())


def _read(uri: str) -> dict[str, SlideRow]:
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
    listed: dict[str, SlideRow] = {}
    for index, (name, patient, mpp) in enumerate(zip(*cells, strict=True)):
        slide_id = slide_id_of(_without_folders(name))
        row = SlideRow(patient_id_of(patient) or None, mpp_in(mpp, table.where(index)))
        if slide_id and listed.setdefault(slide_id, row) != row:
            raise InputError(
                f"{table.where(index)} lists {name!r} again, with another patient or mpp; "
                "remove the wrong row"
            )
    return listed
