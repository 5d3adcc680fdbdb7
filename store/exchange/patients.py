"""Whose each imported slide is, and its pixel size."""

import logging
import re
from collections.abc import Mapping
from typing import NamedTuple

from eigenslide.store.errors import InputError, SlideError, some_of
from eigenslide.store.exchange.settings import ImportSettings
from eigenslide.store.identifiers import IdIndex, patient_id_of, slide_id_of, tcga_barcode
from eigenslide.store.records import SlideRecord
from eigenslide.store.slide_facts import (
    MPP_COLUMNS,
    PATIENT_COLUMNS,
    compile_pattern,
    mpp_in,
    patient_in,
)
from eigenslide.store.tables import read_table

log = logging.getLogger(__name__)

SLIDE_COLUMNS = ("slide_id", "slide", "slide_name", "wsi")
_FILE_COLUMNS = ("filename", "file", "path")


class _Listed(NamedTuple):
    patient_id: str | None
    mpp: float | None


class Patients:
    """A slide table comes first, then a pattern, the source itself, the store, and a barcode."""

    def __init__(self, settings: ImportSettings, known: Mapping[str, SlideRecord]) -> None:
        self._settings, self._known = settings, known
        self._listed = _read_slide_table(settings.slide_table) if settings.slide_table else {}
        self._lists_patients = any(row.patient_id for row in self._listed.values())
        self._index = IdIndex(self._listed)
        self._pattern = (
            compile_pattern(settings.patient_pattern) if settings.patient_pattern else None
        )
        self._their_own = 0

    def of(self, name: str, *, otherwise: str | None = None) -> str:
        """The patient of a slide or file of this name. `otherwise` is what the source states."""
        if patient_id := self._row(name).patient_id:
            return patient_id
        if self._pattern:
            if patient_id := patient_in(self._pattern.search(name)):
                return patient_id
            raise SlideError(f"--patient-pattern finds nothing in {name!r}; widen the pattern")
        if otherwise:
            return otherwise
        # A rerun that omits the slide table must not turn one patient back into several.
        old = self._known.get(slide_id := slide_id_of(name))
        if old and old.patient_id != slide_id:
            return old.patient_id
        if barcode := tcga_barcode(name):
            return barcode.patient
        if self._lists_patients:
            raise SlideError(f"the slide table gives {name!r} no patient; add a row for it")
        self._their_own += 1
        return slide_id

    def with_mpp(self, record: SlideRecord, name: str) -> SlideRecord:
        """The slide table's pixel size comes first, then the slide's own, then --slide-mpp."""
        stated = self._row(name).mpp or (None if record.mpp_filled_in else record.mpp)
        mpp = stated or self._settings.slide_mpp or record.mpp
        return record.model_copy(update={"mpp": mpp, "mpp_filled_in": bool(mpp and not stated)})

    def note_guesses(self) -> None:
        if self._their_own > 1:
            log.info(
                "each of %d slides is its own patient; if some share one, say so with "
                "--slide-table or --patient-pattern",
                self._their_own,
            )

    def _row(self, name: str) -> _Listed:
        names = self._index.candidates(slide_id_of(name)) if self._listed else []
        rows = {self._listed[listed] for listed in names}
        if len(rows) > 1:
            raise InputError(
                f"{name!r} could be any of {some_of(names)} in the slide table; spell it exactly"
            )
        return rows.pop() if rows else _Listed(None, None)


def _read_slide_table(uri: str) -> dict[str, _Listed]:
    kinds = ((*SLIDE_COLUMNS, *_FILE_COLUMNS), PATIENT_COLUMNS, MPP_COLUMNS)
    table = read_table(uri, wanted=[name for names in kinds for name in names])
    columns = [table.find(*names) for names in kinds]
    if columns[0] is None or not any(columns[1:]):
        raise InputError(
            f"{table.source} is not a slide table: its header has {some_of(table.columns)}. It "
            "needs slide_id or FILENAME, and case_id, PATIENT or mpp"
        )
    cells = [map(str.strip, table.cells(c)) if c else [""] * len(table) for c in columns]
    listed: dict[str, _Listed] = {}
    for index, (name, patient, mpp) in enumerate(zip(*cells, strict=True)):
        slide_id = slide_id_of(re.sub(r".*[/\\](?=.*\.\w+$)", "", name))
        row = _Listed(patient_id_of(patient) or None, mpp_in(mpp, table.where(index)))
        if slide_id and listed.setdefault(slide_id, row) != row:
            raise InputError(
                f"{table.where(index)} lists {name!r} again, with another patient or mpp; "
                "remove the wrong row"
            )
    return listed
