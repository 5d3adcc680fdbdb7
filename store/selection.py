"""Which slides a feature set still needs."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from pyarrow.fs import FileType

from eigenslide.store.errors import InputError, some_of
from eigenslide.store.identifiers import patient_id_of, tcga_barcode
from eigenslide.store.locations import filesystem
from eigenslide.store.records import SlideRecord

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Needed:
    todo: list[SlideRecord]
    moved: dict[str, str]
    """Finished slides whose source now names another patient, with that patient."""


def needed(
    offered: Iterable[SlideRecord],
    known: Mapping[str, SlideRecord],
    *,
    outdated: Callable[[SlideRecord, SlideRecord], bool],
    patients_stated: bool = True,
    may_move: bool = False,
) -> Needed:
    """Compare a source's slides with the stored ones. A patient corrected in the store stays.

    `outdated(stored, offered)` says whether a finished slide must be done again. Unless the user
    has stated the patients, a slide keeps its stored one: forgetting an option must not split a
    patient across folds. `may_move` is for a set that only mirrors its source, and lets a slide
    pass from one patient to another.
    """
    todo, moved, changes = [], {}, []
    without_patient = slides_without_patient(known.values())
    for new in offered:
        old = known.get(new.slide_id)
        if old and old.patient_corrected:
            new = new.model_copy(update={"patient_id": old.patient_id, "patient_corrected": True})
        elif (
            old
            and not patients_stated
            and old.slide_id not in without_patient
            and _differ(old, new)
        ):
            new = new.model_copy(update={"patient_id": old.patient_id})
        if old is None or old.state == "failed":
            todo.append(new)
            continue
        if outdated(old, new):
            _refuse_namesake(old, new)
            todo.append(new)
        elif old.patient_id != new.patient_id:
            moved[new.slide_id] = new.patient_id
        if _differ(old, new):
            changes.append((old, new))
    if changes and not may_move:
        _refuse_moves([(old, new) for old, new in changes if old.slide_id not in without_patient])
        given = some_of(f"{new.slide_id} to {new.patient_id}" for _, new in changes)
        log.info("slides that were each their own patient now go to a patient: %s", given)
    return Needed(todo, moved)


def slides_without_patient(records: Iterable[SlideRecord]) -> set[str]:
    """The slides that are their own patient only because nobody said whose they are."""
    records = list(records)
    counts = Counter(record.patient_id for record in records)
    return {
        r.slide_id
        for r in records
        if r.patient_id == r.slide_id
        and counts[r.patient_id] == 1
        and not (r.patient_corrected or tcga_barcode(r.patient_id))
    }


def _differ(old: SlideRecord, new: SlideRecord) -> bool:
    return patient_id_of(old.patient_id) != patient_id_of(new.patient_id)


def _refuse_moves(moves: list[tuple[SlideRecord, SlideRecord]]) -> None:
    """A shifted row in a table would otherwise put a slide under another patient's label."""
    if moves:
        old, new = moves[0]
        others = f" (and so would {some_of(o.slide_id for o, _ in moves[1:])})" if moves[1:] else ""
        raise InputError(
            f"slide {old.slide_id!r} would move from patient {old.patient_id!r} to "
            f"{new.patient_id!r}{others}. If the store is right, correct the table or the pattern; "
            "if not, run `store reassign --slide SLIDE --patient PATIENT` first"
        )


def _refuse_namesake(old: SlideRecord, new: SlideRecord) -> None:
    """Two batches often number their slides alike, and the second must not replace the first."""
    if not old.source or old.source == new.source:
        return
    files, path = filesystem(old.source)
    if files.get_file_info(path).type != FileType.NotFound:
        raise InputError(
            f"slide {old.slide_id!r} was stored from {old.source!r}, and {new.source!r} would "
            "replace it. If they are two slides, give one another id; if not, move the first file "
            "away or run `store delete --slide`"
        )
