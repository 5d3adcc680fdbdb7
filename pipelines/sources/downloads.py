"""Slides whose files are half downloaded, or behind a broken link."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from eigenslide.pipelines.slides.formats import PICTURE_SUFFIXES, SLIDE_SUFFIXES
from eigenslide.pipelines.sources.listing import list_files
from eigenslide.pipelines.sources.records import ABSENT, File, Found
from eigenslide.store.errors import InputError
from eigenslide.store.exchange.listing import FEATURE_SUFFIXES
from eigenslide.store.locations import is_remote
from eigenslide.store.unfinished import (
    CONTROL_SUFFIXES,
    broken_link,
    find_unfinished,
    may_be_wanted,
)


def as_if_finished(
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
    """The same problems, for files that were named one by one."""
    folders = {file.folder for file in files if file.size_bytes <= 0 or _has_control_file(file)}
    problems: dict[str, str] = {}
    for folder in folders:
        with suppress(InputError):  # The folder may be missing too.
            problems |= as_if_finished(list_files(folder, {}, recursive=False), {})[1]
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
