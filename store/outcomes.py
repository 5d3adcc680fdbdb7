"""The slides that gave no tiles: those without tissue, and those that failed."""

from collections.abc import Callable, Collection, Sequence

import pyarrow as pa

from eigenslide.store.lance_tables import create_table, open_table
from eigenslide.store.records import SlideRecord
from eigenslide.store.unfinished import UNFINISHED

_SCHEMA = pa.schema({"slide_id": pa.string(), "slide": pa.string()})


class Outcomes:
    """A log in a table of its own. The last entry for a slide holds."""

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
            create_table(self.uri, _SCHEMA).insert(pa.Table.from_pylist(rows, _SCHEMA))

    def delete(self, slide_ids: Collection[str]) -> None:
        if slide_ids:
            self.drop(lambda record: record.slide_id in slide_ids)

    def settle(self, folder: str, *, still_failing: Collection[str]) -> None:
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
