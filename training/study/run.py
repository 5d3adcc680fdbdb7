"""Reading a study file, and the verbs `check` and `run`."""

from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import yaml

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.locations import is_remote
from eigenslide.core.settings import (
    Frozen,
    WorkspaceSettings,
    fields_of,
    given_once,
    is_location,
    validated,
    values_of,
    verb,
)
from eigenslide.pipelines.embed import EmbedReport, embed, feature_set_names, find_slides
from eigenslide.pipelines.embedding.estimate import CostEstimate, estimate_cost
from eigenslide.pipelines.runtime.cluster import connected
from eigenslide.pipelines.settings import EmbedSettings, RecipeSettings
from eigenslide.pipelines.sources import Sources
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.layout import Failure, SlideRecord, regrouped
from eigenslide.store.upkeep.settings import ReportSettings
from eigenslide.training.data.cohort import read_cohort
from eigenslide.training.data.dataset import NO_LABEL, NO_SLIDE, Dataset, Notes, checked_dataset
from eigenslide.training.data.splits import training_folds
from eigenslide.training.model.trained import check_model_name
from eigenslide.training.reports.cohort_report import store_report
from eigenslide.training.settings import TuneSettings
from eigenslide.training.study.settings import CheckSettings, RunSettings
from eigenslide.training.tasks.covariates import Covariate
from eigenslide.training.tune import tune
from eigenslide.training.tuning.results import TuneReport

_SECTIONS = {"embed": EmbedSettings, "tune": TuneSettings}
MAX_STUDY_BYTES = 100_000


@dataclass(frozen=True)
class Study:
    embed: EmbedSettings
    tune: TuneSettings


class _TooLargeError(Exception):
    pass


class _TextLoader(yaml.BaseLoader):
    """Keeps `007` and `no` as text, for the settings to convert, and refuses a repeated key."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._size = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Counts an alias as all that it stands for, since aliases of aliases multiply."""
        before = self._size
        node = super().compose_node(parent, index)
        text = node.value if isinstance(node, yaml.ScalarNode) else ""
        self._size += self._sizes.get(node, 1 + len(text))
        self._sizes[node] = self._size - before
        if self._size > MAX_STUDY_BYTES:
            raise _TooLargeError
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.YAMLError(
                    f"{key.value!r} is given twice; remove it from line {key.start_mark.line + 1}"
                )
            seen.add(key.value)
        return mapping


def read_study(location: str, where: WorkspaceSettings) -> Study:
    """A study's settings. Its relative paths start from the file's own folder."""
    path = Path(location).expanduser()
    sections = _load(path)
    shared = {"workspace": where.workspace, "store": where.store}
    values: dict[str, dict[str, Any]] = {
        name: _section(sections.get(name), name, declared, path) | shared
        for name, declared in _SECTIONS.items()
    }
    if slide_table := values["tune"].get("slide_table"):
        values["embed"].setdefault("slide_table", slide_table)
    section = "embed"
    try:
        # A bare word may name a hub model or a local file, and only the disk can say which.
        embedding = validated(
            EmbedSettings, **values["embed"] | _local_encoders(values["embed"], path)
        )
        values["tune"].setdefault("features", feature_set_names(embedding))
        section = "tune"
        return Study(embedding, validated(TuneSettings, **values["tune"]))
    except InputError as error:
        raise InputError(f"{path}, under {section}: {error}") from None


def _load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"there is no study file {str(path)!r}; `eigenslide init` writes one")
    too_large = (
        f"{path} is over the limit for a study file ({MAX_STUDY_BYTES // 1000} kB, with its "
        "aliases written out); `eigenslide init` shows what belongs in one"
    )
    if path.stat().st_size > MAX_STUDY_BYTES:
        raise InputError(too_large)
    try:
        sections = yaml.load(path.read_bytes(), _TextLoader)
    except _TooLargeError:
        raise InputError(too_large) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(sections, dict):
        raise InputError(f"{path} needs the sections embed and tune; see `eigenslide init`")
    if unknown := sections.keys() - _SECTIONS.keys():
        raise InputError(
            f"{path} has the sections embed and tune, and no {some_of(sorted(unknown))}"
        )
    return sections


def _section(given: object, name: str, declared: Any, path: Path) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InputError(f"{path} needs a section {name} with its settings; see `eigenslide init`")
    try:
        values = given_once(
            (k.replace("-", "_"), v) for k, v in given.items() if v not in ("", "~", "null")
        )
    except InputError as error:
        raise InputError(f"{path}, under {name}: {error}") from None
    if flags := values.keys() & fields_of(WorkspaceSettings).keys():
        raise InputError(f"{path}, under {name}: pass {min(flags)} as the flag --{min(flags)}")
    for key, info in fields_of(declared).items():
        if is_location(info) and key in values and key != "encoder":
            values[key] = _from_folder(values[key], path.parent)
    return values


def _from_folder(value: object, folder: Path) -> object:
    if isinstance(value, list):
        return [_from_folder(each, folder) for each in value]
    is_path = isinstance(value, str) and not is_remote(value)
    return str(folder / Path(str(value)).expanduser()) if is_path else value


def _local_encoders(values: dict[str, Any], path: Path) -> dict[str, Any]:
    names = values.get("encoder", [])

    def beside_study(name: object) -> object:
        local = path.parent.absolute() / str(name)
        return str(local) if local.is_file() or (local / "config.json").is_file() else name

    return {"encoder": [beside_study(n) for n in (names if isinstance(names, list) else [names])]}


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
    _check_labels(study, find_slides(study.embed.source, study.embed, tile_px=study.embed.tile_px))
    with connected():
        embedded = embed(**values_of(study.embed, EmbedSettings))
        quality = None
        if study.tune.report:
            quality = store_report(
                **values_of(study.tune, ReportSettings, features=study.tune.features[0])
            ).report
        tuned = tune(**values_of(study.tune, TuneSettings))
    return StudyReport(embed=embedded, tune=tuned, quality_report=quality)


def _check_labels(study: Study, sources: Sources) -> Dataset:
    """Refuse now what `tune` would refuse of the table after days of embedding."""
    settings, notes, store = study.tune, Notes(quiet=True), FeatureStore.of(study.tune)
    check_model_name(settings.model)
    records = {
        s.slide_id: SlideRecord(slide_id=s.slide_id, patient_id=s.patient_id)
        for s in sources.slides
    }
    stored = next((store.open(name) for name in settings.features if name in store.names()), None)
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
    dataset = checked_dataset(cohort, list(records.values()), settings, notes)
    train, _, _ = training_folds(dataset, settings, notes, recipe=stored.recipe if stored else None)
    cohort.task.decision_rule(settings, train.clinical or ())
    for each in train.covariates.items():
        Covariate.fit(*each)
    return dataset


class LabelCheck(Frozen):
    patients: int
    classes: dict[str, int]
    without_slides: list[str]
    without_label: list[str]


class CheckReport(Frozen):
    embed: CostEstimate
    tune: LabelCheck | None = None

    @property
    def failures(self) -> list[Failure]:
        return self.embed.failures


@verb(CheckSettings)
def check(settings: CheckSettings) -> CheckReport:
    """Find what would fail, and estimate tiles, storage and time. Nothing is stored."""
    if PurePath(settings.study).suffix.lower() not in (".yaml", ".yml"):
        sources = find_slides(settings.study, settings, tile_px=settings.tile_px)
        return CheckReport(embed=estimate_cost(sources, settings))
    _refuse_flags(settings)
    study = read_study(settings.study, settings)
    sources = find_slides(study.embed.source, study.embed, tile_px=study.embed.tile_px)
    cohort = _check_labels(study, sources)
    labels = LabelCheck(
        patients=len(cohort),
        classes=cohort.counts(),
        without_slides=[patient for patient, why in cohort.excluded.items() if why == NO_SLIDE],
        without_label=[patient for patient, why in cohort.excluded.items() if why == NO_LABEL],
    )
    return CheckReport(embed=estimate_cost(sources, study.embed), tune=labels)


def _refuse_flags(settings: CheckSettings) -> None:
    """`run` takes none of these, so a check that used or ignored them would mislead."""
    plain = RecipeSettings(workspace=settings.workspace, store=settings.store)
    for name, value in values_of(settings, RecipeSettings).items():
        if value != getattr(plain, name):
            raise InputError(f"with a study file, set {name} under embed in it, and not by a flag")
