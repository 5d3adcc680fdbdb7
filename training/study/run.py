"""The verb `run`."""

from eigenslide.pipelines.cluster import connected
from eigenslide.pipelines.embed import EmbedReport, embed, find_slides
from eigenslide.pipelines.settings import EmbedSettings
from eigenslide.pipelines.sources import Sources
from eigenslide.store.recipe import Frozen
from eigenslide.store.records import Failure, SlideRecord
from eigenslide.store.settings import values_of, verb
from eigenslide.store.upkeep.settings import ReportSettings
from eigenslide.training.cohorts.join import Joined, join
from eigenslide.training.cohorts.read import read_cohort
from eigenslide.training.reports.cohort_report import store_report
from eigenslide.training.results import TuneReport
from eigenslide.training.settings import TuneSettings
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


def check_labels(study: Study, sources: Sources) -> Joined:
    """Match the table with the slides now, rather than after days of embedding."""
    expected = [SlideRecord(slide_id=s.slide_id, patient_id=s.patient_id) for s in sources.slides]
    return join(read_cohort(study.tune.labels, study.tune), expected)
