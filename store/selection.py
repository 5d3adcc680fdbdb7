"""Which slides a feature set still needs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from pyarrow.fs import FileType

from eigenslide.store.errors import InputError
from eigenslide.store.locations import filesystem
from eigenslide.store.records import SlideRecord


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
) -> Needed:
    """Compare a source's slides with the stored ones. A patient corrected in the store stays.

    `outdated(stored, offered)` says whether a finished slide must be done again. Unless the
    user has stated the patients, a slide that is its own patient merely lacks one, and keeps the
    stored one: forgetting an option must not split a patient across folds.
    """
    todo, moved = [], {}
    for new in offered:
        old = known.get(new.slide_id)
        if old and old.patient_corrected:
            new = new.model_copy(update={"patient_id": old.patient_id, "patient_corrected": True})
        elif old and not patients_stated and new.patient_id == new.slide_id:
            new = new.model_copy(update={"patient_id": old.patient_id})
        if old is None or old.state == "failed":
            todo.append(new)
        elif outdated(old, new):
            _refuse_namesake(old, new)
            todo.append(new)
        elif old.patient_id != new.patient_id:
            moved[new.slide_id] = new.patient_id
    return Needed(todo, moved)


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
