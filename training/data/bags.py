"""Reading patients' bags: whole, thinned or narrowed, and as summaries within a memory budget."""

import hashlib
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import overload

import numpy as np
import pyarrow as pa
from safetensors.numpy import load, save

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import short_hash
from eigenslide.store import layout
from eigenslide.store.data_files import LocatedBag
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.layout import Bag, SlideRecord, one_of, vectors_of
from eigenslide.training.aggregators.summaries import Summary, Tiles
from eigenslide.training.evaluation.shortcuts import Draws

_BATCH_VALUES = 2**23
_BUFFER_BYTES = 2**27

SAMPLED_TILES, SAMPLED_VALUES = 128, 1024

_READERS, _READ_AHEAD = 4, 2
_MIN_RUNS, _MAX_RUN_TILES = 128, 32

_TRAINING = Path(__file__).parent.parent
_FROM_TILES_TO_FITS = (
    "aggregators/**/*.py",
    "tasks/*.py",
    "data/bags.py",
    "evaluation/shortcuts.py",
    "tuning/fitter.py",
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


def read_ahead[T, U](read: Callable[[T], U], wanted: Iterable[T]) -> Iterator[tuple[T, U]]:
    """Each item with what was read for it, while other threads read the next few."""
    with ThreadPoolExecutor(_READ_AHEAD) as pool:
        started: deque[tuple[T, Future[U]]] = deque()
        items = iter(wanted)
        while True:
            more = islice(items, 2 * _READ_AHEAD - len(started))
            started.extend((item, pool.submit(read, item)) for item in more)
            if not started:
                return
            item, future = started.popleft()
            yield item, future.result()


def sampled_runs(total: int, count: int, rng: np.random.Generator) -> Array:
    """Ascending places of `count` tiles, each as likely as any other, in runs that read quickly."""
    length = int(np.clip(count // _MIN_RUNS, 1, _MAX_RUN_TILES))
    starts = rng.permutation(-(-total // length))[: count // length + 2] * length
    places = (starts[:, None] + np.arange(length)).ravel()
    return np.sort((places[places < total][:count] + rng.integers(total)) % total)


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


class Lazy[T](Sequence[T]):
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
        self._kept: dict[Summary, dict[BagRef, Sequence[Array]]] = defaultdict(dict)
        self._located = cache(self._locate)
        self._lock = threading.Lock()
        self.kept_bytes = 0

    def prepare(self, summaries: Sequence[Summary], bag: BagRef) -> None:
        """Compute what the store lacks, reading the patient's tiles once at most."""
        bags = cache(lambda: bag.sub_bags(self._tiles(bag)))
        for summary in summaries:
            self.stored(summary, bag, bags)

    def of(self, summary: Summary, bag: BagRef) -> Sequence[Array]:
        """One summary for each of the patient's bags."""
        if kept := self._kept[summary].get(bag):
            return kept
        if isinstance(summary, Tiles):
            whole = replace(bag, draws=None)
            if bag != whole:
                return bag.sub_bags(self.of(summary, whole)[0])
            found = [self._tiles(bag)]
        else:
            found = self.stored(summary, bag, lambda: bag.sub_bags(self._tiles(bag)))
        size = sum(array.nbytes for array in found)
        with self._lock:
            if self._make_room(summary, size):
                self._kept[summary][bag] = found
                self.kept_bytes += size
        return found

    def sample(self, bag: BagRef, count: int, *, seed: Sequence[int], turn: int) -> Array:
        """Up to `count` tiles, and no more than the sub-bag whose turn it is has.

        Where the whole bag has no room in the budget, only those tiles are read.
        """
        whole, recipe = replace(bag, draws=None), self._features.recipe
        total = sum(self._derived.slides[slide_id].tiles for slide_id in bag.slide_ids)
        sizes = bag.draws.sizes if bag.draws else (total,)
        count = min(count, sizes[turn % len(sizes)])
        rows = sampled_runs(total, count, np.random.default_rng([*seed, turn]))
        size = total * recipe.fold_width * np.dtype(layout.vector_dtype(recipe)).itemsize
        with self._lock:
            held = whole in self._kept[Tiles()] or self._make_room(Tiles(), size)
        if not held and (located := self._located(bag.slide_ids)):
            return located.take(rows)[:, recipe.block(bag.block or 0)]
        (tiles,) = self.of(Tiles(), whole)
        return tiles if count == total else tiles[rows]

    def _locate(self, slide_ids: Sequence[str]) -> LocatedBag | None:
        found = self._features.locate(slide_ids)
        return found[0] if found else None

    def _make_room(self, summary: Summary, size: int) -> bool:
        # Epochs visit the patients in a cycle, in which evicting the oldest would keep nothing
        # that is wanted next. So only another summary's entries make room.
        for other in [kept for kind, kept in self._kept.copy().items() if kind != summary]:
            while other and self.kept_bytes + size > self._budget_bytes:
                self.kept_bytes -= sum(array.nbytes for array in other.popitem()[1])
        return self.kept_bytes + size <= self._budget_bytes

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
