"""What every slide format provides, the reader of plain images, and the one resampling filter.

The filter halves by box average while a factor of two remains, and then resizes.
"""

from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple, Protocol, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from eigenslide.pipelines.slides.formats import StatedScale

type Pixels = NDArray[np.uint8]

WHITE = 255
"""The value of whatever is transparent or was never scanned."""

MAX_DECODED_PX = 100_000_000
"""The largest piece of a file that is decoded whole."""

# Scanners call anything from 0.22 to 0.275 µm/px "40×". All of them should take the same route to
# 0.5 µm/px, so a halving may fall this far short of the target.
_MIN_SHARE_OF_TARGET = 0.9

_IMAGE_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")

# Callers bring their own threads, and OpenCV's would compete with the encoder's.
cv2.setNumThreads(0)


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class Level(NamedTuple):
    """One image of a pyramid."""

    width: int
    height: int
    downsample: float


class Reader(Protocol):
    """An open file. `read` may run on several threads at once."""

    levels: Sequence[Level]
    """From the finest to the coarsest."""
    bounds_level0: Box
    scale: StatedScale

    def read(self, level: int, boxes: Sequence[Box], halvings: int) -> Iterator[tuple[int, Pixels]]:
        """Each box's position in `boxes` and its RGB pixels, halved so many times, in any order.

        Boxes are in the level's pixels, lie inside it, and start at multiples of `2**halvings`.
        A box that touches corrupt data is left out. A failure of the storage raises `SlideError`.
        """

    def close(self) -> None: ...


def over_white(rgba: Pixels) -> Pixels:
    """Flatten an image whose alpha is not premultiplied."""
    alpha = rgba[..., 3:].astype(np.uint16)
    return np.asarray((rgba[..., :3] * alpha + WHITE * (255 - alpha) + 127) // 255, np.uint8)


def count_halvings(side_px: int, target_px: int) -> int:
    halvings = 0
    while side_px >> (halvings + 1) >= _MIN_SHARE_OF_TARGET * target_px:
        halvings += 1
    return halvings


def halve(pixels: Pixels, times: int) -> Pixels:
    """Average blocks of 2 × 2, `times` over. An odd last row or column is dropped."""
    for _ in range(times):
        height, width = pixels.shape[0] // 2, pixels.shape[1] // 2
        pixels = shrink(pixels[: 2 * height, : 2 * width], width, height)
    return pixels


def shrink(pixels: Pixels, width: int, height: int) -> Pixels:
    """Box average to any size."""
    return cast(Pixels, cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA))


def resample(pixels: Pixels, *, out: Pixels) -> None:
    """Filter an image into the square `out`. One that has its size already is copied unchanged."""
    size = len(out)
    pixels = halve(pixels, count_halvings(min(pixels.shape[:2]), size))
    cv2.resize(pixels, (size, size), dst=out, interpolation=cv2.INTER_CUBIC)


def decode_image(file: IO[bytes]) -> Pixels:
    """RGB pixels of a grey, palette, RGB or RGBA image. Raises `ValueError` for anything else."""
    try:
        with Image.open(file, formats=_IMAGE_FORMATS) as image:
            if image.width * image.height > MAX_DECODED_PX:
                raise ValueError(f"a plain image may have at most {MAX_DECODED_PX:,} pixels")
            if image.mode.startswith("I;16"):
                return np.dstack([np.asarray(image) >> 8] * 3).astype(np.uint8)
            if image.mode in ("I", "F"):
                raise ValueError("its pixels are 32-bit numbers")
            if image.has_transparency_data:
                return over_white(np.asarray(image.convert("RGBA")))
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except UnidentifiedImageError:
        raise ValueError("it is not an image") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(error) from error


class ImageReader:
    """A plain image, decoded whole. Its resolution is a printer's, so it states no pixel size."""

    def __init__(self, pixels: Pixels) -> None:
        self._pixels = pixels
        height, width = pixels.shape[:2]
        self.levels: Sequence[Level] = [Level(width, height, 1.0)]
        self.bounds_level0 = Box(0, 0, width, height)
        self.scale = StatedScale()

    def read(self, level: int, boxes: Sequence[Box], halvings: int) -> Iterator[tuple[int, Pixels]]:
        for index, (x, y, width, height) in enumerate(boxes):
            yield index, halve(self._pixels[y : y + height, x : x + width], halvings)

    def close(self) -> None:
        self._pixels = np.empty((0, 0, 3), np.uint8)
