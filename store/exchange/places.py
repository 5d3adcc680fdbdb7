"""Tiles' coordinates between the store's whole numbers, level-0 pixels and micrometres."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from eigenslide.store.errors import SlideError
from eigenslide.store.exchange.ingest import Slide
from eigenslide.store.records import SlideRecord

UNIT = "coords_unit_um"
"""In a record's `quality`: its coordinates count this many µm, as its pixel size is unknown."""

_INT32_MAX = 2**31 - 1


def whole(coords: NDArray[Any]) -> NDArray[np.int32]:
    if not (np.abs(coords) <= _INT32_MAX).all():
        raise SlideError("its coordinates are not finite, or are beyond any slide; write it again")
    return np.asarray(np.rint(coords), np.int32)


def unit_for(coords_um: NDArray[Any], tile_um: float | None) -> float:
    """A length in µm of which the coordinates are whole multiples, in single precision."""
    exact, reach = coords_um.astype(np.float64), float(np.abs(whole(coords_um)).max(initial=0)) + 1
    for unit in (1.0, tile_um or 1.0, 0.001):
        again = (np.rint(exact / unit) * unit).astype(np.float32)
        if reach / unit < _INT32_MAX and np.array_equal(again, exact.astype(np.float32)):
            return unit
    return float(2 ** np.ceil(np.log2(reach / _INT32_MAX)))


def in_pixels(slide: Slide, tile_um: float | None) -> Slide:
    """A slide whose coordinates are pixels, if they were not and its pixel size is known."""
    record = slide.record
    if UNIT not in record.quality or record.mpp is None:
        return slide
    change = {
        "quality": {name: value for name, value in record.quality.items() if name != UNIT},
        "tile_level0": tile_um and tile_um / record.mpp,
    }
    coords = whole(slide.coords * (record.quality[UNIT] / record.mpp))
    return Slide(record.model_copy(update=change), slide.vectors, coords)


def lacks_mpp(record: SlideRecord, *, for_micrometres: bool) -> bool:
    """Whether the coordinates can't be put in the wanted unit."""
    needs_it = record.tile_level0 is not None if for_micrometres else UNIT in record.quality
    return needs_it and record.mpp is None and record.tiles > 0


def grid_step(coords: NDArray[np.int32]) -> float | None:
    """The commonest distance between neighbours, which is the side of tiles that don't overlap."""
    steps = []
    for along, across in (coords.T, coords.T[::-1]):
        order = np.lexsort((along, across))
        gaps = np.diff(along[order])
        steps.append(gaps[(np.diff(across[order]) == 0) & (gaps > 0)])
    lengths, counts = np.unique(np.concatenate(steps), return_counts=True)
    return float(lengths[counts.argmax()]) if len(lengths) else None
