"""Telling slides, regions, pre-cut tiles and unfinished downloads apart, opening few files."""

import io
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from eigenslide.core.errors import InputError
from eigenslide.core.identifiers import without_extension
from eigenslide.core.locations import filesystem, is_remote
from eigenslide.pipelines.slides.formats import IMAGE_SUFFIXES, PICTURE_SUFFIXES, SLIDE_SUFFIXES
from eigenslide.pipelines.sources.listing import (
    ABSENT,
    File,
    Found,
    list_folder,
    look_up,
    map_requests,
)
from eigenslide.store.exchange.listing import FEATURE_SUFFIXES
from eigenslide.store.unfinished import (
    CONTROL_SUFFIXES,
    broken_link,
    find_unfinished,
    may_be_wanted,
)

_MULTI_FILE_SUFFIXES = (".dcm", ".mrxs", ".vms", ".vmu")

_MAX_USUAL_TILE_PX = 512

_UNREADABLE_PROBES = 8
_PREVIEW = re.compile(r"([-_. ](thumb(nail)?|mask|label|macro|overview|preview))?$", re.IGNORECASE)


def tile_limit_px(tile_px: int, *, has_mpp: bool) -> int:
    """The side of the largest image that is one tile. A larger one is a region to cut up."""
    return 2 * tile_px - 1 if has_mpp else max(2 * tile_px - 1, _MAX_USUAL_TILE_PX)


def classify_files(
    files: Sequence[File], ignored: dict[str, str], *, max_tile_px: int
) -> list[Found]:
    """The slides and tiles in a sorted listing. Everything else goes to `ignored`."""
    files, problems = _as_if_finished(files, ignored)
    several = _multi_file_slides(files)
    claimed = {file.uri for slide in several for file in (slide.file, *slide.companions)}
    images = []
    for file in files:
        if file.uri in claimed:
            continue
        if file.uri.lower().endswith(PICTURE_SUFFIXES) or file.uri in problems:
            images.append(file)
        else:
            ignored[file.uri] = "not a known kind of slide or image"
    found = _without_previews(several + slides_or_tiles(images, max_tile_px=max_tile_px), ignored)
    return with_problems(found, problems)


def slides_or_tiles(files: Sequence[File], *, max_tile_px: int) -> list[Found]:
    """Decide for each file. Only plain images that are small enough to be tiles are in doubt."""
    max_bytes = 8 * max_tile_px**2 + 2**20
    found = []
    alike: dict[tuple[str, str], list[File]] = defaultdict(list)
    for file in files:
        suffix = file.uri[file.uri.rfind(".") :].lower()
        if suffix in IMAGE_SUFFIXES and file.size_bytes <= max_bytes:
            alike[file.folder, suffix].append(file)
        else:
            found.append(Found(file))
    groups = map_requests(
        lambda group: _bisect(sorted(group, key=lambda file: file.size_bytes), max_tile_px),
        alike.values(),
        remote=any(is_remote(folder) for folder, _ in alike),
    )
    return found + [one for group in groups for one in group]


def _bisect(by_size: list[File], max_tile_px: int) -> list[Found]:
    """If a folder's smallest and largest image are of one kind, so are those between them."""
    present = [file for file in by_size if file.size_bytes > 0]
    smallest = _first_verdict(present[:_UNREADABLE_PROBES], max_tile_px)
    largest = (
        _first_verdict(present[: -_UNREADABLE_PROBES - 1 : -1], max_tile_px)
        if present[1:]
        else None
    )
    if smallest is None or largest is None or smallest == largest:
        return [Found(file, is_tile=bool(smallest or largest)) for file in by_size]
    half = len(by_size) // 2
    return _bisect(by_size[:half], max_tile_px) + _bisect(by_size[half:], max_tile_px)


def _first_verdict(files: list[File], max_tile_px: int) -> bool | None:
    verdicts = (_is_tile(file, max_tile_px) for file in files)
    return next((verdict for verdict in verdicts if verdict is not None), None)


def _is_tile(file: File, max_tile_px: int) -> bool | None:
    """None if the header can't be read. A TIFF that is tiled, or has levels, is a slide."""
    system, path = filesystem(file.uri)
    try:
        with io.BufferedReader(system.open_input_file(path)) as stream:
            if file.uri.lower().endswith((".tif", ".tiff")):
                from tifffile import TiffFile

                with TiffFile(stream) as tiff:
                    page = tiff.pages.first
                    is_plain = not (page.is_tiled or page.subifds or page.is_svs)
                    return is_plain and max(page.imagewidth, page.imagelength) <= max_tile_px
            from PIL import Image

            return max(Image.open(stream).size) <= max_tile_px
    except Exception:  # A damaged file can fail in any way. Its reader will say how.
        return None


def _without_previews(found: list[Found], ignored: dict[str, str]) -> list[Found]:
    """Drop the thumbnails, labels and masks that scanners and tools leave around whole slides."""
    whole = [
        one.file
        for one in found
        if not one.is_tile
        and not (one.file.size_bytes == ABSENT and one.file.uri.lower().endswith(IMAGE_SUFFIXES))
        and one.file.uri.lower().endswith(SLIDE_SUFFIXES)
    ]
    if not whole:
        return found
    stems = {without_extension(file.name): file for file in whole}
    folders = {file.folder for file in whole}
    kept = []
    for one in found:
        file = one.file
        stem = without_extension(file.name)
        slide = stems.get(base := _PREVIEW.sub("", stem, count=1))
        is_picture = one.is_tile or not file.uri.lower().endswith(SLIDE_SUFFIXES)
        if slide and (is_picture or (base != stem and file.uri.lower().endswith(IMAGE_SUFFIXES))):
            ignored[file.uri] = f"a picture of the slide {slide.name!r}"
        elif one.is_tile and file.folder in folders:
            ignored[file.uri] = "a small image among slides; keep pre-cut tiles in another folder"
        else:
            kept.append(one)
    return kept


def with_companions(files: list[File]) -> dict[str, list[Found]]:
    """For each listed file that is part of a slide of several files, that whole slide."""
    parts = [f for f in files if f.size_bytes > 0 and f.uri.lower().endswith(_MULTI_FILE_SUFFIXES)]
    nearby = [
        file
        for folder in {part.folder for part in parts}
        for file in list_folder(folder, {}, recursive=False)
    ]
    for part in parts:
        if (
            part.uri.lower().endswith(".mrxs")
            and look_up(data := without_extension(part.uri)) is None
        ):
            nearby += list_folder(data, {})
    nearby, problems = _as_if_finished(nearby, {})
    wanted = {part.uri for part in parts}
    return {
        file.uri: [slide]
        for slide in with_problems(_multi_file_slides(nearby), problems)
        for file in (slide.file, *slide.companions)
        if file.uri in wanted
    }


def _multi_file_slides(files: Sequence[File]) -> list[Found]:
    """The slides of several files within a sorted listing."""
    slides = []
    dicoms: dict[str, list[File]] = defaultdict(list)
    for file in files:
        name = file.uri.lower()
        if not name.endswith(_MULTI_FILE_SUFFIXES) or file.size_bytes <= 0:
            continue
        stem = without_extension(file.uri)
        if name.endswith(".dcm"):
            dicoms[file.folder].append(file)
        elif name.endswith(".mrxs"):
            data = _starting_with(files, f"{stem}/")
            problem = None if data else f"its data folder {stem!r} is missing; copy it too"
            slides.append(Found(file, companions=data, problem=problem))
        else:
            parts = (part for mark in "._(" for part in _starting_with(files, stem + mark))
            data = tuple(p for p in parts if p.uri.lower().endswith((".jpg", ".ngr", ".opt")))
            slides.append(Found(file, companions=data))
    remote = any(map(is_remote, dicoms))
    return slides + [
        one for found in map_requests(_series, dicoms.values(), remote=remote) for one in found
    ]


def _starting_with(files: Sequence[File], prefix: str) -> tuple[File, ...]:
    start = bisect_left(files, prefix, key=lambda file: file.uri)
    following = (files[index] for index in range(start, len(files)))
    return tuple(takewhile(lambda file: file.uri.startswith(prefix), following))


def _series(folder: list[File]) -> list[Found]:
    """One slide for each series in a folder, opened through its largest file."""
    if len(folder) == 1:
        return [Found(folder[0])]
    series: dict[str, list[File]] = defaultdict(list)
    for file in sorted(folder, key=lambda file: -file.size_bytes):
        series[_series_uid(file) or file.uri].append(file)
    # Scanners give the files of every series the same names, and tell series apart by folder.
    name = folder[0].folder.rpartition("/")[2] if len(series) == 1 else None
    return [Found(first, companions=tuple(rest), name=name) for first, *rest in series.values()]


def _series_uid(file: File) -> str | None:
    from pydicom import dcmread

    system, path = filesystem(file.uri)
    try:
        with system.open_input_file(path) as stream:
            header = dcmread(stream, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"])
        return str(header.SeriesInstanceUID)
    except Exception:  # A damaged file can fail in any way. Alone, it is refused when opened.
        return None


def _as_if_finished(
    files: Sequence[File], ignored: dict[str, str]
) -> tuple[list[File], dict[str, str]]:
    """A listing with each download under its final name, and what is wrong with which file.

    A slide thus fails under the id and the patient that it will have once it is whole.
    """
    whole_of, problems = find_unfinished({f.uri: f.size_bytes for f in files}, PICTURE_SUFFIXES)
    for file in files:
        if file.size_bytes == ABSENT and may_be_wanted(file.uri) and (why := broken_link(file.uri)):
            problems.setdefault(whole_of.get(file.uri, file.uri), why)
    problems = {uri: why for uri, why in problems.items() if not uri.endswith(FEATURE_SUFFIXES)}
    for leftover, whole in whole_of.items():
        if whole not in problems:
            ignored[leftover] = "left over from a download"
    rest = [file for file in files if file.uri not in whole_of and file.uri not in problems]
    return sorted([*rest, *(File(uri, ABSENT, 0) for uri in problems)]), problems


def problems_of_listed(files: Sequence[File]) -> dict[str, str]:
    """Which of some files, named one by one, are half downloaded or behind a broken link."""
    folders = {file.folder for file in files if file.size_bytes <= 0 or _has_control_file(file)}
    problems: dict[str, str] = {}
    for folder in folders:
        with suppress(InputError):  # The folder may be missing too.
            problems |= _as_if_finished(list_folder(folder, {}, recursive=False), {})[1]
    return problems


def with_problems(found: list[Found], problems: Mapping[str, str]) -> list[Found]:
    """A slide fails if any of its files does. An absent DICOM file may be of any series by it."""
    if not problems:
        return found
    dicoms = {uri.rpartition("/")[0]: why for uri, why in problems.items() if _is_dicom(uri)}
    series = {o.file.folder for o in found if _is_dicom(o.file.uri) and o.file.uri not in problems}
    marked = []
    for one in found:
        own = (problems.get(file.uri) for file in (one.file, *one.companions))
        problem = next(filter(None, own), None)
        if _is_dicom(one.file.uri) and one.file.folder in series:
            if one.file.uri in problems:
                continue
            problem = problem or dicoms.get(one.file.folder)
        marked.append(one._replace(problem=problem or one.problem))
    return marked


def _is_dicom(uri: str) -> bool:
    return uri.lower().endswith(".dcm")


def _has_control_file(file: File) -> bool:
    if is_remote(file.uri) or not file.uri.lower().endswith(SLIDE_SUFFIXES):
        return False
    return any(Path(file.uri + suffix).exists() for suffix in CONTROL_SUFFIXES)
