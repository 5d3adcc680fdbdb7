"""Finding erased ids in cells, prose, tables and reports, but not ids that resemble them."""

import csv
import html
import io
import json
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass
from pathlib import Path

from eigenslide.core.identifiers import loose_id, patient_id_of
from eigenslide.core.table_files import unescaped

ERASED = "[erased]"

_QUOTED = re.compile(r"""(?<!\w)('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
# `7`, `0.5` and `ann` may be a count, a score and a word. `P7` can only be an id.
_PLAIN = re.compile(r"[^\W\d_]+|[\d.,]+")

DOCUMENT_SUFFIXES = (".csv", ".json", ".html")
_WITHDRAWN_PAGE = (
    "<!doctype html><title>Withdrawn</title>"
    "<p>This report named a patient whom <code>store delete --purge</code> has since erased.</p>\n"
)

_ID_COLUMNS = ("patient_id", "slide_id")
_NOT_TEXT = re.compile(r"<style>.*?</style>|<[^>]*>", re.DOTALL)


class Mentions:
    """`kept` are the ids that stay, such as `p1-b` or `P1` when `p1` goes."""

    def __init__(self, erased: Set[str], kept: Set[str]) -> None:
        self._erased, self._kept = erased, kept - erased
        self._loose = set(map(loose_id, erased))
        spellings = {spelling for name in erased for spelling in (name, repr(name)[1:-1])}
        self._in_quotes = self._pattern(spellings)
        self._anywhere = self._pattern({name for name in spellings if not _PLAIN.fullmatch(name)})

    def is_erased(self, cell: str) -> bool:
        """Whether a whole cell is an erased id, in any spelling that a label table may use."""
        if cell in self._erased or cell in self._kept:
            return cell in self._erased
        return not self._loose.isdisjoint((loose_id(cell), loose_id(patient_id_of(cell))))

    def may_be_in(self, text: str) -> bool:
        """A quick look, to spare the careful one."""
        return bool(self._in_quotes.search(text))

    def are_in(self, text: str) -> bool:
        """Whether the text is an erased id, a list with one, or prose that names one."""
        return any(map(self.is_erased, text.split(", "))) or self.redacted(text) != text

    def redacted(self, text: str) -> str:
        """An id that could be a word or a number counts only in quotes, where messages put ids."""
        parts = _QUOTED.split(text)
        return "".join(
            (self._in_quotes if number % 2 else self._anywhere).sub(self._replacement, part)
            for number, part in enumerate(parts)
        )

    def redacted_where_certain(self, text: str) -> str:
        """For text that may quote other things, such as classes named `0` and `1`."""
        return self._anywhere.sub(self._replacement, text)

    def _replacement(self, match: re.Match[str]) -> str:
        return match[0] if match[0] in self._kept else ERASED

    def _pattern(self, names: Set[str]) -> re.Pattern[str]:
        """The kept ids that contain an erased one match too, and first, to be left as they are."""
        if not names:
            return re.compile("(?!)")
        erased = _any_of(names)
        return _any_of({*names, *filter(erased.search, self._kept)})


def _any_of(names: Set[str]) -> re.Pattern[str]:
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"(?<![^\W_])(?:{longest_first})(?![^\W_])", re.IGNORECASE)


@dataclass(frozen=True)
class Redactor:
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
        return _WITHDRAWN_PAGE if any(map(self.pictured.are_in, filter(None, words))) else text


def _ids(row: list[str], places: list[int]) -> Iterator[str]:
    return (unescaped(row[place]) for place in places if place < len(row))
