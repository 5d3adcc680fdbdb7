"""From an order to an answer, with one model throughout."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from joblib import cpu_count

from eigenslide.core.arrays import Array
from eigenslide.core.errors import EigenslideError, InputError, SlideError, some_of, storage_errors
from eigenslide.core.identifiers import tcga_barcode
from eigenslide.core.locations import write_file
from eigenslide.core.slide_table import SlideTable
from eigenslide.pipelines.embedding.planner import Placement, most_unit_tiles, plan_slide
from eigenslide.pipelines.embedding.work import Piece, TileRun, check_losses
from eigenslide.pipelines.embedding.worker import Clock, Streamer
from eigenslide.pipelines.encoders import encoder_for, load_encoder
from eigenslide.pipelines.runtime.processes import IsolatedProcess
from eigenslide.pipelines.sources import SlideSource, Sources, discover
from eigenslide.serving.heatmaps import FORMATS
from eigenslide.serving.jobs.queue import Progress
from eigenslide.serving.jobs.records import JobFiles, Order, Roots
from eigenslide.serving.settings import AppSettings
from eigenslide.serving.stored import PatientRule
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.layout import Bag, SlideRecord, storable
from eigenslide.store.recipe import Recipe
from eigenslide.training.model.predictor import (
    NO_TISSUE,
    Predictor,
    by_slide,
    slide_recipe,
    weights_for,
)
from eigenslide.training.model.trained import TrainedModel

MOST_SLIDES = 100
UPLOADED_SLIDES, UPLOADED_REGIONS = "patient", "regions"

MOST_VALUES = 2**31
STEP_PATIENCE_S = 1800
# Requests that someone waits for go before a job.
_NICENESS = 10


class Encoding(NamedTuple):
    """How to load a model's encoder."""

    recipe_json: str
    weights: str | None
    device: Literal["auto", "cpu", "cuda"]
    precision: Literal["auto", "fp32"]
    threads: int


def find_slides(
    order: Order, uploads: str, roots: Roots, table: SlideTable, tile_px: int
) -> list[SlideSource]:
    """One patient's slides, or an error if any file can't be used."""

    def found(uri: str) -> Sources:
        return discover(uri, slide_mpp=order.slide_mpp, regions=order.regions, tile_px=tile_px)

    if not order.slides:
        sources = found(f"{uploads}/{UPLOADED_SLIDES}")
        if sources.ignored:
            raise InputError("; ".join(f"{k}: {why}" for k, why in sources.ignored.items()))
        return _of_one_patient([sources], table)
    groups = [found(roots.admit(uri)) for uri in dict.fromkeys(order.slides)]
    for uri, sources in zip(dict.fromkeys(order.slides), groups, strict=True):
        if len({table.row(s.slide_id).patient_id or s.patient_id for s in sources.slides}) > 1:
            raise InputError(f"{uri!r} may hold several patients; name one patient's slides")
        # A folder under a root may hold links that lead out of it.
        for slide in sources.slides:
            for file in (slide.uri, *slide.tile_files, *slide.companions, slide.regions_uri):
                roots.admit(file or slide.uri)
    return _of_one_patient(groups, table)


def _of_one_patient(groups: Sequence[Sources], table: SlideTable) -> list[SlideSource]:
    if rejected := [slide for sources in groups for slide in sources.rejected]:
        raise InputError(f"slide {rejected[0].slide_id!r} can't be used: {rejected[0].reason}")
    slides = {(s.slide_id, s.uri): s for sources in groups for s in sources.slides}
    patients = {code.patient for slide_id, _ in slides if (code := tcga_barcode(slide_id))}
    patients |= {listed for slide_id, _ in slides if (listed := table.row(slide_id).patient_id)}
    if len(patients) > 1:
        raise InputError(f"a job scores one patient, but these are {some_of(sorted(patients))}")
    if len(slides) > MOST_SLIDES:
        raise InputError(f"a job takes {MOST_SLIDES} slides at most, not {len(slides):,}")
    # For a lone file, discovery takes the pixel size as an override. Here it only ever fills in.
    in_order = (slides[key] for key in sorted(slides))
    return [replace(s, mpp=None, fallback_mpp=s.mpp or s.fallback_mpp) for s in in_order]


def step_tiles(encoding: Encoding) -> int:
    """Load the encoder, and say how many tiles to hand to `encode` at a time."""
    return _loaded(encoding)[2]


def encode(encoding: Encoding, run: TileRun) -> tuple[Array, Array]:
    """The vectors of the tiles that could be read, and those tiles' coordinates."""
    streamer, recipe, _ = _loaded(encoding)
    (result,) = streamer.encode([run], Clock())
    if result.error:
        raise result.error
    kept = np.flatnonzero(result.arrived)
    return storable(result.vectors[0][kept], recipe), run.coords[kept]


@lru_cache(maxsize=1)
def _loaded(encoding: Encoding) -> tuple[Streamer, Recipe, int]:
    recipe = Recipe.model_validate_json(encoding.recipe_json)
    assert recipe.encoding is not None
    spec, threads = encoder_for(recipe.encoding, weights=encoding.weights), encoding.threads
    device = _best_device() if encoding.device == "auto" else encoding.device
    encoder = load_encoder(spec, device=device, precision=encoding.precision, threads=threads)
    streamer = Streamer([(encoder, spec.encoding.input_px, spec.width)], threads=threads)
    alone = Placement(device, threads, gpus=device == "cuda", fitting=1, most=1)
    return streamer, recipe, min(alone.unit_tiles, most_unit_tiles(spec.width))


def _best_device() -> Literal["cpu", "cuda"]:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


class SlideRunner:
    """Slides are read in another process, so that one that crashes or hangs fails alone."""

    def __init__(
        self,
        settings: AppSettings,
        predictor: Callable[[], Predictor],
        files: JobFiles,
        roots: Roots,
        table: SlideTable,
    ) -> None:
        self._settings, self._predictor = settings, predictor
        self._files, self._roots, self._table = files, roots, table
        self._apart = IsolatedProcess(patience_s=STEP_PATIENCE_S, niceness=_NICENESS)

    def run(self, job_id: str, order: Order, progress: Progress) -> dict[str, Any]:
        try:
            with storage_errors():
                return self._run(job_id, order, progress)
        except EigenslideError as error:
            folder = f"{self._files.uploads(job_id)}/{UPLOADED_SLIDES}/"
            raise type(error)(str(error).replace(folder, "")) from None

    def close(self) -> None:
        self._apart.close()

    def _run(self, job_id: str, order: Order, progress: Progress) -> dict[str, Any]:
        predictor = self._predictor()
        model = predictor.model
        slides = self._planned(job_id, order, model)
        if not slides:
            answer = predictor.no_score(NO_TISSUE, order.clinical_value, slides=0, tiles=0)
            return {"answer": answer, "tiles_total": 0}
        bag = self._embedded(slides, model, progress)
        answer = predictor.answer(bag, order.clinical_value, top_tiles=order.top_tiles)
        patient = self._table.row(bag.slide_ids[0]).patient_id or bag.slide_ids[0]
        trained_on = model.knows(patient, (slide.record for slide in slides))
        answer, drawn = answer.model_copy(update={"trained_on": trained_on}), []
        if not answer.not_scored:
            scored = by_slide(bag, model.explain(bag.features)[1], [s.record for s in slides])
            drawn = [slide for slide in scored if slide.record.tile_level0]
        for number, slide in enumerate(drawn):
            for suffix, (draw, _) in FORMATS.items():
                write_file(
                    self._files.heatmap(job_id, number, suffix), self._apart.run(draw, slide)
                )
        return {"answer": answer, "heatmaps": [slide.record.slide_id for slide in drawn]}

    def _planned(self, job_id: str, order: Order, model: TrainedModel) -> list[Piece]:
        """The slides that have tissue."""
        tiling, _ = slide_recipe(model)
        uploads = self._files.uploads(job_id)
        most, slides = min(self._settings.most_tiles, MOST_VALUES // model.recipe.width), []
        sources = self._apart.run(
            find_slides, order, uploads, self._roots, self._table, tiling.tile_px
        )
        rule = PatientRule.of(model, self._settings, self._table)
        left_out = rule.left_out([source.slide_id for source in sources])
        if sources and all(source.slide_id in left_out for source in sources):
            slide_id, reason = min(left_out.items())
            raise InputError(f"{slide_id!r} is {reason}; the server's --slide-type changes that")
        for source in (source for source in sources if source.slide_id not in left_out):
            record = SlideRecord(slide_id=source.slide_id, patient_id="", source=source.uri)
            slides.append(self._apart.run(plan_slide, source, record, tiling)[0])
            if sum(len(slide.run) for slide in slides) > most:
                raise InputError(f"these slides have more than the limit of {most:,} tiles")
        return [slide for slide in slides if len(slide.run)]

    def _embedded(self, slides: Sequence[Piece], model: TrainedModel, progress: Progress) -> Bag:
        settings, total, done = self._settings, sum(len(slide.run) for slide in slides), 0
        progress(done, total)
        weights = weights_for(model, FeatureStore.of(settings).uri, settings.weights)
        recipe = model.recipe.model_dump_json()
        encoding = Encoding(recipe, weights, settings.device, settings.precision, cpu_count())
        step = self._apart.run(step_tiles, encoding)
        parts, counts = [], []
        for slide in slides:
            kept = 0
            for start in range(0, len(slide.run), step):
                run = slide.run.part(start, start + step)
                parts.append(self._apart.run(encode, encoding, run))
                kept, done = kept + len(parts[-1][0]), done + len(run)
                progress(done, total)
            lost = {"tiles": kept, "tiles_lost": len(slide.run) - kept}
            try:
                check_losses(slide.record.model_copy(update=lost))
            except SlideError as error:
                raise SlideError(f"slide {slide.record.slide_id!r}: {error}") from None
            counts.append(kept)
        vectors, coords = (np.concatenate(each) for each in zip(*parts, strict=True))
        slide_index = np.repeat(np.arange(len(slides), dtype=np.int32), counts)
        return Bag(vectors, coords, tuple(slide.record.slide_id for slide in slides), slide_index)
