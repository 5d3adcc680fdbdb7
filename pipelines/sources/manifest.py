"""A table that lists slides or tiles, and may say whose they are."""

import math
import posixpath
from collections import defaultdict

from eigenslide.pipelines.sources.kinds import largest_tile_px, slides_or_tiles, sort_out
from eigenslide.pipelines.sources.listing import each, list_files, look_up
from eigenslide.pipelines.sources.multi_file import MULTI_FILE_SUFFIXES, multi_file_slides
from eigenslide.pipelines.sources.records import File, Found, Stated
from eigenslide.store.errors import InputError, some_of
from eigenslide.store.identifiers import patient_id_of, tcga_barcode, without_extension
from eigenslide.store.locations import absolute, is_remote
from eigenslide.store.tables import Table, is_missing, read_table

_PATH = ("path", "slide_path", "file_path", "wsi_path", "tile_path", "image_path", "uri")
_PATH += ("file", "filename", "wsi")
_SLIDE = ("slide_id", "slide", "slide_name")
_PATIENT = ("patient_id", "patient", "case_id", "case", "subject_id", "subject", "participant_id")
_MPP = ("mpp", "slide_mpp", "mpp (µm)", "mpp (um)", "microns_per_pixel", "um_per_px")
_REGIONS = ("regions", "regions_path", "geojson")


def read_manifest(uri: str) -> list[tuple[str, Stated, str | None]]:
    """Each distinct row's absolute location, what it states, and any problem with it."""
    table = read_table(uri, wanted=(*_PATH, *_SLIDE, *_PATIENT, *_MPP, *_REGIONS))
    if table.find(*_PATH) is None:
        raise InputError(
            f"{table.source} is not a manifest: it has no column 'path', only "
            f"{some_of(table.columns, most=12)}; add one that gives each slide's file"
        )
    folder = posixpath.dirname(uri)
    columns = [_cells(table, names) for names in (_PATH, _SLIDE, _PATIENT, _MPP, _REGIONS)]
    names_patients = any(columns[2])
    rows = []
    for index, (path, slide, patient, mpp, regions) in enumerate(zip(*columns, strict=True)):
        if not path:
            raise InputError(f"{table.where(index)} has no path; add it, or remove the row")
        stated = Stated(
            slide or None,
            patient_id_of(patient) or None,
            None if not mpp or is_missing(mpp) else _mpp(mpp, table.where(index)),
            None if not regions or is_missing(regions) else _resolve(regions, folder),
        )
        problem = None
        if names_patients and not patient and not tcga_barcode(path):
            problem = "its row in the manifest has no patient id, though others do; add it"
        rows.append((_resolve(path, folder), stated, problem))
    return list(dict.fromkeys(rows))


def _cells(table: Table, names: tuple[str, ...]) -> list[str]:
    column = table.find(*names)
    return [cell.strip() for cell in table.cells(column)] if column else [""] * len(table)


def _mpp(cell: str, where: str) -> float:
    try:
        mpp = float(cell.replace(",", "."))
    except ValueError:
        mpp = math.nan
    if not 0 < mpp < math.inf:
        raise InputError(f"{where}: mpp is {cell!r}; give µm per pixel as a number, such as 0.25")
    return mpp


def _resolve(path: str, folder: str) -> str:
    path = path.replace("\\", "/")
    if is_remote(path) or path.startswith("~/"):
        return absolute(path)
    scheme, separator, base = ("", "", "") if path.startswith("/") else folder.rpartition("://")
    return scheme + separator + posixpath.normpath(posixpath.join(base, path))


def find_listed(
    rows: list[tuple[str, Stated, str | None]],
    ignored: dict[str, str],
    *,
    tile_px: int,
    has_mpp: bool,
) -> list[Found]:
    """The slides and tiles that the rows name, each with its row's statements."""
    uris = list(dict.fromkeys(uri for uri, _, _ in rows))
    files = dict(zip(uris, each(look_up, uris, remote=any(map(is_remote, uris))), strict=True))
    with_mpp = {uri for uri, stated, _ in rows if has_mpp or stated.mpp}

    found: dict[str, list[Found]] = {}
    single: dict[int, list[File]] = defaultdict(list)
    for uri, file in files.items():
        largest_px = largest_tile_px(tile_px, has_mpp=uri in with_mpp)
        if file is None:
            inside = sort_out(list_files(uri, ignored), ignored, largest_px=largest_px)
            empty = Found(File(uri, 0, 0), problem=f"the folder {uri!r} holds no slides or tiles")
            found[uri] = inside or [empty]
        else:
            single[largest_px].append(file)
    for largest_px, group in single.items():
        found |= {one.file.uri: [one] for one in slides_or_tiles(group, largest_px=largest_px)}
    found |= _with_companions([file for group in single.values() for file in group])
    listed = {
        (one.file, stated): one._replace(stated=stated, problem=one.problem or problem)
        for uri, stated, problem in rows
        for one in found[uri]
    }
    return list(listed.values())


def _with_companions(files: list[File]) -> dict[str, list[Found]]:
    """For each listed file that is part of a slide of several files, that whole slide."""
    parts = [f for f in files if f.size_bytes > 0 and f.uri.lower().endswith(MULTI_FILE_SUFFIXES)]
    nearby = [
        file
        for folder in {part.folder for part in parts}
        for file in list_files(folder, {}, recursive=False)
    ]
    for part in parts:
        if (
            part.uri.lower().endswith(".mrxs")
            and look_up(data := without_extension(part.uri)) is None
        ):
            nearby += list_files(data, {})
    wanted = {part.uri for part in parts}
    return {
        file.uri: [slide]
        for slide in multi_file_slides(sorted(nearby))
        for file in (slide.file, *slide.companions)
        if file.uri in wanted
    }
