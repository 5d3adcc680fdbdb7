"""The slides that gave no tiles: those without tissue, and those that failed."""

from collections.abc import Sequence

import pyarrow as pa

from eigenslide.store.lance_tables import create_table, open_table
from eigenslide.store.records import SlideRecord

_SCHEMA = pa.schema({"slide_id": pa.string(), "slide": pa.string()})


class Outcomes:
    """A log in a table of its own. The last entry for a slide holds."""

    def __init__(self, uri: str) -> None:
        self.uri = uri

    def read(self) -> dict[str, SlideRecord]:
        table = open_table(self.uri)
        entries = table.to_table()["slide"].to_pylist() if table is not None else []
        return {record.slide_id: record for record in map(SlideRecord.model_validate_json, entries)}

    def add(self, records: Sequence[SlideRecord]) -> None:
        if records:
            rows = [{"slide_id": r.slide_id, "slide": r.model_dump_json()} for r in records]
            create_table(self.uri, _SCHEMA).insert(pa.Table.from_pylist(rows, _SCHEMA))
