"""Local copies of remote slides, for OpenSlide, which reads only from disk.

The processes of a node share one scratch folder. A copy in use is held by a shared lock, which
the system drops if the process dies. Unused copies go when room is needed, the oldest first.
"""

import atexit
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from eigenslide.pipelines.slides.byte_ranges import storage_failure
from eigenslide.pipelines.slides.pixel_size import positive_number
from eigenslide.pipelines.sources.listing import look_up
from eigenslide.pipelines.sources.multi_file import with_companions
from eigenslide.pipelines.sources.records import ABSENT, File, Found
from eigenslide.store.errors import InputError, SlideError
from eigenslide.store.locations import absolute, filesystem, is_remote
from eigenslide.store.workspace import cache_folder

_LIMIT_VARIABLE, _DEFAULT_LIMIT_GB = "EIGENSLIDE_SCRATCH_GB", "50"


@contextmanager
def local_copy(uri: str) -> Iterator[Path]:
    """A path to the slide, with the other files that belong to it in place beside it."""
    if not is_remote(uri):
        yield Path(absolute(uri))
        return
    source_folder, _, name = uri.rpartition("/")
    with ExitStack() as held:
        try:
            files = _files_of(uri)
            copy = _reserve(uri, files, held)
            with _locked(copy / "download", fcntl.LOCK_EX):
                if not (copy / "complete").exists():
                    _download(files, source_folder=source_folder, folder=copy / "files")
                    (copy / "complete").touch()
        except (OSError, InputError) as error:
            raise storage_failure(uri, error) from error
        yield copy / "files" / name


def _files_of(uri: str) -> list[File]:
    file = look_up(uri)
    if file is None or file.size_bytes == ABSENT:
        raise FileNotFoundError(uri)
    (slide,) = with_companions([file]).get(file.uri, [Found(file)])
    return [slide.file, *slide.companions]


def _reserve(uri: str, files: list[File], held: ExitStack) -> Path:
    """Claim room for this version of the files, and lock it until `held` closes."""
    limit_gb = positive_number(os.environ.get(_LIMIT_VARIABLE, _DEFAULT_LIMIT_GB))
    if limit_gb is None:
        raise InputError(f"{_LIMIT_VARIABLE} must be a number of gigabytes over 0")
    size = sum(file.size_bytes for file in files)
    version = repr(sorted(files))
    scratch = _scratch(cache_folder("staged-slides"))
    # The name holds the size, so that a download in progress counts in full.
    copy = scratch / f"{hashlib.sha256(version.encode()).hexdigest()[:32]}-{size}"
    with _locked(scratch / "lock", fcntl.LOCK_EX):
        room_left = limit_gb * 1e9 - size
        if not copy.exists() and (room_left < 0 or _evict(scratch, room_left) > room_left):
            raise SlideError(
                f"slide {uri!r} needs a local copy of {size / 1e9:.2g} GB, and the {limit_gb:g} GB "
                f"of scratch space has no room for it; raise {_LIMIT_VARIABLE}"
            )
        copy.mkdir(exist_ok=True)
        os.utime(copy)
        held.enter_context(_locked(copy / "use", fcntl.LOCK_SH))
    return copy


def _download(files: list[File], *, source_folder: str, folder: Path) -> None:
    for file in files:
        system, path = filesystem(file.uri)
        target = folder / file.uri.removeprefix(f"{source_folder}/")
        target.parent.mkdir(parents=True, exist_ok=True)
        with system.open_input_file(path) as source, target.open("wb") as sink:
            shutil.copyfileobj(source, sink, 16 << 20)


def _evict(scratch: Path, keep_bytes: float) -> int:
    """Remove unused copies until at most `keep_bytes` are left. Returns the bytes left."""
    sizes = {copy: int(copy.name.rpartition("-")[2]) for copy in scratch.glob("*-*")}
    for copy in sorted(sizes, key=lambda copy: copy.stat().st_mtime_ns):
        if sum(sizes.values()) <= keep_bytes:
            break
        try:
            with _locked(copy / "use", fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(copy)
        except BlockingIOError:
            continue
        del sizes[copy]
    return sum(sizes.values())


@cache
def _scratch(folder: Path) -> Path:
    """Slides are patient data: only their user may see the copies, which go at a clean exit."""
    folder.chmod(0o700)

    @atexit.register
    def clear() -> None:
        if folder.exists():
            with _locked(folder / "lock", fcntl.LOCK_EX):
                _evict(folder, 0)

    return folder


@contextmanager
def _locked(path: Path, mode: int) -> Iterator[None]:
    with path.open("a+b") as file:
        fcntl.flock(file, mode)
        yield
