"""The verb `probe`: a logistic regression on stored tile vectors, for each fold."""

from collections.abc import Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from eigenslide.pipelines.encoders.heads import packed
from eigenslide.pipelines.finetuned_places import probabilities_name
from eigenslide.store import layout
from eigenslide.store.errors import InputError
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore, check_name
from eigenslide.store.progress import track
from eigenslide.store.records import IngestReport, SlideRecord
from eigenslide.store.settings import verb
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.aggregators.pooling import MeanPooling, PoolingSettings
from eigenslide.training.cohorts.read import read_cohort
from eigenslide.training.finetuning.division import divide
from eigenslide.training.finetuning.probabilities import store_probabilities
from eigenslide.training.finetuning.settings import ProbeSettings
from eigenslide.training.learned_folds import remember
from eigenslide.training.sample import Notes, Sample

MOST_TILES_PER_PATIENT = 256
MOST_VALUES = 2**25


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
    seen, folds = divide(read_cohort(settings.labels, settings), features, settings, notes)
    memory = remember(seen, folds)
    heads = packed(_fit_heads(features, seen, folds, settings))
    fitted = memory.model_copy(update={"heads": heads})
    if out in store.names() and store.open(out).recipe.folds != fitted:
        raise InputError(f"feature set {out!r} holds something else; pass another name as --out")
    report = store_probabilities(features, fitted, out)
    return ProbeReport(
        **dict(report), folds=memory.count, classes=seen.cohort.class_counts(), notes=notes
    )


def _fit_heads(features: FeatureSet, seen: Sample, folds: Array, settings: ProbeSettings) -> Array:
    """Every patient weighs the same within its class, and so does every class."""
    width, cohort, rng = features.recipe.width, seen.cohort, np.random.default_rng(settings.seed)
    each = int(np.clip(MOST_VALUES // (width * len(seen)), 1, MOST_TILES_PER_PATIENT))
    bags = [_some_vectors(features, seen.slides[p], each, rng) for p in cohort.patient_ids]
    regression = MeanPooling(
        PoolingSettings(C=settings.inverse_penalty), width=width, n_classes=len(cohort.classes)
    )
    heads = []
    # On one thread a rerun gives the same heads, and so finds its feature set again.
    with track("Fitting", total=folds.max() + 1, unit="folds") as meter, threadpool_limits(1):
        for fold in range(folds.max() + 1):
            rows = np.flatnonzero(folds != fold)
            regression.fit([list(bags[row]) for row in rows], cohort.labels[rows], seed=fold)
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
