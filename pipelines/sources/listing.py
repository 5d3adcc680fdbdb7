"""What discovery finds, and the files of a source: their sizes, times and a cheap hash of each."""

import errno
import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISDIR
from typing import NamedTuple

from pyarrow import fs

from eigenslide.core.errors import InputError, SlideError
from eigenslide.core.locations import filesystem, is_remote
from eigenslide.core.settings import WorkspaceSettings
from eigenslide.pipelines.slides.formats import PICTURE_SUFFIXES
from eigenslide.store.erased import Admission
from eigenslide.store.layout import Failure
from eigenslide.store.unfinished import broken_link, whole_path

_REQUESTS_AT_ONCE = 32
_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found", "System Volume Information"}

_DIGEST_SAMPLES = 64
_DIGEST_SAMPLE_BYTES = 2**15
_MAX_UNSAMPLED_BYTES = 2**22

ABSENT = -1
"""The size of a file that a manifest or a link names, and that isn't there."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SlideSource:
    """One whole slide or region, or the pre-cut tiles of one slide."""

    slide_id: str
    patient_id: str
    uri: str
    """The file to open, or the folder of the first tile."""
    tile_files: tuple[str, ...] = field(default=(), repr=False)
    tile_coords: tuple[tuple[int, int], ...] | None = field(default=None, repr=False)
    """Each tile's x and y, where the file names hold them."""
    companions: tuple[str, ...] = field(default=(), repr=False)
    """The other files of a slide that has several, such as MRXS or DICOM."""
    mpp: float | None = None
    """The pixel size in µm that the user gave for this very slide."""
    fallback_mpp: float | None = None
    """The one given for a whole cohort, where it must not overrule other scanners' sizes."""
    regions_uri: str | None = None
    stamp: str = ""
    """Changes with the files' sizes and times, the pixel size and the regions file."""


class Rejected(Failure):
    patient_id: str
    """Empty if that is what is unknown."""
    absent_uri: str = ""
    """Its file that isn't there, such as one that is half downloaded."""


@dataclass(frozen=True)
class Sources:
    slides: list[SlideSource]
    """In order of slide id."""
    rejected: list[Rejected]
    """Slides that can't be used."""
    ignored: dict[str, str]
    """Files and folders that are not slides, each with the reason."""
    patients_stated: bool = False
    """A table, a pattern or the folders say who the patients are."""
    folder: str | None = None
    """The source, if that is a folder."""
    admission: Admission | None = None
    """Knows the slides that were left out, or readmitted, after a purge."""

    @property
    def have_regions(self) -> bool:
        return any(slide.regions_uri for slide in self.slides)


class File(NamedTuple):
    uri: str
    size_bytes: int
    modified_ns: int

    @property
    def folder(self) -> str:
        return self.uri.rpartition("/")[0] or "/"

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]


class Stated(NamedTuple):
    """What a manifest or a slide table says about a file."""

    slide_id: str | None = None
    patient_id: str | None = None
    mpp: float | None = None
    regions_uri: str | None = None


class Entry(NamedTuple):
    """A file or folder that the user named."""

    uri: str
    stated: Stated = Stated()
    problem: str | None = None


class Found(NamedTuple):
    """A slide or a tile that has no id yet."""

    file: File
    is_tile: bool = False
    companions: tuple[File, ...] = ()
    name: str | None = None
    """What to call a slide whose file's name means nothing."""
    problem: str | None = None
    stated: Stated = Stated()


class Named(NamedTuple):
    """One slide's file, or all of its tiles, with ids."""

    slide_id: str
    patient_id: str
    found: list[Found]
    problem: str | None = None


def map_requests[T, R](work: Callable[[T], R], items: Iterable[T], *, remote: bool) -> list[R]:
    """Apply `work` to every item, several at once where each waits on the network."""
    if not remote:
        return list(map(work, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(work, items))


def look_up(uri: str) -> File | None:
    """The file at an absolute location, or None for a folder."""
    try:
        if is_remote(uri):
            system, path = filesystem(uri)
            info = system.get_file_info(path)
            return None if info.type == fs.FileType.Directory else _remote_file(uri, info)
        status = Path(uri).stat()
    except FileNotFoundError, NotADirectoryError:
        return File(uri, ABSENT, 0)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.ELOOP:
            return File(uri, ABSENT, 0)
        raise InputError(f"can't reach {uri!r}: {error}") from None
    return None if S_ISDIR(status.st_mode) else File(uri, status.st_size, status.st_mtime_ns)


def _remote_file(uri: str, info: fs.FileInfo) -> File:
    return File(uri, info.size if info.is_file else ABSENT, info.mtime_ns or 0)


def list_folder(folder: str, ignored: dict[str, str], *, recursive: bool = True) -> list[File]:
    """The files under a folder, in order. Hidden ones go to `ignored`."""
    try:
        return sorted(
            (_list_remote if is_remote(folder) else _list_local)(folder, ignored, recursive)
        )
    except OSError as error:
        raise InputError(f"can't list all of {folder!r}: {error}") from None


def _why_skipped(name: str) -> str | None:
    if (name.startswith(".") and not whole_path(name, PICTURE_SUFFIXES)) or name in _SYSTEM_NAMES:
        return "hidden, or made by the operating system"
    # The pictures of masks in a store would otherwise come back as slides.
    if name == WorkspaceSettings.workspace or name.endswith(".lance"):
        return "written by eigenslide"
    return None


def _list_remote(folder: str, ignored: dict[str, str], recursive: bool) -> list[File]:
    system, path = filesystem(folder)
    files = []
    for info in system.get_file_info(fs.FileSelector(path, recursive=recursive)):
        if info.is_file:
            uri = f"s3://{info.path}"
            names = info.path[len(path) :].split("/")
            if reason := next(filter(None, map(_why_skipped, names)), None):
                ignored[uri] = reason
            else:
                files.append(_remote_file(uri, info))
    return files


def _list_local(folder: str, ignored: dict[str, str], recursive: bool) -> list[File]:
    files = []
    seen: dict[tuple[int, int], str] = {}
    pending = [folder]
    while pending:
        current = pending.pop()
        status = Path(current).stat()
        first = seen.setdefault((status.st_dev, status.st_ino), current)
        if first != current:
            ignored[current] = f"the same folder as {first!r}"
            continue
        folders = []
        with os.scandir(current) as entries:
            for entry in entries:
                if (shown := entry.path.encode(errors="replace").decode()) != entry.path:
                    ignored[shown] = "its name is not UTF-8; rename it"
                elif reason := _why_skipped(entry.name):
                    ignored[entry.path] = reason
                elif entry.is_symlink() and broken_link(entry.path):
                    files.append(File(entry.path, ABSENT, 0))
                elif entry.is_dir():
                    folders.append(entry.path)
                elif entry.is_file():
                    status = entry.stat()
                    files.append(File(entry.path, status.st_size, status.st_mtime_ns))
                else:
                    files.append(File(entry.path, ABSENT, 0))
        pending += sorted(folders, reverse=True) if recursive else []
    return files


def content_digest(source: SlideSource) -> str:
    """The content's hash, then `+` and a hash of the pixel size, regions or places applied to it.

    Copies share the first part (`identifiers.content_of`). A file over 4 MB is sampled, so a small
    edit that keeps its size can be missed.
    """
    files = source.tile_files or (source.uri, *source.companions)
    hashes = map_requests(_hash_file, files, remote=len(files) > 1 and is_remote(source.uri))
    content = hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:32]
    applied = (
        source.mpp,
        source.regions_uri and _hash_file(source.regions_uri),
        source.tile_coords and sorted(zip(source.tile_coords, hashes, strict=True)),
    )
    if not any(applied):
        return content
    return f"{content}+{hashlib.sha256(repr(applied).encode()).hexdigest()[:16]}"


def _hash_file(uri: str) -> bytes:
    system, path = filesystem(uri)
    try:
        with system.open_input_file(path) as file:
            size = file.size()
            digest = hashlib.sha256(str(size).encode())
            if size <= _MAX_UNSAMPLED_BYTES:
                digest.update(file.read())
            else:
                for sample in range(_DIGEST_SAMPLES):
                    start = sample * (size - _DIGEST_SAMPLE_BYTES) // (_DIGEST_SAMPLES - 1)
                    digest.update(file.read_at(_DIGEST_SAMPLE_BYTES, start))
    except OSError as error:
        raise SlideError(f"can't read {uri!r}: {error}") from None
    return digest.digest()
