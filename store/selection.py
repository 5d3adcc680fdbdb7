"""Which slides a feature set still needs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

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
) -> Needed:
    """Compare a source's slides with the stored ones. A patient corrected in the store stays.

    `outdated(stored, offered)` says whether a finished slide must be done again.
    """
    todo, moved = [], {}
    for new in offered:
        old = known.get(new.slide_id)
        if old and old.patient_corrected:
            new = new.model_copy(update={"patient_id": old.patient_id, "patient_corrected": True})
        if old is None or old.state == "failed" or outdated(old, new):
            todo.append(new)
        elif old.patient_id != new.patient_id:
            moved[new.slide_id] = new.patient_id
    return Needed(todo, moved)
