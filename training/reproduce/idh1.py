"""The verb `reproduce idh1`."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from sklearn.metrics import accuracy_score, precision_score, recall_score, roc_auc_score

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import short_hash
from eigenslide.core.locations import absolute
from eigenslide.core.progress import track
from eigenslide.core.settings import Workspace, validated, values_of, verb
from eigenslide.pipelines.embed import embed, encoders_of, find_slides, recipe_of, tiling_of
from eigenslide.pipelines.runtime.cluster import connected
from eigenslide.pipelines.settings import EmbedSettings, SlideSettings
from eigenslide.store.feature_store import FeatureStore
from eigenslide.training.aggregators.registry import Configuration
from eigenslide.training.data.cohort import Cohort, read_cohort
from eigenslide.training.data.dataset import Dataset, Notes, dataset_of
from eigenslide.training.reproduce import image_table
from eigenslide.training.reproduce.image_table import ImageBags
from eigenslide.training.reproduce.protocol import PAPER_PATIENTS, Cell, Reproduction, ResultTable
from eigenslide.training.reproduce.settings import Idh1Settings
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tasks.metrics import defined
from eigenslide.training.tune import tune
from eigenslide.training.tuning.executors import run_search
from eigenslide.training.tuning.fits import FitCache, Trial
from eigenslide.training.tuning.space import search_space, varied
from eigenslide.training.tuning.spec import SearchSpec, build_spec

_COLUMNS = ("accuracy", "precision", "recall", "AUROC")

REGION_PX = 1024
NOTES = [
    "The paper's cohort was not available to us, so its table is unchecked. Its figures are for "
    "1,121 TCGA glioma regions, and say nothing about other data.",
    "The paper split its folds by image, so one patient's regions could lie on both sides. These "
    "folds are by patient, and a patient has one score.",
    "Architectures A to D are a reconstruction from the paper's text.",
]


class Variant(NamedTuple):
    patch_px: int
    architecture: str
    pooling: str

    def cells(self) -> dict[str, Cell]:
        return {name: str(value) for name, value in self._asdict().items()}


class Figures(NamedTuple):
    accuracy: float
    precision: float
    recall: float
    auroc: float


BY_PATCH_SIZE = {
    Variant(32, "A", "mean"): Figures(0.7235, 0.7296, 0.8666, 0.77),
    Variant(64, "B", "mean"): Figures(0.7574, 0.7763, 0.8446, 0.80),
    Variant(128, "C", "mean"): Figures(0.7743, 0.7887, 0.8592, 0.83),
    Variant(256, "C", "mean"): Figures(0.7859, 0.8194, 0.8314, 0.84),
    Variant(512, "C", "mean"): Figures(0.7752, 0.8171, 0.8123, 0.84),
    Variant(1024, "C", "mean"): Figures(0.7422, 0.7659, 0.8299, 0.81),
    Variant(32, "A", "max"): Figures(0.7270, 0.7398, 0.8504, 0.77),
    Variant(64, "B", "max"): Figures(0.7574, 0.7785, 0.8402, 0.81),
    Variant(128, "C", "max"): Figures(0.7725, 0.7945, 0.8446, 0.83),
    Variant(256, "C", "max"): Figures(0.7895, 0.8223, 0.8343, 0.84),
    Variant(512, "C", "max"): Figures(0.7779, 0.8028, 0.8416, 0.84),
    Variant(1024, "C", "max"): Figures(0.7458, 0.7873, 0.7977, 0.80),
}

# Table 5 names no pooling. Its row for C is Table 3's, so it is the mean.
OTHER_ARCHITECTURES = {
    Variant(256, "A", "mean"): Figures(0.7431, 0.7481, 0.8710, 0.81),
    Variant(256, "B", "mean"): Figures(0.7618, 0.7862, 0.8358, 0.82),
    Variant(256, "D", "mean"): Figures(0.7797, 0.8121, 0.8299, 0.84),
}

PUBLISHED = BY_PATCH_SIZE | OTHER_ARCHITECTURES


def variant_of(configuration: Configuration) -> Variant:
    return Variant(*(configuration.settings[name] for name in Variant._fields))


def beside_the_paper(caches: Sequence[FitCache], *, title: str) -> ResultTable:
    """A row for each network that was fitted or published."""
    rows, fitted = [], set()
    for cache in caches:
        for configuration, scores in cache.out_of_fold().items():
            fitted.add(variant := variant_of(configuration))
            rows.append(
                _names(cache.spec, configuration) | _cells(_figures(cache.spec, scores), variant)
            )
    rows += [v.cells() | _cells(None, v) for v in PUBLISHED if v not in fitted]
    return ResultTable(title=title, rows=rows)


def tile_ranking(cache: FitCache, images: ImageBags) -> ResultTable:
    """Each image is scored in its whole bag, by the fold's network that never saw that bag."""
    spec, rows = cache.spec, []
    (read,) = spec.inputs.values()
    for configuration in cache.out_of_fold():
        aggregator, scores, truth = spec.aggregator(configuration), [], []
        for fold in range(spec.n_folds):
            aggregator.load_state(cache.weights(Trial(configuration, fold)))
            for patient in np.flatnonzero(spec.folds == fold).tolist():
                bag = read.features.bag_of_slides(read.bags[patient].slide_ids)
                scores.append(aggregator.tile_scores(bag.features))
                truth.append(images.positives_in(bag))
        auroc = float(roc_auc_score(np.concatenate(truth), np.concatenate(scores)))
        within = [roc_auc_score(t, s) for t, s in zip(truth, scores, strict=True) if t.std()]
        mixed = float(np.mean(within)) if within else None
        rows.append(_names(spec, configuration) | {"all images": auroc, "within a bag": mixed})
    return ResultTable(title="AUROC of tile scores against the images' own labels", rows=rows)


def _names(spec: SearchSpec, configuration: Configuration) -> dict[str, Cell]:
    names = [*Variant._fields, *varied(spec.space, "idh1")]
    return {name: str(configuration.settings[name]) for name in names}


def _figures(spec: SearchSpec, scores: Array) -> Figures:
    """A patient is called positive at 0.5, as in the paper."""
    patients = spec.validated
    truth, called = patients.targets.repeat(spec.draws), scores[..., 1].ravel() >= 0.5
    return Figures(
        accuracy=accuracy_score(truth, called),
        precision=precision_score(truth, called, zero_division=np.nan),
        recall=recall_score(truth, called),
        auroc=spec.task.main_score(scores, patients, patients.once())[0],
    )


def _cells(ours: Figures | None, variant: Variant) -> dict[str, Cell]:
    cells: dict[str, Cell] = {}
    for place, column in enumerate(_COLUMNS):
        for prefix, figures in (("", ours), ("published ", PUBLISHED.get(variant))):
            cells[prefix + column] = defined(figures[place]) if figures else None
    return cells


@verb(Idh1Settings)
def reproduce_idh1(settings: Idh1Settings) -> Reproduction:
    """Cui et al.'s tables, through `embed --encoder pixels` and `tune`."""
    images = None
    if image_table.is_image_table(settings.data):
        if settings.labels or settings.tile_px:
            raise InputError(
                "a table of images gives its own labels and size; leave out --labels and --tile-px"
            )
        images = image_table.unpack_images(settings.data, Workspace.of(settings).folder("images"))
    embedding, searches = _steps(settings, images)
    cohort = _checked_cohort(embedding, searches)
    with connected():
        failures = embed(**values_of(embedding, EmbedSettings)).failures
        features = FeatureStore.of(settings).open(searches[0].features[0])
        dataset = dataset_of(cohort, features.slides(), Notes(quiet=True), slide_type="all")
        enough = min(dataset.counts().values()) >= settings.folds
        tables, notes = _protocol(searches, images) if enough else _trial_run(searches, dataset)
    if failures:
        unread = some_of(failure.slide_id for failure in failures)
        notes.append(f"Left out as unusable: {unread}. The first: {failures[0].reason}.")
    return Reproduction(paper="IDH1 (Cui et al., 2020)", tables=tables, notes=notes + NOTES)


def _steps(
    settings: Idh1Settings, images: ImageBags | None
) -> tuple[EmbedSettings, list[TuneSettings]]:
    """The embedding, the search over patch sizes, and where it applies, that over architectures."""
    labels = images.labels if images else settings.labels
    if labels is None:
        raise InputError("--labels is required: a table of patient ids and their IDH1 status")
    source = images.manifest if images else settings.data
    tile_px = images.tile_px if images else settings.tile_px or REGION_PX
    name = f"idh1-{short_hash(absolute(source), tile_px)[:8]}"
    slides = values_of(settings, SlideSettings)
    embedding = validated(
        EmbedSettings, source, features=(name,), encoder=("pixels",), tile_px=tile_px, **slides
    )
    options = values_of(settings, TuneSettings)
    options |= {"features": name, "labels": labels, "search": "grid"} | PAPER_PATIENTS
    if images:
        options |= {"target": image_table.TARGET, "positive": ("1",), "id_column": "patient_id"}
    search = validated(TuneSettings, **options)
    named = {key.rpartition(".")[2] for key in settings.set}
    first = next(iter(OTHER_ARCHITECTURES))
    if named.intersection(Variant._fields) or tile_px < first.patch_px:
        return embedding, [search]
    others = first._asdict() | {"architecture": [v.architecture for v in OTHER_ARCHITECTURES]}
    return embedding, [search, replace(search, set=settings.set | others)]


def _checked_cohort(embedding: EmbedSettings, searches: list[TuneSettings]) -> Cohort:
    """Refuse what is wrong with the labels, the settings or the source before Ray starts."""
    cohort = read_cohort(searches[0].labels, searches[0])
    if cohort.task.n_scores != 2:
        raise InputError(
            f"the paper's protocol needs two classes, not {some_of(cohort.task.score_names)}; "
            "pass --positive and --negative"
        )
    tiling = tiling_of(
        embedding, find_slides(embedding.source, embedding, tile_px=embedding.tile_px)
    )
    recipes = {"": recipe_of(encoders_of(embedding)[0], tiling)}
    search_space({"": ["idh1"]}, searches[0].set, recipes, cohort.task)
    return cohort


def _protocol(
    searches: list[TuneSettings], images: ImageBags | None
) -> tuple[list[ResultTable], list[str]]:
    report = tune(**values_of(searches[0], TuneSettings, report=False))
    caches = [_fitted(search) for search in searches]
    title = f"Out of fold, over {searches[0].folds} folds of {report.cv.patients:,} patients"
    tables = [beside_the_paper(caches, title=title)]
    if images:
        tables.append(tile_ranking(caches[0], images))
    winner = (
        f"{report.model_uri} is {report.winner.label}. Corrected for having been chosen, its AUROC "
        f"is {report.cv.auroc:.3f}{' on bags of matched sizes' * report.cv.bag_sizes_matched}."
    )
    failed = [
        f"A network failed to fit: {why}." for each in caches for why in each.failures.values()
    ]
    return tables, [winner, *failed, *report.notes]


def _fitted(search: TuneSettings) -> FitCache:
    """Every fit of a search. Those that `tune` has made are read, not repeated."""
    spec, _ = build_spec(search, Notes(quiet=True))
    run_search(spec, cache := FitCache(spec, Workspace.of(search)))
    return cache


def _trial_run(
    searches: list[TuneSettings], dataset: Dataset
) -> tuple[list[ResultTable], list[str]]:
    """Show that each network runs on these images, by one epoch on a patient of each class."""
    counts = dataset.counts()
    too_few = (
        f"Too few patients: {searches[0].folds} folds need that many of each class, and there are "
        + " and ".join(f"{count} {name!r}" for name, count in counts.items())
    )
    if not min(counts.values()):
        raise InputError(f"{too_few}; add patients")
    features = FeatureStore.of(searches[0]).open(searches[0].features[0])
    recipe, sources, labels = features.recipe, dataset.whole_bags(), dataset.strata.codes.tolist()
    bags = [features.bag_of_slides(sources[labels.index(c)].slide_ids).features for c in (0, 1)]
    once = {"idh1.epochs": 1}
    networks = [
        c
        for search in searches
        for c in search_space({"": ["idh1"]}, search.set | once, {"": recipe}, dataset.task)[0]
    ]
    rows = []
    with track("Trying", total=len(networks), unit="networks") as meter:
        for configuration in networks:
            aggregator, started = (
                configuration.build(recipe.width, dataset.task),
                time.perf_counter(),
            )
            aggregator.fit([[bag] for bag in bags], np.arange(2), seed=searches[0].seed)
            aggregator.predict(bags)
            seconds = time.perf_counter() - started
            rows.append(variant_of(configuration).cells() | {"seconds": seconds})
            meter.advance()
    tables = [
        ResultTable(title="Trial run: one epoch on two patients, and their prediction", rows=rows),
        beside_the_paper([], title="The paper's figures. There are none of ours"),
    ]
    return tables, [
        f"{too_few}. Nothing was measured or registered; add patients, or lower --folds."
    ]
