"""The steps of a slide job that touch slides. They run in a process of their own."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from eigenslide.pipelines.embedding.placement import Placement, most_unit_tiles
from eigenslide.pipelines.embedding.streaming import Clock, Streamer
from eigenslide.pipelines.embedding.tile_runs import TileRun
from eigenslide.pipelines.encoders import encoder_for, load_encoder
from eigenslide.pipelines.sources import SlideSource, Sources, discover
from eigenslide.serving.jobs.records import Order
from eigenslide.serving.jobs.roots import Roots
from eigenslide.store.errors import InputError, some_of
from eigenslide.store.identifiers import tcga_barcode
from eigenslide.store.layout import storable
from eigenslide.store.recipe import Recipe
from eigenslide.store.slide_table import SlideTable
from eigenslide.training.aggregators.bags import Array

MOST_SLIDES = 100
UPLOADED_SLIDES, UPLOADED_REGIONS = "patient", "regions"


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
