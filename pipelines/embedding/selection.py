"""Which slides a feature set still needs."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from eigenslide.pipelines.embedding.planner import Todo
from eigenslide.pipelines.sources import SlideSource, Sources, content_digest
from eigenslide.store.records import SlideRecord
from eigenslide.store.selection import needed


@dataclass(frozen=True)
class Selection:
    todo: list[Todo]
    moved: dict[str, str]
    """Finished slides whose source now names another patient, with that patient."""


def select(found: Sources, stored: Sequence[SlideRecord], *, may_move: bool = False) -> Selection:
    sources = found.slides
    known = {record.slide_id: record for record in stored}
    with ThreadPoolExecutor() as pool:
        touched = [s for s in sources if _was_touched(s, known.get(s.slide_id))]
        digests = dict(
            zip((s.slide_id for s in touched), pool.map(content_digest, touched), strict=True)
        )
    by_id = {source.slide_id: source for source in sources}

    def outdated(old: SlideRecord, new: SlideRecord) -> bool:
        return (old.stamp != new.stamp and old.digest != digests.get(old.slide_id)) or (
            old.mpp_filled_in and by_id[old.slide_id].fallback_mpp not in (None, old.mpp)
        )

    offered = (
        SlideRecord(slide_id=s.slide_id, patient_id=s.patient_id, source=s.uri, stamp=s.stamp)
        for s in sources
    )
    need = needed(
        offered, known, outdated=outdated, patients_stated=found.patients_stated, may_move=may_move
    )
    return Selection([(by_id[record.slide_id], record) for record in need.todo], need.moved)


def _was_touched(source: SlideSource, old: SlideRecord | None) -> bool:
    """Whether a finished slide may merely have been copied, so that its content is worth a look.

    A digest samples a large file, and could miss the repair of a slide that had damaged tiles.
    """
    return bool(old and old.state != "failed" and old.stamp != source.stamp and not old.tiles_lost)
