"""Users' tables, read as text so that no id changes, and CSV files that are safe to open."""

import csv
import difflib
import io
import logging
import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from eigenslide.core import table_files
from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.locations import filesystem, is_remote
from eigenslide.core.table_files import (
    TOTAL_WORD,
    Row,
    TableLayout,
    count_named,
    find_layout,
    name_key,
    shows_a_record,
)

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (
    *(f"{ending}{packed}" for ending in (".csv", ".tsv", ".txt") for packed in ("", ".gz")),
    *(".ods", ".parquet", ".xls", ".xlsb", ".xlsm", ".xlsx"),
)

_MISSING = re.compile(
    r"|[-–—−?.]+|n[./]?a\.?|<na>|nan|nat|null|none|\\n|n[./]?d\.?|unk(nown)?|missing|undefined"
    r"|pending|discrepancy|no (data|result)|un(available|specified)"
    r"|(not |non-?|un)(assessable|evaluable|interpretable)"
    r"|not (applicable|assessed|available|determined|done|evaluated|known|performed"
    r"|recorded|reported|specified|tested)"
    r"|#(n/a|value!|ref!|div/0!|name\?|num!|null!)"
)


def is_missing(cell: str) -> bool:
    """Whether a cell says "no value": empty, `NA`, `[Not Available]` and the like. Not for ids."""
    text = " ".join(cell.replace("_", " ").split()).casefold()
    return _MISSING.fullmatch(text.strip("[]'")) is not None


@dataclass(frozen=True)
class Table:
    """Named columns of text. Every row has a cell for every column."""

    source: str
    """The file and sheet, quoted for messages."""
    columns: tuple[str, ...]
    rows: list[list[str]] = field(repr=False)
    lines: list[int] = field(repr=False)
    """Each row's number as an editor or spreadsheet shows it."""
    other_names: dict[str, str] = field(default_factory=dict, repr=False)
    """Names from further header rows, each with the column that it stands for."""

    sources: list[str] = field(default_factory=list, repr=False)
    """Each row's, if the rows come from several files."""

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for index, column in enumerate(self.columns):
            places.setdefault(column, []).append(index)
        return places

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        by_key: dict[str, list[str]] = {}
        for column in self.columns:
            by_key.setdefault(name_key(column), []).append(column)
        return by_key

    def find(self, *names: str) -> str | None:
        """The column for the first of `names` that has one, whatever its case and spacing."""
        for name in names:
            if name in self._places:
                return name
            key = name_key(name)
            found = self._by_key.get(key, [])
            found = found or [c for other, c in self.other_names.items() if name_key(other) == key]
            if len(set(found)) > 1:
                raise InputError(
                    f"in {self.source}, {name!r} could be any of the columns {some_of(found)}; "
                    "spell it exactly"
                )
            if found:
                return found[0]
        return None

    def column(self, name: str) -> str:
        """As `find`, but a column that isn't there is an error that suggests near names."""
        found = self.find(name)
        if found is not None:
            return found
        keys = {name_key(column): column for column in self.columns}
        near = [key for key in keys if name_key(name) in key]
        near += difflib.get_close_matches(name_key(name), keys, cutoff=0.7)
        advice = (
            f"did you mean {some_of(keys[key] for key in dict.fromkeys(near))}?"
            if near
            else f"its header has {some_of(self.columns, most=12)}"
        )
        raise InputError(f"{self.source} has no column {name!r}; {advice}")

    def cells(self, name: str) -> list[str]:
        """One column, top to bottom."""
        column = self.column(name)
        first, *twins = ([row[index] for row in self.rows] for index in self._places[column])
        if any(twin != first for twin in twins):
            raise InputError(f"{self.source} has two different columns {column!r}; rename one")
        return first

    def numbers(self, name: str) -> Array:
        """A column of a file that a program wrote, in which every cell is a number."""
        values = np.empty(len(self))
        for index, cell in enumerate(self.cells(name)):
            try:
                values[index] = float(cell.replace(",", "."))
            except ValueError:
                values[index] = np.nan
            if not np.isfinite(values[index]):
                raise InputError(f"{self.where(index)}: the {name} {cell!r} is no number")
        return values

    def where(self, index: int) -> str:
        """The place of `rows[index]`, for a message."""
        return f"{self.sources[index] if self.sources else self.source}, line {self.lines[index]}"


def read_table(uri: str, *, wanted: Sequence[str] = (), sheet: str | None = None) -> Table:
    """Read a CSV, TSV, Excel or Parquet file from a path or from S3.

    `wanted` are names that the header probably holds. They help to find the header, the
    separator and the sheet; one that is absent is an error only when its column is asked for.
    """
    data = table_files.read_bytes(uri)
    if data.startswith(table_files.WORKBOOK_MAGIC):
        return _best_sheet(uri, table_files.workbook_rows(uri, data, sheet), wanted)
    if sheet is not None:
        raise InputError(f"{uri!r} is not a workbook, so it has no sheet {sheet!r}; omit --sheet")
    if data.startswith(table_files.PARQUET_MAGIC):
        names, rows = table_files.parquet_rows(uri, data)
        return _table(repr(uri), TableLayout(Row(0, names), [], rows))
    rows = table_files.delimited_rows(uri, data, wanted)
    if not rows:
        raise InputError(f"{uri!r} is empty; a table needs a header and rows")
    return _table(repr(uri), _without_totals(uri, find_layout(rows, wanted), wanted))


def _best_sheet(uri: str, sheets: dict[str, list[Row]], wanted: Sequence[str]) -> Table:
    layouts = {name: find_layout(rows, wanted) for name, rows in sheets.items() if rows}
    if not layouts:
        raise InputError(f"{uri!r} is empty; a table needs a header and rows")
    fits = {
        name: (bool(layout.body), count_named(layout.header, wanted), len(layout.header.filled) > 1)
        for name, layout in layouts.items()
    }
    best = [name for name, fit in fits.items() if fit == max(fits.values())]
    has_wanted = fits[best[0]][1] > 0
    if any(layouts[name] != layouts[best[0]] for name in best[1:]) and (has_wanted or not wanted):
        raise InputError(
            f"{uri!r} has several sheets that fit: {some_of(best)}; "
            "choose one with --sheet, or save it as a file of its own"
        )
    return _table(f"{uri!r}, sheet {best[0]!r}", _without_totals(uri, layouts[best[0]], wanted))


def _without_totals(uri: str, layout: TableLayout, wanted: Sequence[str]) -> TableLayout:
    header, _, body = layout
    if not body or len(header.filled) < 2 or not TOTAL_WORD.fullmatch(body[-1].filled[0]):
        return layout
    *rows, last = body
    for index, (name, cell) in enumerate(zip(header.cells, last.cells, strict=False)):
        if not is_missing(cell):
            above = [text.strip() for row in rows for text in row.cells[index : index + 1]]
            values = [text for text in above if not is_missing(text)]
            if shows_a_record(name, values, cell.strip(), wanted=wanted):
                return layout
    log.info("line %d of %r holds totals and no id, so it is left out", last.line, uri)
    return layout._replace(body=rows)


def _table(source: str, layout: TableLayout) -> Table:
    header, other_headers, body = layout
    names = [" ".join(cell.split()) for cell in header.cells]
    if names and len(names[0]) > 1:
        names[0] = names[0].removeprefix("#").strip()
    width = len(names)
    for line, cells in body:
        if len(cells) > width and any(map(str.strip, cells[width:])):
            raise InputError(
                f"{source}, line {line} has {len(cells)} cells, but the header on line "
                f"{header.line} has {width}; put quotes around cells that hold the separator"
            )
        cells[width:] = []
        cells.extend([""] * (width - len(cells)))
    kept = [i for i in range(width) if names[i] or any(row.cells[i].strip() for row in body)]
    return Table(
        source=source,
        columns=tuple(names[index] or f"column {index + 1}" for index in kept),
        rows=[cells if len(kept) == width else [cells[i] for i in kept] for _, cells in body],
        lines=[row.line for row in body],
        other_names={
            other.removeprefix("#"): name
            for row in other_headers
            for other, name in zip(row.cells, names, strict=False)
            if name
        },
    )


def write_csv(uri: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file in which no text can run as a spreadsheet formula.

    Such text gains a leading apostrophe, which `read_table` removes. Pass numbers as numbers:
    they are written as they are. None is an empty cell.
    """
    content = csv_bytes(columns, rows)
    system, path = filesystem(uri)
    try:
        if not is_remote(uri):
            system.create_dir(posixpath.dirname(path))
        with system.open_output_stream(path) as stream:
            stream.write(content)
    except OSError as error:
        raise InputError(f"can't write {uri!r}: {error}") from None


def csv_bytes(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """The content of the file that `write_csv` writes."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escaped, columns))
    writer.writerows(map(_escaped, row) for row in rows)
    return text.getvalue().encode()


def _escaped(value: object) -> object:
    is_formula = isinstance(value, str) and table_files.FORMULA_START.match(value)
    return f"'{value}" if is_formula else value
