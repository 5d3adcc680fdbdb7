"""The verb `finetune`: from labelled slides to an encoder, its features and tile probabilities."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from safetensors.torch import save

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, JobError, some_of
from eigenslide.core.identifiers import short_hash
from eigenslide.core.locations import read_file, remove_folder, write_file
from eigenslide.core.progress import track
from eigenslide.core.settings import Frozen, verb
from eigenslide.pipelines.embed import (
    EmbedReport,
    embed_sources,
    feature_set_names,
    find_slides,
    recipe_of,
    tiling_of,
)
from eigenslide.pipelines.embedding.planner import Todo, plan_slide, select
from eigenslide.pipelines.embedding.work import Target, TileRun, classify_failure
from eigenslide.pipelines.encoders import encoder_for, resolve_encoder
from eigenslide.pipelines.encoders import finetuned as places
from eigenslide.pipelines.encoders.finetuned import (
    PROBABILITIES,
    WEIGHTS_FILE,
    join_states,
    metadata_of,
    pack_heads,
)
from eigenslide.pipelines.runtime.cluster import (
    connected,
    nodes,
    require_shared_files,
    require_shared_store,
)
from eigenslide.store.feature_store import FeatureStore, check_name
from eigenslide.store.layout import SlideRecord
from eigenslide.store.recipe import Encoding, Folds, Tiling
from eigenslide.training.data.dataset import Dataset, Notes
from eigenslide.training.data.splits import folds_to_store
from eigenslide.training.finetuning.batches import TilePool
from eigenslide.training.finetuning.classifier import load_checkpoint
from eigenslide.training.finetuning.job import FinetuneConfig, Job, config_of, place
from eigenslide.training.finetuning.probe import (
    classifier_cohort,
    classifier_folds,
    store_probabilities,
)
from eigenslide.training.finetuning.settings import FinetuneSettings

_SLIDES_PER_TASK = 8

Planned = tuple[SlideRecord, TileRun | None]

_BACKBONE = "network.backbone."
_HISTORY_FILE = "training.json"


def plan_slides(todos: Sequence[Todo], tiling: Tiling) -> list[Planned]:
    """Each slide's record, with its content's digest, and its tiles unless it can't be read."""
    import ray

    plan, planned = ray.remote(num_cpus=1)(_plan), []
    groups = [todos[at : at + _SLIDES_PER_TASK] for at in range(0, len(todos), _SLIDES_PER_TASK)]
    with track("Finding tiles", total=len(todos), unit="slides") as meter:
        for group, task in [(group, plan.remote(group, tiling)) for group in groups]:
            try:
                planned += ray.get(task)
            except ray.exceptions.WorkerCrashedError:
                raise JobError(
                    f"one of {some_of([r.slide_id for _, r in group], most=len(group))} crashes "
                    "the reader; `eigenslide embed` names it, so that you can leave it out"
                ) from None
            meter.advance(len(group))
    return planned


def _plan(todos: Sequence[Todo], tiling: Tiling) -> list[Planned]:
    planned: list[Planned] = []
    for source, record in todos:
        try:
            piece, _ = plan_slide(source, record, tiling)
        except Exception as error:
            planned.append((classify_failure(record, error), None))
        else:
            state = "done" if len(piece.run) else "no tissue"
            planned.append((piece.record.model_copy(update={"state": state}), piece.run))
    return planned


class FoldHistory(Frozen):
    training_patients: int
    validation_patients: int
    accuracies: list[float]
    """Balanced tile accuracy on the validation patients after each epoch. It chose the epoch."""
    kept_epoch: int


class _History(Frozen):
    folds: list[FoldHistory]


def save_encoder(job: Job, memory: Folds, folder: str) -> list[FoldHistory]:
    checkpoints = [load_checkpoint(job.folder, fold) for fold in range(job.n_folds)]
    kept = [checkpoint.kept for checkpoint in checkpoints]
    heads = np.stack([np.column_stack([each["head.weight"], each["head.bias"]]) for each in kept])
    frozen = job.classifier().network.backbone.state_dict()
    trained = [
        {k.removeprefix(_BACKBONE): v for k, v in each.items() if k.startswith(_BACKBONE)}
        for each in kept
    ]
    state = {
        name: weight.contiguous().clone() for name, weight in join_states(frozen, trained).items()
    }
    folds = memory.model_copy(update={"heads": pack_heads(heads)})
    encoding = job.backbone.model_copy(update={"folds": folds})
    write_file(f"{folder}/{WEIGHTS_FILE}", save(state, metadata_of(encoding)))
    history = [
        FoldHistory(
            training_patients=job.training[fold].sum(),
            validation_patients=job.validation[fold].sum(),
            accuracies=checkpoint.accuracies,
            kept_epoch=checkpoint.kept_epoch,
        )
        for fold, checkpoint in enumerate(checkpoints)
    ]
    write_file(f"{folder}/{_HISTORY_FILE}", _History(folds=history).model_dump_json().encode())
    return history


def saved_history(folder: str) -> list[FoldHistory] | None:
    """None until the encoder is saved."""
    content = read_file(f"{folder}/{_HISTORY_FILE}")
    return None if content is None else _History.model_validate_json(content).folds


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
    config, store = config_of(settings), FeatureStore.of(settings)
    (name,) = feature_set_names(replace(settings, encoder=config.encoder))
    names = [name, places.probabilities_name(name)]
    check_name(names[1])
    cohort = classifier_cohort(settings)
    sources = find_slides(settings.source, settings, tile_px=settings.tile_px)
    tiling = tiling_of(settings, sources)
    todos = select(sources, []).todo
    # A table that can't be divided is refused before any slide is opened.
    labelled, _ = classifier_folds(
        cohort, [record for _, record in todos], settings, Notes(quiet=True)
    )
    wanted = {record.slide_id for records in labelled.slides.values() for record in records}
    backbone = _backbone(config, settings)

    with connected():
        placement = place(
            nodes(), workers=settings.workers, device=settings.device, batch_size=config.batch_size
        )
        require_shared_files([source.uri for source in sources.slides], what="the slides")
        planned = plan_slides([todo for todo in todos if todo[1].slide_id in wanted], tiling)
        records = [r for r, _ in planned] + [r for _, r in todos if r.slide_id not in wanted]
        train, folds = classifier_folds(cohort, records, settings, notes)
        memory, digests = folds_to_store(train, folds), _digests(train)
        facts = backbone.identity(), tiling, replace(config, encoder=()), memory, digests
        key = short_hash(*facts, train.targets.tolist())
        _refuse_other_sets(store, names, key)
        folder = places.encoder_folder(store.uri, key)
        history = saved_history(folder)
        if history is None:
            from eigenslide.training.finetuning.workers import train_folds

            runs = {record.slide_id: run for record, run in planned if run}
            checkpoints = places.checkpoint_folder(store.uri, key)
            job = _job(backbone, config, train, folds, runs, settings, checkpoints)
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
        classes=train.counts(),
        notes=notes,
    )


def _backbone(config: FinetuneConfig, settings: FinetuneSettings) -> Encoding:
    (name,) = config.encoder
    encoding = resolve_encoder(name, weights=settings.weights, pooling=config.pooling).encoding
    if encoding.folds:
        raise InputError(
            f"encoder {name!r} is fine-tuned already, so each of its networks knows patients that "
            "a new fold would hold out; start from the pretrained backbone"
        )
    if encoding.library != "timm":
        raise InputError(f"encoder {name!r} is no timm model; choose one, or embed and probe")
    if config.input_px in (None, encoding.input_px):
        return encoding
    resized = encoding.model_copy(update={"input_px": config.input_px, "crop_px": None})
    return encoder_for(resized).encoding


def _digests(train: Dataset) -> list[list[str]]:
    return [[record.digest for record in train.slides[p]] for p in train.patient_ids]


def _refuse_other_sets(store: FeatureStore, names: list[str], key: str) -> None:
    for name in sorted(set(names).intersection(store.names())):
        if places.key_of(store.open(name).recipe) != key:
            raise InputError(
                f"feature set {name!r} was made with other patients, settings or another encoder; "
                "pass another name as --features"
            )


def _job(
    backbone: Encoding,
    config: FinetuneConfig,
    train: Dataset,
    folds: Array,
    runs: Mapping[str, TileRun],
    settings: FinetuneSettings,
    folder: str,
) -> Job:
    own = [
        runs[record.slide_id] for patient in train.patient_ids for record in train.slides[patient]
    ]
    outside = folds != np.arange(folds.max() + 1)[:, None]
    share = config.validation_share if config.epochs > 1 else 0
    validation = np.array(
        [set_aside(train.targets, each, share=share, seed=config.seed) for each in outside]
    )
    return Job(
        backbone=backbone,
        config=config,
        pool=TilePool(own, train.sizes, train.targets),
        training=outside & ~validation,
        validation=validation,
        n_classes=train.task.n_scores,
        precision=settings.precision,
        folder=folder,
    )


def set_aside(labels: Array, eligible: Array, *, share: float, seed: int) -> Array:
    """A share of each class's eligible patients, as a mask. Nobody, if a class has one alone."""
    rng, chosen = np.random.default_rng(seed), np.zeros(len(labels), bool)
    members = [np.flatnonzero(eligible & (labels == c)) for c in np.unique(labels)]
    if share and min(map(len, members)) > 1:
        for rows in members:
            chosen[rng.permutation(rows)[: max(1, int(share * len(rows)))]] = True
    return chosen
