"""Pictures of stored slides and tiles, and the verb `store search`, which finds similar tiles.

The store holds no pixels, so they come from the source. Where that is gone, there is no picture.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product

import numpy as np
from numpy.typing import NDArray

from eigenslide.core.errors import InputError, SlideError
from eigenslide.core.locations import absolute
from eigenslide.core.settings import Frozen, verb
from eigenslide.pipelines.encoders import encoder_for, load_encoder
from eigenslide.pipelines.encoders.finetuned import kept_in
from eigenslide.pipelines.slides.formats import IMAGE_SUFFIXES, SLIDE_SUFFIXES
from eigenslide.pipelines.slides.grid import Grid
from eigenslide.pipelines.slides.reader import WHITE, Box, Pixels, shrink
from eigenslide.pipelines.slides.slide import Slide, open_slide
from eigenslide.pipelines.slides.tiles import estimate_file_stain, read_tile_files
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.layout import SlideRecord, one_of
from eigenslide.store.similar import Match, ensure_index, similar_tiles, stored_vector
from eigenslide.store.upkeep.settings import SearchSettings

_BLOCK_PX = 2048
_MAX_HALVINGS = 3


def slide_picture(record: SlideRecord, width: int, height: int) -> Pixels | None:
    """All of level 0, from corner to corner, at this size."""
    with suppress(SlideError), _opened(record) as slide:
        factor = max(1.0, slide.size_level0[0] / width)
        levels = slide.reader.levels
        index = max(i for i, level in enumerate(levels) if level.downsample <= factor)
        level = levels[index]
        halvings = min(int(math.log2(factor / level.downsample)), _MAX_HALVINGS)
        spans = product(_spans(level.width, halvings), _spans(level.height, halvings))
        boxes = [Box(x, y, across, down) for (x, across), (y, down) in spans]
        scale = np.tile(np.divide((width, height), slide.size_level0) * level.downsample, 2)
        picture = np.full((height, width, 3), WHITE, np.uint8)
        for number, pixels in slide.reader.read(index, boxes, halvings):
            x, y, across, down = boxes[number]
            left, top, right, bottom = np.rint(scale * (x, y, x + across, y + down)).astype(int)
            if (area := picture[top:bottom, left:right]).size:
                area[:] = shrink(pixels, area.shape[1], area.shape[0])
        return picture
    return None


def tile_pictures(
    features: FeatureSet, record: SlideRecord, rows: NDArray[np.intp], side_px: int
) -> dict[int, Pixels]:
    """Those that can be read of a slide's tiles, which `rows` counts in the order of its bag."""
    where = one_of("slide_id", [record.slide_id])
    stored = features.table().to_table(["tile", "x", "y", "file"], filter=where).sort_by("tile")
    tiles = stored.take(rows)
    pictures: dict[int, Pixels] = {}
    with suppress(SlideError):
        if not tiles["file"].null_count:
            uris = [f"{record.source}/{name}" for name in tiles["file"].to_pylist()]
            for batch in read_tile_files(uris, None, sizes=[side_px]):
                pictures |= dict(
                    zip(rows[batch.index].tolist(), batch.pixels[side_px], strict=True)
                )
        elif record.tile_level0:
            with _opened(record) as slide:
                grid = Grid.of(slide, side_level0=round(record.tile_level0), tile_px=side_px)
                for number, pixels in grid.read(np.column_stack([tiles["x"], tiles["y"]])):
                    pictures[int(rows[number])] = shrink(pixels, side_px, side_px)
    return pictures


@contextmanager
def _opened(record: SlideRecord) -> Iterator[Slide]:
    if not record.source.lower().endswith((*SLIDE_SUFFIXES, *IMAGE_SUFFIXES)):
        raise SlideError(f"{record.source!r} is not a slide")
    # Pictures are placed in pixels, so any pixel size will do.
    with open_slide(record.source, mpp=record.mpp or 1) as slide:
        if record.size_level0 not in (None, slide.size_level0):
            raise SlideError(f"{record.source!r} is no longer the slide that was embedded")
        yield slide


def _spans(length: int, halvings: int) -> list[tuple[int, int]]:
    whole = length >> halvings << halvings
    return [(start, min(_BLOCK_PX, whole - start)) for start in range(0, whole, _BLOCK_PX)]


class Matches(Frozen):
    matches: list[Match]


@verb(SearchSettings)
def store_search(settings: SearchSettings) -> Matches:
    """The tiles most like a stored tile or an image, across the cohort."""
    features = FeatureStore.of(settings).open(settings.features)
    if features.recipe.holds == "pixels":
        raise InputError(f"{features.name!r} holds pixels; search a set that an encoder made")
    match settings.image, settings.slide, settings.x, settings.y:
        case str(image), None, None, None:
            vector = _encoded(image, features, settings.weights)
        case None, str(slide_id), int(x), int(y):
            vector = stored_vector(features, slide_id, x, y)
        case _:
            raise InputError("say where to start: --image FILE, or --slide ID with --x and --y")
    ensure_index(features)
    matches = similar_tiles(
        features,
        vector,
        top=settings.top,
        only_patients=settings.only_patient,
        only_slides=settings.only_slide,
        not_patients=settings.not_patient,
    )
    return Matches(matches=matches)


def _encoded(image: str, features: FeatureSet, weights: str | None) -> NDArray[np.floating]:
    tiling, encoding = features.recipe.tiling, features.recipe.encoding
    if tiling is None or encoding is None:
        raise InputError(f"{features.name!r} was imported, so it has no encoder; use --slide")
    files, size = [absolute(image)], encoding.input_px
    batches = read_tile_files(files, estimate_file_stain(files, tiling), sizes=[size])
    pixels = next((batch.pixels[size] for batch in batches if len(batch.index)), None)
    if pixels is None:
        raise InputError(f"can't read {image!r} as a tile; give a JPEG, PNG or TIFF image")
    spec = encoder_for(encoding, weights=weights or kept_in(features.store_uri, features.recipe))
    return np.asarray(
        load_encoder(spec, device="cpu", precision="fp32", threads=1).encode(pixels)[0]
    )
