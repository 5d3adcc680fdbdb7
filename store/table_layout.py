"""Finding the header and the data among the titles and comments of a sheet."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

HEAD_ROWS = 100
"""The header must lie within this many rows that aren't empty."""


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [text for cell in self.cells if (text := cell.strip())]


class Layout(NamedTuple):
    header: Row
    other_headers: list[Row]
    """Rows that give the same columns other names, as TCGA's and cBioPortal's tables do."""
    body: list[Row]


def name_key(name: str) -> str:
    """A column's name without its letter case, spaces and word separators."""
    return re.sub(r"[\s_.\-\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


def count_named(row: Row, wanted: Sequence[str]) -> int:
    """How many of the wanted names the row holds."""
    keys = {name_key(cell.removeprefix("#")) for cell in row.filled}
    return len(keys.intersection(map(name_key, wanted)))


def find_layout(rows: list[Row], wanted: Sequence[str]) -> Layout:
    """Split rows, none of them empty, into header and data."""
    at = _header_index(rows[:HEAD_ROWS], wanted)
    header = rows[at]
    width = len(header.filled)
    above = [row for row in rows[:at] if _is_marked(row) and len(row.filled) == width]
    body = rows[at + 1 :]
    below = body[: _count_other_headers(body)]
    body = [row for row in body[len(below) :] if not _is_noise(row, header, width)]
    # cBioPortal has four such rows, and only the first holds names.
    return Layout(header, above[:1] + below[:1], body)


def _is_marked(row: Row) -> bool:
    """Whether the row starts with `#`, other than as the name of a column of row numbers."""
    first = row.cells[0].strip()
    return first.startswith("#") and (first != "#" or len(row.filled) == 1)


def _header_index(head: list[Row], wanted: Sequence[str]) -> int:
    widths = [len(row.filled) for row in head]
    plain = [index for index, row in enumerate(head) if not _is_marked(row)]
    widest = max((widths[index] for index in plain), default=0)
    marked = [i for i in range(plain[0] if plain else len(head)) if widths[i] >= widest]
    if not plain or (len(marked) == 1 and count_named(head[marked[0]], wanted)):
        return marked[0]

    # A wanted name can also be a value (the class MSI), so one alone marks the header only in a
    # row that stands out: wider than all above it, or the first of a block after an empty row.
    named = []
    widest_above = min(1, widest - 1)
    for index in plain:
        line = head[index].line
        opens_block = 0 < index < len(head) - 1 and (
            head[index - 1].line < line - 1 and head[index + 1].line == line + 1
        )
        count = count_named(head[index], wanted)
        if count > 1 or widths[index] > widest_above or (opens_block and widths[index] > 1):
            named.append((count, -index))
        widest_above = max(widest_above, widths[index])
    count, earliest = max(named, default=(0, 0))
    if count:
        return -earliest
    return next(index for index in plain if widths[index] > widest / 2)


def _count_other_headers(body: list[Row]) -> int:
    """TCGA's tables follow the header with a row of other names and a row of CDE ids."""
    for index, row in enumerate(body[:2]):
        if row.filled[0].startswith("CDE_ID:"):
            return index + 1
    return 0


def _is_noise(row: Row, header: Row, width: int) -> bool:
    """A comment, or the header again where files were joined. `#12` with values is an id."""
    first = row.cells[0]
    if first.startswith("#"):
        return first.startswith("# ") or (width > 1 and len(row.filled) == 1)
    return row.cells[1:] == header.cells[1:] and first.lstrip("\ufeff") == header.cells[0]
