"""Reading one slide's file: first what it says of itself, and later its arrays."""

import io
import zipfile
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eigenslide.store.errors import SlideError
from eigenslide.store.exchange import hdf5, places
from eigenslide.store.exchange.hdf5 import Note
from eigenslide.store.exchange.ingest import Slide
from eigenslide.store.exchange.layouts import LAYOUTS, Facts, layout_of, tile_um_of
from eigenslide.store.exchange.listing import FeatureFile
from eigenslide.store.identifiers import slide_id_of
from eigenslide.store.layout import storable
from eigenslide.store.locations import filesystem
from eigenslide.store.recipe import Recipe
from eigenslide.store.records import SlideRecord
from eigenslide.store.unpacking import check_expansion


@dataclass(frozen=True, slots=True)
class Header:
    record: SlideRecord
    """Its patient is empty unless the file names one."""
    recipe: Recipe | None
    """None for another tool's empty slide, whose width is unknown."""


def read_header(file: FeatureFile, *, encoder: str | None) -> Header:
    note, layout, facts = None, LAYOUTS["clam"], Facts()
    if file.is_tensor:
        shape = tuple(_tensor(file.uri, device="meta").shape)
    else:
        with hdf5.opened(file.uri) as content:
            layout, note = layout_of(content), _note(content)
            shape, facts = hdf5.dataset(content, layout.array).shape, layout.describe(content)
    if not shape or (shape[0] and (len(shape) != 2 or not shape[1])):
        raise SlideError(f"its features have shape {shape}, not (tiles, width); give tile features")
    slide_id = slide_id_of(f"{file.stem}.h5")
    if note:
        renamed = {} if note.stem == file.stem else {"slide_id": slide_id}
        return Header(note.slide.model_copy(update={"tiles": shape[0], **renamed}), note.recipe)
    if layout.name == "clam" and file.patches_uri:
        with hdf5.opened(file.patches_uri) as content:
            facts = layout.describe(content)
    record = SlideRecord(
        slide_id=slide_id,
        patient_id="",
        tiles=shape[0],
        tile_level0=facts.tile_level0,
        size_level0=facts.size_level0,
    )
    made_with = {"from": layout.name, **hdf5.present(encoder=encoder), **facts.made_with}
    imported = {key: f"{v:g}" if isinstance(v, float) else v for key, v in made_with.items()}
    return Header(record, Recipe(width=shape[1], imported=imported) if shape[0] else None)


def read_slide(file: FeatureFile, record: SlideRecord, recipe: Recipe) -> Slide:
    if not record.tiles:
        return Slide(record, np.empty((0, recipe.width)), np.empty((0, 2), np.int32))
    vectors, coords, note, is_stamp = _arrays(file)
    if coords.shape != (len(vectors), 2):
        raise SlideError(
            f"it has {len(vectors):,} vectors but coordinates of shape {coords.shape}; "
            "extract its features again"
        )
    if note:
        vectors = storable(vectors, recipe)
        if hdf5.vectors_sha256(vectors) != note.vectors_sha256:
            raise SlideError(
                "its vectors have changed since they were exported, so their recipe is unknown; "
                f"export it again, or delete the attribute {hdf5.NOTE!r} from the files"
            )
        coords = places.whole(coords.astype(np.float64) / note.coords_scale)
    elif is_stamp:
        unit = places.unit_for(coords, tile_um_of(recipe))
        coords = places.whole(coords.astype(np.float64) / unit)
        record = record.model_copy(update={"quality": {places.UNIT: unit}})
    else:
        coords = places.whole(coords)
        side = record.tile_level0 or places.grid_step(coords)
        record = record.model_copy(update={"tile_level0": side})
    return places.in_pixels(Slide(record, vectors, coords), tile_um_of(recipe))


def _arrays(file: FeatureFile) -> tuple[NDArray[Any], NDArray[Any], Note | None, bool]:
    """Vectors, coordinates, our note, and whether the coordinates are micrometres."""
    if not file.is_tensor:
        with hdf5.opened(file.uri, whole=True) as content:
            layout = layout_of(content)
            vectors, coords = (hdf5.array(content, name) for name in (layout.array, "coords"))
            return vectors, coords, _note(content), layout.name == "stamp"
    vectors = _tensor(file.uri, device="cpu").detach().float().numpy()
    if file.patches_uri is None:
        return vectors, np.zeros((len(vectors), 2), np.int32), None, False
    with hdf5.opened(file.patches_uri, whole=True) as content:
        return vectors, hdf5.array(content, "coords"), None, False


def _note(content: Any) -> Note | None:
    written = hdf5.text(content.attrs, hdf5.NOTE)
    return None if written is None else Note.model_validate_json(written)


def _tensor(uri: str, *, device: str) -> Any:
    import torch

    files, path = filesystem(uri)
    try:
        with io.BufferedReader(file := files.open_input_file(path)) as stream:
            check = partial(check_expansion, repr(uri), file_bytes=file.size(), error=SlideError)
            if zipfile.is_zipfile(stream):
                check(unpacked_bytes=sum(e.file_size for e in zipfile.ZipFile(stream).infolist()))
            stream.seek(0)
            loaded = torch.load(stream, map_location=device, weights_only=True)
    except SlideError:
        raise
    except Exception:  # A damaged archive, or a pickle of anything else, can fail in any way.
        loaded = None
    if (
        not isinstance(loaded, torch.Tensor)
        or loaded.layout != torch.strided
        or loaded.is_complex()
    ):
        raise SlideError(f"{uri!r} is damaged, or is not one bare tensor; write it again")
    if loaded.numel() > hdf5.MAX_VALUES:
        raise SlideError(f"its tensor is over the limit of {hdf5.MAX_VALUES:,} numbers; split it")
    # A tensor can be a view that repeats one stored value.
    check(unpacked_bytes=loaded.numel() * torch.float32.itemsize)
    return loaded
