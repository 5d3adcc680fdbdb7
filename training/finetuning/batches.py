"""The tiles that an epoch shows, decoded and augmented ahead of the network."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import cv2
import numpy as np

from eigenslide.core.arrays import Array
from eigenslide.core.errors import JobError
from eigenslide.pipelines.embedding.work import FileRun, TileRun

RANDOM_VALUES = 9

MAX_SHIFT_SHARE = 1 / 8
MAX_COLOUR_CHANGE = 0.2
"""Of brightness, contrast and saturation."""
MAX_HUE_TURNS = 0.04

_GREY = np.full((3, 3), 1 / 3)
_ABOUT_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)

# A slide is opened once for all its tiles in a window, so a larger one opens fewer.
_WINDOW_BYTES = 2**28
_TILES_PER_TASK = 64


def augment(tile: Array, random: Array, *, out: Array) -> None:
    """`random` holds `RANDOM_VALUES` numbers from -1 to 1."""
    side = len(tile)
    moved = cv2.warpAffine(
        tile,
        _position(side, random[:5]),
        (side, side),
        flags=cv2.INTER_NEAREST,
        borderMode=cv2.BORDER_REFLECT_101,
    )
    cv2.transform(moved, _colour(random[5:]), dst=out)


def _position(side: int, random: Array) -> Array:
    """One of a square's eight symmetries, and a shift by whole pixels, which blurs nothing."""
    flips = np.diag(np.where(random[:2] < 0, -1.0, 1.0))
    linear = flips[::-1] if random[2] < 0 else flips
    centre = np.full(2, (side - 1) / 2)
    shift = np.rint(random[3:] * MAX_SHIFT_SHARE * side)
    return np.column_stack([linear, centre - linear @ centre + shift])


def _colour(random: Array) -> Array:
    brightness, contrast, saturation = 1 + MAX_COLOUR_CHANGE * random[:3]
    angle = 2 * np.pi * MAX_HUE_TURNS * random[3]
    turned = np.cos(angle) * (np.eye(3) - _GREY) + np.sin(angle) * _ABOUT_GREY
    linear = brightness * contrast * (_GREY + saturation * turned)
    return np.column_stack([linear, np.full(3, brightness * 127.5 * (1 - contrast))])


@dataclass(frozen=True)
class TilePool:
    """Tiles are numbered through the slides, and a patient's slides are next to each other."""

    runs: Sequence[TileRun]
    sizes: Array
    """Each patient's number of tiles."""
    labels: Array
    """Each patient's class."""

    @cached_property
    def slide_starts(self) -> Array:
        return np.cumsum([0, *map(len, self.runs)])

    @cached_property
    def patient_starts(self) -> Array:
        return np.cumsum([0, *self.sizes])

    def labels_of(self, tiles: Array) -> Array:
        return self.labels[np.searchsorted(self.patient_starts, tiles, "right") - 1]

    def count(self, patients: Array, *, max_each: int) -> int:
        return int(np.minimum(self.sizes[patients], max_each).sum())

    def some_tiles(self, patients: Array, *, max_each: int, rng: np.random.Generator) -> Array:
        """The tiles of the patients in a mask, or a random few of those who have many."""
        starts, sizes = self.patient_starts[:-1][patients], self.sizes[patients]
        chosen = [rng.choice(size, min(size, max_each), replace=False) for size in sizes.tolist()]
        return np.concatenate([s + np.sort(c) for s, c in zip(starts, chosen, strict=True)])

    def balanced(self, tiles: Array, *, count: int, rng: np.random.Generator) -> Array:
        """`count` of these tiles, shuffled, equally many of each class and as varied as can be."""
        labels = self.labels_of(tiles)
        classes = np.unique(labels)
        each = -(-count // len(classes))
        drawn = [np.resize(rng.permutation(tiles[labels == c]), each) for c in classes]
        return np.asarray(rng.permutation(np.concatenate(drawn))[:count])


def batches(
    pool: TilePool, tiles: Array, *, size: int, side_px: int, threads: int, seeds: Array | None
) -> Iterator[tuple[Array, Array]]:
    """Pixels (size, side, side, 3) and labels, in order. With a seed each, tiles are augmented."""
    most = size * max(1, _WINDOW_BYTES // (3 * side_px**2 * size))
    edges = [0]
    # Small windows come first, so that training starts at once.
    while edges[-1] < len(tiles):
        edges.append(edges[-1] + min(most, size + edges[-1]))
    executor = ThreadPoolExecutor(threads, "decode")
    try:
        windows = (
            _Window(pool, tiles[a:b], None if seeds is None else seeds[a:b], side_px, executor)
            for a, b in pairwise(edges)
        )
        ahead = next(windows, None)
        while ahead:
            pixels, labels = ahead.result()
            ahead = next(windows, None)
            for start in range(0, len(labels), size):
                yield pixels[start : start + size], labels[start : start + size]
    finally:
        executor.shutdown(cancel_futures=True)


class _Window:
    def __init__(
        self,
        pool: TilePool,
        tiles: Array,
        seeds: Array | None,
        side_px: int,
        executor: ThreadPoolExecutor,
    ) -> None:
        self._seeds, self._side_px, self._labels = seeds, side_px, pool.labels_of(tiles)
        self._pixels = np.empty((len(tiles), side_px, side_px, 3), np.uint8)
        self._found = np.zeros(len(tiles), bool)
        self._reads: list[Future[None]] = []
        order = np.argsort(tiles, kind="stable")
        slides = np.searchsorted(pool.slide_starts, tiles, "right") - 1
        for rows in np.split(order, np.flatnonzero(np.diff(slides[order])) + 1):
            slide = slides[rows[0]]
            for part in np.array_split(rows, -(-len(rows) // _TILES_PER_TASK)):
                run = _only(pool.runs[slide], tiles[part] - pool.slide_starts[slide])
                self._reads.append(executor.submit(self._read, run, part))

    def result(self) -> tuple[Array, Array]:
        """A readable tile, with its own label, stands in for each damaged one."""
        for read in self._reads:
            read.result()
        if not self._found.any():
            raise JobError("a whole batch of tiles is damaged; `eigenslide embed` names the slides")
        lost = np.flatnonzero(~self._found)
        others = np.resize(np.flatnonzero(self._found), len(lost))
        self._pixels[lost], self._labels[lost] = self._pixels[others], self._labels[others]
        return self._pixels, self._labels

    def _read(self, run: TileRun, rows: Array) -> None:
        with run.opened([self._side_px]) as read:
            for batch in read(0, len(run)):
                self._found[rows[batch.index]] = True
                for row, tile in zip(rows[batch.index], batch.pixels[self._side_px], strict=True):
                    if self._seeds is None:
                        self._pixels[row] = tile
                    else:
                        rng = np.random.default_rng(self._seeds[row])
                        augment(tile, rng.uniform(-1, 1, RANDOM_VALUES), out=self._pixels[row])


def _only(run: TileRun, places: Array) -> TileRun:
    coords = run.coords[places]
    if isinstance(run, FileRun):
        return replace(run, files=[run.files[place] for place in places.tolist()], coords=coords)
    return replace(run, plan=replace(run.plan, coords=coords))
