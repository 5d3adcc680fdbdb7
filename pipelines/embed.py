"""The verb `embed`."""

import logging
import re
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.settings import Frozen, verb
from eigenslide.pipelines.embedding.job import Assembler, run_job
from eigenslide.pipelines.embedding.planner import Todo, select
from eigenslide.pipelines.embedding.work import Target
from eigenslide.pipelines.encoders import RECOMMENDED, EncoderSpec, resolve_encoder
from eigenslide.pipelines.runtime.cluster import connected
from eigenslide.pipelines.settings import EmbedSettings, RecipeSettings, SlideSettings
from eigenslide.pipelines.sources import Sources, discover
from eigenslide.pipelines.sources.discovery import without_erased
from eigenslide.store.erased import Admission
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore, check_name, check_recipe
from eigenslide.store.layout import IngestReport, SlideRecord
from eigenslide.store.recipe import Recipe, Tiling
from eigenslide.store.unfinished import UNFINISHED

log = logging.getLogger(__name__)


class Timing(Frozen):
    startup_s: float
    """Until the first tile was encoded."""
    work_s: float
    """From then until the last slide was committed."""
    total_s: float
    steps_s: dict[str, float]
    """Planning, reading, encoding and writing, each summed over all threads."""


class EmbedReport(IngestReport):
    tiles_lost: int = 0
    ignored: dict[str, str] = {}
    """Files that are not slides, each with the reason."""
    backends: list[str] = []
    masks: str | None = None
    timing: Timing | None = None


@verb(EmbedSettings)
def embed(settings: EmbedSettings) -> EmbedReport:
    """Turn slides or tiles into stored vectors, skipping the slides that are done."""
    started = time.time()
    names = feature_set_names(settings)
    sources = find_slides(settings.source, settings, tile_px=settings.tile_px)
    tiling = tiling_of(settings, sources)
    store = FeatureStore.of(settings)
    encoders = dict(zip(names, encoders_of(settings), strict=True))
    check_recipes(store, encoders, tiling)
    targets = [
        Target(encoder, store.create(name, recipe_of(encoder, tiling)))
        for name, encoder in encoders.items()
    ]
    return embed_sources(sources, targets, settings, started=started)


def feature_set_names(settings: RecipeSettings) -> list[str]:
    names, encoders = list(settings.features), settings.encoder
    if not encoders:
        raise InputError(
            f"--encoder is required. Good choices are {', '.join(RECOMMENDED)}; "
            "`eigenslide encoders` lists more, and any timm model works"
        )
    if not names:
        raise InputError("--features is required: it names the feature set that the vectors go to")
    if len(encoders) > 1 and (settings.weights or settings.pooling):
        raise InputError("--weights and --pooling belong to one encoder; embed with it alone")
    if len(names) == 1 < len(encoders):
        names = [f"{names[0]}-{re.sub(r'[^A-Za-z0-9_.]', '-', PurePath(e).name)}" for e in encoders]
    if not len(names) == len(set(names)) == len(encoders):
        raise InputError(f"give each of the {len(encoders)} encoders a --features name of its own")
    for name in names:
        check_name(name)
    return names


def encoders_of(settings: RecipeSettings) -> list[EncoderSpec]:
    return [
        resolve_encoder(
            name, weights=settings.weights, pooling=settings.pooling, tile_px=settings.tile_px
        )
        for name in settings.encoder
    ]


def check_recipes(store: FeatureStore, encoders: dict[str, EncoderSpec], tiling: Tiling) -> None:
    """Refuse to put another recipe into any of the named feature sets that exist."""
    for name in encoders.keys() & store.names():
        check_recipe(store.open(name), recipe_of(encoders[name], tiling))


def tiling_of(settings: RecipeSettings, sources: Sources) -> Tiling:
    tiling = Tiling(
        tile_px=settings.tile_px,
        mpp=settings.mpp,
        stain=settings.stain,
        annotated_regions=settings.regions is not None or sources.have_regions,
    )
    return tiling.model_copy(update={"tissue": "all"}) if settings.keep_background else tiling


def recipe_of(encoder: EncoderSpec, tiling: Tiling) -> Recipe:
    if encoder.encoding.library == "pixels":
        return Recipe(width=encoder.width, tiling=tiling, encoding=encoder.encoding, holds="pixels")
    return Recipe(width=encoder.width, tiling=tiling, encoding=encoder.encoding)


def find_slides(source: str, settings: SlideSettings, *, tile_px: int) -> Sources:
    sources = discover(
        source,
        slide_mpp=settings.slide_mpp,
        slide_table=settings.slide_table,
        patient_pattern=settings.patient_pattern,
        patient_folders=settings.patient_folders,
        regions=settings.regions,
        tile_px=tile_px,
    )
    return _admitted(sources, settings)


def _admitted(sources: Sources, settings: SlideSettings) -> Sources:
    """A job that names no feature set, such as a plain `predict`, keeps nothing of its slides."""
    if not (named := getattr(settings, "features", None)):
        return sources
    store, held = FeatureStore.of(settings), set[str]()
    names = {named} if isinstance(named, str) else set(named)
    if names <= set(store.names()):
        each = (store.open(name).slides() for name in names)
        held = set.intersection(*({r.slide_id for r in rs if r.state != "failed"} for rs in each))
    return without_erased(sources, Admission(store.uri, held=held, readmit=settings.readmit))


def embed_sources(
    sources: Sources, targets: Sequence[Target], settings: SlideSettings, *, started: float
) -> EmbedReport:
    """Bring each target up to date with the sources, reading each slide once."""
    jobs, passes = [], _passes(sources, targets)
    if sources.admission:
        sources.admission.commit()
    if passes:
        with connected():
            for numbers, todos in passes.items():
                jobs.append(run_job(todos, [targets[number] for number in numbers], settings))
        for target in targets:
            target.features.refresh_indices()
    records = [record for job in jobs for record in job.writer.outcomes.values()]
    done = [record for record in records if record.state == "done"]
    if settings.slide_mpp and (
        own := [r.slide_id for r in done if r.mpp and r.mpp != settings.slide_mpp]
    ):
        log.info(
            "%s kept their own pixel size, not --slide-mpp; a manifest's mpp column overrides it",
            some_of(sorted(own)),
        )
    report = IngestReport.of(
        records,
        features=[target.features.name for target in targets],
        skipped=len(sources.slides) - len(records),
    )
    return EmbedReport(
        **report.model_dump(exclude={"failures", "erased"}),
        failures=[*sources.rejected, *report.failures],
        erased=sorted(sources.admission.left_out) if sources.admission else [],
        tiles_lost=sum(record.tiles_lost for record in done),
        ignored=sources.ignored,
        backends=sorted({record.backend for record in done}),
        masks=f"{targets[0].features.side_uri}/masks" if any(r.mpp for r in records) else None,
        timing=_timing(jobs, started),
    )


def _passes(sources: Sources, targets: Sequence[Target]) -> dict[tuple[int, ...], list[Todo]]:
    """The slides to embed, grouped by the targets that lack them."""
    todos: dict[str, Todo] = {}
    lacking = defaultdict(list)
    # Any target may refuse the sources, so none is changed until all have been asked.
    selections = [
        select(
            sources,
            target.features.slides(),
            grouping=target.features.grouping.read(),
            may_move=target.features.is_scratch,
        )
        for target in targets
    ]
    for number, (target, selection) in enumerate(zip(targets, selections, strict=True)):
        _record_rejected(sources, target.features)
        if selection.moved:
            target.features.reassign(selection.moved, corrected=False)
        for source, record in selection.todo:
            todos.setdefault(source.slide_id, (source, record))
            lacking[source.slide_id].append(number)
    passes = defaultdict(list)
    for slide_id, todo in todos.items():
        passes[tuple(lacking[slide_id])].append(todo)
    return passes


def _record_rejected(sources: Sources, features: FeatureSet) -> None:
    """Slides that can't even be opened are failures in the store too."""
    if sources.folder:
        features.outcomes.forget_downloads(
            sources.folder, still_failing={r.slide_id for r in sources.rejected}
        )
    known, records = {record.slide_id: record for record in features.slides()}, []
    for rejected in sources.rejected:
        old, patient_id = known.get(rejected.slide_id), rejected.patient_id or rejected.slide_id
        kept = old if old and (old.patient_corrected or patient_id == rejected.slide_id) else None
        record = SlideRecord(
            slide_id=rejected.slide_id,
            patient_id=kept.patient_id if kept else patient_id,
            patient_corrected=bool(kept and kept.patient_corrected),
            state="failed",
            reason=rejected.reason,
            source=rejected.absent_uri,
            stamp=UNFINISHED if rejected.absent_uri and sources.folder else "",
        )
        if record != old:
            records.append(record)
    features.outcomes.add(records)


def _timing(jobs: Sequence[Assembler], started: float) -> Timing | None:
    first = min((job.first_tile_at for job in jobs if job.first_tile_at), default=None)
    if first is None:
        return None
    return Timing(
        startup_s=first - started,
        work_s=jobs[-1].writer.committed_at - first,
        total_s=time.time() - started,
        steps_s=dict(sum((job.seconds for job in jobs), Counter())),
    )
