"""Reading a plan's tiles in batches, at the encoders' sizes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from eigenslide.pipelines.slides.grid import Grid
from eigenslide.pipelines.slides.plan import TilePlan
from eigenslide.pipelines.slides.reader import Pixels
from eigenslide.pipelines.slides.resampling import resample
from eigenslide.pipelines.slides.slide import Slide
from eigenslide.pipelines.slides.stain import StainEstimate

_MOST_BATCH_TILES = 256
_MOST_BATCH_PX = _MOST_BATCH_TILES * 256**2


@dataclass(frozen=True, eq=False)
class TileBatch:
    index: NDArray[np.intp]
    """(n,): ascending positions in the plan's coordinates or the list of files. Never empty."""
    pixels: dict[int, Pixels]
    """For each size, (n, size, size, 3)."""


def read_tiles(slide: Slide, plan: TilePlan, *, sizes: Sequence[int]) -> Iterator[TileBatch]:
    """Tiles that touch corrupt data are left out. A failure of the storage raises `SlideError`."""
    grid = Grid.of(slide, side_level0=round(plan.tile_level0), tile_px=plan.tile_px)
    return batches(len(plan), lambda run: grid.read(plan.coords[run]), plan.stain, sizes=sizes)


def batches(
    count: int,
    read: Callable[[slice], Iterable[tuple[int, Pixels]]],
    stain: StainEstimate | None,
    *,
    sizes: Sequence[int],
) -> Iterator[TileBatch]:
    """Filter and normalise `count` images. `read` numbers those of a run from the run's start."""
    most = min(max(1, _MOST_BATCH_PX // sum(size**2 for size in set(sizes))), _MOST_BATCH_TILES)
    for start in range(0, count, most):
        found = np.zeros(min(most, count - start), bool)
        pixels = {size: np.empty((len(found), size, size, 3), np.uint8) for size in sizes}
        for position, image in read(slice(start, start + most)):
            found[position] = True
            for tiles in pixels.values():
                resample(image, out=tiles[position])
        if not found.all():
            pixels = {size: tiles[found] for size, tiles in pixels.items()}
        if stain is not None:
            for tiles in pixels.values():
                stain.normalise(tiles)
        if found.any():
            yield TileBatch(start + np.flatnonzero(found), pixels)
