"""The direct path: stored tiles of a TIFF, each fetched and decoded once for all that need it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, product

import numpy as np

from eigenslide.pipelines.slides.byte_ranges import RangeFile
from eigenslide.pipelines.slides.pixel_size import StatedScale
from eigenslide.pipelines.slides.reader import WHITE, Box, Level, Pixels
from eigenslide.pipelines.slides.resampling import halve
from eigenslide.pipelines.slides.tiff_layout import StoredLevel
from eigenslide.pipelines.slides.tile_cache import TileCache

_MOST_HELD_PX = 20_000_000
"""Boxes are assembled in groups of this many pixels, which bounds the memory of a read."""

_CACHE_BYTES = 24 << 20

_Place = tuple[int, int]
"""A stored tile's row and column."""


class TiffReader:
    def __init__(self, file: RangeFile, stored: list[StoredLevel], scale: StatedScale) -> None:
        self._file, self._stored, self.scale = file, stored, scale
        self._rims = TileCache(most_bytes=_CACHE_BYTES)
        width, height = stored[0].width, stored[0].height
        self.bounds_level0 = Box(0, 0, width, height)
        # OpenSlide's definition of the factor, so that coordinates mean the same to both.
        self.levels: Sequence[Level] = [
            Level(level.width, level.height, (width / level.width + height / level.height) / 2)
            for level in stored
        ]

    def read(self, level: int, boxes: Sequence[Box], halvings: int) -> Iterator[tuple[int, Pixels]]:
        stored = self._stored[level]
        # A stored tile can be halved on its own only while its sides stay even.
        early = halvings
        while (stored.tile_width | stored.tile_height) % (1 << early):
            early -= 1
        boxes = [Box(x >> early, y >> early, w >> early, h >> early) for x, y, w, h in boxes]
        largest_px = max((box.width * box.height for box in boxes), default=1)
        group = max(1, _MOST_HELD_PX // largest_px)
        for start in range(0, len(boxes), group):
            for index, pixels in self._assemble(stored, boxes[start : start + group], early):
                yield start + index, halve(pixels, halvings - early)

    def close(self) -> None:
        self._file.close()

    def _assemble(
        self, stored: StoredLevel, boxes: list[Box], halvings: int
    ) -> Iterator[tuple[int, Pixels]]:
        """Paste each stored tile into every box it touches, and give out boxes as they fill."""
        tile_width, tile_height = stored.tile_width >> halvings, stored.tile_height >> halvings
        touched: defaultdict[_Place, list[int]] = defaultdict(list)
        missing = []
        for index, (x, y, width, height) in enumerate(boxes):
            rows = range(y // tile_height, (y + height - 1) // tile_height + 1)
            columns = range(x // tile_width, (x + width - 1) // tile_width + 1)
            for place in product(rows, columns):
                touched[place].append(index)
            missing.append(len(rows) * len(columns))

        filling: dict[int, Pixels] = {}
        for (row, column), tile in self._stored_tiles(stored, set(touched), halvings):
            tile_x, tile_y = column * tile_width, row * tile_height
            for index in touched[row, column]:
                x, y, width, height = boxes[index]
                if index not in filling:
                    filling[index] = np.empty((height, width, 3), np.uint8)
                left, right = max(x, tile_x), min(x + width, tile_x + tile_width)
                top, bottom = max(y, tile_y), min(y + height, tile_y + tile_height)
                filling[index][top - y : bottom - y, left - x : right - x] = tile[
                    top - tile_y : bottom - tile_y, left - tile_x : right - tile_x
                ]
                missing[index] -= 1
                if not missing[index]:
                    yield index, filling.pop(index)

    def _stored_tiles(
        self, stored: StoredLevel, places: set[_Place], halvings: int
    ) -> Iterator[tuple[_Place, Pixels]]:
        """Those on the rim of `places` are kept, because the next run of a plan shares them."""
        key = stored.width, halvings
        wanted = []
        for place in sorted(places):
            if (tile := self._rims.get((key, place))) is None:
                wanted.append(place)
            else:
                yield place, tile
        for (row, column), tile in self._decode(stored, wanted, halvings) if wanted else ():
            around = {(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)}
            if not around <= places:
                self._rims.add((key, (row, column)), tile)
            yield (row, column), tile

    def _decode(
        self, stored: StoredLevel, places: list[_Place], halvings: int
    ) -> Iterator[tuple[_Place, Pixels]]:
        """The stored tiles at `places`, without the corrupt ones."""
        planes, _, columns, _ = stored.spans.shape
        tile_width, tile_height = stored.tile_width >> halvings, stored.tile_height >> halvings
        spans = stored.spans[:, *np.transpose(places)].swapaxes(0, 1)
        offsets, lengths = spans[..., 0], spans[..., 1]
        absent = lengths.min(axis=1) == 0
        # No codec doubles its input, so a longer span is a damaged entry that must not be fetched.
        most_bytes = 8 * stored.tile_width * stored.tile_height + (1 << 20)
        whole = (offsets > 0) & (offsets <= self._file.size - lengths)
        present = (whole & (lengths > 0) & (lengths <= most_bytes)).min(axis=1)

        blank = np.broadcast_to(np.uint8(WHITE), (tile_height, tile_width, 3))
        fetched = self._file.read_spans(
            [(at, n) for at, n in spans[present].reshape(-1, 2).tolist()]
        )
        for (row, column), is_absent, is_present in zip(places, absent, present, strict=True):
            if is_absent and not self._was_scanned(stored, row, column):
                yield (row, column), blank
            if not is_present:
                continue
            pieces = list(islice(fetched, planes))
            try:
                parts = [stored.decode(data, row * columns + column, halvings) for data in pieces]
                tile = parts[0] if planes == 1 else np.dstack(parts)
            except MemoryError:
                raise
            except Exception:  # each codec has its own errors
                continue
            height = min(tile_height, (stored.height >> halvings) - row * tile_height)
            width = min(tile_width, (stored.width >> halvings) - column * tile_width)
            if tile.shape[0] >= height and tile.shape[1] >= width and tile.shape[2] == 3:
                yield (row, column), tile

    def _was_scanned(self, stored: StoredLevel, row: int, column: int) -> bool:
        """Whether level 0 has data under an absent tile. Some Aperio files lose reduced tiles."""
        base = self._stored[0]
        down = stored.tile_height * base.height / stored.height / base.tile_height
        across = stored.tile_width * base.width / stored.width / base.tile_width
        rows = slice(round(row * down), round((row + 1) * down))
        columns = slice(round(column * across), round((column + 1) * across))
        return stored is not base and bool(base.spans[0, rows, columns, 1].any())
