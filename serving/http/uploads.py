"""Putting uploaded files where a job finds them."""

import re
import shutil
from collections.abc import Sequence
from pathlib import PurePosixPath

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

from eigenslide.pipelines.slides.formats import IMAGE_SUFFIXES, SLIDE_SUFFIXES
from eigenslide.serving.jobs.steps import UPLOADED_REGIONS, UPLOADED_SLIDES
from eigenslide.store.errors import InputError
from eigenslide.store.locations import filesystem, is_remote

MOST_FILES = 1000

# These are text that names other files, which could lie anywhere on the server.
_INDEX_SUFFIXES = {".mrxs", ".vms", ".vmu"}
_SUFFIXES = sorted({*SLIDE_SUFFIXES, *IMAGE_SUFFIXES} - _INDEX_SUFFIXES)
_REGIONS_SUFFIX = ".geojson"
_LONGEST_NAME_BYTES, _HEAD_BYTES = 200, 4096


def names_for(files: Sequence[UploadFile]) -> list[str]:
    """Each file's place under the job's folder."""
    places = []
    for file in files:
        given = PurePosixPath((file.filename or "").replace("\\", "/")).name
        name = re.sub(r"[^\w.()+, -]", "_", given).lstrip(". ")
        suffix = PurePosixPath(name).suffix.lower()
        if len(name.encode()) > _LONGEST_NAME_BYTES:
            raise InputError(f"a file's name is over {_LONGEST_NAME_BYTES} bytes long")
        if suffix != _REGIONS_SUFFIX and (suffix not in _SUFFIXES or _is_text(file)):
            raise HTTPException(
                415,
                f"{name!r} is not a slide that can be uploaded; send {', '.join(_SUFFIXES)}, and "
                "name slides of other formats by URI",
            )
        places.append(
            f"{UPLOADED_REGIONS if suffix == _REGIONS_SUFFIX else UPLOADED_SLIDES}/{name}"
        )
    if not any(place.startswith(UPLOADED_SLIDES) for place in places):
        raise InputError("send one or more slides as files in the field 'slides'")
    if len({place.casefold() for place in places}) < len(places):
        raise InputError("two of the files have one name; rename one")
    return places


def keep(files: Sequence[UploadFile], places: Sequence[str], folder: str) -> None:
    for file, place in zip(files, places, strict=True):
        system, path = filesystem(f"{folder}/{place}")
        if not is_remote(folder):
            system.create_dir(path.rpartition("/")[0])
        with system.open_output_stream(path, compression=None) as copy:
            shutil.copyfileobj(file.file, copy, 16 << 20)


def _is_text(file: UploadFile) -> bool:
    head = file.file.read(_HEAD_BYTES)
    file.file.seek(0)
    return b"\0" not in head
