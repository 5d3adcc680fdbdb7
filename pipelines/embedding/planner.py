"""Which slides to embed, on how many actors, in batches of even size."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from eigenslide.core.errors import InputError
from eigenslide.core.locations import write_file
from eigenslide.pipelines.embedding.work import (
    CRASHED,
    Attempts,
    FileRun,
    SlideChunk,
    SlideRun,
    WorkBatch,
    classify_failure,
)
from eigenslide.pipelines.runtime.cluster import Node
from eigenslide.pipelines.settings import SlideSettings
from eigenslide.pipelines.slides.slide import open_slide
from eigenslide.pipelines.slides.tiles import estimate_file_stain, plan_tiles
from eigenslide.pipelines.sources import SlideSource, Sources, content_digest
from eigenslide.store.ingest import SlideDiff, diff_slides
from eigenslide.store.layout import SlideRecord
from eigenslide.store.recipe import Tiling
from eigenslide.store.sidecars import mask_uri

Todo = tuple[SlideSource, SlideRecord]

# Each batch becomes a fragment, and every commit lists all fragments.
BATCHES_PER_JOB = 20_000

# An actor's streams share one copy of the weights, but also one interpreter.
MAX_CPUS_PER_CPU_ACTOR = 8
MAX_CPUS_PER_GPU_ACTOR = 16

BATCH_TILES_PER_CPU = 128
BATCH_TILES_PER_GPU = 4096
MAX_BATCH_BYTES = 2**28


def select(
    found: Sources,
    stored: Sequence[SlideRecord],
    *,
    grouping: Mapping[str, str] | None = None,
    may_move: bool = False,
) -> SlideDiff[Todo]:
    sources = found.slides
    known = {record.slide_id: record for record in stored}
    with ThreadPoolExecutor() as pool:
        touched = [s for s in sources if _was_touched(s, known.get(s.slide_id))]
        digests = dict(
            zip((s.slide_id for s in touched), pool.map(content_digest, touched), strict=True)
        )
    by_id = {source.slide_id: source for source in sources}

    def outdated(old: SlideRecord, new: SlideRecord) -> bool:
        return (old.stamp != new.stamp and old.digest != digests.get(old.slide_id)) or (
            old.mpp_filled_in and by_id[old.slide_id].fallback_mpp not in (None, old.mpp)
        )

    offered = (
        SlideRecord(slide_id=s.slide_id, patient_id=s.patient_id, source=s.uri, stamp=s.stamp)
        for s in sources
    )
    diff = diff_slides(
        offered,
        known,
        outdated=outdated,
        grouping=grouping,
        patients_stated=found.patients_stated,
        may_move=may_move,
    )
    return SlideDiff([(by_id[record.slide_id], record) for record in diff.todo], diff.moved)


def _was_touched(source: SlideSource, old: SlideRecord | None) -> bool:
    """Whether a finished slide may merely have been copied, so that its content is worth a look.

    A digest samples a large file, and could miss the repair of a slide that had damaged tiles.
    """
    return bool(old and old.state != "failed" and old.stamp != source.stamp and not old.tiles_lost)


@dataclass(frozen=True)
class Placement:
    device: Literal["cpu", "cuda"]
    cpus: int
    gpus: float
    fitting: int
    """Actors that the cluster has room for now."""
    max_actors: int


def place(nodes: Sequence[Node], settings: SlideSettings) -> Placement:
    with_cpus = [node for node in nodes if node.cpus >= 1]
    with_gpus = [node for node in with_cpus if node.gpus]
    if not with_cpus:
        raise InputError("no node of the Ray cluster has a CPU to give; add a worker node")
    if settings.device == "cuda" and not with_gpus:
        raise InputError("--device cuda was asked for, but Ray sees no GPU; use --device cpu")
    if settings.device == "cpu" or not with_gpus:
        smallest = int(min(node.cpus for node in with_cpus))
        cpus = smallest // math.ceil(smallest / MAX_CPUS_PER_CPU_ACTOR)
        fitting = sum(int(node.cpus // cpus) for node in with_cpus)
        return Placement("cpu", cpus, 0, *_pool(fitting, settings.actors))
    per_gpu = math.floor(1 / settings.gpus_per_actor + 1e-9)
    slots = {node: min(int(node.gpus) * per_gpu, int(node.cpus)) for node in with_gpus}
    cpus = min(MAX_CPUS_PER_GPU_ACTOR, *(int(node.cpus) // n for node, n in slots.items()))
    pool = _pool(sum(slots.values()), settings.actors)
    return Placement("cuda", cpus, settings.gpus_per_actor, *pool)


def _pool(fitting: int, asked: int | None) -> tuple[int, int]:
    return min(fitting, asked or fitting), asked or fitting


def min_batch_tiles(device: str, cpus: int) -> int:
    """Some seconds of work: short enough to share out, long enough to hide a call's cost."""
    return BATCH_TILES_PER_GPU if device == "cuda" else BATCH_TILES_PER_CPU * cpus


def max_batch_tiles(width: int) -> int:
    """An actor holds a batch's vectors until it has them all."""
    return max(1, MAX_BATCH_BYTES // (4 * width))


@dataclass(frozen=True)
class Planner:
    """Finds tissue, and then cuts large slides and packs small ones into batches of even size."""

    tiling: Tiling
    min_batch_tiles: int
    max_batch_tiles: int
    job_slides: int
    side_uris: Sequence[str]
    attempts: Attempts

    def plan(self, group: Sequence[Todo]) -> list[WorkBatch]:
        started = time.perf_counter()
        slides: list[SlideChunk] = []
        without_rows: list[SlideRecord] = []

        def plan_each(todos: Sequence[Todo]) -> None:
            for source, record in todos:
                try:
                    slide, thumbnail = plan_slide(source, record, self.tiling)
                except Exception as error:
                    without_rows.append(classify_failure(record, error))
                    continue
                for side_uri in self.side_uris if thumbnail else ():
                    write_file(mask_uri(side_uri, record.slide_id), thumbnail)
                if len(slide.run):
                    slides.append(slide)
                else:
                    without_rows.append(slide.record.model_copy(update={"state": "no tissue"}))

        self.attempts.run(
            {f"plan {todo[0].slide_id}": todo for todo in group},
            plan_each,
            give_up=lambda todo: without_rows.append(todo[1].as_failed(CRASHED)),
        )
        batches = pack(slides, self.batch_tiles([len(slide.run) for slide in slides])) or [
            WorkBatch()
        ]
        batches[0].without_rows, batches[0].planning_s = without_rows, time.perf_counter() - started
        return batches

    def batch_tiles(self, slide_tiles: Sequence[int]) -> int:
        """Batches grow with the job, which is taken to hold slides of these sizes throughout."""
        job_tiles = sum(slide_tiles) * self.job_slides // max(len(slide_tiles), 1)
        return min(max(self.min_batch_tiles, job_tiles // BATCHES_PER_JOB), self.max_batch_tiles)


def plan_slide(
    source: SlideSource, record: SlideRecord, tiling: Tiling
) -> tuple[SlideChunk, bytes]:
    """The whole slide as one chunk, and the picture of its mask if it has one."""
    if files := source.tile_files:
        # Tiles whose names give no place are laid in a row, so that no two share coordinates.
        in_a_row = [(number * tiling.tile_px, 0) for number in range(len(files))]
        coords = np.array(source.tile_coords or in_a_row, np.int32)
        counted = {"digest": content_digest(source), "tiles": len(files)}
        run = FileRun(files, coords, estimate_file_stain(files, tiling))
        return SlideChunk(record.model_copy(update=counted), run), b""
    with open_slide(source.uri, mpp=source.mpp, fallback_mpp=source.fallback_mpp) as slide:
        plan = plan_tiles(slide, tiling, regions_uri=source.regions_uri)
        found = {
            "digest": content_digest(source),
            "tiles": len(plan.coords),
            "tile_level0": plan.tile_level0,
            "mpp": slide.mpp,
            "mpp_filled_in": not source.mpp and slide.mpp != slide.reader.scale.mpp_x,
            "size_level0": slide.size_level0,
            "origin_level0": slide.reader.bounds_level0[:2],
            "quality": plan.quality,
        }
    whole = SlideRun(source.uri, slide.mpp, plan.part(0, len(plan.coords)))
    return SlideChunk(record.model_copy(update=found), whole), plan.thumbnail


def pack(slides: Iterable[SlideChunk], batch_tiles: int) -> list[WorkBatch]:
    batches, small = [], WorkBatch()
    for slide in slides:
        tiles = len(slide.run)
        if tiles > batch_tiles:
            edges = np.linspace(0, tiles, math.ceil(tiles / batch_tiles) + 1).astype(int).tolist()
            for start, stop in pairwise(edges):
                batches.append(WorkBatch([slide.part(start, stop)]))
            continue
        small.chunks.append(slide)
        if small.tiles >= batch_tiles:
            batches.append(small)
            small = WorkBatch()
    return [*batches, small] if small.chunks else batches
