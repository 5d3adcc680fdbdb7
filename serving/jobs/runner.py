"""From an order to an answer, with one model throughout."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from joblib import cpu_count

from eigenslide.pipelines.embedding.planner import plan_slide
from eigenslide.pipelines.embedding.work import Piece, check_losses
from eigenslide.pipelines.isolation import IsolatedProcess
from eigenslide.serving.heatmaps.drawing import FORMATS
from eigenslide.serving.jobs import steps
from eigenslide.serving.jobs.queue import Progress
from eigenslide.serving.jobs.records import JobFiles, Order
from eigenslide.serving.jobs.roots import Roots
from eigenslide.serving.settings import AppSettings
from eigenslide.serving.stored import PatientRule
from eigenslide.store.errors import EigenslideError, InputError, SlideError
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.locations import write_file
from eigenslide.store.outages import storage_errors
from eigenslide.store.records import Bag, SlideRecord
from eigenslide.store.slide_table import SlideTable
from eigenslide.training.model import TrainedModel
from eigenslide.training.model_encoder import slide_recipe, weights_for
from eigenslide.training.predictor import NO_TISSUE, Predictor
from eigenslide.training.tile_scores import by_slide

MOST_VALUES = 2**31
STEP_PATIENCE_S = 1800
# Requests that someone waits for go before a job.
_NICENESS = 10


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
            folder = f"{self._files.uploads(job_id)}/{steps.UPLOADED_SLIDES}/"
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
            steps.find_slides, order, uploads, self._roots, self._table, tiling.tile_px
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
        encoding = steps.Encoding(recipe, weights, settings.device, settings.precision, cpu_count())
        step = self._apart.run(steps.step_tiles, encoding)
        parts, counts = [], []
        for slide in slides:
            kept = 0
            for start in range(0, len(slide.run), step):
                run = slide.run.part(start, start + step)
                parts.append(self._apart.run(steps.encode, encoding, run))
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
