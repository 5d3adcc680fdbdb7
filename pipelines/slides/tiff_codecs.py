"""Decoding one stored tile of a TIFF, at reduced scale where the codec can."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import cv2
import imagecodecs
import numpy as np
import simplejpeg
from tifffile import COMPRESSION, PHOTOMETRIC, TiffPage

from eigenslide.pipelines.slides.reader import Pixels, over_white
from eigenslide.pipelines.slides.resampling import halve

Decoder = Callable[[memoryview, int, int], Pixels]
"""From a stored tile's bytes, its index and a number of halvings to (height, width, 1 or 3)."""

_START_OF_IMAGE = b"\xff\xd8"
# Aperio's tiles don't say that they hold RGB, and libjpeg would take them for YCbCr. A tile that
# does name its colour space overrides this marker.
_ADOBE_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_MOST_JPEG_HALVINGS = 3


def decoder_for(page: TiffPage) -> Decoder:
    """A function that is safe on any thread, and raises whatever its codec does on corrupt data."""
    if page.compression == COMPRESSION.JPEG and page.shaped[-1] == 3:
        tables = page.jpegtables[2:-2] if page.jpegtables else b""
        return partial(_decode_jpeg, tables, page.photometric == PHOTOMETRIC.RGB, page.chunks[:2])
    if page.compression == COMPRESSION.APERIO_JP2000_YCBC:
        return _decode_ycbcr_jpeg2000
    if page.compression == COMPRESSION.NONE and not page.is_tiled:
        return partial(_decode_rows, page.imagewidth, page.shaped[-1])
    return partial(_decode_with_tifffile, page.decode, page.jpegtables)


def _decode_jpeg(
    tables: bytes,
    tagged_rgb: bool,
    most_shape: tuple[int, ...],
    data: memoryview,
    _index: int,
    halvings: int,
) -> Pixels:
    """libjpeg-turbo's reduced inverse DCT gives the box average without the full-size pixels."""
    stream = b"".join((_START_OF_IMAGE, tables, data[2:]))
    height, width, _, subsampling = simplejpeg.decode_jpeg_header(stream)
    if height > most_shape[0] or width > most_shape[1]:
        raise ValueError("the JPEG is larger than its tile")
    if tagged_rgb and subsampling == "444":
        stream = b"".join((_START_OF_IMAGE, _ADOBE_RGB_MARKER, tables, data[2:]))
    scaled = min(halvings, _MOST_JPEG_HALVINGS)
    pixels = simplejpeg.decode_jpeg(
        stream, min_height=-(-height >> scaled), min_width=-(-width >> scaled)
    )
    return halve(pixels, halvings - scaled)


def _decode_ycbcr_jpeg2000(data: memoryview, _index: int, halvings: int) -> Pixels:
    stream = bytes(data)
    pixels = imagecodecs.jpeg2k_decode(stream)
    # imagecodecs converts to RGB by itself if the chroma is subsampled, or a JP2 box says YCbCr.
    bare_codestream, chroma_step = stream[:2] == b"\xff\x4f", stream[46]
    if bare_codestream and chroma_step == 1:
        pixels = cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
    return halve(pixels, halvings)


def _decode_rows(width: int, samples: int, data: memoryview, _index: int, halvings: int) -> Pixels:
    return _finish(np.frombuffer(data, np.uint8).reshape(-1, width, samples), halvings)


def _decode_with_tifffile(
    decode: Callable[..., Any], tables: bytes | None, data: memoryview, index: int, halvings: int
) -> Pixels:
    return _finish(decode(bytes(data), index, jpegtables=tables)[0][0], halvings)


def _finish(pixels: Pixels, halvings: int) -> Pixels:
    if pixels.shape[2] == 4:
        pixels = over_white(pixels)
    return cast(Pixels, np.atleast_3d(halve(pixels, halvings)))
