"""From a Parquet table of labelled images in bags to tile folders, a manifest and labels."""

import hashlib
import io
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.locations import filesystem, write_file
from eigenslide.core.tables import write_csv
from eigenslide.core.unpacking import check_parquet
from eigenslide.store.layout import Bag

TARGET = "positive"
_COLUMNS = {"bag": pa.string(), TARGET: pa.bool_(), "png": pa.large_binary()}


@dataclass(frozen=True)
class ImageBags:
    manifest: str
    labels: str
    """A table in which a bag is positive if any of its images is."""
    tile_px: int
    positives: dict[str, list[bool]]
    """For each slide id, its images' own labels."""

    def positives_in(self, bag: Bag) -> NDArray[np.bool_]:
        """The label of each stored tile. Its place in the row tells it, even if some were lost."""
        places = bag.coords[:, 0] // self.tile_px
        tiles = zip(bag.slide_index.tolist(), places.tolist(), strict=True)
        return np.array([self.positives[bag.slide_ids[slide]][place] for slide, place in tiles])


def is_image_table(uri: str) -> bool:
    return uri.lower().endswith(".parquet") and "png" in _open(uri).schema_arrow.names


def unpack_images(uri: str, folder: Path) -> ImageBags:
    """Write the files once, under a name that the table's content decides."""
    bags, flags, images = _columns(uri)
    rows_of = defaultdict(list)
    for row, bag in enumerate(bags):
        rows_of[bag].append(row)
    digest = hashlib.sha256(repr((bags, flags)).encode())
    for image in images:
        digest.update(image)
    folder /= digest.hexdigest()[:16]
    # Slides are numbered, because a bag's name may be no safe name for a folder.
    slides = {bag: f"bag{number}" for number, bag in enumerate(rows_of)}
    found = ImageBags(
        manifest=str(folder / "manifest.csv"),
        labels=str(folder / "labels.csv"),
        tile_px=_side(images[0], uri),
        positives={slides[bag]: [flags[row] for row in rows] for bag, rows in rows_of.items()},
    )
    if not Path(found.manifest).exists():
        for bag, slide in slides.items():
            for row in rows_of[bag]:
                write_file(str(folder / slide / f"{row:09d}.png"), images[row])
        labels = ((bag, int(any(found.positives[slide]))) for bag, slide in slides.items())
        write_csv(found.labels, ["patient_id", TARGET], labels)
        listed = ((slide, slide, bag) for bag, slide in slides.items())
        write_csv(found.manifest, ["path", "slide_id", "patient_id"], listed)
    return found


def _open(uri: str) -> pq.ParquetFile:
    files, path = filesystem(uri)
    try:
        return pq.ParquetFile(path, filesystem=files)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"can't read {uri!r} as Parquet ({error}); check the path") from None


def _columns(uri: str) -> tuple[list[str], list[bool], list[bytes]]:
    wanted = "give each row a 'bag', a true or false 'positive', and an image's bytes as 'png'"
    file = _open(uri)
    if missing := _COLUMNS.keys() - file.schema_arrow.names:
        raise InputError(f"{uri!r} has no column {some_of(sorted(missing))}; {wanted}")
    files, path = filesystem(uri)
    try:
        with files.open_input_file(path) as source:
            check_parquet(uri, source, list(_COLUMNS))
        table = file.read(list(_COLUMNS)).cast(pa.schema(_COLUMNS))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"can't read the images in {uri!r} ({error}); {wanted}") from None
    if not table or any(column.null_count for column in table.columns):
        raise InputError(f"{uri!r} has no rows, or empty cells; {wanted}")
    bags, flags, images = (column.to_pylist() for column in table.columns)
    return bags, flags, images


def _side(image: bytes, uri: str) -> int:
    try:
        return max(Image.open(io.BytesIO(image)).size)
    except OSError, Image.DecompressionBombError:
        raise InputError(f"the first 'png' of {uri!r} is no tile; give an image's bytes") from None
