"""Pictures of stored slides and tiles, for people to look at.

The store holds no pixels, so they come from the source. Where that is gone, there is no picture.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product

import numpy as np
from numpy.typing import NDArray

from eigenslide.pipelines.slides import SLIDE_SUFFIXES, Box, Slide, open_slide, read_tile_files
from eigenslide.pipelines.slides.formats import IMAGE_SUFFIXES
from eigenslide.pipelines.slides.grid import Grid
from eigenslide.pipelines.slides.reader import WHITE, Pixels
from eigenslide.pipelines.slides.resampling import shrink
from eigenslide.store.errors import SlideError
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.layout import one_of
from eigenslide.store.records import SlideRecord

_BLOCK_PX = 2048
_MOST_HALVINGS = 3


def slide_picture(record: SlideRecord, width: int, height: int) -> Pixels | None:
    """All of level 0, from corner to corner, at this size."""
    with suppress(SlideError), _opened(record) as slide:
        factor = max(1.0, slide.size_level0[0] / width)
        levels = slide.reader.levels
        index = max(i for i, level in enumerate(levels) if level.downsample <= factor)
        level = levels[index]
        halvings = min(int(math.log2(factor / level.downsample)), _MOST_HALVINGS)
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
