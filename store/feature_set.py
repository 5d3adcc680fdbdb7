"""One feature set: reading bags from it, and adding slides to it."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from lance.commit import CommitConflictError
from lance.fragment import FragmentMetadata, write_fragments
from numpy.typing import NDArray

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import short_hash
from eigenslide.core.locations import storage_options
from eigenslide.store import layout
from eigenslide.store.commits import replace_slides
from eigenslide.store.data_files import LocatedBag, locate
from eigenslide.store.lance_tables import open_table
from eigenslide.store.layout import Bag, SlideRecord, Tiles, one_of
from eigenslide.store.sidecars import Derived, Grouping, Inventory, Outcomes

PIN_PREFIX = "pinned-"


@dataclass(frozen=True)
class Staged:
    """Rows that are written but that no reader sees yet."""

    records: list[SlideRecord]
    fragments: list[FragmentMetadata]


class FeatureSet:
    """The vectors of one recipe. It follows other writers, unless it was opened at a tag."""

    def __init__(
        self, store_uri: str, name: str, tag: str | None = None, version: int | None = None
    ) -> None:
        self.store_uri, self.name, self.tag = store_uri, name, tag
        self.uri = f"{store_uri}/{name}.lance"
        self.side_uri = f"{store_uri}/{layout.SIDE_FOLDER}/sets/{name}"
        self.search_uri = f"{self.side_uri}/search"
        table = open_table(self.uri)
        if table is None:
            raise InputError(f"there is no feature set {name!r} in {store_uri}")
        if version is not None:
            table = table.checkout_version(version)
        elif tag is not None:
            if tag not in (tags := table.tags.list()):
                raise InputError(f"{name!r} has no tag {tag!r}; it has {some_of(tags) or 'none'}")
            table = table.checkout_version(tag)
        self.recipe = layout.recipe_of(table.schema, name)
        self._table, self._follows = table, tag is None and version is None
        self.inventory = Inventory(f"{self.side_uri}/inventory.json")
        self.outcomes = Outcomes(f"{self.side_uri}/outcomes")
        self.deleted = Outcomes(f"{self.side_uri}/deleted")
        """The slides that were deleted but not purged, so that a purge knows whose they were."""
        self.grouping = Grouping(f"{self.side_uri}/grouping.json")

    def __reduce__(self) -> tuple[Any, ...]:
        version = None if self._follows else self._table.version
        return FeatureSet, (self.store_uri, self.name, self.tag, version)

    def __copy__(self) -> FeatureSet:
        """Without this, `copy` would go through `__reduce__` and open the table again."""
        twin = object.__new__(FeatureSet)
        vars(twin).update(vars(self))
        return twin

    def __repr__(self) -> str:
        return f"FeatureSet({self.store_uri!r}, {self.name!r}, tag={self.tag!r})"

    @property
    def is_scratch(self) -> bool:
        """Whether the set serves a single job, and lies where no `store` command reaches it."""
        return f"/{layout.SIDE_FOLDER}/" in self.store_uri

    def table(self) -> lance.LanceDataset:
        """The Lance table, at the tag or else at its latest version."""
        if self._follows and (latest := self._table.latest_version) != self._table.version:
            self._table = self._table.checkout_version(latest)
        return self._table

    def as_it_is_now(self) -> FeatureSet:
        """A view for several reads that must agree. Unlike `pin`, it writes nothing."""
        view = copy(self)
        view._table, view._follows = self.table(), False
        return view

    def slides(self) -> list[SlideRecord]:
        """Every slide that was tried, by id: done, without tissue or failed."""
        records = self.outcomes.read() | self.inventory.slides(self.table())
        return [records[slide_id] for slide_id in sorted(records)]

    def patients(self) -> list[str]:
        """The patients that have a bag."""
        return sorted({r.patient_id for r in self.inventory.slides(self.table()).values()})

    def bag(self, patient_id: str) -> Bag:
        """The tiles of all of a patient's slides."""
        now = self.as_it_is_now()
        records = now.inventory.slides(now.table()).values()
        if not (slide_ids := [r.slide_id for r in records if r.patient_id == patient_id]):
            raise InputError(f"feature set {self.name!r} has no tiles of patient {patient_id!r}")
        return now.bag_of_slides(slide_ids)

    def bag_of_slides(self, slide_ids: Iterable[str]) -> Bag:
        now, wanted = self.as_it_is_now(), sorted(set(slide_ids))
        if not (found := now.locate(wanted)):
            return layout.bag_of(now._rows(one_of("slide_id", wanted), layout.BAG_COLUMNS))
        (located, coords), records = found, now.inventory.slides(now.table())
        sizes = [records[slide_id].tiles for slide_id in wanted]
        slide_index = np.arange(len(wanted), dtype=np.int32).repeat(sizes)
        return Bag(located.take(np.arange(len(coords))), coords, tuple(wanted), slide_index)

    def locate(self, slide_ids: Sequence[str]) -> tuple[LocatedBag, NDArray[np.int32]] | None:
        """Where the slides' vectors lie, and their coordinates. None if only a query finds them."""
        ranges = self.inventory.row_ranges(self.table())
        if missing := [slide_id for slide_id in slide_ids if slide_id not in ranges]:
            raise InputError(f"feature set {self.name!r} has no tiles of {some_of(missing)}")
        return locate({slide_id: ranges[slide_id] for slide_id in slide_ids}, self.recipe)

    def pin(self) -> FeatureSet:
        """Tag the version that is current now, and return a view that stays there."""
        if self.tag is not None:
            return self
        view = self.as_it_is_now()
        view._create_tag(view.pin_name)
        return FeatureSet(self.store_uri, self.name, view.pin_name)

    @property
    def pin_name(self) -> str:
        return self.tag or f"{PIN_PREFIX}{self.table().version}"

    @contextmanager
    def held_for(self, job: str) -> Iterator[None]:
        """Keep a view's version from being cleaned away, under a tag that goes with the job.

        A job that is killed leaves the tag, and removes it when it is run again.
        """
        tag = f"{self.pin_name}-{short_hash(job)[:8]}"
        self._create_tag(tag)
        try:
            yield
        finally:
            with suppress(OSError, ValueError):
                self.table().tags.delete(tag)

    def _create_tag(self, tag: str) -> None:
        table = self.table()
        try:
            table.tags.create(tag, table.version)
        except OSError, ValueError:
            if tag not in table.tags.list():
                raise

    @property
    def derived(self) -> Derived:
        slides = self.inventory.slides(self.table())
        return Derived(f"{self.side_uri}/derived", self.recipe, slides)

    def add(
        self, slides: Iterable[tuple[SlideRecord, NDArray[np.floating], NDArray[np.integer]]]
    ) -> None:
        """Store whole slides from their vectors and coordinates, replacing any of the same id."""
        tiles = {record.slide_id: self.tiles_of(record, *arrays) for record, *arrays in slides}
        self.commit([self.stage(list(tiles.values()))])

    def tiles_of(self, record: SlideRecord, vectors: NDArray[Any], coords: NDArray[Any]) -> Tiles:
        """A whole slide, checked and in the store's precision."""
        vectors = layout.storable(np.ascontiguousarray(vectors), self.recipe)
        found = {
            "tiles": len(vectors),
            "state": "done" if len(vectors) else "no tissue",
            "digest": record.digest or hashlib.sha256(vectors.data).hexdigest()[:32],
        }
        return Tiles(record.model_copy(update=found), vectors, coords, np.arange(len(vectors)))

    def stage(self, runs: Sequence[Tiles]) -> Staged:
        """Write rows without publishing them. Any process may do this, and many at once."""
        rows = [layout.rows_of(run, self.recipe) for run in runs if len(run.vectors)]
        fragments = (
            write_fragments(
                pa.Table.from_batches(rows), self._table, storage_options=storage_options(self.uri)
            )
            if rows
            else []
        )
        return Staged([run.record for run in runs], fragments)

    def commit(self, staged: Sequence[Staged]) -> None:
        """Publish slides, each with all its runs, in place of what the set held for them.

        A slide that failed keeps the rows of an earlier success.
        """
        self._require_unpinned()
        records = [record for each in staged for record in each.records]
        replace_slides(
            self.table,
            self.inventory,
            slide_ids={record.slide_id for record in records if record.state != "failed"},
            fragments=[fragment for each in staged for fragment in each.fragments],
        )
        self.outcomes.add([record for record in records if record.state != "done"])

    def delete(self, slide_ids: Set[str]) -> None:
        """Drop slides from the current version. Earlier versions still hold them."""
        self._require_unpinned()
        replace_slides(self.table, self.inventory, slide_ids=slide_ids, fragments=[])
        self.outcomes.delete(slide_ids)
        self.grouping.drop(slide_ids)

    def reassign(self, patient_of: Mapping[str, str], *, corrected: bool = True) -> None:
        """Give slides to other patients, keeping their vectors."""
        known = {record.slide_id: record for record in self.slides()}
        if missing := patient_of.keys() - known.keys():
            raise InputError(f"feature set {self.name!r} has no slide {some_of(sorted(missing))}")
        staged = []
        for slide_id, patient_id in patient_of.items():
            change = {"patient_id": patient_id, "patient_corrected": corrected}
            record = known[slide_id].model_copy(update=change)
            rows = self._rows(one_of("slide_id", [slide_id]), None).sort_by("tile")
            staged.append(self.stage([layout.tiles_in(rows, record)]))
        self.commit(staged)
        self.grouping.drop(patient_of.keys())

    def refresh_indices(self) -> None:
        """Index the ids of new rows. Reads are right without this, but slower."""
        table = self.table()
        indexed = {index.name for index in table.describe_indices()}
        # A job that loses here has lost to one that indexes the same rows.
        with suppress(CommitConflictError):
            for column in ("slide_id", "patient_id"):
                if column not in indexed:
                    table.create_scalar_index(column, "BTREE", name=column)
            table.optimize.optimize_indices()
        self.inventory.save(self.table())

    def _require_unpinned(self) -> None:
        if self.tag is not None:
            raise InputError(f"{self.name!r} was opened at tag {self.tag!r}, and can't be changed")

    def _rows(self, where: str, columns: list[str] | None) -> pa.Table:
        return self.table().to_table(columns=columns, filter=where)
