"""Opening a slide with the reader that suits it."""

import io
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal, Self

from tifffile import TiffFile

from eigenslide.core.errors import SlideError
from eigenslide.pipelines.slides.formats import IMAGE_SUFFIXES, trusted_mpp
from eigenslide.pipelines.slides.reader import ImageReader, Reader, decode_image
from eigenslide.pipelines.slides.remote import RangeFile
from eigenslide.pipelines.slides.tiff import TiffReader, needs_openslide, read_layout

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# These may begin as a TIFF does, but only OpenSlide knows where their tiles belong.
_OPENSLIDE_SUFFIXES = (".avs", ".bif", ".dcm", ".ndpi", ".scn")
_HEADER_BUFFER_BYTES = 64 << 10


@dataclass(frozen=True)
class Slide:
    """An open slide. Any number of threads may read from it."""

    uri: str
    mpp: float
    reader: Reader

    @property
    def size_level0(self) -> tuple[int, int]:
        """Width and height."""
        return self.reader.levels[0].width, self.reader.levels[0].height

    def close(self) -> None:
        self.reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_slide(
    uri: str,
    *,
    mpp: float | None = None,
    fallback_mpp: float | None = None,
    reader: Literal["auto", "openslide"] = "auto",
) -> Slide:
    """Open a path or an s3:// URI, or raise `SlideError`.

    `mpp` overrides the file's pixel size. `fallback_mpp` stands in for a missing or absurd one.
    """
    with ExitStack() as on_failure:
        file = on_failure.enter_context(RangeFile(uri))
        if not file.size:
            raise SlideError(f"slide {uri!r} is an empty file; copy it again")
        opened = _open_without_openslide(file) if reader == "auto" else None
        if not isinstance(opened, TiffReader):
            file.close()
        if opened is None:
            from eigenslide.pipelines.slides.openslide_reader import OpenSlideReader

            opened = OpenSlideReader(uri)
        on_failure.callback(opened.close)
        slide = Slide(uri, trusted_mpp(uri, opened.scale, mpp, fallback_mpp), opened)
        on_failure.pop_all()
    return slide


def _open_without_openslide(file: RangeFile) -> Reader | None:
    suffix = PurePosixPath(file.uri).suffix.lower()
    if suffix in _OPENSLIDE_SUFFIXES:
        return None
    stream = io.BufferedReader(file, _HEADER_BUFFER_BYTES)
    try:
        if stream.peek(4)[:4] in _TIFF_SIGNATURES:
            with TiffFile(stream) as tiff:
                return None if needs_openslide(tiff) else TiffReader(file, *read_layout(tiff))
        return ImageReader(decode_image(stream)) if suffix in IMAGE_SUFFIXES else None
    except Exception as error:  # a damaged header can trip a parser in any way
        raise SlideError(
            f"can't open slide {file.uri!r} ({error}); copy it again, or convert it to a tiled "
            "8-bit RGB TIFF"
        ) from error
    finally:
        stream.detach()
        if file.failure:
            raise file.failure
