"""Slides that are made of several files: MRXS, Hamamatsu VMS and VMU, and DICOM."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from eigenslide.pipelines.sources.downloads import as_if_finished, with_problems
from eigenslide.pipelines.sources.listing import each, list_files, look_up
from eigenslide.pipelines.sources.records import File, Found
from eigenslide.store.identifiers import without_extension
from eigenslide.store.locations import filesystem, is_remote

MULTI_FILE_SUFFIXES = (".dcm", ".mrxs", ".vms", ".vmu")


def multi_file_slides(files: Sequence[File]) -> list[Found]:
    """The slides of several files within a sorted listing."""
    slides = []
    dicoms: dict[str, list[File]] = defaultdict(list)
    for file in files:
        name = file.uri.lower()
        if not name.endswith(MULTI_FILE_SUFFIXES) or file.size_bytes <= 0:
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
        one for found in each(_series, dicoms.values(), remote=remote) for one in found
    ]


def with_companions(files: list[File]) -> dict[str, list[Found]]:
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
    nearby, problems = as_if_finished(nearby, {})
    wanted = {part.uri for part in parts}
    return {
        file.uri: [slide]
        for slide in with_problems(multi_file_slides(nearby), problems)
        for file in (slide.file, *slide.companions)
        if file.uri in wanted
    }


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
