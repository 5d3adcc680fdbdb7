"""Leaving out the slides that a purge erased."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from eigenslide.pipelines.sources.digest import content_digest
from eigenslide.pipelines.sources.records import SlideSource, Sources
from eigenslide.store.erased import Admission
from eigenslide.store.errors import SlideError


def admitted(sources: Sources, admission: Admission) -> Sources:
    def admits(slide: SlideSource) -> bool:
        return admission.admits(slide.slide_id, slide.patient_id, lambda: _digest(slide))

    with ThreadPoolExecutor() as pool:
        verdicts = list(pool.map(admits, sources.slides))
    slides = [slide for slide, verdict in zip(sources.slides, verdicts, strict=True) if verdict]
    rejected = [r for r in sources.rejected if admission.admits(r.slide_id, r.patient_id)]
    admission.note()
    return replace(sources, slides=slides, rejected=rejected, admission=admission)


def _digest(slide: SlideSource) -> str:
    try:
        return content_digest(slide)
    except SlideError:  # The job will say what is wrong with it.
        return ""
