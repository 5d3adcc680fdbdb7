"""The verb `reproduce idh1`."""

import time
from dataclasses import replace

from eigenslide.pipelines.cluster import connected
from eigenslide.pipelines.embed import embed, encoders_of, find_slides, recipe_of, tiling_of
from eigenslide.pipelines.settings import EmbedSettings, SlideSettings
from eigenslide.store.errors import InputError, some_of
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.layout import short_hash
from eigenslide.store.locations import absolute
from eigenslide.store.progress import track
from eigenslide.store.settings import validated, values_of, verb
from eigenslide.store.workspace import Workspace
from eigenslide.training.cohorts.cohort import Cohort
from eigenslide.training.cohorts.read import read_cohort
from eigenslide.training.problem import pose
from eigenslide.training.reproduce import idh1_tables, image_table
from eigenslide.training.reproduce.from_scores import PAPER_PATIENTS
from eigenslide.training.reproduce.idh1_published import OTHER_ARCHITECTURES, Variant
from eigenslide.training.reproduce.image_table import ImageBags
from eigenslide.training.reproduce.results import Reproduction, ResultTable
from eigenslide.training.reproduce.settings import Idh1Settings
from eigenslide.training.sample import Notes, Sample, sample_of
from eigenslide.training.search.ledger import Ledger, ledger_folder
from eigenslide.training.search.run import run_search
from eigenslide.training.search.space import configurations
from eigenslide.training.settings import TuneSettings
from eigenslide.training.tune import tune

REGION_PX = 1024
NOTES = [
    "The paper's cohort was not available to us, so its table is unchecked. Its figures are for "
    "1,121 TCGA glioma regions, and say nothing about other data.",
    "The paper split its folds by image, so one patient's regions could lie on both sides. These "
    "folds are by patient, and a patient has one score.",
    "Architectures A to D are a reconstruction from the paper's text.",
]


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
    tables = [idh1_tables.beside_the_paper(ledgers, title=title)]
    if images:
        tables.append(idh1_tables.tile_ranking(ledgers[0], images))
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
            rows.append(idh1_tables.variant_of(configuration).cells() | {"seconds": seconds})
            meter.advance()
    tables = [
        ResultTable(title="Trial run: one epoch on two patients, and their prediction", rows=rows),
        idh1_tables.beside_the_paper([], title="The paper's figures. There are none of ours"),
    ]
    return tables, [
        f"{too_few}. Nothing was measured or registered; add patients, or lower --folds."
    ]
