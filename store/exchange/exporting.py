"""The verb `export`."""

import io
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import h5py
import numpy as np
from numpy.typing import NDArray

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import short_hash
from eigenslide.core.locations import absolute, filesystem, list_files, read_file, write_file
from eigenslide.core.progress import track
from eigenslide.core.settings import Frozen, verb
from eigenslide.core.tables import csv_bytes
from eigenslide.store.exchange.layouts import (
    COORDS_UNIT_KEY,
    LAYOUTS,
    METADATA_ATTRIBUTE,
    ExportMetadata,
    Layout,
    encoder_name,
    in_pixels,
    lacks_mpp,
    tile_um_of,
    vectors_sha256,
)
from eigenslide.store.exchange.listing import FEATURE_SUFFIXES
from eigenslide.store.exchange.settings import ExportSettings
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.ingest import SlideFeatures, thread_pool
from eigenslide.store.layout import BAG_COLUMNS, SlideRecord, bag_of, one_of
from eigenslide.store.recipe import Recipe

log = logging.getLogger(__name__)

_TABLE_FILE = "slides.csv"
_UNSAFE = re.compile(r"^\W|[^\w .,()+=@'%#-]|[. ]$")
_MAX_STEM_BYTES = 200


class ExportReport(Frozen):
    features: list[str]
    layout: str
    folder: str
    table: str
    slides_done: int
    slides_skipped: int
    """Slides whose files were there already, with the same content."""
    tiles: int
    no_tissue: list[str]
    renamed: dict[str, str]
    """Slides whose id can't be a file's name, each with the name that it was given."""


@verb(ExportSettings)
def export_features(settings: ExportSettings) -> ExportReport:
    """Write a feature set as another tool's files, with that tool's table of patients."""
    features = FeatureStore.of(settings).open(settings.features, settings.tag)
    rows, recipe, layout = features.table(), features.recipe, LAYOUTS[settings.layout]
    records = _exportable(features.slides(), settings)
    stems = _stems([record.slide_id for record in records])
    out = absolute(settings.out)
    folder = layout.folder.format(encoder=_safe(encoder_name(recipe).rpartition("/")[2]))

    def names(record: SlideRecord) -> list[str]:
        stem = stems[record.slide_id]
        # A bare tensor couldn't say which patients a fine-tuned encoder has seen.
        bare = layout.name == "clam" and record.tiles and not recipe.folds
        tensor = [f"pt_files/{stem}.pt"] if bare else []
        return [f"{folder}/{stem}.h5", *tensor]

    def contents(record: SlideRecord) -> Iterator[tuple[str, bytes]]:
        where = one_of("slide_id", [record.slide_id])
        bag = bag_of(rows.to_table(columns=BAG_COLUMNS, filter=where))
        slide = in_pixels(SlideFeatures(record, bag.features, bag.coords), tile_um_of(recipe))
        name, *tensor = names(record)
        yield name, _hdf5_bytes(slide, stems[record.slide_id], recipe, layout)
        yield from ((name, _tensor_bytes(slide)) for name in tensor)

    def differing(record: SlideRecord) -> list[str]:
        pairs = contents(record) if existing.intersection(names(record)) else ()
        return [n for n, content in pairs if n in existing and read_file(f"{out}/{n}") != content]

    def write(record: SlideRecord) -> None:
        for name, content in contents(record):
            write_file(f"{out}/{name}", content)

    listed = [(r.patient_id, stems[r.slide_id] + layout.listed_suffix) for r in records if r.tiles]
    table = csv_bytes(layout.table_columns, listed)
    existing = _files_under(out)
    todo = [r for r in records if settings.overwrite or not existing.issuperset(names(r))]
    with thread_pool() as pool:
        if not settings.overwrite:
            other_table = _TABLE_FILE in existing and read_file(f"{out}/{_TABLE_FILE}") != table
            clash = (
                [_TABLE_FILE]
                if other_table
                else next(filter(None, pool.map(differing, records)), [])
            )
            if clash:
                raise InputError(
                    f"{out!r} already holds a different {clash[0]!r}; "
                    "choose another folder, or pass --overwrite"
                )
        with track("Exporting", total=len(todo), unit="slides") as meter:
            for _ in pool.map(write, todo):
                meter.advance()
    write_file(f"{out}/{_TABLE_FILE}", table)
    ours = {name for record in records for name in names(record)}
    if others := sorted(name for name in existing - ours if name.endswith(FEATURE_SUFFIXES)):
        log.warning("%s also holds files that are not of this export: %s", out, some_of(others))
    return ExportReport(
        features=[features.name],
        layout=layout.name,
        folder=f"{out}/{folder}",
        table=f"{out}/{_TABLE_FILE}",
        slides_done=sum(bool(record.tiles) for record in todo),
        slides_skipped=len(records) - len(todo),
        tiles=sum(record.tiles for record in todo),
        no_tissue=[record.slide_id for record in records if not record.tiles],
        renamed={slide_id: stem for slide_id, stem in stems.items() if stem != slide_id},
    )


def _exportable(slides: Sequence[SlideRecord], settings: ExportSettings) -> list[SlideRecord]:
    if failures := [record.slide_id for record in slides if record.state == "failed"]:
        log.warning("left out, because they failed when they were stored: %s", some_of(failures))
    records = [
        record.model_copy(update={"mpp": record.mpp or settings.slide_mpp})
        for record in slides
        if record.state != "failed"
    ]
    is_stamp = settings.layout == "stamp"
    if stuck := [r.slide_id for r in records if lacks_mpp(r, for_micrometres=is_stamp)]:
        raise InputError(
            f"this layout gives coordinates in {'micrometres' if is_stamp else 'pixels'}, and the "
            f"pixel size of {some_of(stuck)} is unknown; pass --slide-mpp"
        )
    return records


def _safe(name: str) -> str:
    return _UNSAFE.sub("_", name.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")) or "_"


def _stems(slide_ids: Sequence[str]) -> dict[str, str]:
    """A name for each slide's file: in its folder, and distinct where letter case is ignored."""
    alike = Counter(slide_id.casefold() for slide_id in slide_ids)
    return {
        slide_id: slide_id
        if _safe(slide_id) == slide_id and alike[slide_id.casefold()] == 1
        else f"{_safe(slide_id)}-{short_hash(slide_id)[:12]}"
        for slide_id in slide_ids
    }


def _files_under(uri: str) -> set[str]:
    files, path = filesystem(uri)
    if files.get_file_info(path).is_file:
        raise InputError(f"{uri!r} is a file; give a folder to export to")
    return {info.path[len(path) :].lstrip("/") for info in list_files(uri)}


def _hdf5_bytes(slide: SlideFeatures, stem: str, recipe: Recipe, layout: Layout) -> bytes:
    record, scale = slide.record, 1.0
    coords: NDArray[np.number] = slide.coords.astype(np.int64)
    if layout.name == "stamp":
        scale = record.quality.get(COORDS_UNIT_KEY) or record.mpp or 1.0
        single = (coords * scale).astype(np.float32)
        is_exact = np.array_equal(np.rint(single.astype(np.float64) / scale), coords)
        coords = single if is_exact or COORDS_UNIT_KEY in record.quality else coords * scale
    metadata = ExportMetadata(
        stem=stem,
        recipe=recipe,
        slide=record.model_copy(update={"source": "", "stamp": "", "patient_corrected": False}),
        vectors_sha256=vectors_sha256(slide.vectors),
        coords_scale=scale,
    )
    vectors = slide.vectors.astype(np.promote_types(slide.vectors.dtype, layout.dtype), copy=False)
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file[layout.array], file["coords"] = vectors, coords
        layout.annotate(file, record, recipe)
        file.attrs[METADATA_ATTRIBUTE] = metadata.model_dump_json()
    return buffer.getvalue()


def _tensor_bytes(slide: SlideFeatures) -> bytes:
    import torch

    buffer = io.BytesIO()
    torch.save(torch.from_numpy(slide.vectors.astype(np.float32)), buffer)
    return buffer.getvalue()
