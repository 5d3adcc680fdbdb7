"""A table with a row for each tile, as Arrow columns whose cells can be named by line."""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv as arrow_csv
from pyarrow import parquet

from eigenslide.core import table_files
from eigenslide.core.errors import InputError, some_of
from eigenslide.core.locations import filesystem
from eigenslide.core.table_files import HEAD_ROWS, find_layout, name_key
from eigenslide.core.tables import Table, read_table
from eigenslide.core.unpacking import check_parquet

SMALL_BYTES = 2**22
"""Text up to this size is read by the reader that forgives comments, totals and ragged rows."""

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}(,\d{3})+$"


@dataclass(frozen=True)
class TileTable:
    header: Table
    """The columns' names, without rows."""
    cells: pa.Table
    lines: NDArray[np.integer]
    line_word: str = "line"

    def where(self, row: Any) -> str:
        return f"{self.header.source}, {self.line_word} {self.lines[row]}"

    def ids(self, name: str) -> tuple[list[str], NDArray[np.int32]]:
        """A column's distinct texts, and each row's place among them."""
        try:
            text = pc.utf8_trim_whitespace(self.cells[name].cast(pa.large_string()).fill_null(""))
        except pa.ArrowException:
            raise InputError(f"in {self.header.source}, {name!r} can't be read as text") from None
        if (row := pc.index(text, "").as_py()) >= 0:
            raise InputError(f"{self.where(row)} has no {name}; add it, or remove the row")
        coded = text.combine_chunks().dictionary_encode()
        return coded.dictionary.to_pylist(), coded.indices.to_numpy()

    def is_words(self, name: str) -> bool:
        """Whether a column is text in which nothing even starts like a number."""
        column = self.cells[name]
        if pa.types.is_nested(column.type) or pa.types.is_floating(column.type):
            return False
        try:
            text = column.cast(pa.large_string())
        except pa.ArrowException:
            return True
        return not pc.any(pc.match_substring_regex(text, r"^\W*\d")).as_py()

    def numbers(self, name: str) -> NDArray[np.float64]:
        """A column of finite numbers."""
        column = self.cells[name]
        try:
            values: NDArray[np.float64] = _as_floats(column).to_numpy()
        except pa.ArrowException:
            values = np.full(len(column), np.nan)
        if len(wrong := np.flatnonzero(~np.isfinite(values))):
            cell = column[int(wrong[0])].as_py()
            found = "empty" if cell is None or cell == "" else f"{str(cell)[:40]!r}, not a number"
            others = f" ({len(wrong):,} such cells)" if len(wrong) > 1 else ""
            raise InputError(
                f"{self.where(wrong[0])}: {name!r} is {found}{others}; "
                f"write a plain number such as 1234.5, or pass --ignore {name!r}"
            )
        return values


def _as_floats(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Null where a cell is no number."""
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.cast(pa.float64(), safe=False)
    text = pc.replace_substring(pc.utf8_trim_whitespace(column.cast(pa.large_string())), "−", "-")
    # Only a cell such as 0,5 shows that commas are decimal. 1,234 could be either.
    commas = text.filter(pc.match_substring(text, ","))
    if len(commas) and not pc.all(pc.match_substring_regex(commas, _THOUSANDS)).as_py():
        has_points = pc.any(pc.match_substring(text, ".")).as_py()
        text = text if has_points else pc.replace_substring(text, ",", ".")
    return pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None).cast(pa.float64())


def read_tile_table(uri: str, *, id_names: Sequence[str], sheet: str | None) -> TileTable:
    """Read CSV, TSV, Excel or Parquet. Columns with one of `id_names` stay text."""
    files, path = filesystem(uri)
    try:
        with files.open_input_stream(path) as stream:
            head = stream.read(SMALL_BYTES)
        if sheet is None and head.startswith(table_files.PARQUET_MAGIC):
            with files.open_input_file(path) as file:
                check_parquet(uri, file)
                cells = parquet.ParquetFile(file).read()
            return _checked(repr(uri), cells, np.arange(len(cells)) + 1, "row")
        if sheet or len(head) < SMALL_BYTES or head.startswith(table_files.WORKBOOK_MAGIC):
            table = read_table(uri, wanted=id_names, sheet=sheet)
            columns = [pa.array(column) for column in zip(*table.rows, strict=True)]
            cells = pa.table(columns, names=table.columns) if columns else pa.table({})
            return _checked(table.source, cells, np.array(table.lines), "line")
        table_files.check_packed_text(uri)
        return _large_text(uri, head, id_names)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"can't read {uri!r} as a table: {str(error)[:300]}") from None


def _large_text(uri: str, head: bytes, id_names: Sequence[str]) -> TileTable:
    lines = head.splitlines()[:-1][:HEAD_ROWS]
    rows = table_files.delimited_rows(uri, b"\n".join(lines), id_names)
    if not rows:
        raise InputError(f"{uri!r} doesn't start with a header; is it a table?")
    header = find_layout(rows, id_names).header
    line = lines[header.line - 1].decode()
    separator = max(",\t;|", key=lambda one: len(next(csv.reader([line], delimiter=one))))
    names = [" ".join(cell.split()) or f"column {n}" for n, cell in enumerate(header.cells, 1)]
    id_keys = set(map(name_key, id_names))
    files, path = filesystem(uri)
    with files.open_input_stream(path) as stream:
        cells = arrow_csv.read_csv(
            stream,
            arrow_csv.ReadOptions(skip_rows=header.line, column_names=names, block_size=2**24),
            arrow_csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(
                column_types={name: pa.string() for name in names if name_key(name) in id_keys},
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    filled = np.zeros(len(cells), bool)
    for column in cells.columns:
        filled |= column.is_valid().to_numpy()
    cells = cells if filled.all() else cells.filter(filled)
    return _checked(repr(uri), cells, np.flatnonzero(filled) + header.line + 1, "line")


def _checked(source: str, cells: pa.Table, lines: NDArray[np.integer], word: str) -> TileTable:
    if not len(cells):
        raise InputError(f"{source} has no rows; it needs a header and a row for each tile")
    names = cells.column_names
    if "" not in names and all(_is_number(name) for name in names):
        raise InputError(
            f"{source} has no header: its first line holds numbers. Add a line that names the "
            f"{len(names)} columns. For a label, a bag and then features, that is "
            f"label,patient_id,f1,f2,…,f{len(names) - 2}"
        )
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{source} has several columns called {some_of(twice)}; rename them")
    return TileTable(Table(source, tuple(names), [], []), cells, lines, word)


def _is_number(text: str) -> bool:
    return bool(pc.match_substring_regex(text, _NUMBER).as_py())
