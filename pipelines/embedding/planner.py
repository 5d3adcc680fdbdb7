"""From sources to units of even size: large slides are cut, and small ones packed together."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from eigenslide.pipelines.embedding.attempts import CRASHED, Attempts
from eigenslide.pipelines.embedding.blame import blame
from eigenslide.pipelines.embedding.tile_runs import FileRun, SlideRun
from eigenslide.pipelines.embedding.work import Piece, Unit, failed
from eigenslide.pipelines.slides import estimate_file_stain, open_slide, plan_tiles
from eigenslide.pipelines.sources import SlideSource, content_digest
from eigenslide.store.locations import write_file
from eigenslide.store.masks import mask_uri
from eigenslide.store.recipe import Tiling
from eigenslide.store.records import SlideRecord

Todo = tuple[SlideSource, SlideRecord]

# Each unit becomes a fragment, and every commit lists all fragments.
UNITS_PER_JOB = 20_000


@dataclass(frozen=True)
class Planner:
    tiling: Tiling
    least_unit_tiles: int
    most_unit_tiles: int
    job_slides: int
    side_uris: Sequence[str]
    attempts: Attempts

    def plan(self, group: Sequence[Todo]) -> list[Unit]:
        started = time.perf_counter()
        slides: list[Piece] = []
        settled: list[SlideRecord] = []

        def plan_each(todos: Sequence[Todo]) -> None:
            for source, record in todos:
                try:
                    slide, thumbnail = plan_slide(source, record, self.tiling)
                except Exception as error:
                    settled.append(blame(record, error))
                    continue
                for side_uri in self.side_uris if thumbnail else ():
                    write_file(mask_uri(side_uri, record.slide_id), thumbnail)
                if len(slide.run):
                    slides.append(slide)
                else:
                    settled.append(slide.record.model_copy(update={"state": "no tissue"}))

        self.attempts.run(
            {f"plan {todo[0].slide_id}": todo for todo in group},
            plan_each,
            give_up=lambda todo: settled.append(failed(todo[1], CRASHED)),
        )
        units = pack(slides, self.unit_tiles([len(slide.run) for slide in slides])) or [Unit()]
        units[0].settled, units[0].planning_s = settled, time.perf_counter() - started
        return units

    def unit_tiles(self, slide_tiles: Sequence[int]) -> int:
        """Units grow with the job, which is taken to hold slides of these sizes throughout."""
        job_tiles = sum(slide_tiles) * self.job_slides // max(len(slide_tiles), 1)
        return min(max(self.least_unit_tiles, job_tiles // UNITS_PER_JOB), self.most_unit_tiles)


def plan_slide(source: SlideSource, record: SlideRecord, tiling: Tiling) -> tuple[Piece, bytes]:
    """The whole slide as one piece, and the picture of its mask if it has one."""
    if files := source.tile_files:
        # Tiles whose names give no place are laid in a row, so that no two share coordinates.
        in_a_row = [(number * tiling.tile_px, 0) for number in range(len(files))]
        coords = np.array(source.tile_coords or in_a_row, np.int32)
        counted = {"digest": content_digest(source), "tiles": len(files)}
        run = FileRun(files, coords, estimate_file_stain(files, tiling))
        return Piece(record.model_copy(update=counted), run), b""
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
    return Piece(record.model_copy(update=found), whole), plan.thumbnail


def pack(slides: Iterable[Piece], unit_tiles: int) -> list[Unit]:
    units, small = [], Unit()
    for slide in slides:
        tiles = len(slide.run)
        if tiles > unit_tiles:
            edges = np.linspace(0, tiles, math.ceil(tiles / unit_tiles) + 1).astype(int).tolist()
            for start, stop in pairwise(edges):
                units.append(Unit([Piece(slide.record, slide.run.part(start, stop), start)]))
            continue
        small.pieces.append(slide)
        if small.tiles >= unit_tiles:
            units.append(small)
            small = Unit()
    return [*units, small] if small.pieces else units
