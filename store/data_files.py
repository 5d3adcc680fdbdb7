"""Reading slides straight from the files where their rows lie, without a query.

Lance stores wide vectors as plain arrays, a page at a time. On a local disk those are read directly
into place, which spares the copies that Lance's own reader and the joining of its batches make.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lance.file import LanceFileReader

from eigenslide.core.arrays import Array
from eigenslide.core.locations import is_remote, storage_options
from eigenslide.store import layout
from eigenslide.store.recipe import Recipe

_PLACE_COLUMNS = ["slide_id", "tile", "x", "y"]
_PLAIN_PAGE = re.compile(
    r"FullZipLayout\{bits_rep:0,bits_def:0,num_items:(\d+),.*has_validity:false,.*Flat\{"
)


class RowRange(NamedTuple):
    file: str
    first: int
    rows: int


@dataclass(frozen=True)
class LocatedBag:
    """Where a bag's vectors lie, in the bag's order."""

    ranges: Sequence[RowRange]
    recipe: Recipe

    def take(self, tiles: Array) -> Array:
        """The vectors at these places in the bag, which must ascend."""
        vectors = np.empty((len(tiles), self.recipe.width), layout.vector_dtype(self.recipe))
        starts = [0, *accumulate(each.rows for each in self.ranges)]
        ends = pairwise(np.searchsorted(tiles, starts))
        for each, start, (low, high) in zip(self.ranges, starts, ends, strict=False):
            if low < high:
                _read(each.file, tiles[low:high] + (each.first - start), vectors[low:high])
        return vectors


def locate(
    expected: Mapping[str, Sequence[RowRange]], recipe: Recipe
) -> tuple[LocatedBag, Array] | None:
    """The slides' bag and its coordinates, or None if their rows aren't where they are expected."""
    ranges, coords = [], []
    for slide_id in sorted(expected):
        found = []
        for each in expected[slide_id]:
            reader = _open(each.file, _PLACE_COLUMNS)
            if each.first + each.rows > reader.num_rows():
                return None
            rows = reader.read_range(each.first, each.rows, batch_size=each.rows).to_table()
            if pc.unique(rows["slide_id"]).to_pylist() != [slide_id]:
                return None
            found.append((rows["tile"].to_numpy(), each, layout.coords_of(rows)))
        numbers, own_ranges, own_coords = zip(*sorted(found, key=lambda f: f[0][0]), strict=True)
        if (np.diff(np.concatenate(numbers)) <= 0).any():
            return None
        ranges += own_ranges
        coords += own_coords
    return LocatedBag(ranges, recipe), np.concatenate(coords)


def _open(file: str, columns: list[str] | None = None) -> LanceFileReader:
    return LanceFileReader(file, storage_options(file), columns)


def _read(file: str, rows: Array, out: Array) -> None:
    row_bytes = out[0].nbytes
    if is_remote(file) or not (pages := _plain_pages(file, row_bytes)):
        taken: pa.Table = _open(file, ["vector"]).take_rows(rows.tolist()).to_table()
        out[:] = layout.vectors_of(taken)
        return
    first_rows, positions = pages
    page = np.searchsorted(first_rows, rows, side="right") - 1
    offsets = positions[page] + (rows - first_rows[page]) * row_bytes
    breaks = [0, *(np.flatnonzero(np.diff(offsets) != row_bytes) + 1).tolist(), len(rows)]
    with Path(file).open("rb", buffering=0) as stream:
        for low, high in pairwise(breaks):
            part = out[low:high].view(np.uint8)
            if os.preadv(stream.fileno(), [part.data], int(offsets[low])) != part.nbytes:
                raise OSError(f"{file} is shorter than it was written")


@lru_cache(4096)
def _plain_pages(file: str, row_bytes: int) -> tuple[Array, Array] | None:
    """Each page's first row and byte, if all pages of vectors are plain. Files never change."""
    metadata = _open(file).metadata()
    counts, positions = [], []
    for page in metadata.columns[metadata.schema.names.index("vector")].pages:
        plain = _PLAIN_PAGE.search("".join(page.encoding.split()))
        if not plain or [b.size for b in page.buffers] != [int(plain[1]) * row_bytes]:
            return None
        counts.append(int(plain[1]))
        positions.append(page.buffers[0].position)
    return np.cumsum([0, *counts[:-1]]), np.array(positions)
