"""Reading slides from disk or S3: in byte ranges, or as a local copy for OpenSlide."""

import atexit
import fcntl
import hashlib
import io
import os
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from eigenslide.core.errors import InputError, SlideError
from eigenslide.core.locations import absolute, filesystem, is_remote
from eigenslide.core.settings import cache_folder
from eigenslide.pipelines.slides.formats import positive_number
from eigenslide.pipelines.sources.kinds import with_companions
from eigenslide.pipelines.sources.listing import ABSENT, File, Found, look_up

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

Span = tuple[int, int]
"""An offset and a length, in bytes."""

_MAX_REQUEST_BYTES = 4 << 20
# Unwanted bytes between two spans are read too, where that is cheaper than another request.
_LOCAL_GAP_BYTES, _REMOTE_GAP_BYTES = 4 << 10, 256 << 10
_REQUESTS_IN_FLIGHT = 8

_LIMIT_VARIABLE, _DEFAULT_LIMIT_GB = "EIGENSLIDE_SCRATCH_GB", "50"


class RangeFile(io.RawIOBase):
    """A file for parsers to seek in, and for any number of threads to read spans from."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.failure: SlideError | None = None
        """The last failure of the storage, kept because parsers take any error for corruption."""
        self._position = 0
        system, path = filesystem(uri)
        try:
            self._file = system.open_input_file(path)
            self.size: int = self._file.size()
        except FileNotFoundError:
            raise SlideError(f"slide {uri!r} doesn't exist; check the path") from None
        except OSError as error:
            raise storage_failure(uri, error) from error

    def read_at(self, offset: int, length: int) -> bytes:
        """Fewer bytes than asked for where the file ends."""
        length = min(length, self.size - offset)
        if length <= 0:
            return b""
        try:
            data: bytes = self._file.read_at(length, offset)
            if len(data) < length:
                raise OSError("it shrank while it was being read")
        except OSError as error:
            self.failure = storage_failure(self.uri, error)
            raise self.failure from error
        return data

    def read_spans(self, spans: Sequence[Span]) -> Iterator[memoryview]:
        """The bytes of each span, in the order given. Spans that follow closely share a request."""
        if not is_remote(self.uri):
            for run in coalesce(spans, gap_bytes=_LOCAL_GAP_BYTES):
                yield from self._read_run(run)
            return
        with ThreadPoolExecutor(_REQUESTS_IN_FLIGHT) as pool:
            ahead: deque[Future[list[memoryview]]] = deque()
            for run in coalesce(spans, gap_bytes=_REMOTE_GAP_BYTES):
                ahead.append(pool.submit(self._read_run, run))
                if len(ahead) == _REQUESTS_IN_FLIGHT:
                    yield from ahead.popleft().result()
            while ahead:
                yield from ahead.popleft().result()

    def _read_run(self, run: list[Span]) -> list[memoryview]:
        start = run[0][0]
        data = memoryview(self.read_at(start, max(map(sum, run)) - start))
        return [data[offset - start : offset - start + length] for offset, length in run]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = (0, self._position, self.size)[whence] + offset
        return self._position

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read_at(self._position, len(target))
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()


def coalesce(spans: Sequence[Span], *, gap_bytes: int) -> Iterator[list[Span]]:
    """Cut `spans` into runs that one request each can fetch."""
    run: list[Span] = []
    end = 0
    for offset, length in spans:
        if run and not (
            run[0][0] <= offset <= end + gap_bytes
            and offset + length - run[0][0] <= _MAX_REQUEST_BYTES
        ):
            yield run
            run = []
        end = max(end, offset + length) if run else offset + length
        run.append((offset, length))
    if run:
        yield run


def storage_failure(uri: str, error: Exception) -> SlideError:
    return SlideError(f"can't read {uri!r} ({error}); check the storage and run again")


@contextmanager
def local_copy(uri: str) -> Iterator[Path]:
    """A path to the slide, with the other files that belong to it in place beside it.

    The processes of a node share one scratch folder. A copy in use is held by a shared lock, which
    the system drops if the process dies. Unused copies go when room is needed, the oldest first.
    """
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
