"""A small picture of the tile grid at a fixed physical scale, made a block at a time."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from eigenslide.pipelines.slides.grid import Grid
from eigenslide.pipelines.slides.reader import WHITE, Box, Pixels
from eigenslide.pipelines.slides.resampling import shrink
from eigenslide.store.errors import SlideError

_OVERVIEW_MPP = 8.0
_MOST_OVERVIEW_PX = 64_000_000
"""Reached by a scan of 64 mm square. Larger ones get a coarser overview."""
_BLOCK_SIDE_PX = 2048
_MOST_BLOCK_SIDE_TILES = 32
_MOST_UNREADABLE_TILES = 2000


@dataclass(frozen=True)
class Overview:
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
    most_cell_px = math.isqrt(_MOST_OVERVIEW_PX // (len(xs) * len(ys)))
    cell_px = max(1, min(round(grid.step_level0 * slide.mpp / _OVERVIEW_MPP), most_cell_px))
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

    side = min(max(1, int(_BLOCK_SIDE_PX / step_px)), _MOST_BLOCK_SIDE_TILES)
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
        if np.count_nonzero(unreadable) > _MOST_UNREADABLE_TILES:
            raise SlideError(
                f"slide {slide.uri!r} is truncated or corrupt: over {_MOST_UNREADABLE_TILES:,} "
                "tiles can't be decoded; copy it again"
            )
    return Overview(pixels, cell_px, unreadable)


def _runs(count: int, length: int) -> list[range]:
    return [range(start, min(start + length, count)) for start in range(0, count, length)]
