"""From a slide, a folder, a manifest or an S3 prefix to slides with ids."""

import hashlib
import posixpath

from eigenslide.pipelines.sources.downloads import problems_of_listed
from eigenslide.pipelines.sources.entries import find_listed
from eigenslide.pipelines.sources.listed import with_slide_table
from eigenslide.pipelines.sources.listing import look_up
from eigenslide.pipelines.sources.manifest import read_manifest
from eigenslide.pipelines.sources.names import tile_coords
from eigenslide.pipelines.sources.naming import Naming
from eigenslide.pipelines.sources.records import (
    ABSENT,
    Entry,
    File,
    Named,
    Rejected,
    SlideSource,
    Sources,
    Stated,
)
from eigenslide.pipelines.sources.regions import find_regions
from eigenslide.store.errors import InputError, some_of
from eigenslide.store.identifiers import slide_id_of
from eigenslide.store.locations import absolute
from eigenslide.store.slide_facts import compile_pattern
from eigenslide.store.slide_table import SlideTable
from eigenslide.store.tables import TABLE_SUFFIXES


def discover(
    source: str,
    *,
    slide_mpp: float | None = None,
    slide_table: str | None = None,
    patient_pattern: str | None = None,
    patient_folders: bool = False,
    regions: str | None = None,
    tile_px: int = 224,
) -> Sources:
    """List the slides in `source`. No whole slide is opened, and few tiles are."""
    if patient_pattern is not None and patient_folders:
        raise InputError("pass --patient-pattern or --patient-folders, not both")
    pattern = None if patient_pattern is None else compile_pattern(patient_pattern)
    table = SlideTable(slide_table)
    uri = absolute(source)
    file = look_up(uri)
    if file and file.size_bytes == ABSENT:
        nothing = f"there is nothing at {source!r}; give a slide, a folder or a manifest"
        raise InputError(problems_of_listed([file]).get(uri, nothing))
    is_manifest = file is not None and uri.lower().endswith(TABLE_SUFFIXES)
    entries = read_manifest(uri) if is_manifest else [Entry(uri)]
    ignored: dict[str, str] = {}
    found = find_listed(entries, ignored, tile_px=tile_px, has_mpp=slide_mpp is not None)
    if not found or (file is None and found[0].file.uri == uri):
        others = f", only {some_of(map(posixpath.basename, ignored))}" if ignored else ""
        raise InputError(f"{source!r} holds no slides or tiles{others}; check the path")

    if file and found[0].is_tile and not is_manifest:
        found = [found[0]._replace(stated=Stated(slide_id=slide_id_of(found[0].file.name)))]
    if slide_table:
        found = with_slide_table(found, table, has_rule=bool(pattern or patient_folders))
    root = _common_folder([one.file.folder for one in found], file.folder) if file else uri
    named = Naming(root, pattern, patient_folders).name(sorted(found, key=lambda one: one.file))
    outlines = find_regions(named, regions)
    slides, rejected = [], []
    for slide in sorted(named, key=lambda slide: slide.slide_id):
        outline = outlines.get(slide.slide_id)
        if problem := _problem(slide):
            rejected.append(_rejected(slide, problem))
        elif isinstance(outline, str):
            rejected.append(_rejected(slide, outline))
        else:
            slides.append(_source(slide, slide_mpp, outline, alone=bool(file) and not is_manifest))
    stated = bool(pattern or patient_folders or any(one.stated.patient_id for one in found))
    return Sources(
        slides,
        rejected,
        dict(sorted(ignored.items())),
        patients_stated=stated,
        folder=None if file else uri,
    )


def _common_folder(folders: list[str], beside: str) -> str:
    """The manifest's folder if all files lie under it, else the deepest folder that holds all."""
    folders = [f"{folder}/" for folder in set(folders)]
    if all(folder.startswith(f"{beside}/") for folder in folders):
        return beside
    return posixpath.commonprefix(folders).rpartition("/")[0]


def _problem(slide: Named) -> str | None:
    """Why a slide can't be used. An empty tile among others is left for its reader to count."""
    if problem := slide.problem or next(filter(None, (one.problem for one in slide.found)), None):
        return problem
    if absent := [one.file.uri for one in slide.found if one.file.size_bytes == ABSENT]:
        return f"there is no file {some_of(absent, most=2)}; check the path"
    if not any(one.file.size_bytes for one in slide.found):
        return f"the file {slide.found[0].file.uri!r} is empty; copy it again"
    return None


def _rejected(slide: Named, reason: str) -> Rejected:
    absent = next((one.file.uri for one in slide.found if one.file.size_bytes == ABSENT), "")
    return Rejected(
        slide_id=slide.slide_id, patient_id=slide.patient_id, reason=reason, absent_uri=absent
    )


def _source(
    slide: Named, slide_mpp: float | None, regions: File | None, *, alone: bool
) -> SlideSource:
    first = slide.found[0]
    files = [one.file for one in slide.found]
    if first.is_tile:
        coords = tile_coords([file.name for file in files])
        return SlideSource(
            slide_id=slide.slide_id,
            patient_id=slide.patient_id,
            uri=first.file.folder,
            tile_files=tuple(file.uri for file in files),
            tile_coords=coords,
            stamp=_stamp(files, coords),
        )
    mpp = first.stated.mpp or (slide_mpp if alone else None)
    return SlideSource(
        slide_id=slide.slide_id,
        patient_id=slide.patient_id,
        uri=first.file.uri,
        companions=tuple(file.uri for file in first.companions),
        mpp=mpp,
        fallback_mpp=None if mpp else slide_mpp,
        regions_uri=regions.uri if regions else None,
        stamp=_stamp([*files, *first.companions, *([regions] if regions else [])], mpp),
    )


def _stamp(files: list[File], applied: object) -> str:
    """Paths are left out, so that a folder can move without its slides being embedded again."""
    facts = ([(file.size_bytes, file.modified_ns) for file in files], applied)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
