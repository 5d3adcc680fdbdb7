"""From the files of CLAM, TRIDENT or STAMP to slides."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eigenslide.core.errors import InputError, SlideError
from eigenslide.core.identifiers import short_hash, slide_id_of
from eigenslide.core.locations import filesystem
from eigenslide.core.unpacking import check_expansion
from eigenslide.store.exchange.layouts import (
    COORDS_UNIT_KEY,
    LAYOUTS,
    MAX_VALUES,
    METADATA_ATTRIBUTE,
    ExportMetadata,
    FileAttributes,
    checked_dataset,
    coords_unit_um,
    grid_step,
    in_pixels,
    layout_of,
    open_hdf5,
    read_array,
    rounded_coords,
    text_attribute,
    tile_um_of,
    vectors_sha256,
    without_none,
)
from eigenslide.store.exchange.listing import FeatureFile, PatientLookup
from eigenslide.store.ingest import ImportSource, SlideFeatures, thread_pool
from eigenslide.store.layout import SlideRecord, storable
from eigenslide.store.recipe import Recipe
from eigenslide.store.unfinished import UNFINISHED


@dataclass(frozen=True, slots=True)
class _Header:
    record: SlideRecord
    """Its patient is empty unless the file names one."""
    recipe: Recipe | None
    """None for another tool's empty slide, whose width is unknown."""


def source_of_files(
    files: Sequence[FeatureFile],
    patients: PatientLookup,
    *,
    encoder: str | None,
    known: Mapping[str, SlideRecord],
    stored_recipe: Recipe | None,
) -> ImportSource:
    """Look at each file that the set hasn't seen, so that a mixture is refused before any work."""
    finished = {record.stamp: record for record in known.values() if record.state != "failed"}

    def look(file: FeatureFile) -> _Header:
        stamp = UNFINISHED if file.problem else short_hash(file.stamp, encoder)
        old = finished.get(stamp)
        try:
            if file.problem:
                raise SlideError(file.problem)
            if old and patients.with_mpp(old, file.stem).mpp == old.mpp:
                return _Header(old, None)
            header = _read_header(file, encoder=encoder)
        except SlideError as error:
            record = SlideRecord(slide_id=slide_id_of(f"{file.stem}.h5"), patient_id="")
            header = _Header(record.as_failed(error), None)
        record = header.record.model_copy(update={"source": file.uri, "stamp": stamp})
        return _Header(patients.with_mpp(record, file.stem), header.recipe)

    records, first = [], None
    with thread_pool() as pool:
        for file, header in zip(files, pool.map(look, files), strict=True):
            records.append(_with_patient(header.record, file, patients))
            if header.recipe:
                first = first or (file, header.recipe)
                _check_alike(*first, file, header.recipe)
    by_id = _by_id(files, records)
    recipe = first[1] if first else stored_recipe
    failures = [record for record in records if record.state == "failed"]
    if recipe is None:
        why = f"{failures[0].slide_id!r}: {failures[0].reason}" if failures else "all are empty"
        raise InputError(f"none of the {len(files):,} files has features to import; {why}")
    return ImportSource(
        recipe,
        [record for record in records if record.state != "failed"],
        lambda record: _read_slide(by_id[record.slide_id], record, recipe),
        failures,
    )


def _with_patient(record: SlideRecord, file: FeatureFile, patients: PatientLookup) -> SlideRecord:
    try:
        patient_id = patients.of(file.stem, otherwise=record.patient_id)
    except SlideError as error:
        record, patient_id = record.as_failed(record.reason or error), record.slide_id
    return record.model_copy(update={"patient_id": patient_id})


def _check_alike(first: FeatureFile, wanted: Recipe, file: FeatureFile, recipe: Recipe) -> None:
    if recipe != wanted and (differences := recipe.differences(wanted)):
        raise InputError(
            f"{file.uri!r} was not made as {first.uri!r} was: its {'; its '.join(differences)}. "
            "Import each kind from a folder of its own, into a feature set of its own"
        )


def _by_id(files: Sequence[FeatureFile], records: Sequence[SlideRecord]) -> dict[str, FeatureFile]:
    by_id: dict[str, FeatureFile] = {}
    for file, record in zip(files, records, strict=True):
        if (other := by_id.setdefault(record.slide_id, file)) is not file:
            raise InputError(
                f"{other.uri!r} and {file.uri!r} would both be slide {record.slide_id!r}; "
                "rename one, or give a folder that holds only one of them"
            )
    return by_id


def _read_header(file: FeatureFile, *, encoder: str | None) -> _Header:
    metadata, layout, facts = None, LAYOUTS["clam"], FileAttributes()
    if file.is_tensor:
        shape = tuple(_tensor(file.uri, device="meta").shape)
    else:
        with open_hdf5(file.uri) as content:
            layout, metadata = layout_of(content), _metadata(content)
            shape, facts = checked_dataset(content, layout.array).shape, layout.describe(content)
    if not shape or (shape[0] and (len(shape) != 2 or not shape[1])):
        raise SlideError(f"its features have shape {shape}, not (tiles, width); give tile features")
    slide_id = slide_id_of(f"{file.stem}.h5")
    if metadata:
        renamed = {} if metadata.stem == file.stem else {"slide_id": slide_id}
        return _Header(
            metadata.slide.model_copy(update={"tiles": shape[0], **renamed}), metadata.recipe
        )
    if layout.name == "clam" and file.patches_uri:
        with open_hdf5(file.patches_uri) as content:
            facts = layout.describe(content)
    record = SlideRecord(
        slide_id=slide_id,
        patient_id="",
        tiles=shape[0],
        tile_level0=facts.tile_level0,
        size_level0=facts.size_level0,
    )
    made_with = {"from": layout.name, **without_none(encoder=encoder), **facts.made_with}
    imported = {key: f"{v:g}" if isinstance(v, float) else v for key, v in made_with.items()}
    return _Header(record, Recipe(width=shape[1], imported=imported) if shape[0] else None)


def _read_slide(file: FeatureFile, record: SlideRecord, recipe: Recipe) -> SlideFeatures:
    if not record.tiles:
        return SlideFeatures(record, np.empty((0, recipe.width)), np.empty((0, 2), np.int32))
    vectors, coords, metadata, is_stamp = _arrays(file)
    if coords.shape != (len(vectors), 2):
        raise SlideError(
            f"it has {len(vectors):,} vectors but coordinates of shape {coords.shape}; "
            "extract its features again"
        )
    if metadata:
        vectors = storable(vectors, recipe)
        if vectors_sha256(vectors) != metadata.vectors_sha256:
            raise SlideError(
                "its vectors have changed since they were exported, so their recipe is unknown; "
                f"export it again, or delete the attribute {METADATA_ATTRIBUTE!r} from the files"
            )
        coords = rounded_coords(coords.astype(np.float64) / metadata.coords_scale)
    elif is_stamp:
        unit = coords_unit_um(coords, tile_um_of(recipe))
        coords = rounded_coords(coords.astype(np.float64) / unit)
        record = record.model_copy(update={"quality": {COORDS_UNIT_KEY: unit}})
    else:
        coords = rounded_coords(coords)
        side = record.tile_level0 or grid_step(coords)
        record = record.model_copy(update={"tile_level0": side})
    return in_pixels(SlideFeatures(record, vectors, coords), tile_um_of(recipe))


def _arrays(file: FeatureFile) -> tuple[NDArray[Any], NDArray[Any], ExportMetadata | None, bool]:
    """Vectors, coordinates, our metadata, and whether the coordinates are micrometres."""
    if not file.is_tensor:
        with open_hdf5(file.uri, prefetch=True) as content:
            layout = layout_of(content)
            vectors, coords = (read_array(content, name) for name in (layout.array, "coords"))
            return vectors, coords, _metadata(content), layout.name == "stamp"
    vectors = _tensor(file.uri, device="cpu").detach().float().numpy()
    if file.patches_uri is None:
        return vectors, np.zeros((len(vectors), 2), np.int32), None, False
    with open_hdf5(file.patches_uri, prefetch=True) as content:
        return vectors, read_array(content, "coords"), None, False


def _metadata(content: Any) -> ExportMetadata | None:
    written = text_attribute(content.attrs, METADATA_ATTRIBUTE)
    return None if written is None else ExportMetadata.model_validate_json(written)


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
    if loaded.numel() > MAX_VALUES:
        raise SlideError(f"its tensor is over the limit of {MAX_VALUES:,} numbers; split it")
    # A tensor can be a view that repeats one stored value.
    check(unpacked_bytes=loaded.numel() * torch.float32.itemsize)
    return loaded
