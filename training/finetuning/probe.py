"""The verb `probe`: a logistic regression on stored tile vectors, for each fold."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError
from eigenslide.core.identifiers import short_hash
from eigenslide.core.progress import track
from eigenslide.core.settings import verb
from eigenslide.pipelines.encoders.finetuned import (
    first_kept_class,
    heads_of,
    pack_heads,
    probabilities_name,
    tile_probabilities,
)
from eigenslide.store import layout
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore, check_name
from eigenslide.store.ingest import ImportSource, SlideFeatures, ingest
from eigenslide.store.layout import IngestReport, SlideRecord
from eigenslide.store.recipe import Folds, Recipe
from eigenslide.training.aggregators.pooling import MeanPooling, PoolingSettings
from eigenslide.training.data.bags import narrowed_bag
from eigenslide.training.data.cohort import Cohort, read_cohort
from eigenslide.training.data.dataset import Dataset, Notes, checked_dataset
from eigenslide.training.data.splits import folds_to_store, training_folds
from eigenslide.training.finetuning.settings import ProbeSettings, TileClassifierSettings
from eigenslide.training.tasks.classification import Classification

MAX_TILES_PER_PATIENT = 256
MAX_VALUES = 2**25


def classifier_cohort(settings: TileClassifierSettings) -> Cohort:
    cohort = read_cohort(settings.labels, settings)
    if not isinstance(cohort.task, Classification):
        raise InputError(f"tile classifiers learn classes, and can't take {cohort.task.name}")
    if cohort.covariates:
        raise InputError("tile classifiers take no covariates; pass --covariate to tune instead")
    return cohort


def classifier_folds(
    cohort: Cohort,
    slides: FeatureSet | Sequence[SlideRecord],
    settings: TileClassifierSettings,
    notes: Notes,
) -> tuple[Dataset, Array]:
    """The patients that tile classifiers may learn from, and the fold of each."""
    dataset = checked_dataset(cohort, slides, settings, notes)
    return training_folds(dataset, settings, notes, val_split=False)[:2]


def store_probabilities(features: FeatureSet, folds: Folds, name: str) -> IngestReport:
    """Apply each fold's head to every slide that the set `name` lacks."""
    recipe = _recipe(features.recipe, folds)
    target = FeatureStore(features.store_uri).create(name, recipe)
    blocks = features.recipe.width // features.recipe.fold_width
    classify = partial(tile_probabilities, heads=heads_of(folds), blocks=blocks)

    def read(record: SlideRecord) -> SlideFeatures:
        if not record.tiles:
            return SlideFeatures(record, np.empty((0, recipe.width)), np.empty((0, 2), np.int32))
        bag = narrowed_bag(features, [record.slide_id], classify)
        return SlideFeatures(record, bag.features, bag.coords)

    # A slide is done again when its stamp changes, and vectors may change under the source's own.
    records = [
        record.model_copy(update={"stamp": short_hash(record.digest, record.tiles)})
        for record in features.slides()
        if record.state != "failed"
    ]
    known = {record.slide_id: record for record in target.slides()}
    return ingest(ImportSource(recipe, records, read), target, known, may_move=True)


def _recipe(source: Recipe, folds: Folds) -> Recipe:
    n_classes = len(folds.classes)
    return Recipe(
        width=folds.count * (n_classes - first_kept_class(n_classes)),
        tiling=source.tiling,
        encoding=source.encoding and source.encoding.model_copy(update={"folds": folds}),
        imported=source.imported,
        holds="probabilities",
        probe=None if source.encoding else folds,
    )


class ProbeReport(IngestReport):
    folds: int
    classes: dict[str, int]
    notes: list[str]


@verb(ProbeSettings)
def probe(settings: ProbeSettings) -> ProbeReport:
    """Fit a linear tile classifier for each fold on stored vectors, and store its probabilities."""
    out, notes = settings.out or probabilities_name(settings.features), Notes()
    check_name(out)
    store = FeatureStore.of(settings)
    features = store.open(settings.features)
    if features.recipe.holds != "features" or features.recipe.folds:
        held = "fine-tuned features" if features.recipe.holds == "features" else None
        raise InputError(
            f"{features.name!r} holds {held or features.recipe.holds}; probe takes the vectors of "
            "an encoder that has seen no labels"
        )
    train, folds = classifier_folds(classifier_cohort(settings), features, settings, notes)
    memory = folds_to_store(train, folds)
    heads = pack_heads(_fit_heads(features, train, folds, settings))
    fitted = memory.model_copy(update={"heads": heads})
    if out in store.names() and store.open(out).recipe.folds != fitted:
        raise InputError(f"feature set {out!r} holds something else; pass another name as --out")
    report = store_probabilities(features, fitted, out)
    return ProbeReport(**dict(report), folds=memory.count, classes=train.counts(), notes=notes)


def _fit_heads(
    features: FeatureSet, train: Dataset, folds: Array, settings: ProbeSettings
) -> Array:
    """Every patient weighs the same within its class, and so does every class."""
    width, rng = features.recipe.width, np.random.default_rng(settings.seed)
    each = int(np.clip(MAX_VALUES // (width * len(train)), 1, MAX_TILES_PER_PATIENT))
    bags = [_some_vectors(features, train.slides[p], each, rng) for p in train.patient_ids]
    regression = MeanPooling(
        PoolingSettings(C=settings.inverse_penalty), width=width, task=train.task
    )
    heads = []
    # On one thread a rerun gives the same heads, and so finds its feature set again.
    with track("Fitting", total=folds.max() + 1, unit="folds") as meter, threadpool_limits(1):
        for fold in range(folds.max() + 1):
            rows = np.flatnonzero(folds != fold)
            regression.fit([list(bags[row]) for row in rows], train.targets[rows], seed=fold)
            state = regression.state()
            heads.append(np.column_stack([state["slopes"], state["intercepts"]]))
            meter.advance()
    return np.stack(heads)


def _some_vectors(
    features: FeatureSet, slides: Sequence[SlideRecord], count: int, rng: np.random.Generator
) -> Array:
    """A random few of a patient's vectors. The others are never read."""
    table, own = features.table(), layout.one_of("slide_id", [s.slide_id for s in slides])
    tiles = table.to_table(columns=["slide_id", "tile"], filter=own)
    tiles = tiles.sort_by([("slide_id", "ascending"), ("tile", "ascending")])
    chosen = tiles.take(rng.choice(len(tiles), min(count, len(tiles)), replace=False))
    where = " OR ".join(
        f"({layout.one_of('slide_id', [row['slide_id']])} AND tile IN "
        f"({', '.join(map(str, row['tile_list']))}))"
        for row in chosen.group_by("slide_id").aggregate([("tile", "list")]).to_pylist()
    )
    rows = table.to_table(columns=layout.BAG_COLUMNS, filter=where, late_materialization=True)
    return layout.bag_of(rows).features
