"""How CLAM, TRIDENT and STAMP lay out a slide's features in HDF5, and in which units.

The store's coordinates are whole numbers: level-0 pixels or, while a slide's pixel size is unknown,
a length in µm that its record keeps.
"""

import hashlib
import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from eigenslide.core.errors import SlideError
from eigenslide.core.locations import filesystem, is_remote
from eigenslide.core.settings import Frozen
from eigenslide.core.unpacking import check_expansion
from eigenslide.store.exchange.settings import LayoutName
from eigenslide.store.ingest import SlideFeatures
from eigenslide.store.layout import SlideRecord
from eigenslide.store.recipe import Recipe

METADATA_ATTRIBUTE = "eigenslide"
MAX_VALUES = 2**31

_MPP_AT_1X = 10

COORDS_UNIT_KEY = "coords_unit_um"
"""In a record's `quality`: its coordinates count this many µm, as its pixel size is unknown."""

_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class FileAttributes:
    """What a file's attributes say."""

    made_with: dict[str, Any] = field(default_factory=dict)
    """What must be the same throughout a feature set."""
    tile_level0: float | None = None
    size_level0: tuple[int, int] | None = None


@dataclass(frozen=True)
class Layout:
    name: LayoutName
    array: str
    dtype: type[np.floating]
    folder: str
    table_columns: tuple[str, str]
    listed_suffix: str
    """What follows a slide's name in the tool's table."""
    describe: Callable[[h5py.File], FileAttributes]
    annotate: Callable[[h5py.File, SlideRecord, Recipe], None]


class ExportMetadata(Frozen):
    """What the layouts have no place for. It is an attribute that the other tools don't read."""

    stem: str
    """The file's name when it was written. A file that was renamed is another slide."""
    recipe: Recipe
    slide: SlideRecord
    vectors_sha256: str
    coords_scale: float = 1.0
    """The file's coordinates are the store's times this."""


def vectors_sha256(vectors: NDArray[Any]) -> str:
    return hashlib.sha256(np.ascontiguousarray(vectors).data).hexdigest()


@contextmanager
def open_hdf5(uri: str, *, prefetch: bool = False) -> Iterator[h5py.File]:
    """A file to read. Whatever goes wrong with it in the block is a `SlideError`."""
    files, path = filesystem(uri)
    try:
        with files.open_input_file(path) as stream:
            # h5py holds one lock for all files, so threads fetch what they can before they take it.
            if prefetch and is_remote(uri):
                source: Any = io.BytesIO(stream.read())
            elif is_remote(uri):
                source = io.BufferedReader(stream, 2**16)
                source.peek()
            else:
                source = path
            with h5py.File(source, "r", locking=False) as file:
                yield file
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise SlideError(f"can't read {uri!r} ({reason}); copy or write it again") from None


def checked_dataset(file: h5py.File, name: str) -> h5py.Dataset:
    """An array of numbers that lies in the file itself."""
    found = file[name] if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
    if not isinstance(found, h5py.Dataset) or found.external or found.is_virtual:
        raise SlideError(f"its file holds no array {name!r}; extract its features again")
    if found.dtype.kind not in "fiu" or found.shape is None:
        raise SlideError(f"its {name!r} are not numbers; extract its features again")
    if found.size > MAX_VALUES:
        raise SlideError(f"its {name!r} are over the limit of {MAX_VALUES:,} numbers; split it")
    # A chunk is unpacked whole, even where it reaches beyond the array.
    values = max(found.size, _count_chunks(found) * math.prod(found.chunks or ()))
    check_expansion(
        f"its {name!r} of shape {found.shape}",
        unpacked_bytes=values * found.dtype.itemsize,
        file_bytes=file.id.get_filesize(),
        error=SlideError,
    )
    return found


def read_array(file: h5py.File, name: str) -> NDArray[Any]:
    """A dataset's values. HDF5 would make up zeros for those that were never written."""
    found = checked_dataset(file, name)
    is_whole = (
        found.id.get_num_chunks() >= _count_chunks(found)
        if found.chunks
        else found.id.get_storage_size() >= found.nbytes
    )
    if not is_whole:
        raise SlideError(
            f"its file declares {name!r} of shape {found.shape}, but not all of them were "
            "written; extract its features again"
        )
    return np.asarray(found[()])


def _count_chunks(found: h5py.Dataset) -> int:
    sides = zip(found.shape, found.chunks or (), strict=False)
    return int(math.prod(-(-side // chunk) for side, chunk in sides))


def _number_attribute(attributes: Any, name: str) -> float | None:
    """A positive number among attributes, or the first of a pair."""
    try:
        value = float(np.ravel(attributes[name])[0])
    except KeyError, IndexError, ValueError, TypeError:
        return None
    return value if 0 < value < math.inf else None


def text_attribute(attributes: Any, name: str) -> str | None:
    value = attributes.get(name)
    return value.decode() if isinstance(value, bytes) else None if value is None else str(value)


def without_none(**attributes: Any) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def layout_of(file: h5py.File) -> Layout:
    if "feats" in file:
        return LAYOUTS["stamp"]
    if "features" not in file:
        raise SlideError("its file holds no features; extract them first")
    names = {*file["features"].attrs, *(file["coords"].attrs if "coords" in file else ())}
    is_trident = names & {"encoder", "patch_size_level0", "target_magnification"}
    return LAYOUTS["trident" if is_trident else "clam"]


def encoder_name(recipe: Recipe) -> str:
    return recipe.encoding.name if recipe.encoding else _imported(recipe, "encoder") or "unknown"


def tile_um_of(recipe: Recipe) -> float | None:
    return (
        recipe.tiling.tile_um
        if recipe.tiling
        else _number_attribute(recipe.imported or {}, "tile_um")
    )


def _tile_px(recipe: Recipe) -> int | None:
    return recipe.tiling.tile_px if recipe.tiling else _rounded(_imported(recipe, "tile_px"))


def _imported(recipe: Recipe, name: str) -> str | None:
    return (recipe.imported or {}).get(name)


def _rounded(value: float | str | None) -> int | None:
    return None if value is None else round(float(value))


def _describe_clam(file: h5py.File) -> FileAttributes:
    """Only the files in `patches` have these attributes."""
    attributes = file["coords"].attrs if "coords" in file else {}
    side, factor = (
        _number_attribute(attributes, "patch_size"),
        _number_attribute(attributes, "downsample") or 1,
    )
    size = np.ravel(attributes.get("level_dim", ())) * factor
    return FileAttributes(
        without_none(tile_px=side),
        side and side * factor,
        (round(size[0]), round(size[1])) if len(size) == 2 else None,
    )


def _annotate_clam(file: h5py.File, slide: SlideRecord, recipe: Recipe) -> None:
    if slide.tile_level0:
        file["coords"].attrs.update(
            patch_size=round(slide.tile_level0), patch_level=0, downsample=[1.0, 1.0]
        )


def _describe_trident(file: h5py.File) -> FileAttributes:
    attributes = file["coords"].attrs if "coords" in file else {}
    width, height = (
        _number_attribute(attributes, "level0_width"),
        _number_attribute(attributes, "level0_height"),
    )
    made_with = without_none(
        encoder=text_attribute(file["features"].attrs, "encoder"),
        tile_px=_number_attribute(attributes, "patch_size"),
        magnification=_number_attribute(attributes, "target_magnification"),
        overlap_px=_number_attribute(attributes, "overlap"),
    )
    size = (round(width), round(height)) if width and height else None
    return FileAttributes(made_with, _number_attribute(attributes, "patch_size_level0"), size)


def _annotate_trident(file: h5py.File, slide: SlideRecord, recipe: Recipe) -> None:
    tile_px, side = _tile_px(recipe), slide.tile_level0
    target = _number_attribute(recipe.imported or {}, "magnification")
    if not target and tile_px and (tile_um := tile_um_of(recipe)):
        target = _MPP_AT_1X * tile_px / tile_um
    width, height = slide.size_level0 or (None, None)
    file["features"].attrs["encoder"] = encoder_name(recipe)
    file["coords"].attrs.update(
        without_none(
            patch_size=tile_px or _rounded(side),
            patch_size_level0=_rounded(side),
            level0_magnification=target * side / tile_px if target and side and tile_px else None,
            target_magnification=target,
            overlap=_rounded(_imported(recipe, "overlap_px")) or 0,
            level0_width=width,
            level0_height=height,
        )
    )


def _describe_stamp(file: h5py.File) -> FileAttributes:
    if (kind := text_attribute(file.attrs, "feat_type")) not in (None, "tile"):
        raise SlideError(f"its file holds {kind} features; import the tiles' features")
    if text_attribute(file.attrs, "unit") != "um":
        raise SlideError("its file doesn't say that its unit is 'um'; use STAMP 2 or later")
    made_with = without_none(
        encoder=text_attribute(file.attrs, "extractor"),
        tile_um=_number_attribute(file.attrs, "tile_size_um")
        or _number_attribute(file.attrs, "tile_size"),
        tile_px=_number_attribute(file.attrs, "tile_size_px"),
    )
    return FileAttributes(made_with)


def _annotate_stamp(file: h5py.File, slide: SlideRecord, recipe: Recipe) -> None:
    measured = slide.tile_level0 * slide.mpp if slide.tile_level0 and slide.mpp else None
    file.attrs.update(
        without_none(
            extractor=encoder_name(recipe),
            unit="um",
            tile_size_um=tile_um_of(recipe) or measured,
            tile_size_px=_tile_px(recipe),
            feat_type="tile",
        )
    )


_CASES = ("case_id", "slide_id")
LAYOUTS: dict[LayoutName, Layout] = {
    "clam": Layout(
        "clam", "features", np.float32, "h5_files", _CASES, "", _describe_clam, _annotate_clam
    ),
    "trident": Layout(
        "trident",
        "features",
        np.float32,
        "features_{encoder}",
        _CASES,
        "",
        _describe_trident,
        _annotate_trident,
    ),
    "stamp": Layout(
        "stamp",
        "feats",
        np.float16,
        "{encoder}",
        ("PATIENT", "FILENAME"),
        ".h5",
        _describe_stamp,
        _annotate_stamp,
    ),
}


def rounded_coords(coords: NDArray[Any]) -> NDArray[np.int32]:
    if not (np.abs(coords) <= _INT32_MAX).all():
        raise SlideError("its coordinates are not finite, or are beyond any slide; write it again")
    return np.asarray(np.rint(coords), np.int32)


def coords_unit_um(coords_um: NDArray[Any], tile_um: float | None) -> float:
    """A length in µm of which the coordinates are whole multiples, in single precision."""
    exact, reach = (
        coords_um.astype(np.float64),
        float(np.abs(rounded_coords(coords_um)).max(initial=0)) + 1,
    )
    for unit in (1.0, tile_um or 1.0, 0.001):
        again = (np.rint(exact / unit) * unit).astype(np.float32)
        if reach / unit < _INT32_MAX and np.array_equal(again, exact.astype(np.float32)):
            return unit
    return float(2 ** np.ceil(np.log2(reach / _INT32_MAX)))


def in_pixels(slide: SlideFeatures, tile_um: float | None) -> SlideFeatures:
    """A slide whose coordinates are pixels, if they were not and its pixel size is known."""
    record = slide.record
    if COORDS_UNIT_KEY not in record.quality or record.mpp is None:
        return slide
    change = {
        "quality": {
            name: value for name, value in record.quality.items() if name != COORDS_UNIT_KEY
        },
        "tile_level0": tile_um and tile_um / record.mpp,
    }
    coords = rounded_coords(slide.coords * (record.quality[COORDS_UNIT_KEY] / record.mpp))
    return SlideFeatures(record.model_copy(update=change), slide.vectors, coords)


def lacks_mpp(record: SlideRecord, *, for_micrometres: bool) -> bool:
    """Whether the coordinates can't be put in the wanted unit."""
    needs_it = (
        record.tile_level0 is not None if for_micrometres else COORDS_UNIT_KEY in record.quality
    )
    return needs_it and record.mpp is None and record.tiles > 0


def grid_step(coords: NDArray[np.int32]) -> float | None:
    """The commonest distance between neighbours, which is the side of tiles that don't overlap."""
    steps = []
    for along, across in (coords.T, coords.T[::-1]):
        order = np.lexsort((along, across))
        gaps = np.diff(along[order])
        steps.append(gaps[(np.diff(across[order]) == 0) & (gaps > 0)])
    lengths, counts = np.unique(np.concatenate(steps), return_counts=True)
    return float(lengths[counts.argmax()]) if len(lengths) else None
