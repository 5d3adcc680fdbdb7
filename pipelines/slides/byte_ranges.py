"""Reading parts of a file on disk or in S3, in few requests."""

import io
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from eigenslide.store.errors import SlideError
from eigenslide.store.locations import filesystem, is_remote

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

Span = tuple[int, int]
"""An offset and a length, in bytes."""

_MOST_REQUEST_BYTES = 4 << 20
# Unwanted bytes between two spans are read too, where that is cheaper than another request.
_LOCAL_GAP_BYTES, _REMOTE_GAP_BYTES = 4 << 10, 256 << 10
_REQUESTS_IN_FLIGHT = 8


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

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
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
            and offset + length - run[0][0] <= _MOST_REQUEST_BYTES
        ):
            yield run
            run = []
        end = max(end, offset + length) if run else offset + length
        run.append((offset, length))
    if run:
        yield run


def storage_failure(uri: str, error: Exception) -> SlideError:
    return SlideError(f"can't read {uri!r} ({error}); check the storage and run again")
