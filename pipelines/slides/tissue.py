"""Which tiles hold tissue, by the rule `stain-1` and by annotated regions, and a picture of it."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from eigenslide.core.errors import SlideError
from eigenslide.core.locations import filesystem
from eigenslide.pipelines.slides.grid import Grid, Overview
from eigenslide.pipelines.slides.reader import WHITE, Pixels, shrink
from eigenslide.pipelines.slides.remote import storage_failure

Mask = NDArray[np.bool_]

MIN_TISSUE_SHARE = 0.25
MAX_INK_SHARE = 0.08

_STRIP_PX = 1_000_000
_MARGIN_ROWS = 16
"""More than the filters reach, so that strips join without a seam."""
_SAMPLE_PX = 250_000

MIN_REGION_SHARE = 0.5

_MAX_REGIONS_MB = 200
_FRACTION_BITS = 4
_EXPORT_HINT = "export the area annotations from QuPath as GeoJSON"

_THUMBNAIL_SIDE_PX = 1024
_MAX_THUMBNAIL_ENLARGEMENT = 3
_KEPT_COLOUR, _INK_COLOUR, _UNREADABLE_COLOUR = (0, 160, 0), (255, 140, 0), (255, 0, 0)


class Masks(NamedTuple):
    tissue: Mask
    ink: Mask
    """Pen marks, and whatever is black."""


def find_tissue(overview: Pixels) -> Masks:
    """The rule `stain-1`, which tells stained tissue from glass, ink and darkness by colour.

    Thresholds are fixed, not fitted to the slide as Otsu's are, so dark tissue can't push pale
    tissue into the background and a blank slide can't be split in two. Pixels are about 8 µm.
    """
    height, width = overview.shape[:2]
    masks = Masks(np.zeros((height, width), bool), np.zeros((height, width), bool))
    sample = overview[:: -(-height * width // _SAMPLE_PX)]
    if _is_dark_field(sample):
        return masks
    balance = np.diag(WHITE / _glass_colour(sample))
    strip_rows = max(8 * _MARGIN_ROWS, _STRIP_PX // width)
    for top in range(0, height, strip_rows):
        start = max(0, top - _MARGIN_ROWS)
        strip = cv2.transform(overview[start : top + strip_rows + _MARGIN_ROWS], balance)
        for whole, part in zip(masks, _classify(cast(Pixels, strip)), strict=True):
            whole[top : top + strip_rows] = part[top - start :][:strip_rows]
    return masks


def _extremes(pixels: Pixels) -> tuple[Pixels, Pixels]:
    """Each pixel's darkest and brightest channel."""
    red, green, blue = np.moveaxis(pixels, -1, 0)
    return np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)


def _is_dark_field(sample: Pixels) -> bool:
    """Fluorescence is pure colours on black. Inside a black border, a slide is light."""
    darkest, brightest = _extremes(sample)
    black = brightest < 40
    lit = darkest[~black & (darkest < WHITE)]
    return bool(black.sum() > 0.4 * len(lit) and (not len(lit) or np.median(lit) < 60))


def _glass_colour(sample: Pixels) -> NDArray[np.float64]:
    """The brightest even, nearly grey colour, or white if the slide shows no glass."""
    darkest, brightest = _extremes(sample)
    even = cv2.morphologyEx(darkest, cv2.MORPH_GRADIENT, np.ones((1, 5), np.uint8)) <= 3
    # White may be glass or the fill of unscanned areas. Beside it, a clear tint is pale tissue.
    white = darkest >= 251
    max_tint = 10 if white.mean() > 0.01 else 24
    glass = even & (darkest >= 160) & ~white & (brightest - darkest <= max_tint)
    if glass.mean() < 0.01:
        return np.full(3, float(WHITE))
    glass &= darkest >= np.percentile(darkest[glass], 95) - 6
    return np.asarray(np.median(sample[glass], axis=0))


def _classify(pixels: Pixels) -> Masks:
    hue, saturation, value = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV))
    darkest, _ = _extremes(pixels)
    chroma = value - darkest
    coloured = chroma >= 6 + (WHITE - value) // 8
    # Ink on glass lacks the grain of tissue, and even where it is streaky it has a single hue.
    smooth = cv2.blur(cv2.absdiff(darkest, cv2.medianBlur(darkest, 3)), (5, 5)) <= 1
    hue_from_green = np.where(hue < 60, hue + 120, hue - 60)
    one_hue = cv2.morphologyEx(hue_from_green, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)) <= 3

    def hues(start_degrees: int, stop_degrees: int) -> Mask:
        return np.asarray((hue >= start_degrees // 2) & (hue < stop_degrees // 2))

    def over(share: float) -> Mask:
        return np.asarray(saturation > round(share * 255))

    # From 250° to 350° lie haematoxylin, eosin and their mixtures. Blue may be a counterstain, red
    # may be blood and brown may be DAB, so those are ink only when pure or even.
    green, blue, violet = hues(46, 196), hues(196, 250), hues(250, 296)
    red, brown = hues(350, 360) | hues(0, 12), hues(12, 46)
    ink = coloured & (
        (green & over(0.12))
        | (blue & (over(0.45) | (one_hue & over(0.3)) | (smooth & over(0.15))))
        | (violet & (over(0.88) | (one_hue & over(0.76))))
        | (red & (over(0.6) | ((one_hue | smooth) & over(0.3))))
        | (brown & (over(0.75) | ((smooth | (value > 220)) & over(0.35))))
        | (hues(296, 350) & over(0.8) & (smooth | hues(342, 350)))
    )
    ink |= (value < 50) | ((value < 120) & ~over(0.33))

    # Specks of such colours are nuclei and red cells. A mark's blurred rim has false colours.
    marks = _morph(ink, cv2.MORPH_OPEN, 3)
    clear = ~_morph(marks, cv2.MORPH_DILATE, 5)
    stained = coloured & clear & ~ink & ~green & ~(smooth & (blue | brown))
    # Closing fills the holes in fat and loose stroma, and opening removes dust.
    tissue = _morph(_morph(stained, cv2.MORPH_CLOSE, 5), cv2.MORPH_OPEN, 3)
    return Masks(tissue & clear, marks)


def _morph(mask: Mask, operation: int, side_px: int) -> Mask:
    kernel = np.ones((side_px, side_px), np.uint8)
    return cv2.morphologyEx(mask.view(np.uint8), operation, kernel).view(bool)


class Polygon(NamedTuple):
    rings: list[NDArray[np.float64]]
    """The outline, then the holes, each (n, 2)."""
    ignored: bool
    """It has QuPath's class `Ignore*`, and is cut out of the others."""


def read_regions(uri: str) -> list[Polygon]:
    """From QuPath's GeoJSON, in level-0 pixels from the corner of the scanned area."""
    system, path = filesystem(uri)
    try:
        with system.open_input_file(path) as file:
            if file.size() > _MAX_REGIONS_MB * 1e6:
                raise ValueError(f"the file is over {_MAX_REGIONS_MB} MB")
            polygons = list(_polygons(json.loads(file.read()), ignored=False))
    except FileNotFoundError:
        raise SlideError(f"regions {uri!r} don't exist; {_EXPORT_HINT}") from None
    except OSError as error:
        raise storage_failure(uri, error) from error
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise SlideError(f"can't read regions {uri!r} ({error}); {_EXPORT_HINT}") from None
    if not any(rings and not ignored for rings, ignored in polygons):
        raise SlideError(f"regions {uri!r} enclose no area; {_EXPORT_HINT}")
    return polygons


def draw_regions(polygons: list[Polygon], grid: Grid, overview: Overview) -> NDArray[np.bool_]:
    """A mask of the overview's size."""
    xs, ys = grid.corners_level0()
    bounds = grid.slide.reader.bounds_level0
    origin = xs[0] - bounds.x, ys[0] - bounds.y
    scale = overview.cell_px / grid.step_level0
    mask = np.zeros(overview.pixels.shape[:2], np.uint8)
    for rings, ignored in sorted(polygons, key=lambda polygon: polygon.ignored):
        # OpenCV puts whole coordinates at pixel centres, and GeoJSON at their corners.
        points = [((ring - origin) * scale - 0.5).clip(-1e6, 1e6) for ring in rings]
        fixed = [np.rint(ring * 2**_FRACTION_BITS).astype(np.int32) for ring in points]
        cv2.fillPoly(mask, fixed, 0 if ignored else 1, shift=_FRACTION_BITS)
    return mask.view(bool)


def _polygons(node: Any, *, ignored: bool) -> Iterator[Polygon]:
    match node:
        case [*nodes] | {"features": [*nodes]} | {"geometries": [*nodes]}:
            for child in nodes:
                yield from _polygons(child, ignored=ignored)
        case {"geometry": geometry, "properties": {"classification": {"name": "Ignore*"}}}:
            yield from _polygons(geometry, ignored=True)
        case {"geometry": geometry}:
            yield from _polygons(geometry, ignored=False)
        case {"type": "Polygon"}:
            yield Polygon([_ring(points) for points in node["coordinates"]], ignored)
        case {"type": "MultiPolygon"}:
            for rings in node["coordinates"]:
                yield Polygon([_ring(points) for points in rings], ignored)


def _ring(points: Any) -> NDArray[np.float64]:
    ring = np.array(points, np.float64)
    if ring.ndim != 2 or len(ring) < 3 or ring.shape[1] < 2 or not np.isfinite(ring).all():
        raise ValueError("an outline is not a list of three or more points")
    return ring[:, :2]


def draw_thumbnail(overview: Overview, *, kept: NDArray[np.bool_], ink: NDArray[np.bool_]) -> bytes:
    """A JPEG with kept tiles outlined in green, ink in orange and unreadable tiles in red."""
    height, width = overview.pixels.shape[:2]
    scale = min(_THUMBNAIL_SIDE_PX / max(width, height), _MAX_THUMBNAIL_ENLARGEMENT)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    picture = shrink(overview.pixels, *size)

    def fitted(mask: NDArray[np.bool_]) -> cv2.typing.MatLike:
        return cv2.resize(mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT)

    faded = WHITE - (WHITE - picture) // 2
    cv2.copyTo(picture, fitted(kept), faded)
    for mask, colour in (
        (ink, _INK_COLOUR),
        (kept, _KEPT_COLOUR),
        (overview.unreadable, _UNREADABLE_COLOUR),
    ):
        outlines, _ = cv2.findContours(fitted(mask), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(faded, outlines, -1, colour)
    return bytes(simplejpeg.encode_jpeg(faded, quality=80))
