"""The verb `finetune`: from labelled slides to an encoder, its features and tile probabilities."""

import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from eigenslide.pipelines import finetuned_places as places
from eigenslide.pipelines.cluster import connected, nodes
from eigenslide.pipelines.embed import (
    EmbedReport,
    embed_sources,
    feature_set_names,
    find_slides,
    recipe_of,
    tiling_of,
)
from eigenslide.pipelines.embedding.selection import select
from eigenslide.pipelines.embedding.tile_runs import TileRun
from eigenslide.pipelines.embedding.work import Target
from eigenslide.pipelines.encoders import encoder_for, resolve_encoder
from eigenslide.pipelines.encoders.finetuned import PROBABILITIES
from eigenslide.pipelines.shared_paths import require_shared_files, require_shared_store
from eigenslide.store.errors import InputError
from eigenslide.store.feature_store import FeatureStore, check_name
from eigenslide.store.layout import short_hash
from eigenslide.store.locations import remove_folder
from eigenslide.store.recipe import Encoding
from eigenslide.store.settings import verb
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.cohorts.read import read_cohort
from eigenslide.training.finetuning.division import divide, set_aside
from eigenslide.training.finetuning.job import Job
from eigenslide.training.finetuning.placement import place
from eigenslide.training.finetuning.planning import plan_slides
from eigenslide.training.finetuning.presets import Lesson, lesson_of
from eigenslide.training.finetuning.probabilities import store_probabilities
from eigenslide.training.finetuning.saving import FoldHistory, save_encoder, saved_history
from eigenslide.training.finetuning.settings import FinetuneSettings
from eigenslide.training.finetuning.tile_pool import TilePool
from eigenslide.training.learned_folds import remember
from eigenslide.training.sample import Notes, Sample


class FinetuneReport(EmbedReport):
    """`features` names the set of features, then the set of tile probabilities."""

    encoder: str
    """The folder that `--encoder` takes."""
    folds: list[FoldHistory]
    classes: dict[str, int]
    notes: list[str]


@verb(FinetuneSettings)
def finetune(settings: FinetuneSettings) -> FinetuneReport:
    """Fine-tune a tile classifier for each fold, and store its features and probabilities."""
    started, notes = time.time(), Notes()
    lesson, store = lesson_of(settings), FeatureStore.of(settings)
    (name,) = feature_set_names(replace(settings, encoder=lesson.encoder))
    names = [name, places.probabilities_name(name)]
    check_name(names[1])
    cohort = read_cohort(settings.labels, settings)
    sources = find_slides(settings.source, settings, tile_px=settings.tile_px)
    tiling = tiling_of(settings, sources)
    todos = select(sources, []).todo
    # A table that can't be divided is refused before any slide is opened.
    labelled, _ = divide(cohort, [record for _, record in todos], settings, Notes(quiet=True))
    wanted = {record.slide_id for records in labelled.slides.values() for record in records}
    backbone = _backbone(lesson, settings)

    with connected():
        placement = place(
            nodes(), workers=settings.workers, device=settings.device, batch_size=lesson.batch_size
        )
        require_shared_files([source.uri for source in sources.slides], what="the slides")
        planned = plan_slides([todo for todo in todos if todo[1].slide_id in wanted], tiling)
        records = [r for r, _ in planned] + [r for _, r in todos if r.slide_id not in wanted]
        seen, folds = divide(cohort, records, settings, notes)
        memory, digests = remember(seen, folds), _digests(seen)
        facts = backbone.identity(), tiling, replace(lesson, encoder=()), memory, digests
        key = short_hash(*facts, seen.cohort.labels.tolist())
        _refuse_other_sets(store, names, key)
        folder = places.encoder_folder(store.uri, key)
        history = saved_history(folder)
        if history is None:
            from eigenslide.training.finetuning.workers import train_folds

            runs = {record.slide_id: run for record, run in planned if run}
            checkpoints = places.checkpoint_folder(store.uri, key)
            job = _job(backbone, lesson, seen, folds, runs, settings, checkpoints)
            require_shared_store(store.uri)
            train_folds(job, placement)
            history = save_encoder(job, memory, folder)
            remove_folder(checkpoints)
        encoder = resolve_encoder(folder)
        features = store.create(name, recipe_of(encoder, tiling))
        report = embed_sources(sources, [Target(encoder, features)], settings, started=started)
    classifiers = resolve_encoder(folder, pooling=PROBABILITIES).encoding.folds
    assert classifiers is not None
    store_probabilities(features, classifiers, names[1])
    return FinetuneReport(
        **dict(report.model_copy(update={"features": names})),
        encoder=folder,
        folds=history,
        classes=seen.cohort.class_counts(),
        notes=notes,
    )


def _backbone(lesson: Lesson, settings: FinetuneSettings) -> Encoding:
    (name,) = lesson.encoder
    encoding = resolve_encoder(name, weights=settings.weights, pooling=lesson.pooling).encoding
    if encoding.folds:
        raise InputError(
            f"encoder {name!r} is fine-tuned already, so each of its networks knows patients that "
            "a new fold would hold out; start from the pretrained backbone"
        )
    if encoding.library != "timm":
        raise InputError(f"encoder {name!r} is no timm model; choose one, or embed and probe")
    if lesson.input_px in (None, encoding.input_px):
        return encoding
    resized = encoding.model_copy(update={"input_px": lesson.input_px, "crop_px": None})
    return encoder_for(resized).encoding


def _digests(seen: Sample) -> list[list[str]]:
    return [[record.digest for record in seen.slides[p]] for p in seen.cohort.patient_ids]


def _refuse_other_sets(store: FeatureStore, names: list[str], key: str) -> None:
    for name in sorted(set(names).intersection(store.names())):
        if places.key_of(store.open(name).recipe) != key:
            raise InputError(
                f"feature set {name!r} was made with other patients, settings or another encoder; "
                "pass another name as --features"
            )


def _job(
    backbone: Encoding,
    lesson: Lesson,
    seen: Sample,
    folds: Array,
    runs: Mapping[str, TileRun],
    settings: FinetuneSettings,
    folder: str,
) -> Job:
    cohort = seen.cohort
    own = [
        runs[record.slide_id] for patient in cohort.patient_ids for record in seen.slides[patient]
    ]
    outside = folds != np.arange(folds.max() + 1)[:, None]
    share = lesson.validation_share if lesson.epochs > 1 else 0
    validation = np.array(
        [set_aside(cohort.labels, each, share=share, seed=lesson.seed) for each in outside]
    )
    return Job(
        backbone=backbone,
        lesson=lesson,
        pool=TilePool(own, seen.sizes, cohort.labels),
        training=outside & ~validation,
        validation=validation,
        n_classes=len(cohort.classes),
        precision=settings.precision,
        folder=folder,
    )
