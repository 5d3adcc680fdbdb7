"""Decoded stored tiles, kept for the next read of the same slide."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from eigenslide.pipelines.slides.reader import Pixels


class TileCache:
    """Holds the most recently added tiles, up to a number of bytes. Safe on any thread."""

    def __init__(self, *, most_bytes: int) -> None:
        self._free_bytes = most_bytes
        self._tiles: OrderedDict[Hashable, Pixels] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Pixels | None:
        with self._lock:
            return self._tiles.get(key)

    def add(self, key: Hashable, tile: Pixels) -> None:
        with self._lock:
            if key not in self._tiles:
                self._tiles[key] = tile
                self._free_bytes -= tile.nbytes
            while self._free_bytes < 0:
                self._free_bytes += self._tiles.popitem(last=False)[1].nbytes
