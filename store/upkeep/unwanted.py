"""Which slides of which feature sets a request to delete stands for."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.identifiers import content_of, patient_id_of
from eigenslide.store.records import SlideRecord


@dataclass(frozen=True)
class Unwanted:
    """The slides and patients that the user asked to delete."""

    slides: Set[str]
    patients: Set[str]

    def covers(self, slide_id: str, patient_id: str) -> bool:
        return slide_id in self.slides or not self.patients.isdisjoint(names_of(patient_id))


def names_of(patient_id: str) -> set[str]:
    """A stored id, and the patient that it stands for if it is a TCGA sample's."""
    return {patient_id, patient_id_of(patient_id)}


def grouped_slides(features: FeatureSet) -> list[SlideRecord]:
    """A set's slides. Those stored without a patient have the one that its grouping gives."""
    grouping = features.grouping.read()
    return [
        r.model_copy(update={"patient_id": grouping[r.slide_id]})
        if r.patient_id == r.slide_id and r.slide_id in grouping
        else r
        for r in features.slides()
    ]


def unwanted_in(sets: Sequence[FeatureSet], asked: Unwanted) -> dict[FeatureSet, Unwanted]:
    """The request for each set, with the patients' slides that the set holds as nobody's.

    Its grouping says whose they are, or another set does. Two batches often number their slides
    alike, so another set's word counts only for the same file or content.
    """
    known = {
        features: {r.slide_id: r for r in (*features.deleted.entries(), *grouped_slides(features))}
        for features in sets
    }
    theirs = {
        origin
        for features, records in known.items()
        for record in (*records.values(), *features.deleted.entries())
        if asked.covers(record.slide_id, record.patient_id)
        for origin in _origins(record)
    }
    found = {}
    for features, records in known.items():
        slides = {
            r.slide_id
            for r in records.values()
            if asked.covers(r.slide_id, r.patient_id)
            or (r.patient_id == r.slide_id and not theirs.isdisjoint(_origins(r)))
        }
        as_stored = {
            r.slide_id for r in features.slides() if asked.covers(r.slide_id, r.patient_id)
        }
        found[features] = replace(asked, slides=slides.union(as_stored, asked.slides))
    return found


def _origins(record: SlideRecord) -> set[tuple[str, str]]:
    return {(record.slide_id, o) for o in (record.source, content_of(record.digest)) if o}
