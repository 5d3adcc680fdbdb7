"""Annotated regions from QuPath's GeoJSON: level-0 pixels from the scanned area's corner."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from eigenslide.pipelines.slides.byte_ranges import storage_failure
from eigenslide.pipelines.slides.grid import Grid
from eigenslide.pipelines.slides.overview import Overview
from eigenslide.store.errors import SlideError
from eigenslide.store.locations import filesystem

LEAST_REGION_SHARE = 0.5

_MOST_FILE_MB = 200
_FRACTION_BITS = 4
_EXPORT_HINT = "export the area annotations from QuPath as GeoJSON"


class Polygon(NamedTuple):
    rings: list[NDArray[np.float64]]
    """The outline, then the holes, each (n, 2)."""
    ignored: bool
    """It has QuPath's class `Ignore*`, and is cut out of the others."""


def read_regions(uri: str) -> list[Polygon]:
    system, path = filesystem(uri)
    try:
        with system.open_input_file(path) as file:
            if file.size() > _MOST_FILE_MB * 1e6:
                raise ValueError(f"the file is over {_MOST_FILE_MB} MB")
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
