"""Reading other tools' HDF5 files, and the note that eigenslide adds to its own."""

import hashlib
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from eigenslide.store.errors import SlideError
from eigenslide.store.locations import filesystem, is_remote
from eigenslide.store.recipe import Frozen, Recipe
from eigenslide.store.records import SlideRecord
from eigenslide.store.unpacking import check_expansion

NOTE = "eigenslide"
MAX_VALUES = 2**31


class Note(Frozen):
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
def opened(uri: str, *, whole: bool = False) -> Iterator[h5py.File]:
    """A file to read. Whatever goes wrong with it in the block is a `SlideError`."""
    files, path = filesystem(uri)
    try:
        with files.open_input_file(path) as stream:
            # h5py holds one lock for all files, so threads fetch what they can before they take it.
            if whole and is_remote(uri):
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


def dataset(file: h5py.File, name: str) -> h5py.Dataset:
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


def array(file: h5py.File, name: str) -> NDArray[Any]:
    """A dataset's values. HDF5 would make up zeros for those that were never written."""
    found = dataset(file, name)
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


def number(attributes: Any, name: str) -> float | None:
    """A positive number among attributes, or the first of a pair."""
    try:
        value = float(np.ravel(attributes[name])[0])
    except (KeyError, IndexError, ValueError, TypeError):
        return None
    return value if 0 < value < math.inf else None


def text(attributes: Any, name: str) -> str | None:
    value = attributes.get(name)
    return value.decode() if isinstance(value, bytes) else None if value is None else str(value)


def present(**attributes: Any) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
