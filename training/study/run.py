"""The verb `run`."""

from eigenslide.pipelines.cluster import connected
from eigenslide.pipelines.embed import EmbedReport, embed, find_slides
from eigenslide.pipelines.settings import EmbedSettings
from eigenslide.pipelines.sources import Sources
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.grouping import regrouped
from eigenslide.store.recipe import Frozen
from eigenslide.store.records import Failure, SlideRecord
from eigenslide.store.settings import values_of, verb
from eigenslide.store.upkeep.settings import ReportSettings
from eigenslide.training.cohorts.read import read_cohort
from eigenslide.training.decision_rule import decision_rule
from eigenslide.training.folds import assign_folds, set_test_aside
from eigenslide.training.registry import check_name
from eigenslide.training.reports.cohort_report import store_report
from eigenslide.training.results import TuneReport
from eigenslide.training.sample import Notes, Sample
from eigenslide.training.settings import TuneSettings
from eigenslide.training.slides_as_patients import checked_sample
from eigenslide.training.study.settings import RunSettings
from eigenslide.training.study.study_file import Study, read_study
from eigenslide.training.tune import tune


class StudyReport(Frozen):
    embed: EmbedReport
    tune: TuneReport
    quality_report: str | None
    """The cohort's HTML report."""

    @property
    def failures(self) -> list[Failure]:
        return self.embed.failures


@verb(RunSettings)
def run(settings: RunSettings) -> StudyReport:
    """Embed, tune and register. Slides that fail are left out of the search, and listed."""
    study = read_study(settings.study, settings)
    check_labels(study, find_slides(study.embed.source, study.embed, tile_px=study.embed.tile_px))
    with connected():
        embedded = embed(**values_of(study.embed, EmbedSettings))
        quality = None
        if study.tune.report:
            quality = store_report(**values_of(study.tune, ReportSettings)).report
        tuned = tune(**values_of(study.tune, TuneSettings))
    return StudyReport(embed=embedded, tune=tuned, quality_report=quality)


def check_labels(study: Study, sources: Sources) -> Sample:
    """Refuse now what `tune` would refuse of the table after days of embedding."""
    settings, notes, store = study.tune, Notes(quiet=True), FeatureStore.of(study.tune)
    check_name(settings.model)
    records = {
        s.slide_id: SlideRecord(slide_id=s.slide_id, patient_id=s.patient_id)
        for s in sources.slides
    }
    stored = store.open(settings.features) if settings.features in store.names() else None
    if stored:
        for record in regrouped(stored.slides(), stored.grouping.read()):
            offered = records.get(record.slide_id)
            if (
                offered is None
                or offered.patient_id == offered.slide_id
                or record.patient_corrected
            ):
                records[record.slide_id] = record.model_copy(update={"state": "done"})
    cohort = read_cohort(settings.labels, settings)
    sample = checked_sample(cohort, list(records.values()), settings, notes)
    seen, _ = set_test_aside(sample)
    decision_rule(settings, seen.cohort)
    if not (stored and stored.recipe.folds):
        by_hospital = settings.hospital_folds
        assign_folds(seen, notes, count=settings.folds, by_hospital=by_hospital, seed=settings.seed)
    return sample
