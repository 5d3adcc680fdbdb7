"""What lies beside a feature set's table: slides, failures, summaries, masks and patients."""

import io
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import accumulate
from typing import Any
from urllib.parse import quote

import lance
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import TypeAdapter

from eigenslide.core.identifiers import short_hash
from eigenslide.core.locations import filesystem, list_files, read_file, remove_file, write_file
from eigenslide.store.data_files import RowRange
from eigenslide.store.lance_tables import create_table, open_table
from eigenslide.store.layout import SlideRecord, whole_slide
from eigenslide.store.recipe import Recipe
from eigenslide.store.unfinished import UNFINISHED

_ByFragment = dict[str, list[SlideRecord]]
_SAVED_INVENTORY = TypeAdapter(_ByFragment)

_OUTCOME_SCHEMA = pa.schema({"slide_id": pa.string(), "slide": pa.string()})

_MAX_NAME_LENGTH = 200


class Inventory:
    """Which slides one version of a table holds.

    Each fragment's records are read once, however many versions share the fragment. What was read
    is saved at `cache_uri`, which spares the next process a request for every fragment. It is filed
    by the fragments' content, so it can be incomplete but never wrong.
    """

    def __init__(self, cache_uri: str) -> None:
        self.cache_uri = cache_uri
        self._runs: _ByFragment | None = None
        self._latest: tuple[int, dict[str, SlideRecord]] = (0, {})
        self._ranges: tuple[int, dict[str, list[RowRange]]] = (0, {})

    def slides(self, table: lance.LanceDataset) -> dict[str, SlideRecord]:
        version, slides = self._latest
        if version != table.version:
            by_slide = defaultdict(list)
            for runs in self._read(table).values():
                for run in runs:
                    by_slide[run.slide_id].append(run)
            slides = {slide_id: whole_slide(runs) for slide_id, runs in by_slide.items()}
            self._latest = table.version, slides
        return slides

    def row_ranges(self, table: lance.LanceDataset) -> dict[str, list[RowRange]]:
        """Where each slide's rows lie, unless a compaction has cut one of its runs in two."""
        version, ranges = self._ranges
        if version != table.version:
            ranges, by_fragment = {}, self._read(table)
            for fragment in table.get_fragments():
                metadata, runs = fragment.metadata, by_fragment[_content_key(fragment)]
                firsts = [0, *accumulate(run.tiles for run in runs)]
                if metadata.num_deletions or firsts[-1] != metadata.physical_rows:
                    firsts = [row["_rowaddr"] % 2**32 for row in _first_rows(table, [fragment])]
                file = f"{table.uri}/data/{metadata.files[0].path}"
                for run, first in zip(runs, firsts, strict=False):
                    ranges.setdefault(run.slide_id, []).append(RowRange(file, first, run.tiles))
            self._ranges = table.version, ranges
        return ranges

    def save(self, table: lance.LanceDataset) -> None:
        write_file(
            self.cache_uri, _SAVED_INVENTORY.dump_json(self._read(table), exclude_defaults=True)
        )

    def _read(self, table: lance.LanceDataset) -> _ByFragment:
        known = self._runs
        if known is None:
            known = _SAVED_INVENTORY.validate_json(read_file(self.cache_uri) or "{}")
        fragments = table.get_fragments()
        keys = {fragment.fragment_id: _content_key(fragment) for fragment in fragments}
        runs = {key: known.get(key, []) for key in keys.values()}
        if unread := [each for each in fragments if keys[each.fragment_id] not in known]:
            for row in _first_rows(table, unread):
                record = SlideRecord.model_validate_json(row["slide"])
                runs[keys[row["_rowaddr"] >> 32]].append(record)
        self._runs = runs
        return runs


def _first_rows(
    table: lance.LanceDataset, fragments: list[lance.LanceFragment]
) -> list[dict[str, Any]]:
    """The record and the address of each run's first row."""
    scanner = table.scanner(
        columns=["slide"], filter="slide IS NOT NULL", fragments=fragments, with_row_address=True
    )
    return list(scanner.to_table().to_pylist())


def _content_key(fragment: lance.LanceFragment) -> str:
    # Data files never change, and a fragment's deletions only grow.
    metadata = fragment.metadata
    return f"{metadata.files[0].path}-{metadata.num_deletions}"


class Outcomes:
    """The slides that have no rows, as a log in a table of its own. A slide's last entry holds."""

    def __init__(self, uri: str) -> None:
        self.uri = uri

    def entries(self) -> list[SlideRecord]:
        table = open_table(self.uri)
        texts = table.to_table()["slide"].to_pylist() if table is not None else []
        return list(map(SlideRecord.model_validate_json, texts))

    def version(self) -> int:
        table = open_table(self.uri)
        return 0 if table is None else table.version

    def read(self) -> dict[str, SlideRecord]:
        return {record.slide_id: record for record in self.entries()}

    def add(self, records: Sequence[SlideRecord]) -> None:
        if records:
            rows = [{"slide_id": r.slide_id, "slide": r.model_dump_json()} for r in records]
            create_table(self.uri, _OUTCOME_SCHEMA).insert(
                pa.Table.from_pylist(rows, _OUTCOME_SCHEMA)
            )

    def delete(self, slide_ids: Collection[str]) -> None:
        if slide_ids:
            self.drop(lambda record: record.slide_id in slide_ids)

    def forget_downloads(self, folder: str, *, still_failing: Collection[str]) -> None:
        """Forget the downloads and links under a folder that a new listing no longer shows.

        What they have become may have another id, which would leave the failure for ever.
        """
        self.drop(
            lambda record: (
                record.stamp == UNFINISHED
                and record.source.startswith(f"{folder}/")
                and record.slide_id not in still_failing
            )
        )

    def drop(self, unwanted: Callable[[SlideRecord], bool]) -> None:
        if (table := open_table(self.uri)) is not None:
            # Lance keeps the text of a deletion's filter, which therefore must not name a slide.
            entries = table.to_table(["slide"], with_row_id=True).to_pylist()
            rows = [
                str(entry["_rowid"])
                for entry in entries
                if unwanted(SlideRecord.model_validate_json(entry["slide"]))
            ]
            if rows:
                table.delete(f"_rowid IN ({', '.join(rows)})")


@dataclass(frozen=True)
class Derived:
    """Arrays computed from bags. They are filed by recipe and content, so none is ever stale."""

    uri: str
    recipe: Recipe
    slides: Mapping[str, SlideRecord]

    def made_by(self, method: str, code: str) -> Derived:
        """The arrays of one method, as one version of its code computes them."""
        return replace(self, uri=f"{self.uri}/{method}/{code}")

    def get(self, key: str, slide_ids: Iterable[str]) -> NDArray[Any] | None:
        content = read_file(self._file(key, slide_ids))
        return None if content is None else np.load(io.BytesIO(content), allow_pickle=False)

    def put(self, key: str, slide_ids: Iterable[str], array: NDArray[Any]) -> None:
        content = io.BytesIO()
        np.save(content, array, allow_pickle=False)
        write_file(self._file(key, slide_ids), content.getvalue())

    def remove_outdated(self, age: timedelta) -> int:
        """Keep each method's last written version, and any written within `age`. Bytes freed."""
        root, versions = filesystem(self.uri)[1], defaultdict(list)
        for file in list_files(self.uri):
            versions[file.path.removeprefix(root).rpartition("/")[0]].append(file)
        written = {folder: max(file.mtime for file in files) for folder, files in versions.items()}
        # Arrays outside any method's folder name no code, so nothing reads them.
        latest = {f.rpartition("/")[0]: f for f in sorted(written, key=written.__getitem__) if f}
        freed = 0
        for folder in written.keys() - latest.values():
            if datetime.now(UTC) - written[folder] >= age:
                for file in versions[folder]:
                    remove_file(f"{self.uri}{folder}/{file.base_name}")
                    freed += file.size
        return freed

    def _file(self, key: str, slide_ids: Iterable[str]) -> str:
        records = (self.slides[slide_id] for slide_id in sorted(slide_ids))
        content = [(r.slide_id, r.digest, r.stamp, r.tiles) for r in records]
        return f"{self.uri}/{short_hash(key, self.recipe.model_dump_json(), content)}.npy"


class Grouping:
    """Whose the slides are that were stored without a patient, as the tables of `tune` last said.

    It is a file beside the table, since writing the patients into its rows would copy every vector.
    """

    def __init__(self, uri: str) -> None:
        self.uri = uri

    def read(self) -> dict[str, str]:
        """The patient of each such slide, by slide id."""
        return dict(json.loads(read_file(self.uri) or "{}"))

    def write(self, patient_of: Mapping[str, str]) -> None:
        write_file(self.uri, json.dumps(patient_of, ensure_ascii=False).encode())

    def drop(self, slide_ids: Set[str]) -> None:
        if not slide_ids.isdisjoint(patient_of := self.read()):
            self.write({s: patient for s, patient in patient_of.items() if s not in slide_ids})


def mask_uri(side_uri: str, slide_id: str) -> str:
    return f"{side_uri}/masks/{file_name_of(slide_id)}.jpg"


def file_name_of(slide_id: str) -> str:
    name = quote(slide_id, safe="")
    return name if len(name) <= _MAX_NAME_LENGTH else short_hash(slide_id)
