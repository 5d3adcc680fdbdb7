"""Running a slide job, from its slides to an answer, with one model throughout.

The functions below `SlideRunner` are the steps that touch slides, and run in its child process.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from joblib import cpu_count

from eigenslide.core.errors import EigenslideError, InputError, SlideError, some_of, storage_errors
from eigenslide.core.identifiers import tcga_barcode
from eigenslide.core.locations import write_file
from eigenslide.core.slide_table import SlideTable
from eigenslide.pipelines.embedding.planner import max_batch_tiles, min_batch_tiles, plan_slide
from eigenslide.pipelines.embedding.work import SlideChunk, checked_slide
from eigenslide.pipelines.embedding.worker import Clock, SlideEncoder
from eigenslide.pipelines.encoders import encoder_for
from eigenslide.pipelines.encoders.load import local_device
from eigenslide.pipelines.runtime.processes import IsolatedProcess
from eigenslide.pipelines.sources import SlideSource, Sources, discover
from eigenslide.serving.heatmaps import FORMATS
from eigenslide.serving.jobs.queue import Progress
from eigenslide.serving.jobs.records import JobFiles, JobSpec, Roots
from eigenslide.serving.settings import AppSettings
from eigenslide.serving.stored import PatientRule
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.layout import Bag, SlideRecord, Tiles
from eigenslide.store.recipe import Recipe
from eigenslide.training.model.predictor import (
    NO_TISSUE,
    Predictor,
    by_slide,
    slide_recipe,
    weights_for,
)
from eigenslide.training.model.trained import TrainedModel

MAX_SLIDES = 100
UPLOADED_SLIDES, UPLOADED_REGIONS = "patient", "regions"

_MAX_VALUES = 2**31
STEP_TIMEOUT_S = 1800
# Requests that someone waits for go before a job.
_NICENESS = 10


class _EncoderSetup(NamedTuple):
    """How to load a model's encoder."""

    recipe_json: str
    weights: str | None
    device: Literal["auto", "cpu", "cuda"]
    precision: Literal["auto", "fp32"]
    threads: int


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
        self._process = IsolatedProcess(timeout_s=STEP_TIMEOUT_S, niceness=_NICENESS)

    def run(self, job_id: str, spec: JobSpec, progress: Progress) -> dict[str, Any]:
        try:
            with storage_errors():
                return self._run(job_id, spec, progress)
        except EigenslideError as error:
            folder = f"{self._files.uploads(job_id)}/{UPLOADED_SLIDES}/"
            raise type(error)(str(error).replace(folder, "")) from None

    def close(self) -> None:
        self._process.close()

    def _run(self, job_id: str, spec: JobSpec, progress: Progress) -> dict[str, Any]:
        predictor = self._predictor()
        model = predictor.model
        slides = self._planned(job_id, spec, model)
        if not slides:
            answer = predictor.no_score(NO_TISSUE, spec.query(), slides=0, tiles=0)
            return {"answer": answer, "tiles_total": 0}
        bag = self._embedded(slides, model, progress)
        answer, evidence = predictor.explained(bag, spec.query())
        patient = self._table.row(bag.slide_ids[0]).patient_id or bag.slide_ids[0]
        trained_on = model.knows(patient, (slide.record for slide in slides))
        answer, drawn = answer.model_copy(update={"trained_on": trained_on}), []
        if not answer.not_scored:
            scored = by_slide(bag, evidence, [s.record for s in slides])
            drawn = [slide for slide in scored if slide.record.tile_level0]
        for number, slide in enumerate(drawn):
            for suffix, (draw, _) in FORMATS.items():
                write_file(
                    self._files.heatmap(job_id, number, suffix), self._process.run(draw, slide)
                )
        return {"answer": answer, "heatmaps": [slide.record.slide_id for slide in drawn]}

    def _planned(self, job_id: str, spec: JobSpec, model: TrainedModel) -> list[SlideChunk]:
        """The slides that have tissue."""
        tiling, _ = slide_recipe(model)
        uploads = self._files.uploads(job_id)
        max_tiles, slides = min(self._settings.most_tiles, _MAX_VALUES // model.recipe.width), []
        sources = self._process.run(
            _find_slides, spec, uploads, self._roots, self._table, tiling.tile_px
        )
        rule = PatientRule.of(model, self._settings, self._table)
        left_out = rule.left_out([source.slide_id for source in sources])
        if sources and all(source.slide_id in left_out for source in sources):
            slide_id, reason = min(left_out.items())
            raise InputError(f"{slide_id!r} is {reason}; the server's --slide-type changes that")
        for source in (source for source in sources if source.slide_id not in left_out):
            record = SlideRecord(slide_id=source.slide_id, patient_id="", source=source.uri)
            slides.append(self._process.run(plan_slide, source, record, tiling)[0])
            if sum(len(slide.run) for slide in slides) > max_tiles:
                raise InputError(f"these slides have more than the limit of {max_tiles:,} tiles")
        return [slide for slide in slides if len(slide.run)]

    def _embedded(
        self, slides: Sequence[SlideChunk], model: TrainedModel, progress: Progress
    ) -> Bag:
        settings, total, done = self._settings, sum(len(slide.run) for slide in slides), 0
        progress(done, total)
        weights = weights_for(model, FeatureStore.of(settings).uri, settings.weights)
        recipe = model.recipe.model_dump_json()
        setup = _EncoderSetup(recipe, weights, settings.device, settings.precision, cpu_count())
        step = self._process.run(_chunk_tiles, setup)
        rows, counts = [], []
        for slide in slides:
            own = []
            for start in range(0, len(slide.run), step):
                chunk = slide.part(start, start + step)
                own.append(self._process.run(_encode, setup, chunk))
                done += len(chunk.run)
                progress(done, total)
            try:
                counts.append(checked_slide([tiles.record for tiles in own]).tiles)
            except SlideError as error:
                raise SlideError(f"slide {slide.record.slide_id!r}: {error}") from None
            rows += own
        return Bag(
            np.concatenate([tiles.vectors for tiles in rows]),
            np.concatenate([tiles.coords for tiles in rows], dtype=np.int32),
            tuple(slide.record.slide_id for slide in slides),
            np.repeat(np.arange(len(slides), dtype=np.int32), counts),
        )


def _find_slides(
    spec: JobSpec, uploads: str, roots: Roots, table: SlideTable, tile_px: int
) -> list[SlideSource]:
    """One patient's slides, or an error if any file can't be used."""

    def found(uri: str) -> Sources:
        return discover(uri, slide_mpp=spec.slide_mpp, regions=spec.regions, tile_px=tile_px)

    if not spec.slides:
        sources = found(f"{uploads}/{UPLOADED_SLIDES}")
        if sources.ignored:
            raise InputError("; ".join(f"{k}: {why}" for k, why in sources.ignored.items()))
        return _of_one_patient([sources], table)
    groups = [found(roots.admit(uri)) for uri in dict.fromkeys(spec.slides)]
    for uri, sources in zip(dict.fromkeys(spec.slides), groups, strict=True):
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
    if len(slides) > MAX_SLIDES:
        raise InputError(f"a job takes {MAX_SLIDES} slides at most, not {len(slides):,}")
    # For a lone file, discovery takes the pixel size as an override. Here it only ever fills in.
    in_order = (slides[key] for key in sorted(slides))
    return [replace(s, mpp=None, fallback_mpp=s.mpp or s.fallback_mpp) for s in in_order]


def _chunk_tiles(setup: _EncoderSetup) -> int:
    """Load the encoder, and say how many tiles to hand to `_encode` at a time."""
    return _loaded(setup)[1]


def _encode(setup: _EncoderSetup, chunk: SlideChunk) -> Tiles:
    (encoded,) = _loaded(setup)[0].encode([chunk], Clock())
    return encoded.rows()[0]


@lru_cache(maxsize=1)
def _loaded(setup: _EncoderSetup) -> tuple[SlideEncoder, int]:
    recipe, threads = Recipe.model_validate_json(setup.recipe_json), setup.threads
    assert recipe.encoding is not None
    spec, device = encoder_for(recipe.encoding, weights=setup.weights), local_device(setup.device)
    encoder = SlideEncoder(
        [(spec, recipe)], device=device, precision=setup.precision, threads=threads
    )
    return encoder, min(min_batch_tiles(device, threads), max_batch_tiles(spec.width))
