"""Names, sizes and times of files, on disk or in S3."""

import errno
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from stat import S_ISDIR
from typing import TypeVar

from pyarrow import fs

from eigenslide.pipelines.slides.formats import PICTURE_SUFFIXES
from eigenslide.pipelines.sources.records import ABSENT, File
from eigenslide.store.errors import InputError
from eigenslide.store.locations import filesystem, is_remote
from eigenslide.store.settings import WorkspaceSettings
from eigenslide.store.unfinished import broken_link, whole_path

T = TypeVar("T")
R = TypeVar("R")

_REQUESTS_AT_ONCE = 32
_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found", "System Volume Information"}


def each(work: Callable[[T], R], items: Iterable[T], *, remote: bool) -> list[R]:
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
    except (FileNotFoundError, NotADirectoryError):
        return File(uri, ABSENT, 0)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.ELOOP:
            return File(uri, ABSENT, 0)
        raise InputError(f"can't reach {uri!r}: {error}") from None
    return None if S_ISDIR(status.st_mode) else File(uri, status.st_size, status.st_mtime_ns)


def _remote_file(uri: str, info: fs.FileInfo) -> File:
    return File(uri, info.size if info.is_file else ABSENT, info.mtime_ns or 0)


def list_files(folder: str, ignored: dict[str, str], *, recursive: bool = True) -> list[File]:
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
