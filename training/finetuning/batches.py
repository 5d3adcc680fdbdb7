"""Decoding tiles in any order, on threads, ahead of the network."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np

from eigenslide.pipelines.embedding.tile_runs import FileRun, TileRun
from eigenslide.store.errors import JobError
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.finetuning.augmentation import RANDOM_VALUES, augment
from eigenslide.training.finetuning.tile_pool import TilePool

# A slide is opened once for all its tiles in a window, so a larger one opens fewer.
_WINDOW_BYTES = 2**28
_TILES_PER_TASK = 64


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
