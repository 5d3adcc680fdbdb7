"""Reading patients' bags: whole, thinned or narrowed, and as summaries within a memory budget."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar, overload

import numpy as np
import pyarrow as pa
from safetensors.numpy import load, save

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import short_hash
from eigenslide.store import layout
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.layout import Bag, SlideRecord, one_of, vectors_of
from eigenslide.training.aggregators.summaries import Summary, Tiles
from eigenslide.training.evaluation.shortcuts import Draws

_BATCH_VALUES = 2**23
_BUFFER_BYTES = 2**27

SAMPLED_TILES, SAMPLED_VALUES = 128, 1024

_READERS = 4

_TRAINING = Path(__file__).parent.parent
_FROM_TILES_TO_FITS = (
    "aggregators/**/*.py",
    "tasks/*.py",
    "data/bags.py",
    "evaluation/shortcuts.py",
    "tuning/fits.py",
    "../core/arrays.py",
)


def narrowed_bag(
    features: FeatureSet, slide_ids: Iterable[str], narrow: Callable[[Array], Array]
) -> Bag:
    """The slides' bag, with `narrow` applied to its (n, width) vectors a batch at a time."""
    wanted, parts = set(slide_ids), []
    scanner = features.table().scanner(
        columns=layout.BAG_COLUMNS,
        filter=layout.one_of("slide_id", wanted),
        batch_size=max(1, _BATCH_VALUES // features.recipe.width),
        batch_readahead=2,
        io_buffer_size=_BUFFER_BYTES,
    )
    for batch in filter(len, scanner.to_batches()):
        rows = pa.Table.from_batches([batch])
        values = np.ascontiguousarray(narrow(layout.vectors_of(rows)))
        vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        parts.append(rows.drop_columns("vector").append_column("vector", vectors))
    if missing := wanted.difference(*(part["slide_id"].unique().to_pylist() for part in parts)):
        raise InputError(f"feature set {features.name!r} has no tiles of {some_of(missing)}")
    return layout.bag_of(pa.concat_tables(parts))


def thinned(tiles: Array) -> Array:
    """Evenly spaced tiles of one slide, and evenly spaced values of each."""
    return _narrowed(tiles[:: _step(len(tiles))])


def read_thinned(features: FeatureSet, slides: Sequence[SlideRecord]) -> list[Array]:
    """What `thinned` gives for each slide, as the first fold's model sees its tiles."""
    table = features.table()

    def read(slide: SlideRecord) -> Array:
        where = one_of("slide_id", [slide.slide_id])
        if (step := _step(slide.tiles)) > 1:
            numbers = np.sort(table.to_table(["tile"], filter=where)["tile"])[::step]
            where += f" AND tile IN ({', '.join(map(str, numbers))})"
        tiles = vectors_of(table.to_table(["vector"], filter=where))
        return _narrowed(tiles[:, features.recipe.block(0)]).copy()

    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(read, slides))


def _step(tiles: int) -> int:
    return max(1, tiles // SAMPLED_TILES)


def _narrowed(tiles: Array) -> Array:
    return tiles[:, :: -(-tiles.shape[1] // SAMPLED_VALUES)]


def code_key(*classes: type) -> str:
    """Covers all of our aggregators, and the modules that define these classes and their bases."""
    modules = {ancestor.__module__ for each in classes for ancestor in each.__mro__}
    not_the_users = {"eigenslide", *sys.stdlib_module_names}
    theirs = [name for name in sorted(modules) if name.partition(".")[0] not in not_the_users]
    files = (getattr(sys.modules.get(name), "__file__", None) for name in theirs)
    return short_hash(_our_key(), [_content_key(Path(file)) for file in files if file])


@cache
def _our_key() -> str:
    paths = (path for pattern in _FROM_TILES_TO_FITS for path in sorted(_TRAINING.glob(pattern)))
    return short_hash([_content_key(path) for path in paths])


def _content_key(path: Path) -> str:
    """A module inside a zipped package has no file of its own, so its archive stands for it."""
    file = next(place for place in (path, *path.parents) if place.exists())
    return hashlib.sha256(file.read_bytes() if file.is_file() else b"").hexdigest()


T = TypeVar("T")

# A process goes on running a class as it was loaded, whatever becomes of its file.
_loaded_code_key = cache(code_key)


@dataclass(frozen=True)
class BagRef:
    """Where one patient's tiles are, and the sub-bags to draw. Without draws, the whole bag."""

    slide_ids: tuple[str, ...]
    draws: Draws | None = None
    block: int | None = None
    """The fold whose block of each vector is read, where the vectors were learned in folds."""

    def sub_bags(self, tiles: Array) -> Sequence[Array]:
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
        self._kept: dict[tuple[Summary, BagRef], tuple[Sequence[Array], int]] = {}
        self._latest: Summary | None = None
        self.kept_bytes = 0

    def prepare(self, summaries: Sequence[Summary], bag: BagRef) -> None:
        """Compute what the store lacks, reading the patient's tiles once at most."""
        bags = cache(lambda: bag.sub_bags(self._tiles(bag)))
        for summary in summaries:
            self.stored(summary, bag, bags)

    def of(self, summary: Summary, bag: BagRef) -> Sequence[Array]:
        """One summary for each of the patient's bags."""
        if kept := self._kept.get((summary, bag)):
            return kept[0]
        if isinstance(summary, Tiles):
            tiles = self._tiles(bag)
            found, size = bag.sub_bags(tiles), tiles.nbytes
        else:
            found = self.stored(summary, bag, lambda: bag.sub_bags(self._tiles(bag)))
            size = sum(array.nbytes for array in found)
        # Epochs visit the patients in a cycle, in which evicting the oldest would keep nothing
        # that is wanted next. So only another summary's entries make room.
        if self.kept_bytes + size > self._budget_bytes and summary != self._latest:
            self._kept = {key: kept for key, kept in self._kept.items() if key[0] == summary}
            self.kept_bytes = sum(kept[1] for kept in self._kept.values())
            self._latest = summary
        if self.kept_bytes + size <= self._budget_bytes:
            self._kept[summary, bag] = found, size
            self.kept_bytes += size
        return found

    def _tiles(self, bag: BagRef) -> Array:
        if bag.block is None:
            return self._features.bag_of_slides(bag.slide_ids).features
        block = self._features.recipe.block(bag.block)
        return narrowed_bag(self._features, bag.slide_ids, lambda rows: rows[:, block]).features

    def stored(
        self, summary: Summary, bag: BagRef, bags: Callable[[], Sequence[Array]]
    ) -> list[Array]:
        """The store's summaries of these bags, which it is given if it lacks them."""
        kind: type = type(summary)
        derived = self._derived.made_by(
            f"{kind.__module__}.{kind.__name__}", _loaded_code_key(kind)
        )
        key = short_hash(summary.key, repr(bag.draws), bag.block)
        packed = derived.get(key, bag.slide_ids)
        if packed is None:
            computed = {
                str(i): np.ascontiguousarray(summary.compute(b)) for i, b in enumerate(bags())
            }
            packed = np.frombuffer(save(computed), np.uint8)
            derived.put(key, bag.slide_ids, packed)
        arrays = load(packed.tobytes())
        return [arrays[str(i)] for i in range(len(arrays))]
