"""Plain images, which are decoded whole: regions of a slide, and pre-cut tiles."""

from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
from PIL import Image, UnidentifiedImageError

from eigenslide.pipelines.slides.pixel_size import StatedScale
from eigenslide.pipelines.slides.reader import MOST_DECODED_PX, Box, Level, Pixels, over_white
from eigenslide.pipelines.slides.resampling import halve

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")


def decode_image(file: IO[bytes]) -> Pixels:
    """RGB pixels of a grey, palette, RGB or RGBA image. Raises `ValueError` for anything else."""
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MOST_DECODED_PX:
                raise ValueError(f"a plain image may have at most {MOST_DECODED_PX:,} pixels")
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
    """The resolution in such a file is a printer's, so it states no pixel size."""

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
