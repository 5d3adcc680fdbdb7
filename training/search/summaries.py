"""Each patient's summaries: computed once, kept in the store, and read within a memory budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar, overload

import numpy as np
from safetensors.numpy import load, save

from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.layout import short_hash
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.aggregators.summaries import Summary, Tiles
from eigenslide.training.evaluation.bag_size import Draws
from eigenslide.training.search.source_code import code_key
from eigenslide.training.wide_bags import narrowed_bag

T = TypeVar("T")

# A process goes on running a class as it was loaded, whatever becomes of its file.
_loaded_code_key = cache(code_key)


@dataclass(frozen=True)
class Source:
    """Where one patient's tiles are, and the sub-bags to draw. Without draws, the whole bag."""

    slide_ids: tuple[str, ...]
    draws: Draws | None = None
    block: int | None = None
    """The fold whose block of each vector is read, where the vectors were learned in folds."""

    def bags(self, tiles: Array) -> Sequence[Array]:
        if self.draws is None:
            return [tiles]
        rows = self.draws.rows(tiles)
        return Lazy(len(rows), lambda draw: tiles[rows[draw]])


class Lazy(Sequence[T]):
    """A sequence whose items are made when they are asked for."""

    def __init__(self, length: int, make: Callable[[int], T]) -> None:
        self._places, self._make = range(length), make

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...
    def __getitem__(self, index: int | slice) -> T | Sequence[T]:
        if isinstance(index, slice):
            places = self._places[index]
            return Lazy(len(places), lambda i: self._make(places[i]))
        return self._make(self._places[index])


class Summaries:
    """Reads a pinned feature set's summaries, and keeps as many as the budget holds."""

    def __init__(self, features: FeatureSet, *, budget_bytes: float = 0) -> None:
        self._features, self._derived = features, features.derived
        self._budget_bytes = budget_bytes
        self._kept: dict[tuple[Summary, Source], tuple[Sequence[Array], int]] = {}
        self._latest: Summary | None = None
        self.kept_bytes = 0

    def prepare(self, summaries: Sequence[Summary], source: Source) -> None:
        """Compute what the store lacks, reading the patient's tiles once at most."""
        bags = cache(lambda: source.bags(self._tiles(source)))
        for summary in summaries:
            self.stored(summary, source, bags)

    def of(self, summary: Summary, source: Source) -> Sequence[Array]:
        """One summary for each of the patient's bags."""
        if kept := self._kept.get((summary, source)):
            return kept[0]
        if isinstance(summary, Tiles):
            tiles = self._tiles(source)
            found, size = source.bags(tiles), tiles.nbytes
        else:
            found = self.stored(summary, source, lambda: source.bags(self._tiles(source)))
            size = sum(array.nbytes for array in found)
        # Epochs visit the patients in a cycle, in which evicting the oldest would keep nothing
        # that is wanted next. So only another summary's entries make room.
        if self.kept_bytes + size > self._budget_bytes and summary != self._latest:
            self._kept = {key: kept for key, kept in self._kept.items() if key[0] == summary}
            self.kept_bytes = sum(kept[1] for kept in self._kept.values())
            self._latest = summary
        if self.kept_bytes + size <= self._budget_bytes:
            self._kept[summary, source] = found, size
            self.kept_bytes += size
        return found

    def _tiles(self, source: Source) -> Array:
        if source.block is None:
            return self._features.bag_of_slides(source.slide_ids).features
        block = self._features.recipe.block(source.block)
        return narrowed_bag(self._features, source.slide_ids, lambda rows: rows[:, block]).features

    def stored(
        self, summary: Summary, source: Source, bags: Callable[[], Sequence[Array]]
    ) -> list[Array]:
        """The store's summaries of these bags, which it is given if it lacks them."""
        kind: type = type(summary)
        derived = self._derived.made_by(
            f"{kind.__module__}.{kind.__name__}", _loaded_code_key(kind)
        )
        key = short_hash(summary.key, repr(source.draws), source.block)
        packed = derived.get(key, source.slide_ids)
        if packed is None:
            computed = {
                str(i): np.ascontiguousarray(summary.compute(b)) for i, b in enumerate(bags())
            }
            packed = np.frombuffer(save(computed), np.uint8)
            derived.put(key, source.slide_ids, packed)
        arrays = load(packed.tobytes())
        return [arrays[str(i)] for i in range(len(arrays))]
