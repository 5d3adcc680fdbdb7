"""The verb `check`."""

from pathlib import PurePath

from eigenslide.pipelines.embed import find_slides
from eigenslide.pipelines.forecast import Forecast, forecast
from eigenslide.pipelines.settings import RecipeSettings
from eigenslide.store.errors import InputError
from eigenslide.store.recipe import Frozen
from eigenslide.store.records import Failure
from eigenslide.store.settings import values_of, verb
from eigenslide.training.sample import NO_LABEL, NO_SLIDE
from eigenslide.training.study.run import check_labels
from eigenslide.training.study.settings import CheckSettings
from eigenslide.training.study.study_file import read_study


class LabelCheck(Frozen):
    patients: int
    classes: dict[str, int]
    without_slides: list[str]
    without_label: list[str]


class CheckReport(Frozen):
    embed: Forecast
    tune: LabelCheck | None = None

    @property
    def failures(self) -> list[Failure]:
        return self.embed.failures


@verb(CheckSettings)
def check(settings: CheckSettings) -> CheckReport:
    """Find what would fail, and estimate tiles, storage and time. Nothing is stored."""
    if PurePath(settings.study).suffix.lower() not in (".yaml", ".yml"):
        sources = find_slides(settings.study, settings, tile_px=settings.tile_px)
        return CheckReport(embed=forecast(sources, settings))
    _refuse_flags(settings)
    study = read_study(settings.study, settings)
    sources = find_slides(study.embed.source, study.embed, tile_px=study.embed.tile_px)
    cohort = check_labels(study, sources).cohort
    labels = LabelCheck(
        patients=len(cohort),
        classes=cohort.class_counts(),
        without_slides=[patient for patient, why in cohort.excluded.items() if why == NO_SLIDE],
        without_label=[patient for patient, why in cohort.excluded.items() if why == NO_LABEL],
    )
    return CheckReport(embed=forecast(sources, study.embed), tune=labels)


def _refuse_flags(settings: CheckSettings) -> None:
    """`run` takes none of these, so a check that used or ignored them would mislead."""
    plain = RecipeSettings(workspace=settings.workspace, store=settings.store)
    for name, value in values_of(settings, RecipeSettings).items():
        if value != getattr(plain, name):
            raise InputError(f"with a study file, set {name} under embed in it, and not by a flag")
