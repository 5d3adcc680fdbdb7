"""From a delimited, Excel or Parquet file to its header and rows, past titles and totals."""

import csv
import fnmatch
import io
import re
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, time
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
from pyarrow import fs
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.locations import filesystem
from eigenslide.core.unpacking import check_expansion, check_parquet, expands_too_far

HEAD_ROWS = 100
"""The header must lie within this many rows that aren't empty."""

TOTAL_WORD = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)

_AMOUNT = re.compile(r"\(?(n ?[=:] ?)?[-+]?\d[\d\s,.'/%()]*( [a-z]+s)?\)?|=.*", re.IGNORECASE)
"""Such as 12, 61.5, n = 12, 5 (42%), 12 patients or a formula."""
_ID_NAME = re.compile(r".*(id|identifier|barcode|name)|patient|case|subject|participant|slide|bag")
_MIN_KEYS = 5
"""A column of any name holds ids if the caller asks for it and this many values, all, differ."""

MAX_BYTES = 512 * 2**20
MAX_CELLS = 50_000_000

WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
PARQUET_MAGIC = b"PAR1\x15"

FORMULA_START = re.compile(r"'*(?:[=+\-@\t\r]|# )")
"""Text that a spreadsheet would compute, or that would read as a comment, and its escapes."""

_SEPARATORS = ",\t;|"
_BYTES_PER_CELL, _BYTES_PER_ROW = 16, 128
"""The least that a cell and a row take in Python, beyond their text."""
_BYTES_PER_SHEET_CELL = 32
_FILLED_CELL = re.compile(
    rb'<(?:\w+:)?c (?:[^<>]{0,99} )??r="([A-Z]{1,3})(\d{1,10})"[^<>]*+(?<!/)>'
)


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [text for cell in self.cells if (text := cell.strip())]


class TableLayout(NamedTuple):
    header: Row
    other_headers: list[Row]
    """Rows that give the same columns other names, as TCGA's and cBioPortal's tables do."""
    body: list[Row]


def read_bytes(uri: str) -> bytes:
    """The whole file, unpacked if its name ends in `.gz`."""
    system, path = filesystem(uri)
    try:
        info = system.get_file_info(path)
        if info.type == fs.FileType.NotFound:
            raise InputError(f"there is no table at {uri!r}; check the path")
        if info.type == fs.FileType.Directory:
            raise InputError(f"{uri!r} is a folder; give a CSV, TSV, Excel or Parquet file")
        _check_size(uri, size_bytes=info.size or 0)
        check_packed_text(uri, bytes_per_row=_BYTES_PER_ROW)
        data = bytearray()
        with system.open_input_stream(path) as stream:
            while block := stream.read(2**22):
                data += block
                _check_size(uri, size_bytes=len(data))
    except OSError as error:
        raise InputError(f"can't read {uri!r}: {error}") from None
    return bytes(data)


def check_packed_text(uri: str, *, bytes_per_row: int = 0) -> None:
    """Go through a compressed file without keeping it, and refuse it if it expands too far."""
    system, path = filesystem(uri)
    with system.open_input_stream(path) as stream:
        if not isinstance(stream, pa.CompressedInputStream):
            return
        file_bytes, size = system.get_file_info(path).size or 0, 0
        while block := stream.read(2**22):
            rows = max(block.count(b"\n"), block.count(b"\r"))
            cells = rows + max(map(block.count, _SEPARATORS.encode()))
            size += len(block) + cells * _BYTES_PER_CELL + rows * bytes_per_row
            check_expansion(repr(uri), unpacked_bytes=size, file_bytes=file_bytes)


def _check_size(uri: str, *, size_bytes: int = 0, cells: int = 0) -> None:
    if size_bytes > MAX_BYTES or cells > MAX_CELLS:
        raise InputError(
            f"{uri!r} is over the limit for a table ({MAX_BYTES // 2**20} MB unpacked, "
            f"{MAX_CELLS:,} cells); keep only the rows and columns that you need"
        )


def delimited_rows(uri: str, data: bytes, wanted: Sequence[str]) -> list[Row]:
    """The rows that aren't empty."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{uri!r} is not UTF-8 text (line {line}); save it as 'CSV UTF-8' or as a workbook"
        ) from None
    if "\0" in text:
        raise InputError(f"{uri!r} is not UTF-8 text; save it as 'CSV UTF-8' or as a workbook")
    separator = max(_SEPARATORS, key=lambda one: _separator_fit(uri, text[: 2**22], one, wanted))
    _check_size(uri, cells=text.count(separator) + text.count("\n"))
    rows = list(_split_rows(uri, text, separator))
    if "'" in text:
        for row in rows:
            row.cells[:] = map(unescaped, row.cells)
    return rows


def unescaped(cell: str) -> str:
    """Without the apostrophe that `write_csv` puts before what could pass for a formula."""
    return cell[1:] if cell.startswith("'") and FORMULA_START.match(cell) else cell


def _split_rows(uri: str, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{uri!r}, line {line}: a quotation mark is unclosed or misplaced ({error}); "
            'put the whole cell in quotes and write "" for a mark inside it'
        ) from None


def _separator_fit(
    uri: str, text: str, separator: str, wanted: Sequence[str]
) -> tuple[int, int, int]:
    """How well a separator works: wanted names found, rows of one width, and that width."""
    head: list[Row] = []
    with suppress(InputError):
        head.extend(islice(_split_rows(uri, text, separator), HEAD_ROWS))
    named = max((count_named(row, wanted) for row in head), default=0)
    widths = Counter(len(row.cells) for row in head if len(row.cells) > 1)
    rows, width = max(((rows, width) for width, rows in widths.items()), default=(0, 1))
    # A separator that splits few rows is punctuation in a table of one column.
    return (named, rows, width) if 2 * widths.total() > len(head) else (named, 0, 1)


def workbook_rows(uri: str, data: bytes, sheet: str | None) -> dict[str, list[Row]]:
    """The rows that aren't empty, for the named sheet or for every visible one."""
    try:
        if zipfile.is_zipfile(io.BytesIO(data)):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                _check_archive(uri, archive, len(data))
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = {}
        for name in _sheet_names(uri, book, sheet):
            cells = book.get_sheet_by_name(name, load_merged_cells=False)
            _check_size(uri, cells=(cells.total_height + 1) * (cells.total_width + 1))
            values = cells.to_python(skip_empty_area=False)
            rows = (Row(line, list(map(_cell_text, row))) for line, row in enumerate(values, 1))
            sheets[name] = [row for row in rows if row.filled]
    except (CalamineError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise InputError(
            f"can't read {uri!r} as a workbook ({error}); save the table alone, without a password"
        ) from None
    return sheets


def _check_archive(uri: str, archive: zipfile.ZipFile, file_bytes: int) -> None:
    size = sum(part.file_size for part in archive.infolist())
    _check_size(uri, size_bytes=size)
    check_expansion(repr(uri), unpacked_bytes=size, file_bytes=file_bytes)
    # Calamine lays out every cell up to the furthest value before it tells a sheet's size.
    for name in fnmatch.filter(archive.namelist(), "xl/worksheets/*.xml"):
        height, columns = 0, set()
        for cell in _FILLED_CELL.finditer(archive.read(name)):
            columns.add(cell[1])
            height = max(height, int(cell[2]))
        width = max(map(_column_number, columns), default=0)
        if expands_too_far(height * width * _BYTES_PER_SHEET_CELL, file_bytes):
            raise InputError(
                f"a sheet of {uri!r} spans {height:,} rows and {width:,} columns, nearly all "
                "empty; delete the stray cells far from the table, or save it as CSV"
            )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("@")) * 26**place for place, letter in enumerate(reversed(letters)))


def _sheet_names(uri: str, book: CalamineWorkbook, sheet: str | None) -> list[str]:
    sheets = [one for one in book.sheets_metadata if one.typ == SheetTypeEnum.WorkSheet]
    if sheet is None:
        return [one.name for one in sheets if one.visible == SheetVisibleEnum.Visible]
    names = [one.name for one in sheets]
    chosen = [sheet] if sheet in names else [n for n in names if name_key(n) == name_key(sheet)]
    if not chosen:
        raise InputError(f"{uri!r} has no sheet {sheet!r}; it has {some_of(names, most=20)}")
    return chosen


def _cell_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    # Excel keeps 15 digits. A longer number keeps its exponent, so that it can't pass for an id.
    if isinstance(value, float | int) and abs(value) >= 1e15:
        return f"{value:.14E}"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value.isoformat() if isinstance(value, date | time) else str(value)


def parquet_rows(uri: str, data: bytes) -> tuple[list[str], list[Row]]:
    """Column names and rows. Columns of lists or bytes have no text, and are left out."""
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pa.BufferReader(data))
        names = [field.name for field in file.schema_arrow if _has_text(field.type)]
        rows = file.metadata.num_rows
        _check_size(uri, cells=rows * len(names))
        size = rows * (_BYTES_PER_ROW + _BYTES_PER_CELL * len(names))
        check_expansion(repr(uri), unpacked_bytes=size, file_bytes=len(data))
        check_parquet(uri, pa.BufferReader(data), names)
        columns = [
            column.cast(pa.large_string()).fill_null("").to_pylist()
            for column in file.read(columns=names).columns
        ]
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"can't read {uri!r} as Parquet ({error}); write it again") from None
    return names, [Row(line, list(row)) for line, row in enumerate(zip(*columns, strict=True), 1)]


def _has_text(kind: pa.DataType) -> bool:
    return not (pa.types.is_nested(kind) or "binary" in str(kind))


def name_key(name: str) -> str:
    """A column's name without its letter case, spaces and word separators."""
    return re.sub(r"[\s_.\-\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


def count_named(row: Row, wanted: Sequence[str]) -> int:
    """How many of the wanted names the row holds."""
    keys = {name_key(cell.removeprefix("#")) for cell in row.filled}
    return len(keys.intersection(map(name_key, wanted)))


def find_layout(rows: list[Row], wanted: Sequence[str]) -> TableLayout:
    """Split rows, none of them empty, into header and data."""
    at = _header_index(rows[:HEAD_ROWS], wanted)
    header = rows[at]
    width = len(header.filled)
    above = [row for row in rows[:at] if _is_marked(row) and len(row.filled) == width]
    body = rows[at + 1 :]
    below = body[: _count_other_headers(body)]
    body = [row for row in body[len(below) :] if not _is_noise(row, header, width)]
    # cBioPortal has four such rows, and only the first holds names.
    return TableLayout(header, above[:1] + below[:1], body)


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


def shows_a_record(name: str, above: Sequence[str], cell: str, *, wanted: Sequence[str]) -> bool:
    """Whether a column's last cell is an id or a category, which no totals row would hold.

    `above` are the column's other values. An amount in a column of ids may well be their count.
    """
    if TOTAL_WORD.fullmatch(cell):
        return False
    holds_ids = _ID_NAME.fullmatch(name_key(name)) is not None or (
        name_key(name) in map(name_key, wanted) and len(set(above)) == len(above) >= _MIN_KEYS
    )
    if not _AMOUNT.fullmatch(cell):
        return holds_ids or _shape(cell) in map(_shape, above)
    if not holds_ids or _shape(cell) not in map(_shape, above):
        return False
    if not all(each.isdecimal() and len(each) < 20 for each in (*above, cell)):
        return True
    numbers = [int(each) for each in above]
    tallies = {len(numbers), len(set(numbers)), sum(numbers)}
    return cell.startswith("0") or int(cell) == max(numbers) + 1 or int(cell) not in tallies


def _shape(text: str) -> str:
    return re.sub(r"\d+", "0", text)
