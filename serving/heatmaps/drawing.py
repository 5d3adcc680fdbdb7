"""Tile scores as a picture over the slide, and as objects for QuPath."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from eigenslide.pipelines.pictures import slide_picture
from eigenslide.pipelines.slides.reader import WHITE, Pixels
from eigenslide.store.errors import InputError
from eigenslide.training.tile_scores import ScoredSlide

OVERLAY_PX = 2048
TOP_TILE_PX = 224

_OPACITY = 0.5
_TILES_IN_A_ROW, _GAP_PX = 4, 4
# The map's two ends are both dark, and over tissue they would look alike.
_SHADES = np.linspace(24, 232, 256).astype(np.uint8)
_PALETTE = cv2.applyColorMap(_SHADES[:, None], cv2.COLORMAP_TURBO)[:, 0, ::-1]


def overlay_png(slide: ScoredSlide) -> bytes:
    """The picture spans level 0 exactly, so it has no margin and no legend."""
    side = _side_of(slide)
    extent = np.array(slide.record.size_level0 or slide.coords.max(axis=0) + side)
    size = np.maximum(1, np.rint(extent * min(1, OVERLAY_PX / extent.max()))).astype(int)
    width, height = size.tolist()
    tissue = slide_picture(slide.record, width, height) if slide.record.size_level0 else None
    picture = np.full((height, width, 3), WHITE, np.uint8) if tissue is None else tissue

    painted, covered = np.zeros_like(picture), np.zeros((height, width), np.uint8)
    starts = np.maximum(0, slide.coords * size / extent).astype(int).tolist()
    stops = np.maximum(0, np.ceil((slide.coords + side) * size / extent)).astype(int).tolist()
    colours = _colours(slide)
    # Where tiles share a pixel, the hotter one shows.
    for tile in np.argsort(slide.scores).tolist():
        area = np.s_[starts[tile][1] : stops[tile][1], starts[tile][0] : stops[tile][0]]
        painted[area], covered[area] = colours[tile], 1
    if tissue is not None:
        grey = cv2.cvtColor(cv2.cvtColor(tissue, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        cv2.addWeighted(painted, _OPACITY, grey, 1 - _OPACITY, 0, dst=painted)
    cv2.copyTo(painted, covered, picture)
    return _png(picture)


def geojson(slide: ScoredSlide) -> bytes:
    """A square for each tile, in level-0 pixels, with its score as a measurement."""
    side = round(_side_of(slide))
    corners = slide.coords - slide.record.origin_level0
    tiles = zip(corners.tolist(), slide.scores.tolist(), _colours(slide).tolist(), strict=True)
    features = [
        {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [
                    [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]
                ],
            },
            "properties": {"objectType": "tile", "color": colour, "measurements": {"score": score}},
        }
        for (x, y), score, colour in tiles
    ]
    collection = {"type": "FeatureCollection", "features": features}
    return json.dumps(collection, separators=(",", ":")).encode()


def contact_sheet_png(tiles: Sequence[Pixels]) -> bytes:
    step = TOP_TILE_PX + _GAP_PX
    rows, columns = -(-len(tiles) // _TILES_IN_A_ROW), min(len(tiles), _TILES_IN_A_ROW)
    sheet = np.full((rows * step - _GAP_PX, columns * step - _GAP_PX, 3), WHITE, np.uint8)
    for place, tile in enumerate(tiles):
        top, left = (step * each for each in divmod(place, _TILES_IN_A_ROW))
        sheet[top : top + TOP_TILE_PX, left : left + TOP_TILE_PX] = tile
    return _png(sheet)


class Format(NamedTuple):
    draw: Callable[[ScoredSlide], bytes]
    media_type: str


FORMATS = {
    "png": Format(overlay_png, "image/png"),
    "geojson": Format(geojson, "application/geo+json"),
}


def _side_of(slide: ScoredSlide) -> float:
    if slide.record.tile_level0 is None:
        raise InputError(
            f"the tiles of {slide.record.slide_id!r} came without their places on a slide, so "
            "they can't be drawn on one"
        )
    return slide.record.tile_level0


def _colours(slide: ScoredSlide) -> Pixels:
    return np.asarray(_PALETTE[np.rint(255 * slide.heat).astype(int)], np.uint8)


def _png(picture: Pixels) -> bytes:
    return cv2.imencode(".png", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))[1].tobytes()
