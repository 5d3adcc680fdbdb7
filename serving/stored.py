"""Patients whose vectors are in the store."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from eigenslide.core.arrays import Array
from eigenslide.core.errors import NotFoundError
from eigenslide.core.identifiers import loose_id, patient_id_of, tcga_barcode
from eigenslide.core.slide_table import SlideTable
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.ingest import refuse_regrouping
from eigenslide.store.layout import Bag, SlideRecord, regrouped
from eigenslide.training.aggregators.summaries import Components, Summary
from eigenslide.training.cohorts.settings import PatientSettings, SlideType
from eigenslide.training.cohorts.slide_types import best_type, of_other_types
from eigenslide.training.data.bags import BagRef, Summaries
from eigenslide.training.model.predictor import NO_TISSUE, Answer, Predictor, ScoredSlide, by_slide
from eigenslide.training.model.trained import Query, TrainedModel

NO_PATIENT = (
    "nothing says whose slide this is, and the model scores a patient's slides together; pass "
    "--slide-table, or --slides-are-patients if each slide is another patient's"
)


@dataclass(frozen=True)
class PatientRule:
    """Which slides make a patient for a model: as they did in training, unless the user says."""

    table: SlideTable
    slide_type: SlideType | None
    needs_patients: bool

    @classmethod
    def of(cls, model: TrainedModel, settings: PatientSettings, table: SlideTable) -> PatientRule:
        needs_patients = model.spec.grouped_by_tables and not settings.slides_are_patients
        return cls(table, settings.slide_type or model.spec.slide_type, needs_patients)

    def left_out(self, slide_ids: Sequence[str]) -> dict[str, str]:
        return of_other_types(slide_ids, self.slide_type or best_type(slide_ids))

    def apply(
        self, records: Sequence[SlideRecord], grouping: Mapping[str, str]
    ) -> tuple[list[SlideRecord], dict[str, str]]:
        """The slides to use, under their patients, and the others with the reason.

        A slide whose patient is needed and unknown counts as failed.
        """
        left_out = self.left_out([record.slide_id for record in records])
        listed = {r.slide_id: p for r in records if (p := self.table.row(r.slide_id).patient_id)}
        refuse_regrouping(grouping, listed)
        told = {**grouping, **listed}
        kept = regrouped((r for r in records if r.slide_id not in left_out), told)
        if self.needs_patients and len(kept) > 1:
            unknown = {"state": "failed", "reason": NO_PATIENT}
            kept = [
                r.model_copy(update=unknown) if r.slide_id not in told and _is_alone(r) else r
                for r in kept
            ]
        return kept, left_out


def _is_alone(record: SlideRecord) -> bool:
    own = loose_id(record.patient_id) == loose_id(record.slide_id)
    return own and record.state == "done" and not tcga_barcode(record.slide_id)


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

    def answer(self, predictor: Predictor, query: Query) -> Answer:
        if self.failed or not self.done:
            reason = (
                "a slide of this patient failed, and the others alone could give another answer"
                if self.failed
                else NO_TISSUE
            )
            if any(record.reason == NO_PATIENT for record in self.failed):
                reason = NO_PATIENT
            tiles = sum(record.tiles for record in self.done)
            return predictor.no_score(reason, query, slides=len(self.done), tiles=tiles)
        bag = self._bag()
        answer = predictor.answer(bag, query, summarise=self._summary)
        return answer.model_copy(update={"trained_on": predictor.model.knows(self.id, self.done)})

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
            source = BagRef(tuple(record.slide_id for record in self.done), block=block)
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

    def __init__(self, features: FeatureSet, rule: PatientRule) -> None:
        self.features, self._rule = features, rule
        self._listed: tuple[object, dict[str, StoredPatient], dict[str, str]] = (None, {}, {})

    def __iter__(self) -> Iterator[StoredPatient]:
        return iter(self._current().values())

    def patient(self, patient_id: str) -> StoredPatient:
        if patient := self._current().get(patient_id_of(patient_id)):
            return patient
        patient_id = patient_id_of(patient_id)
        self._refuse_left_out(s for s in self._listed[2] if patient_id_of(s) == patient_id)
        raise NotFoundError(f"feature set {self.features.name!r} has no patient {patient_id!r}")

    def patient_of(self, slide_id: str) -> StoredPatient:
        for patient in self:
            if any(record.slide_id == slide_id for record in patient.done):
                return patient
        self._refuse_left_out({slide_id} & self._listed[2].keys())
        raise NotFoundError(f"feature set {self.features.name!r} has no tiles of {slide_id!r}")

    def _refuse_left_out(self, slide_ids: Iterable[str]) -> None:
        for slide_id in slide_ids:
            raise NotFoundError(f"{slide_id!r} is {self._listed[2][slide_id]}; see --slide-type")

    def _current(self) -> dict[str, StoredPatient]:
        view, (listed_at, patients, _) = self.features.as_it_is_now(), self._listed
        grouping = view.grouping.read()
        if (state := (view.table().version, view.outcomes.version(), grouping)) != listed_at:
            records, left_out = self._rule.apply(view.slides(), grouping)
            patients = patients_in(view, records)
            self._listed = state, patients, left_out
        return patients
