"""What embedding would meet and cost, from every slide's header and a sample's tissue."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np

from eigenslide.core.progress import track
from eigenslide.core.settings import Frozen
from eigenslide.pipelines.embed import (
    check_recipes,
    encoders_of,
    feature_set_names,
    recipe_of,
    tiling_of,
)
from eigenslide.pipelines.embedding.planner import Todo, plan_slide, select
from eigenslide.pipelines.embedding.work import CRASHED, classify_failure
from eigenslide.pipelines.encoders import Encoder, EncoderSpec, load_encoder
from eigenslide.pipelines.encoders.load import local_device
from eigenslide.pipelines.runtime.processes import map_isolated
from eigenslide.pipelines.settings import RecipeSettings
from eigenslide.pipelines.slides.grid import lay_grid
from eigenslide.pipelines.slides.slide import open_slide
from eigenslide.pipelines.sources import Sources
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.layout import Failure, vector_dtype
from eigenslide.store.recipe import Tiling

SAMPLED_SLIDES = 16
TIMED_S = 2


class CostEstimate(Frozen):
    slides: int
    patients: int
    slides_skipped: int
    """Done already."""
    failures: list[Failure]
    ignored: dict[str, str]
    tiles: int
    """Estimated, for the slides that are left."""
    storage_bytes: int | None = None
    tiles_per_s: float | None = None
    """Measured on this machine, for all the encoders together."""
    seconds: float | None = None


def estimate_cost(sources: Sources, settings: RecipeSettings) -> CostEstimate:
    store, tiling = FeatureStore.of(settings), tiling_of(settings, sources)
    names = feature_set_names(settings) if settings.features and settings.encoder else []
    encoders = encoders_of(settings)
    check_recipes(store, dict(zip(names, encoders, strict=False)), tiling)
    stored = [store.open(name).slides() if name in store.names() else [] for name in names]
    lacking = (todo for records in stored or [[]] for todo in select(sources, records).todo)
    todos = list({todo[0].slide_id: todo for todo in lacking}.values())
    tiles, failures = _estimate_tiles(todos, tiling)
    rate = 1 / sum(1 / _rate(each, settings) for each in encoders) if encoders and tiles else None
    recipes = [recipe_of(each, tiling) for each in encoders]
    tile_bytes = sum(each.width * np.dtype(vector_dtype(each)).itemsize for each in recipes)
    return CostEstimate(
        slides=len(sources.slides),
        patients=len({source.patient_id for source in sources.slides}),
        slides_skipped=len(sources.slides) - len(todos),
        failures=[*sources.rejected, *failures],
        ignored=sources.ignored,
        tiles=tiles,
        storage_bytes=tiles * tile_bytes if encoders else None,
        tiles_per_s=rate,
        seconds=tiles / rate if rate else None,
    )


def _estimate_tiles(todos: Sequence[Todo], tiling: Tiling) -> tuple[int, list[Failure]]:
    """Pre-cut tiles are counted. Slides are taken to hold as much tissue per area as the sample."""
    slides = [todo for todo in todos if not todo[0].tile_files]
    sample = {todo[0].slide_id for todo in slides[:: -(-len(slides) // SAMPLED_SLIDES) or 1]}

    inspected = map_isolated(
        partial(_inspect, tiling=tiling, sample=sample),
        slides,
        crashed=lambda todo: Failure(slide_id=todo[0].slide_id, reason=CRASHED),
    )
    results = []
    with track("Opening", total=len(slides), unit="slides") as meter, closing(inspected):
        for result in inspected:
            results.append(result)
            meter.advance()
    readable = [result for result in results if not isinstance(result, Failure)]
    planned = [(area, tiles) for area, tiles in readable if tiles is not None]
    per_um2 = (
        sum(t for _, t in planned) / sum(a for a, _ in planned) if planned else tiling.tile_um**-2
    )
    pre_cut = sum(len(source.tile_files) for source, _ in todos)
    failures = [result for result in results if isinstance(result, Failure)]
    return pre_cut + round(per_um2 * sum(area for area, _ in readable)), failures


def _inspect(todo: Todo, *, tiling: Tiling, sample: set[str]) -> tuple[float, int | None] | Failure:
    """A slide's area in µm², and its tiles if it is in the sample."""
    source, record = todo
    try:
        with open_slide(source.uri, mpp=source.mpp, fallback_mpp=source.fallback_mpp) as slide:
            lay_grid(slide, tiling)
            area_um2 = slide.size_level0[0] * slide.size_level0[1] * slide.mpp**2
        sampled = source.slide_id in sample
        return area_um2, len(plan_slide(source, record, tiling)[0].run) if sampled else None
    except Exception as error:
        return Failure(slide_id=source.slide_id, reason=classify_failure(record, error).reason)


def _rate(spec: EncoderSpec, settings: RecipeSettings) -> float:
    """Tiles a second of the bare encoder on this machine."""
    device, threads = local_device(settings.device), os.cpu_count() or 1
    encoder = load_encoder(spec, device=device, precision=settings.precision, threads=threads)
    return encoding_rate(encoder, spec.encoding.input_px, seconds=TIMED_S)


def encoding_rate(encoder: Encoder, input_px: int, *, seconds: float) -> float:
    shape = (encoder.batch_size, input_px, input_px, 3)
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)

    def lane(_: int) -> float:
        encoder.encode(pixels)
        started, tiles = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            tiles += len(encoder.encode(pixels))
        return tiles / elapsed

    with ThreadPoolExecutor(encoder.lanes) as pool:
        return sum(pool.map(lane, range(encoder.lanes)))
