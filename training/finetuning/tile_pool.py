"""The labelled patients' tiles: which of them an epoch shows, and in what order."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from eigenslide.pipelines.embedding.tile_runs import TileRun
from eigenslide.training.aggregators.bags import Array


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

    def count(self, patients: Array, *, most_each: int) -> int:
        return int(np.minimum(self.sizes[patients], most_each).sum())

    def some_tiles(self, patients: Array, *, most_each: int, rng: np.random.Generator) -> Array:
        """The tiles of the patients in a mask, or a random few of those who have many."""
        starts, sizes = self.patient_starts[:-1][patients], self.sizes[patients]
        chosen = [rng.choice(size, min(size, most_each), replace=False) for size in sizes.tolist()]
        return np.concatenate([s + np.sort(c) for s, c in zip(starts, chosen, strict=True)])

    def balanced(self, tiles: Array, *, count: int, rng: np.random.Generator) -> Array:
        """`count` of these tiles, shuffled, equally many of each class and as varied as can be."""
        labels = self.labels_of(tiles)
        classes = np.unique(labels)
        each = -(-count // len(classes))
        drawn = [np.resize(rng.permutation(tiles[labels == c]), each) for c in classes]
        return np.asarray(rng.permutation(np.concatenate(drawn))[:count])
