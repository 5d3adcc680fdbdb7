"""Posted vectors, as JSON or as an Arrow stream."""

import struct
from collections.abc import Callable, Mapping
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from eigenslide.serving.http.messages import VectorOptions
from eigenslide.serving.http.refusals import TooLargeError
from eigenslide.store.errors import InputError, SlideError
from eigenslide.store.layout import recipe_of, states_recipe, storable
from eigenslide.store.recipe import Recipe
from eigenslide.store.records import Bag
from eigenslide.training.aggregators.bags import Array
from eigenslide.training.predictor import loose_bag

JSON, ARROW = "application/json", "application/vnd.apache.arrow.stream"

_Coordinate = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]


class _JsonBody(msgspec.Struct, forbid_unknown_fields=True):
    vectors: list[msgspec.Raw]
    """Parsed a row at a time, which saves memory and lets other threads run."""
    coords: list[tuple[_Coordinate, _Coordinate]] | None = None
    clinical_value: str | None = None
    recipe: str | None = None
    top_tiles: int | None = None


class _Posted(NamedTuple):
    tiles: int
    vectors: Callable[[int], Array]
    """Takes the width that they must have."""
    coords: Array | None
    options: dict[str, object]


def read_vectors(
    body: bytes, media_type: str, query: Mapping[str, object], recipe: Recipe, *, most_tiles: int
) -> tuple[Bag, VectorOptions]:
    try:
        posted = _from_json(body) if media_type == JSON else _from_arrow(body)
        if posted.tiles > most_tiles:
            raise TooLargeError(f"there are {posted.tiles:,} tiles; the limit is {most_tiles:,}")
        tiles = storable(posted.vectors(recipe.width), recipe)
    except SlideError as error:
        raise InputError(f"the body can't be scored: {error}") from None
    except (pa.ArrowException, OSError, ValueError, RecursionError, struct.error) as error:
        hint = ", and JSON has no NaN" if media_type == JSON and b"NaN" in body else ""
        raise InputError(f"the body can't be read as {media_type}: {error!s:.200}{hint}") from None
    options = VectorOptions.model_validate({**query, **posted.options})
    if options.recipe not in (None, recipe.fingerprint()):
        raise InputError(
            f"these vectors were made by recipe {options.recipe}, and the model takes "
            f"{recipe.fingerprint()}, which /v1/model describes"
        )
    if posted.coords is not None and len(posted.coords) != len(tiles):
        raise InputError(
            f"there are {len(tiles):,} vectors, but {len(posted.coords):,} coordinates"
        )
    return loose_bag(tiles, posted.coords), options


def _from_json(body: bytes) -> _Posted:
    fields = msgspec.structs.asdict(msgspec.json.decode(body, type=_JsonBody))
    rows, coords = fields.pop("vectors"), fields.pop("coords")

    def vectors(width: int) -> Array:
        decode, packer = msgspec.json.Decoder(list[float]).decode, struct.Struct(f"{width}d")
        packed = bytearray()
        for row in map(decode, rows):
            _require_width({len(row)}, width)
            packed += packer.pack(*row)
        return np.frombuffer(packed, np.float64).reshape(len(rows), width)

    places = None if coords is None else np.array(coords, np.int32)
    return _Posted(len(rows), vectors, places, {k: v for k, v in fields.items() if v is not None})


def _from_arrow(body: bytes) -> _Posted:
    if any(map(_is_compressed, pa.ipc.MessageReader.open_stream(body))):
        raise InputError("send the Arrow stream without compression and without dictionaries")
    table = pa.ipc.open_stream(body).read_all()
    names = table.column_names
    if "vector" not in names or len(set(names)) < len(names) or len(table) > len(body):
        raise InputError("the Arrow stream needs one column 'vector', with a row for each tile")
    table.validate(full=True)
    if "patient_id" in names and len(table["patient_id"].unique()) > 1:
        raise InputError("the stream holds several patients; post each one's tiles alone")

    def vectors(width: int) -> Array:
        rows = table["vector"].combine_chunks()
        lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
        kind = rows.type.value_type if isinstance(rows.type, lists) else pa.null()
        if not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
            raise InputError(f"each vector must be a list of numbers, not {rows.type}")
        _require_width(set(pc.list_value_length(rows).fill_null(0).unique().to_pylist()), width)
        if (values := rows.flatten()).null_count:
            raise InputError("a vector holds null")
        return np.asarray(values.to_numpy()).reshape(len(rows), width)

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
