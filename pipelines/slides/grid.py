"""Where tiles of a physical size lie on a slide, and a small picture of that grid."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import NDArray

from eigenslide.core.errors import SlideError
from eigenslide.pipelines.slides.formats import OVERRIDE_HINT
from eigenslide.pipelines.slides.reader import (
    MAX_DECODED_PX,
    WHITE,
    Box,
    Pixels,
    count_halvings,
    shrink,
)
from eigenslide.pipelines.slides.slide import Slide
from eigenslide.store.recipe import Tiling

# A level's sides are rounded, so it reports a factor such as 4.0003.
_FACTOR_TOLERANCE = 0.01
_MAX_ENLARGEMENT = 2.1
_MAX_SIDE_MM = 200
_MAX_TILES = 20_000_000
# A run of tiles in bands of this height is a compact block, which cuts through few stored tiles.
_BAND_ROWS = 8

_OVERVIEW_MPP = 8.0
_MAX_OVERVIEW_PX = 64_000_000
"""Reached by a scan of 64 mm square. Larger ones get a coarser overview."""
_BLOCK_SIDE_PX = 2048
_MAX_BLOCK_SIDE_TILES = 32
_MAX_UNREADABLE_TILES = 2000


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
    """The grid for a recipe, or a `SlideError` if the scale allows none. Reads no pixels."""
    _, _, width, height = slide.reader.bounds_level0
    subject = f"slide {slide.uri!r} ({width:,} × {height:,} px at {slide.mpp:.4g} µm/px)"
    if_wrong = f"if the pixel size is wrong, {OVERRIDE_HINT}"
    if slide.mpp > _MAX_ENLARGEMENT * tiling.mpp:
        raise SlideError(
            f"{subject} is too coarse for tiles at {tiling.mpp:g} µm/px; raise --mpp or, {if_wrong}"
        )
    if max(width, height) * slide.mpp > _MAX_SIDE_MM * 1000:
        raise SlideError(f"{subject} is over {_MAX_SIDE_MM} mm long; {if_wrong}")
    side_level0 = max(1, round(min(tiling.tile_um / slide.mpp, 2**30)))
    grid = Grid.of(slide, side_level0=side_level0, tile_px=tiling.tile_px)
    if width * height > _MAX_TILES * side_level0**2:
        raise SlideError(f"{subject} would have over {_MAX_TILES:,} tiles; raise --tile-px")
    if not all(map(len, grid.corners_level0())):
        raise SlideError(
            f"{subject} is smaller than one tile of {tiling.tile_um:g} µm; lower --tile-px or, "
            f"{if_wrong}"
        )
    if grid.side_px**2 > MAX_DECODED_PX:
        raise SlideError(f"{subject} has no level coarse enough for such tiles; lower --mpp")
    return grid


def reading_order(kept: NDArray[np.bool_]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Rows and columns of the kept tiles: band by band, to and fro, and column by column."""
    rows, columns = np.nonzero(kept)
    bands = rows // _BAND_ROWS
    order = np.lexsort((rows, np.where(bands % 2, -columns, columns), bands))
    return rows[order], columns[order]


@dataclass(frozen=True)
class Overview:
    """A small picture of the grid at a fixed physical scale, made a block at a time."""

    pixels: Pixels
    """(rows × cell_px, columns × cell_px, 3)."""
    cell_px: int
    """One tile's side in `pixels`."""
    unreadable: NDArray[np.bool_]
    """(rows, columns): tiles that may hold anything, because their data is corrupt."""

    def shares(self, mask: NDArray[np.bool_]) -> NDArray[np.float32]:
        """(rows, columns): how much of each tile a mask of the overview's size covers."""
        rows, columns = self.unreadable.shape
        cells = mask.reshape(rows, self.cell_px, columns, self.cell_px)
        return np.asarray(cells.mean(axis=(1, 3), dtype=np.float32))


def read_overview(grid: Grid) -> Overview:
    xs, ys = grid.corners_level0()
    slide = grid.slide
    max_cell_px = math.isqrt(_MAX_OVERVIEW_PX // (len(xs) * len(ys)))
    cell_px = max(1, min(round(grid.step_level0 * slide.mpp / _OVERVIEW_MPP), max_cell_px))
    pixels = np.full((len(ys) * cell_px, len(xs) * cell_px, 3), WHITE, np.uint8)
    unreadable = np.zeros((len(ys), len(xs)), bool)

    def paste(image: Pixels, rows: range, columns: range) -> None:
        height, width = len(rows) * cell_px, len(columns) * cell_px
        top, left = rows.start * cell_px, columns.start * cell_px
        pixels[top : top + height, left : left + width] = shrink(image, width, height)

    factor = max(1.0, min(1.1 * grid.step_level0 / cell_px, grid.side_level0 / 2))
    index = max(i for i, level in enumerate(slide.reader.levels) if level.downsample <= factor)
    level = slide.reader.levels[index]
    halvings = int(math.log2(factor / level.downsample))
    step_px = grid.step_level0 / level.downsample

    def extent(corners: NDArray[np.int32], cells: range, limit_px: int) -> tuple[int, int]:
        start = corners[cells.start] / level.downsample
        first = round(start / 2**halvings) << halvings
        return first, min(round(start + len(cells) * step_px), limit_px) - first

    side = min(max(1, int(_BLOCK_SIDE_PX / step_px)), _MAX_BLOCK_SIDE_TILES)
    blocks = dict(enumerate(product(_runs(len(ys), side), _runs(len(xs), side))))
    boxes = []
    for rows, columns in blocks.values():
        (x, width), (y, height) = extent(xs, columns, level.width), extent(ys, rows, level.height)
        boxes.append(Box(x, y, width, height))
    for number, image in slide.reader.read(index, boxes, halvings):
        paste(image, *blocks.pop(number))

    # What is left touched corrupt data. The tiles themselves show how much of it is really lost.
    for rows, columns in blocks.values():
        cells = list(product(rows, columns))
        unreadable[rows.start : rows.stop, columns.start : columns.stop] = True
        for number, image in grid.read(np.array([(xs[column], ys[row]) for row, column in cells])):
            row, column = cells[number]
            paste(image, range(row, row + 1), range(column, column + 1))
            unreadable[row, column] = False
        if np.count_nonzero(unreadable) > _MAX_UNREADABLE_TILES:
            raise SlideError(
                f"slide {slide.uri!r} is truncated or corrupt: over {_MAX_UNREADABLE_TILES:,} "
                "tiles can't be decoded; copy it again"
            )
    return Overview(pixels, cell_px, unreadable)


def _runs(count: int, length: int) -> list[range]:
    return [range(start, min(start + length, count)) for start in range(0, count, length)]
