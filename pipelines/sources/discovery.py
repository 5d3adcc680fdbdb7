"""From a slide, a folder, a manifest or an S3 prefix to slides with ids."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

from eigenslide.core.errors import InputError, SlideError, some_of
from eigenslide.core.identifiers import IdIndex, slide_id_of, tcga_barcode
from eigenslide.core.locations import absolute, is_remote
from eigenslide.core.slide_table import SlideRow, SlideTable, compile_patient_pattern
from eigenslide.core.tables import TABLE_SUFFIXES
from eigenslide.pipelines.slides.formats import PICTURE_SUFFIXES
from eigenslide.pipelines.sources.kinds import (
    classify_files,
    problems_of_listed,
    slides_or_tiles,
    tile_limit_px,
    with_companions,
    with_problems,
)
from eigenslide.pipelines.sources.listing import (
    ABSENT,
    Entry,
    File,
    Found,
    Named,
    Rejected,
    SlideSource,
    Sources,
    Stated,
    content_digest,
    list_folder,
    look_up,
    map_requests,
)
from eigenslide.pipelines.sources.manifest import read_manifest
from eigenslide.pipelines.sources.naming import Naming, tile_coords
from eigenslide.store.erased import Admission
from eigenslide.store.unfinished import whole_path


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
    pattern = None if patient_pattern is None else compile_patient_pattern(patient_pattern)
    table = SlideTable(slide_table)
    uri = absolute(source)
    file = look_up(uri)
    if file and file.size_bytes == ABSENT:
        nothing = f"there is nothing at {source!r}; give a slide, a folder or a manifest"
        raise InputError(problems_of_listed([file]).get(uri, nothing))
    is_manifest = file is not None and uri.lower().endswith(TABLE_SUFFIXES)
    entries = read_manifest(uri) if is_manifest else [Entry(uri)]
    ignored: dict[str, str] = {}
    found = _find_listed(entries, ignored, tile_px=tile_px, has_mpp=slide_mpp is not None)
    if not found or (file is None and found[0].file.uri == uri):
        others = f", only {some_of(map(posixpath.basename, ignored))}" if ignored else ""
        raise InputError(f"{source!r} holds no slides or tiles{others}; check the path")

    if file and found[0].is_tile and not is_manifest:
        found = [found[0]._replace(stated=Stated(slide_id=slide_id_of(found[0].file.name)))]
    if slide_table:
        found = _with_slide_table(found, table, has_rule=bool(pattern or patient_folders))
    root = _common_folder([one.file.folder for one in found], file.folder) if file else uri
    named = Naming(root, pattern, patient_folders).name(sorted(found, key=lambda one: one.file))
    outlines = _find_regions(named, regions)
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


def without_erased(sources: Sources, admission: Admission) -> Sources:
    """Leave out the slides that a purge erased."""

    def admits(slide: SlideSource) -> bool:
        return admission.admits(slide.slide_id, slide.patient_id, lambda: _digest(slide))

    with ThreadPoolExecutor() as pool:
        verdicts = list(pool.map(admits, sources.slides))
    slides = [slide for slide, verdict in zip(sources.slides, verdicts, strict=True) if verdict]
    rejected = [r for r in sources.rejected if admission.admits(r.slide_id, r.patient_id)]
    admission.log_left_out()
    return replace(sources, slides=slides, rejected=rejected, admission=admission)


def _digest(slide: SlideSource) -> str:
    try:
        return content_digest(slide)
    except SlideError:  # The job will say what is wrong with it.
        return ""


def _find_listed(
    entries: list[Entry],
    ignored: dict[str, str],
    *,
    tile_px: int,
    has_mpp: bool,
) -> list[Found]:
    """The slides and tiles that the entries name, each with its entry's statements."""
    entries = list(map(_under_final_name, entries))
    uris = list(dict.fromkeys(uri for uri, _, _ in entries))
    files = dict(
        zip(uris, map_requests(look_up, uris, remote=any(map(is_remote, uris))), strict=True)
    )
    with_mpp = {uri for uri, stated, _ in entries if has_mpp or stated.mpp}

    found: dict[str, list[Found]] = {}
    single: dict[int, list[File]] = defaultdict(list)
    for uri, file in files.items():
        max_tile_px = tile_limit_px(tile_px, has_mpp=uri in with_mpp)
        if file is None:
            inside = classify_files(list_folder(uri, ignored), ignored, max_tile_px=max_tile_px)
            empty = Found(File(uri, 0, 0), problem=f"the folder {uri!r} holds no slides or tiles")
            found[uri] = inside or [empty]
        else:
            single[max_tile_px].append(file)
    for max_tile_px, group in single.items():
        found |= {one.file.uri: [one] for one in slides_or_tiles(group, max_tile_px=max_tile_px)}
    named = [file for group in single.values() for file in group]
    found |= with_companions(named)
    problems = problems_of_listed(named)
    found |= {file.uri: with_problems(found[file.uri], problems) for file in named}
    listed = {
        (one.file, stated): one._replace(stated=stated, problem=one.problem or problem)
        for uri, stated, problem in entries
        for one in found[uri]
    }
    return list(listed.values())


def _under_final_name(entry: Entry) -> Entry:
    whole = whole_path(entry.uri, PICTURE_SUFFIXES)
    return entry._replace(uri=whole) if whole and look_up(entry.uri) else entry


def _with_slide_table(found: list[Found], table: SlideTable, *, has_rule: bool) -> list[Found]:
    """The table outranks a manifest. `has_rule`: a pattern or folders cover the other slides."""
    row_of = cache(table.row)

    def listed(one: Found) -> Found:
        slide_id, patient_id, mpp, _ = one.stated
        name = slide_id or _slide_name(one)
        row = row_of(name)
        if one.is_tile and row != SlideRow() and not tcga_barcode(name):
            slide_id = name
        patient_id, problem = row.patient_id or patient_id, one.problem
        if table.lists_patients and not (patient_id or has_rule or tcga_barcode(one.file.uri)):
            problem = problem or f"the slide table gives {name!r} no patient; add a row for it"
        stated = one.stated._replace(slide_id=slide_id, patient_id=patient_id, mpp=row.mpp or mpp)
        return one._replace(stated=stated, problem=problem)

    return list(map(listed, found))


def _slide_name(one: Found) -> str:
    """Pre-cut tiles go by the barcode in their names, or else by their folder."""
    if not one.is_tile:
        return one.name or one.file.name
    barcode = tcga_barcode(one.file.name)
    return (barcode.slide or barcode.patient) if barcode else one.file.folder.rpartition("/")[2]


def _find_regions(slides: Sequence[Named], regions: str | None) -> dict[str, File | str]:
    """For each slide id, its regions file or why it has none. Empty when no regions are given.

    Regions are part of the recipe, so once one slide has them every slide needs them.
    """
    stated = {s.slide_id: uri for s in slides if (uri := s.found[0].stated.regions_uri)}
    if regions is None and not stated:
        return {}
    files = map_requests(look_up, stated.values(), remote=any(map(is_remote, stated.values())))
    found: dict[str, File | str] = {
        slide_id: file if file and file.size_bytes > 0 else f"there is no regions file at {uri!r}"
        for (slide_id, uri), file in zip(stated.items(), files, strict=True)
    }
    rest = [slide for slide in slides if slide.slide_id not in found]
    if regions is None:
        found |= {s.slide_id: "its row in the manifest has no regions file; add one" for s in rest}
    else:
        found |= _regions_from_option(rest, absolute(regions))
    cut = "regions can't be applied to pre-cut tiles; embed the tiles without regions"
    return found | {slide.slide_id: cut for slide in slides if slide.found[0].is_tile}


def _regions_from_option(slides: Sequence[Named], uri: str) -> dict[str, File | str]:
    file = look_up(uri)
    if file and file.size_bytes == ABSENT:
        raise InputError(f"there are no regions at {uri!r}; give a folder of GeoJSON files")
    if file and len(slides) == 1:
        return {slides[0].slide_id: file}
    by_name: dict[str, list[File]] = {}
    for one in [file] if file else list_folder(uri, {}):
        stem, _, suffix = one.name.rpartition(".")
        if suffix.lower() in ("geojson", "json"):
            by_name.setdefault(stem, []).append(one)
    index = IdIndex(by_name)
    found: dict[str, File | str] = {}
    for slide in slides:
        names = index.candidates(slide.slide_id) or index.candidates(slide.found[0].file.name)
        files = [one for name in names for one in by_name[name]]
        if len(files) == 1:
            found[slide.slide_id] = files[0]
        elif files:
            found[slide.slide_id] = f"it has several regions files, {some_of(f.uri for f in files)}"
        else:
            found[slide.slide_id] = f"no regions file in {uri!r}; add {slide.slide_id}.geojson"
    return found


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
