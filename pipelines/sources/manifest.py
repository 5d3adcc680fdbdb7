"""A table that lists slides or tiles, and may say whose they are."""

import posixpath

from eigenslide.core.errors import InputError, some_of
from eigenslide.core.identifiers import patient_id_of, tcga_barcode
from eigenslide.core.locations import absolute, is_remote
from eigenslide.core.slide_table import MPP_COLUMNS, PATIENT_COLUMNS, mpp_in
from eigenslide.core.tables import Table, is_missing, read_table
from eigenslide.pipelines.sources.listing import ABSENT, Entry, Stated, look_up

_PATH = (
    "path",
    "slide_path",
    "file_path",
    "wsi_path",
    "tile_path",
    "image_path",
    "uri",
    "file",
    "filename",
    "wsi",
)
_SLIDE = ("slide_id", "slide", "slide_name")
_REGIONS = ("regions", "regions_path", "geojson")
_GDC = ("id", "filename", "md5")


def read_manifest(uri: str) -> list[Entry]:
    """The distinct rows, with their paths made absolute."""
    table = read_table(uri, wanted=(*_PATH, *_SLIDE, *PATIENT_COLUMNS, *MPP_COLUMNS, *_REGIONS))
    if table.find(*_PATH) is None:
        raise InputError(
            f"{table.source} is not a manifest: it has no column 'path', only "
            f"{some_of(table.columns, most=12)}; add one that gives each slide's file"
        )
    folder = posixpath.dirname(uri)
    columns = [
        _cells(table, names) for names in (_PATH, _SLIDE, PATIENT_COLUMNS, MPP_COLUMNS, _REGIONS)
    ]
    if all(map(table.find, _GDC)):
        columns[0] = _as_downloaded(columns[0], _cells(table, ("id",)), folder)
    names_patients = any(columns[2])
    rows = []
    for index, (path, slide, patient, mpp, regions) in enumerate(zip(*columns, strict=True)):
        if not path:
            raise InputError(f"{table.where(index)} has no path; add it, or remove the row")
        stated = Stated(
            slide or None,
            patient_id_of(patient) or None,
            mpp_in(mpp, table.where(index)),
            None if not regions or is_missing(regions) else _resolve(regions, folder),
        )
        problem = None
        if names_patients and not patient and not tcga_barcode(path):
            problem = "its row in the manifest has no patient id, though others do; add it"
        rows.append(Entry(_resolve(path, folder), stated, problem))
    return list(dict.fromkeys(rows))


def _as_downloaded(names: list[str], ids: list[str], folder: str) -> list[str]:
    """gdc-client puts each file of its manifest in a folder named for the file's id."""
    return [
        name if _is_there(_resolve(name, folder)) else posixpath.join(file_id, name)
        for name, file_id in zip(names, ids, strict=True)
    ]


def _is_there(uri: str) -> bool:
    file = look_up(uri)
    return file is None or file.size_bytes != ABSENT


def _cells(table: Table, names: tuple[str, ...]) -> list[str]:
    column = table.find(*names)
    return [cell.strip() for cell in table.cells(column)] if column else [""] * len(table)


def _resolve(path: str, folder: str) -> str:
    path = path.replace("\\", "/")
    if is_remote(path) or path.startswith("~/"):
        return absolute(path)
    scheme, separator, base = ("", "", "") if path.startswith("/") else folder.rpartition("://")
    return scheme + separator + posixpath.normpath(posixpath.join(base, path))
