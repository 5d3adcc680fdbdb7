"""Posted vectors, as JSON or as an Arrow stream."""

import re
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from eigenslide.core.arrays import Array
from eigenslide.core.errors import InputError, SlideError
from eigenslide.core.settings import given_once
from eigenslide.serving.http.gate import TooLargeError
from eigenslide.serving.http.messages import VectorOptions
from eigenslide.serving.settings import AppSettings
from eigenslide.store.layout import Bag, recipe_of, states_recipe, storable, vector_dtype
from eigenslide.store.recipe import Recipe
from eigenslide.training.model.predictor import loose_bag

_MAX_BYTES_BESIDE_ROWS, _MAX_BYTES_PER_COORDINATE_PAIR = 10**6, 100
_MAX_OTHER_BRACKETS = 4096

_SPACE = rb"[ \t\r\n]{0,1000}+"
_OPENING = re.compile(rb'"vectors"%b:%b\[' % (_SPACE, _SPACE))
_ROW = rb"(?P<row>\[)(?!%b\[)" % _SPACE
_FIRST_ROW = re.compile(rb"%b(?:%b|\])" % (_SPACE, _ROW))
_NEXT_ROW = re.compile(rb"%b(?:,%b%b|\])" % (_SPACE, _SPACE, _ROW))

JSON, ARROW = "application/json", "application/vnd.apache.arrow.stream"

_BLOCK_VALUES = _LONG_ROW_BYTES = 2**20

_Coordinate = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]


class _JsonBody(msgspec.Struct, forbid_unknown_fields=True):
    vectors: tuple[()]
    """Its rows have been taken out."""
    coords: list[tuple[_Coordinate, _Coordinate]] | None = None
    clinical_value: str | None = None
    covariates: dict[str, str | float | None] | None = None
    horizons: list[float] | None = None
    recipe: str | None = None
    allow_missing_recipe: bool | None = None
    top_tiles: int | None = None


class _Posted(NamedTuple):
    tiles: int
    vectors: Callable[[Recipe], Array]
    """Reads them, in the precision that the store would keep."""
    coords: Array | None
    options: dict[str, object]


def read_vectors(
    body: bytearray,
    media_type: str,
    query: Mapping[str, object],
    recipe: Recipe,
    settings: AppSettings,
) -> tuple[Bag, VectorOptions]:
    """`query` holds the options that the URL gives."""
    with _readable_as(media_type):
        posted = (_from_json if media_type == JSON else _from_arrow)(body, settings.most_tiles)
    options = VectorOptions.model_validate(given_once([*query.items(), *posted.options.items()]))
    if options.recipe is None:
        if not (options.allow_missing_recipe or settings.allow_missing_recipe):
            raise InputError(
                "these vectors name no recipe, and another encoder's would get a meaningless "
                "score. Make them as `recipe` in GET /v1/model describes, and send its "
                "`recipe_fingerprint` as `recipe`. To score them unchecked, send "
                "allow_missing_recipe=true, or start the server with --allow-missing-recipe"
            )
    elif options.recipe != recipe.fingerprint():
        raise InputError(
            f"these vectors were made by recipe {options.recipe}, and the model takes "
            f"{recipe.fingerprint()}, which /v1/model describes"
        )
    if posted.coords is not None and len(posted.coords) != posted.tiles:
        raise InputError(
            f"there are {posted.tiles:,} vectors, but {len(posted.coords):,} coordinates"
        )
    with _readable_as(media_type):
        return loose_bag(posted.vectors(recipe), posted.coords), options


@contextmanager
def _readable_as(media_type: str) -> Iterator[None]:
    try:
        yield
    except SlideError as error:
        raise InputError(f"the body can't be scored: {error}") from None
    except (pa.ArrowException, OSError, ValueError, RecursionError, struct.error) as error:
        raise InputError(f"the body can't be read as {media_type}: {error!s:.200}") from None


def _from_json(body: bytearray, max_tiles: int) -> _Posted:
    rows, rest = _split_rows(body, max_rows=max_tiles)
    fields = msgspec.structs.asdict(msgspec.json.decode(rest, type=_JsonBody))
    del fields["vectors"]
    coords = fields.pop("coords")

    def vectors(recipe: Recipe) -> Array:
        width, view = recipe.width, memoryview(body)
        decode, packer = msgspec.json.Decoder(list[float]).decode, struct.Struct(f"{width}d")

        def packed(row: slice) -> bytes:
            if row.stop - row.start > _LONG_ROW_BYTES:
                _require_width({body.count(b",", row.start, row.stop) + 1}, width)
            try:
                values = decode(view[row])
            except ValueError as error:
                hint = ", and JSON has no NaN" if body.find(b"NaN", row.start, row.stop) > 0 else ""
                raise ValueError(f"in the vector at byte {row.start}, {error}{hint}") from None
            _require_width({len(values)}, width)
            return packer.pack(*values)

        kept, step = bytearray(), max(1, _BLOCK_VALUES // width)
        for first in range(0, len(rows), step):
            block = np.frombuffer(b"".join(map(packed, rows[first : first + step])), np.float64)
            kept += storable(block.reshape(-1, width), recipe).tobytes()
        return np.frombuffer(kept, vector_dtype(recipe)).reshape(len(rows), width)

    places = None if coords is None else np.array(coords, np.int32)
    return _Posted(len(rows), vectors, places, {k: v for k, v in fields.items() if v is not None})


class _SplitBody(NamedTuple):
    rows: list[slice]
    """Where each row of `vectors` lies in the body."""
    rest: bytearray
    """The body, with an empty list as its `vectors`."""


def _split_rows(body: bytearray, *, max_rows: int) -> _SplitBody:
    """Find the rows of `vectors` without parsing them.

    A parser that is given the whole body builds an object for every element, whatever it is, and no
    other thread runs until it is done. So it is given the rows one at a time, and the rest alone.
    """
    room = _MAX_BYTES_BESIDE_ROWS + _MAX_BYTES_PER_COORDINATE_PAIR * max_rows
    rows: list[slice] = []
    start = end = 0
    if opening := _OPENING.search(body, 0, room):
        start = end = opening.end()
        while (found := (_NEXT_ROW if rows else _FIRST_ROW).match(body, end)) and found["row"]:
            if len(rows) == max_rows:
                raise TooLargeError(f"there are too many tiles; the limit is {max_rows:,}")
            if not (end := body.find(b"]", found.end()) + 1):
                raise ValueError("it ends within a vector")
            rows.append(slice(found.start("row"), end))
        if not found:
            raise ValueError(f"'vectors' must be a list of lists of numbers (byte {end})")
    if start + len(body) - end > room:
        raise TooLargeError(f"the body holds over {room:,} bytes beside the rows of 'vectors'")
    rest = body[:start] + body[end:]
    if rest.count(b"[") > max_rows + _MAX_OTHER_BRACKETS:
        raise TooLargeError(f"there are too many coordinates; the limit is {max_rows:,}")
    return _SplitBody(rows, rest)


def _from_arrow(content: bytearray, max_tiles: int) -> _Posted:
    body = pa.py_buffer(content)
    # The schema comes first, and then no more batches than tiles.
    for batches, message in enumerate(pa.ipc.MessageReader.open_stream(body)):
        if _is_compressed(message):
            raise InputError("send the Arrow stream without compression and without dictionaries")
        if batches > max_tiles:
            raise TooLargeError(f"there are too many batches; the limit is {max_tiles:,}")
    table = pa.ipc.open_stream(body).read_all()
    names = table.column_names
    if "vector" not in names or len(set(names)) < len(names) or len(table) > len(body):
        raise InputError("the Arrow stream needs one column 'vector', with a row for each tile")
    if len(table) > max_tiles:
        raise TooLargeError(f"there are {len(table):,} tiles; the limit is {max_tiles:,}")
    table.validate(full=True)
    if "patient_id" in names and len(table["patient_id"].unique()) > 1:
        raise InputError("the stream holds several patients; post each one's tiles alone")

    def vectors(recipe: Recipe) -> Array:
        rows, width = table["vector"].combine_chunks(), recipe.width
        lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
        kind = rows.type.value_type if isinstance(rows.type, lists) else pa.null()
        if not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
            raise InputError(f"each vector must be a list of numbers, not {rows.type}")
        _require_width(set(pc.list_value_length(rows).fill_null(0).unique().to_pylist()), width)
        if (values := rows.flatten()).null_count:
            raise InputError("a vector holds null")
        return storable(np.asarray(values.to_numpy()).reshape(len(rows), width), recipe)

    coords = None
    if {"x", "y"} <= set(names) and not table["x"].null_count + table["y"].null_count:
        coords = np.column_stack([table[axis].cast(pa.int32()).to_numpy() for axis in "xy"])
    options: dict[str, object] = {}
    if states_recipe(table.schema):
        options["recipe"] = recipe_of(table.schema, "the stream").fingerprint()
    return _Posted(len(table), vectors, coords, options)


def _require_width(found: set[int], width: int) -> None:
    if wrong := found - {width}:
        raise InputError(f"each vector must hold {width:,} values, but one holds {min(wrong):,}")


def _is_compressed(message: pa.ipc.Message) -> bool:
    """Such a batch could unpack to any size. pyarrow doesn't say, so this reads the flatbuffer."""
    if message.type != "record batch":
        return bool(message.type != "schema")

    def field(table: int, number: int) -> int:
        vtable = table - struct.unpack_from("<i", metadata, table)[0]
        slot = 4 + 2 * number
        present = slot < struct.unpack_from("<H", metadata, vtable)[0]
        offset = struct.unpack_from("<H", metadata, vtable + slot)[0] if present else 0
        return int(
            offset and table + offset + struct.unpack_from("<I", metadata, table + offset)[0]
        )

    metadata, header, compression = message.metadata, 2, 3
    return bool(field(field(struct.unpack_from("<I", metadata)[0], header), compression))
