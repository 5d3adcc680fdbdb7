"""Refusing a small file that would unpack to a great deal of memory, before it does."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from eigenslide.core.errors import EigenslideError, InputError

MAX_UNQUESTIONED_BYTES = 256 * 10**6
MAX_EXPANSION = 100
"""Features compress by a few times, and tables by some tens."""


def expands_too_far(unpacked_bytes: int, file_bytes: int) -> bool:
    return unpacked_bytes > max(MAX_UNQUESTIONED_BYTES, MAX_EXPANSION * file_bytes)


def check_expansion(
    what: str, *, unpacked_bytes: int, file_bytes: int, error: type[EigenslideError] = InputError
) -> None:
    if expands_too_far(unpacked_bytes, file_bytes):
        raise error(
            f"{what} would unpack from {file_bytes:,} bytes to {unpacked_bytes:,} or more, which "
            f"is over the limit of {MAX_EXPANSION} times; if the file isn't damaged, write it "
            "again in full, without compression"
        )


def check_parquet(uri: str, source: pa.NativeFile, columns: Sequence[str] | None = None) -> None:
    """Refuse a file if these columns, or all, would expand too far."""
    from pyarrow import parquet

    metadata = parquet.read_metadata(source)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    if columns is not None:
        wanted = set(columns)
        chunks = [chunk for chunk in chunks if chunk.path_in_schema in wanted]
    widths = {each.path: each.length or 8 for each in metadata.schema}
    size: int = sum(
        max(chunk.total_uncompressed_size, chunk.num_values * widths[chunk.path_in_schema])
        for chunk in chunks
    )
    check_expansion(repr(uri), unpacked_bytes=size, file_bytes=source.size())
    # A dictionary holds a text once, however many rows repeat it, and the metadata doesn't say.
    texts = {chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"}
    coded = {chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page}
    delta = {chunk.path_in_schema for chunk in chunks if "DELTA" in "".join(chunk.encodings)}
    names = sorted(texts & coded - delta)
    for column in parquet.ParquetFile(source, read_dictionary=names).read(names).columns:
        size += sum(map(_text_bytes, column.chunks))
    check_expansion(repr(uri), unpacked_bytes=size, file_bytes=source.size())


def _text_bytes(values: pa.Array) -> int:
    if pa.types.is_struct(values.type):
        return sum(map(_text_bytes, values.flatten()))
    if pa.types.is_nested(values.type):
        return _text_bytes(values.values)
    if not pa.types.is_dictionary(values.type):
        return 0
    return int(pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0)
