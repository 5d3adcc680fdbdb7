"""The tables, findings and reports of a run, without the erased patients."""

import csv
import html
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from eigenslide.store.table_files import FORMULA_START
from eigenslide.training.erasure.mentions import Mentions

SUFFIXES = (".csv", ".json", ".html")
WITHDRAWN = (
    "<!doctype html><title>Withdrawn</title>"
    "<p>This report named a patient whom <code>store delete --purge</code> has since erased.</p>\n"
)

_ID_COLUMNS = ("patient_id", "slide_id")
_NOT_TEXT = re.compile(r"<style>.*?</style>|<[^>]*>", re.DOTALL)


@dataclass(frozen=True)
class Editor:
    named: Mentions
    """The ids that must go."""
    pictured: Mentions
    """Those, and the patients who lose only some slides, whose tiles a report may show."""

    def edited(self, file: Path) -> bytes | None:
        """The file's new content, or None if it needs none."""
        edit = {".csv": self._table, ".json": self._findings, ".html": self._report}[file.suffix]
        text = file.read_bytes().decode(errors="surrogateescape")
        return None if (new := edit(text)) == text else new.encode(errors="surrogateescape")

    def _table(self, text: str) -> str:
        rows = list(csv.reader(io.StringIO(text, newline="")))
        places = [
            place for row in rows[:1] for place, name in enumerate(row) if name in _ID_COLUMNS
        ]
        kept = rows[:1] + [
            row for row in rows[1:] if not any(map(self.named.is_erased, _ids(row, places)))
        ]
        if len(kept) == len(rows):
            return text
        csv.writer(out := io.StringIO()).writerows(kept)
        return out.getvalue()

    def _findings(self, text: str) -> str:
        try:
            old = json.loads(text)
        except ValueError:
            return self.named.redacted_where_certain(text)
        new = self._value(old, names_patients=False)
        return text if repr(new) == repr(old) else json.dumps(new, indent=1, ensure_ascii=False)

    def _value(self, value: object, *, names_patients: bool) -> object:
        named = self.named
        if isinstance(value, str):
            return (named.redacted if names_patients else named.redacted_where_certain)(value)
        if isinstance(value, list):
            return [self._value(each, names_patients=names_patients) for each in value]
        if isinstance(value, dict):
            return {
                key: self._value(
                    each, names_patients=key in ("excluded", "notes") or names_patients
                )
                for key, each in value.items()
                if not (
                    named.is_erased(key)
                    and (names_patients or named.redacted_where_certain(key) != key)
                )
            }
        return value

    def _report(self, text: str) -> str:
        """A page goes whole, because nothing in it says which picture is whose."""
        words = (html.unescape(part).strip() for part in _NOT_TEXT.split(text))
        return WITHDRAWN if any(map(self.pictured.are_in, filter(None, words))) else text


def _ids(row: list[str], places: list[int]) -> Iterator[str]:
    """An id that could pass for a formula was written with an apostrophe before it."""
    for cell in (row[place] for place in places if place < len(row)):
        yield cell[1:] if cell.startswith("'") and FORMULA_START.match(cell) else cell
