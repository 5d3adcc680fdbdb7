"""Whose each imported slide is, and its pixel size."""

import logging
from collections.abc import Mapping

from eigenslide.store.errors import SlideError
from eigenslide.store.exchange.settings import ImportSettings
from eigenslide.store.identifiers import slide_id_of, tcga_barcode
from eigenslide.store.records import SlideRecord
from eigenslide.store.slide_facts import compile_pattern, patient_in
from eigenslide.store.slide_table import SlideTable

log = logging.getLogger(__name__)


class Patients:
    """A slide table comes first, then a pattern, the source itself, the store, and a barcode."""

    def __init__(self, settings: ImportSettings, known: Mapping[str, SlideRecord]) -> None:
        self._settings, self._known = settings, known
        self._table = SlideTable(settings.slide_table)
        self._pattern = (
            compile_pattern(settings.patient_pattern) if settings.patient_pattern else None
        )
        self._their_own = 0

    def of(self, name: str, *, otherwise: str | None = None) -> str:
        """The patient of a slide or file of this name. `otherwise` is what the source states."""
        if patient_id := self._table.row(name).patient_id:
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
        if self._table.lists_patients:
            raise SlideError(f"the slide table gives {name!r} no patient; add a row for it")
        self._their_own += 1
        return slide_id

    def with_mpp(self, record: SlideRecord, name: str) -> SlideRecord:
        """The slide table's pixel size comes first, then the slide's own, then --slide-mpp."""
        stated = self._table.row(name).mpp or (None if record.mpp_filled_in else record.mpp)
        mpp = stated or self._settings.slide_mpp or record.mpp
        return record.model_copy(update={"mpp": mpp, "mpp_filled_in": bool(mpp and not stated)})

    def note_guesses(self) -> None:
        if self._their_own > 1:
            log.info(
                "each of %d slides is its own patient; if some share one, say so with "
                "--slide-table or --patient-pattern",
                self._their_own,
            )
