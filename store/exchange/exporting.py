"""The verb `export`."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from pyarrow import fs

from eigenslide.store import layout as store_layout
from eigenslide.store.errors import InputError, some_of
from eigenslide.store.exchange import places
from eigenslide.store.exchange.ingest import Slide, threads
from eigenslide.store.exchange.layouts import LAYOUTS, encoder_of, tile_um_of
from eigenslide.store.exchange.listing import FEATURE_SUFFIXES
from eigenslide.store.exchange.settings import ExportSettings
from eigenslide.store.exchange.writing import hdf5_bytes, tensor_bytes
from eigenslide.store.feature_store import FeatureStore
from eigenslide.store.locations import absolute, filesystem, read_file, write_file
from eigenslide.store.progress import track
from eigenslide.store.recipe import Frozen
from eigenslide.store.records import SlideRecord
from eigenslide.store.settings import verb
from eigenslide.store.tables import csv_bytes
from eigenslide.store.workspace import Workspace

log = logging.getLogger(__name__)

TABLE = "slides.csv"
_UNSAFE = re.compile(r"^\W|[^\w .,()+=@'%#-]|[. ]$")
_LONGEST_STEM_BYTES = 200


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
    features = FeatureStore(Workspace.of(settings).store_uri).open(settings.features, settings.tag)
    rows, recipe, layout = features.table(), features.recipe, LAYOUTS[settings.layout]
    records = _exportable(features.slides(), settings)
    stems = _stems([record.slide_id for record in records])
    out = absolute(settings.out)
    folder = layout.folder.format(encoder=_safe(encoder_of(recipe).rpartition("/")[2]))

    def names(record: SlideRecord) -> list[str]:
        stem = stems[record.slide_id]
        # A bare tensor couldn't say which patients a fine-tuned encoder has seen.
        bare = layout.name == "clam" and record.tiles and not recipe.folds
        tensor = [f"pt_files/{stem}.pt"] if bare else []
        return [f"{folder}/{stem}.h5", *tensor]

    def contents(record: SlideRecord) -> Iterator[tuple[str, bytes]]:
        where = store_layout.one_of("slide_id", [record.slide_id])
        bag = store_layout.bag_of(rows.to_table(columns=store_layout.BAG_COLUMNS, filter=where))
        slide = places.in_pixels(Slide(record, bag.features, bag.coords), tile_um_of(recipe))
        name, *tensor = names(record)
        yield name, hdf5_bytes(slide, stems[record.slide_id], recipe, layout)
        yield from ((name, tensor_bytes(slide)) for name in tensor)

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
    with threads() as pool:
        if not settings.overwrite:
            other_table = TABLE in existing and read_file(f"{out}/{TABLE}") != table
            clash = [TABLE] if other_table else next(filter(None, pool.map(differing, records)), [])
            if clash:
                raise InputError(
                    f"{out!r} already holds a different {clash[0]!r}; "
                    "choose another folder, or pass --overwrite"
                )
        with track("Exporting", total=len(todo), unit="slides") as meter:
            for _ in pool.map(write, todo):
                meter.advance()
    write_file(f"{out}/{TABLE}", table)
    ours = {name for record in records for name in names(record)}
    if others := sorted(name for name in existing - ours if name.endswith(FEATURE_SUFFIXES)):
        log.warning("%s also holds files that are not of this export: %s", out, some_of(others))
    return ExportReport(
        features=[features.name],
        layout=layout.name,
        folder=f"{out}/{folder}",
        table=f"{out}/{TABLE}",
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
    if stuck := [r.slide_id for r in records if places.lacks_mpp(r, for_micrometres=is_stamp)]:
        raise InputError(
            f"this layout gives coordinates in {'micrometres' if is_stamp else 'pixels'}, and the "
            f"pixel size of {some_of(stuck)} is unknown; pass --slide-mpp"
        )
    return records


def _safe(name: str) -> str:
    return _UNSAFE.sub("_", name.encode()[:_LONGEST_STEM_BYTES].decode(errors="ignore")) or "_"


def _stems(slide_ids: Sequence[str]) -> dict[str, str]:
    """A name for each slide's file: in its folder, and distinct where letter case is ignored."""
    alike = Counter(slide_id.casefold() for slide_id in slide_ids)
    return {
        slide_id: slide_id
        if _safe(slide_id) == slide_id and alike[slide_id.casefold()] == 1
        else f"{_safe(slide_id)}-{store_layout.short_hash(slide_id)[:12]}"
        for slide_id in slide_ids
    }


def _files_under(uri: str) -> set[str]:
    files, path = filesystem(uri)
    if files.get_file_info(path).is_file:
        raise InputError(f"{uri!r} is a file; give a folder to export to")
    found = files.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
    return {info.path[len(path) :].lstrip("/") for info in found if info.is_file}
