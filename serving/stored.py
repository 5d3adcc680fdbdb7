"""Patients whose vectors are in the store."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from eigenslide.store.errors import NotFoundError
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.identifiers import patient_id_of
from eigenslide.store.records import Bag, SlideRecord
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.aggregators.summaries import Components, Summary
from eigenslide.training.model import TrainedModel
from eigenslide.training.predictor import NO_TISSUE, Answer, Predictor
from eigenslide.training.search.summaries import Source, Summaries
from eigenslide.training.tile_scores import ScoredSlide, by_slide


@dataclass(frozen=True)
class StoredPatient:
    id: str
    features: FeatureSet
    slides: Sequence[SlideRecord]
    """In order of slide id."""

    @property
    def done(self) -> list[SlideRecord]:
        return [record for record in self.slides if record.state == "done"]

    @property
    def failed(self) -> list[SlideRecord]:
        return [record for record in self.slides if record.state == "failed"]

    def answer(self, predictor: Predictor, clinical_value: str | None, *, top_tiles: int) -> Answer:
        if self.failed or not self.done:
            reason = (
                "a slide of this patient failed, and the others alone could give another answer"
                if self.failed
                else NO_TISSUE
            )
            tiles = sum(record.tiles for record in self.done)
            return predictor.no_score(reason, clinical_value, slides=len(self.done), tiles=tiles)
        bag = self._bag()
        return predictor.answer(bag, clinical_value, top_tiles=top_tiles, summarise=self._summary)

    def scored_slides(self, model: TrainedModel, *, class_index: int | None) -> list[ScoredSlide]:
        bag = self._bag()
        _, scores = model.explain(bag.features, class_index=class_index, summarise=self._summary)
        return by_slide(bag, scores, self.done)

    def _bag(self) -> Bag:
        return self.features.bag_of_slides(record.slide_id for record in self.done)

    def _summary(self, summary: Summary, tiles: Array, fold: int) -> Array:
        """A PCA costs many times the rest of an answer, so a store that can be written keeps it."""
        if isinstance(summary, Components):
            block = fold if self.features.recipe.folds else None
            source = Source(tuple(record.slide_id for record in self.done), block=block)
            with suppress(OSError):
                return Summaries(self.features).stored(summary, source, lambda: [tiles])[0]
        return summary.compute(tiles)


def patients_in(features: FeatureSet, records: Iterable[SlideRecord]) -> dict[str, StoredPatient]:
    """By id, in order. A TCGA patient's samples count as that patient."""
    slides = defaultdict(list)
    for record in sorted(records, key=lambda record: record.slide_id):
        slides[patient_id_of(record.patient_id)].append(record)
    return {each: StoredPatient(each, features, slides[each]) for each in sorted(slides)}


class StoredPatients:
    """A feature set's patients as they are now. They are listed again only when it has changed."""

    def __init__(self, features: FeatureSet) -> None:
        self.features = features
        self._listed: tuple[tuple[int, int] | None, dict[str, StoredPatient]] = (None, {})

    def __iter__(self) -> Iterator[StoredPatient]:
        return iter(self._current().values())

    def patient(self, patient_id: str) -> StoredPatient:
        if patient := self._current().get(patient_id_of(patient_id)):
            return patient
        raise NotFoundError(f"feature set {self.features.name!r} has no patient {patient_id!r}")

    def patient_of(self, slide_id: str) -> StoredPatient:
        for patient in self:
            if any(record.slide_id == slide_id for record in patient.done):
                return patient
        raise NotFoundError(f"feature set {self.features.name!r} has no tiles of {slide_id!r}")

    def _current(self) -> dict[str, StoredPatient]:
        view, (listed_at, patients) = self.features.as_it_is_now(), self._listed
        if (versions := (view.table().version, view.outcomes.version())) != listed_at:
            patients = patients_in(view, view.slides())
            self._listed = versions, patients
        return patients
