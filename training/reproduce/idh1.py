"""The verb `reproduce idh1`."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from sklearn.metrics import accuracy_score, precision_score, recall_score, roc_auc_score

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
from eigenslide.training.data.dataset import Notes, Sample, sample_of
from eigenslide.training.evaluation.scores import defined
from eigenslide.training.reproduce import image_table
from eigenslide.training.reproduce.image_table import ImageBags
from eigenslide.training.reproduce.protocol import PAPER_PATIENTS, Cell, Reproduction, ResultTable
from eigenslide.training.reproduce.settings import Idh1Settings
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tasks.metrics import Patients, discrimination
from eigenslide.training.tune import tune
from eigenslide.training.tuning.executors import run_search
from eigenslide.training.tuning.fits import Fit, Ledger, ledger_folder
from eigenslide.training.tuning.space import configurations, varied
from eigenslide.training.tuning.spec import pose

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


def beside_the_paper(ledgers: Sequence[Ledger], *, title: str) -> ResultTable:
    """A row for each network that was fitted or published."""
    rows, fitted = [], set()
    for ledger in ledgers:
        for index in _complete(ledger):
            fitted.add(variant := variant_of(ledger.job.configurations[index]))
            rows.append(_names(ledger, index) | _cells(_figures(ledger, index), variant))
    rows += [v.cells() | _cells(None, v) for v in PUBLISHED if v not in fitted]
    return ResultTable(title=title, rows=rows)


def tile_ranking(ledger: Ledger, images: ImageBags) -> ResultTable:
    """Each image is scored in its whole bag, by the fold's network that never saw that bag."""
    job, rows = ledger.job, []
    for index in _complete(ledger):
        aggregator, scores, truth = job.aggregator(index), [], []
        for fold in range(job.n_folds):
            aggregator.load_state(ledger.weights(Fit(index, fold)))
            for patient in np.flatnonzero(job.folds == fold).tolist():
                bag = job.features.bag_of_slides(job.sources[patient].slide_ids)
                scores.append(aggregator.tile_scores(bag.features))
                truth.append(images.positives_in(bag))
        auroc = float(roc_auc_score(np.concatenate(truth), np.concatenate(scores)))
        within = [roc_auc_score(t, s) for t, s in zip(truth, scores, strict=True) if t.std()]
        mixed = float(np.mean(within)) if within else None
        rows.append(_names(ledger, index) | {"all images": auroc, "within a bag": mixed})
    return ResultTable(title="AUROC of tile scores against the images' own labels", rows=rows)


def _complete(ledger: Ledger) -> list[int]:
    job = ledger.job
    return [i for i in range(len(job.configurations)) if len(ledger.folds_done(i)) == job.n_folds]


def _names(ledger: Ledger, index: int) -> dict[str, Cell]:
    configurations = ledger.job.configurations
    names = [*Variant._fields, *varied(configurations, "idh1")]
    return {name: str(configurations[index].settings[name]) for name in names}


def _figures(ledger: Ledger, index: int) -> Figures:
    """A patient is called positive at 0.5, as in the paper."""
    job, probabilities = ledger.job, ledger.out_of_fold(index)
    truth, called = np.repeat(job.labels, job.draws), probabilities[..., 1].ravel() >= 0.5
    patients = Patients(job.labels, job.folds, np.zeros_like(job.labels))
    return Figures(
        accuracy=accuracy_score(truth, called),
        precision=precision_score(truth, called, zero_division=np.nan),
        recall=recall_score(truth, called),
        auroc=discrimination(probabilities, patients)[0],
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
        features = FeatureStore.of(settings).open(searches[0].features)
        sample = sample_of(cohort, features.slides(), Notes(quiet=True), slide_type="all")
        enough = min(sample.cohort.class_counts().values()) >= settings.folds
        tables, notes = _protocol(searches, images) if enough else _trial_run(searches, sample)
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
    options |= {"features": name, "labels": labels} | PAPER_PATIENTS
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
    if len(cohort.classes) != 2:
        raise InputError(
            f"the paper's protocol needs two classes, not {some_of(cohort.classes)}; "
            "pass --positive and --negative"
        )
    tiling = tiling_of(
        embedding, find_slides(embedding.source, embedding, tile_px=embedding.tile_px)
    )
    configurations((), searches[0].set, recipe_of(encoders_of(embedding)[0], tiling), 2)
    return cohort


def _protocol(
    searches: list[TuneSettings], images: ImageBags | None
) -> tuple[list[ResultTable], list[str]]:
    report = tune(**values_of(searches[0], TuneSettings, report=False))
    ledgers = [_fitted(search) for search in searches]
    title = f"Out of fold, over {searches[0].folds} folds of {report.cv.patients:,} patients"
    tables = [beside_the_paper(ledgers, title=title)]
    if images:
        tables.append(tile_ranking(ledgers[0], images))
    winner = (
        f"{report.model_uri} is {report.winner.label}. Corrected for having been chosen, its AUROC "
        f"is {report.cv.auroc:.3f}{' on bags of matched sizes' * report.cv.bag_sizes_matched}."
    )
    failed = [
        f"A network failed to fit: {why}." for led in ledgers for why in led.failures.values()
    ]
    return tables, [winner, *failed, *report.notes]


def _fitted(search: TuneSettings) -> Ledger:
    """Every fit of a search. Those that `tune` has made are read, not repeated."""
    problem = pose(search)
    ledger = Ledger(problem.job, ledger_folder(problem.job, Workspace.of(search)))
    run_search(problem.plan, ledger, gpus_per_fit=search.gpus_per_fit, memory_gb=search.memory_gb)
    return ledger


def _trial_run(searches: list[TuneSettings], sample: Sample) -> tuple[list[ResultTable], list[str]]:
    """Show that each network runs on these images, by one epoch on a patient of each class."""
    counts = sample.cohort.class_counts()
    too_few = (
        f"Too few patients: {searches[0].folds} folds need that many of each class, and there are "
        + " and ".join(f"{count} {name!r}" for name, count in counts.items())
    )
    if not min(counts.values()):
        raise InputError(f"{too_few}; add patients")
    features = FeatureStore.of(searches[0]).open(searches[0].features)
    recipe, sources, labels = features.recipe, sample.sources(), sample.cohort.labels.tolist()
    bags = [features.bag_of_slides(sources[labels.index(c)].slide_ids).features for c in (0, 1)]
    once = {"idh1.epochs": 1}
    networks = [c for search in searches for c in configurations((), search.set | once, recipe, 2)]
    rows = []
    with track("Trying", total=len(networks), unit="networks") as meter:
        for configuration in networks:
            aggregator, started = configuration.build(recipe.width, 2), time.perf_counter()
            aggregator.fit([[bag] for bag in bags], [0, 1], seed=searches[0].seed)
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
