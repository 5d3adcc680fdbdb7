"""Where tiles of a physical size lie on a slide, and which stored pixels make them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from eigenslide.pipelines.slides.pixel_size import OVERRIDE_HINT
from eigenslide.pipelines.slides.reader import MOST_DECODED_PX, Box, Pixels
from eigenslide.pipelines.slides.resampling import count_halvings
from eigenslide.pipelines.slides.slide import Slide
from eigenslide.store.errors import SlideError
from eigenslide.store.recipe import Tiling

# A level's sides are rounded, so it reports a factor such as 4.0003.
_FACTOR_TOLERANCE = 0.01
_MOST_ENLARGEMENT = 2.1
_MOST_SIDE_MM = 200
_MOST_TILES = 20_000_000
# A run of tiles in bands of this height is a compact block, which cuts through few stored tiles.
_BAND_ROWS = 8


@dataclass(frozen=True)
class Grid:
    """Whole tiles, side by side from the corner of the scanned area."""

    slide: Slide
    side_level0: int
    level: int
    """The coarsest level that stands in for some of the filter's halvings."""
    side_px: int
    """A tile's side in that level."""
    halvings: int
    """Those that are left to do."""
    step_px: int
    """From one tile to the next, rounded up so that every tile starts on a whole halved pixel."""

    @classmethod
    def of(cls, slide: Slide, *, side_level0: int, tile_px: int) -> Self:
        total = count_halvings(side_level0, tile_px)
        done, level = max(
            (done, -index)
            for index, stored in enumerate(slide.reader.levels)
            for done in range(total + 1)
            if math.isclose(stored.downsample, 2**done, rel_tol=_FACTOR_TOLERANCE)
        )
        step_px = -(-side_level0 >> total) << (total - done)
        return cls(slide, side_level0, -level, side_level0 >> done, total - done, step_px)

    @property
    def downsample(self) -> float:
        return self.slide.reader.levels[self.level].downsample

    @property
    def step_level0(self) -> float:
        return self.step_px * self.downsample

    def corners_level0(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The x of each column, and the y of each row."""
        bounds, level = self.slide.reader.bounds_level0, self.slide.reader.levels[self.level]

        def along(start: int, length: int, level_px: int) -> NDArray[np.int32]:
            first = math.ceil(start / self.downsample / 2**self.halvings) << self.halvings
            in_level = np.arange(first, level_px - self.side_px + 1, self.step_px)
            corners = np.rint(in_level * self.downsample).astype(np.int32)
            return corners[corners + self.side_level0 <= start + length]

        xs = along(bounds.x, bounds.width, level.width)
        return xs, along(bounds.y, bounds.height, level.height)

    def read(self, coords: NDArray[np.int32]) -> Iterator[tuple[int, Pixels]]:
        """Tiles at these corners, halved but not yet resized, as `Reader.read` gives them."""
        corners = np.rint(coords / self.downsample).astype(int) >> self.halvings << self.halvings
        boxes = [Box(x, y, self.side_px, self.side_px) for x, y in corners.tolist()]
        return self.slide.reader.read(self.level, boxes, self.halvings)


def lay_grid(slide: Slide, tiling: Tiling) -> Grid:
    """The grid for a recipe, or a `SlideError` if the slide's scale doesn't allow one."""
    _, _, width, height = slide.reader.bounds_level0
    subject = f"slide {slide.uri!r} ({width:,} × {height:,} px at {slide.mpp:.4g} µm/px)"
    if_wrong = f"if the pixel size is wrong, {OVERRIDE_HINT}"
    if slide.mpp > _MOST_ENLARGEMENT * tiling.mpp:
        raise SlideError(
            f"{subject} is too coarse for tiles at {tiling.mpp:g} µm/px; raise --mpp or, {if_wrong}"
        )
    if max(width, height) * slide.mpp > _MOST_SIDE_MM * 1000:
        raise SlideError(f"{subject} is over {_MOST_SIDE_MM} mm long; {if_wrong}")
    side_level0 = max(1, round(min(tiling.tile_um / slide.mpp, 2**30)))
    grid = Grid.of(slide, side_level0=side_level0, tile_px=tiling.tile_px)
    if width * height > _MOST_TILES * side_level0**2:
        raise SlideError(f"{subject} would have over {_MOST_TILES:,} tiles; raise --tile-px")
    if not all(map(len, grid.corners_level0())):
        raise SlideError(
            f"{subject} is smaller than one tile of {tiling.tile_um:g} µm; lower --tile-px or, "
            f"{if_wrong}"
        )
    if grid.side_px**2 > MOST_DECODED_PX:
        raise SlideError(f"{subject} has no level coarse enough for such tiles; lower --mpp")
    return grid


def check_scale(slide: Slide, tiling: Tiling) -> None:
    """Raise the `SlideError` that planning would for a scale that doesn't suit. Reads no pixels."""
    lay_grid(slide, tiling)


def reading_order(kept: NDArray[np.bool_]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Rows and columns of the kept tiles: band by band, to and fro, and column by column."""
    rows, columns = np.nonzero(kept)
    bands = rows // _BAND_ROWS
    order = np.lexsort((rows, np.where(bands % 2, -columns, columns), bands))
    return rows[order], columns[order]
