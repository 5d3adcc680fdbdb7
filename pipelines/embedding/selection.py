"""Which slides a feature set still needs."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from eigenslide.pipelines.embedding.planner import Todo
from eigenslide.pipelines.sources import SlideSource, content_digest
from eigenslide.store.records import SlideRecord


@dataclass(frozen=True)
class Selection:
    todo: list[Todo]
    moved: dict[str, str]
    """Finished slides whose source now names another patient, with that patient."""


def select(sources: Sequence[SlideSource], stored: Sequence[SlideRecord]) -> Selection:
    known = {record.slide_id: record for record in stored}
    with ThreadPoolExecutor() as pool:
        touched = [s for s in sources if _was_touched(s, known.get(s.slide_id))]
        digests = dict(
            zip((s.slide_id for s in touched), pool.map(content_digest, touched), strict=True)
        )
    todo, moved = [], {}
    for source in sources:
        old = known.get(source.slide_id)
        new = SlideRecord(
            slide_id=source.slide_id,
            patient_id=old.patient_id if old and old.patient_corrected else source.patient_id,
            patient_corrected=bool(old and old.patient_corrected),
            source=source.uri,
            stamp=source.stamp,
        )
        if (
            old is None
            or old.state == "failed"
            or (old.stamp != new.stamp and old.digest != digests.get(source.slide_id))
            or (old.mpp_filled_in and source.fallback_mpp not in (None, old.mpp))
        ):
            todo.append((source, new))
        elif old.patient_id != new.patient_id:
            moved[new.slide_id] = new.patient_id
    return Selection(todo, moved)


def _was_touched(source: SlideSource, old: SlideRecord | None) -> bool:
    """Whether a finished slide may merely have been copied, so that its content is worth a look.

    A digest samples a large file, and could miss the repair of a slide that had damaged tiles.
    """
    return bool(old and old.state != "failed" and old.stamp != source.stamp and not old.tiles_lost)
