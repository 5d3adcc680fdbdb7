"""The direct path into an SVS, OME-TIFF or plain TIFF: its pyramid, codecs and stored tiles."""

import re
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from typing import Any
from xml.etree import ElementTree

import cv2
import imagecodecs
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC, RESUNIT, TIFF, TiffFile, TiffPage

from eigenslide.pipelines.slides.formats import StatedScale, positive_number
from eigenslide.pipelines.slides.reader import (
    MAX_DECODED_PX,
    WHITE,
    Box,
    Level,
    Pixels,
    halve,
    over_white,
)
from eigenslide.pipelines.slides.remote import RangeFile

Decoder = Callable[[memoryview, int, int], Pixels]
"""From a stored tile's bytes, its index and a number of halvings to (height, width, 1 or 3)."""

_START_OF_IMAGE = b"\xff\xd8"
# Aperio's tiles don't say that they hold RGB, and libjpeg would take them for YCbCr. A tile that
# does name its colour space overrides this marker.
_ADOBE_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_MAX_JPEG_HALVINGS = 3

_MAX_PAGES = 256
_MAX_SIDE_PX = 4_000_000
_ROWS_PER_RAW_STRIP = 16
_TAG_UNIT_UM = {RESUNIT.INCH: 25_400, RESUNIT.CENTIMETER: 10_000, RESUNIT.MILLIMETER: 1_000}
_OME_UNIT_UM = {"m": 1e6, "cm": 1e4, "mm": 1e3, "µm": 1.0, "μm": 1.0, "um": 1.0, "nm": 1e-3}

_MAX_HELD_PX = 20_000_000
"""Boxes are assembled in groups of this many pixels, which bounds the memory of a read."""

_CACHE_BYTES = 24 << 20

_Place = tuple[int, int]
"""A stored tile's row and column."""


@dataclass(frozen=True)
class StoredLevel:
    """One level as it lies in the file. A strip counts as a tile as wide as the image."""

    width: int
    height: int
    tile_width: int
    tile_height: int
    spans: NDArray[np.int64]
    """(planes, rows, columns, 2): offset and length. There is one plane, or one for each colour."""
    decode: Decoder


class TiffReader:
    """Fetches and decodes each stored tile once, for all the boxes that need it."""

    def __init__(self, file: RangeFile, stored: list[StoredLevel], scale: StatedScale) -> None:
        self._file, self._stored, self.scale = file, stored, scale
        self._rims = _TileCache(max_bytes=_CACHE_BYTES)
        width, height = stored[0].width, stored[0].height
        self.bounds_level0 = Box(0, 0, width, height)
        # OpenSlide's definition of the factor, so that coordinates mean the same to both.
        self.levels: Sequence[Level] = [
            Level(level.width, level.height, (width / level.width + height / level.height) / 2)
            for level in stored
        ]

    def read(self, level: int, boxes: Sequence[Box], halvings: int) -> Iterator[tuple[int, Pixels]]:
        stored = self._stored[level]
        # A stored tile can be halved on its own only while its sides stay even.
        early = halvings
        while (stored.tile_width | stored.tile_height) % (1 << early):
            early -= 1
        boxes = [Box(x >> early, y >> early, w >> early, h >> early) for x, y, w, h in boxes]
        largest_px = max((box.width * box.height for box in boxes), default=1)
        group = max(1, _MAX_HELD_PX // largest_px)
        for start in range(0, len(boxes), group):
            for index, pixels in self._assemble(stored, boxes[start : start + group], early):
                yield start + index, halve(pixels, halvings - early)

    def close(self) -> None:
        self._file.close()

    def _assemble(
        self, stored: StoredLevel, boxes: list[Box], halvings: int
    ) -> Iterator[tuple[int, Pixels]]:
        """Paste each stored tile into every box it touches, and give out boxes as they fill."""
        tile_width, tile_height = stored.tile_width >> halvings, stored.tile_height >> halvings
        touched: defaultdict[_Place, list[int]] = defaultdict(list)
        missing = []
        for index, (x, y, width, height) in enumerate(boxes):
            rows = range(y // tile_height, (y + height - 1) // tile_height + 1)
            columns = range(x // tile_width, (x + width - 1) // tile_width + 1)
            for place in product(rows, columns):
                touched[place].append(index)
            missing.append(len(rows) * len(columns))

        filling: dict[int, Pixels] = {}
        for (row, column), tile in self._stored_tiles(stored, set(touched), halvings):
            tile_x, tile_y = column * tile_width, row * tile_height
            for index in touched[row, column]:
                x, y, width, height = boxes[index]
                if index not in filling:
                    filling[index] = np.empty((height, width, 3), np.uint8)
                left, right = max(x, tile_x), min(x + width, tile_x + tile_width)
                top, bottom = max(y, tile_y), min(y + height, tile_y + tile_height)
                filling[index][top - y : bottom - y, left - x : right - x] = tile[
                    top - tile_y : bottom - tile_y, left - tile_x : right - tile_x
                ]
                missing[index] -= 1
                if not missing[index]:
                    yield index, filling.pop(index)

    def _stored_tiles(
        self, stored: StoredLevel, places: set[_Place], halvings: int
    ) -> Iterator[tuple[_Place, Pixels]]:
        """Those on the rim of `places` are kept, because the next run of a plan shares them."""
        key = stored.width, halvings
        wanted = []
        for place in sorted(places):
            if (tile := self._rims.get((key, place))) is None:
                wanted.append(place)
            else:
                yield place, tile
        for (row, column), tile in self._decode(stored, wanted, halvings) if wanted else ():
            around = {(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)}
            if not around <= places:
                self._rims.add((key, (row, column)), tile)
            yield (row, column), tile

    def _decode(
        self, stored: StoredLevel, places: list[_Place], halvings: int
    ) -> Iterator[tuple[_Place, Pixels]]:
        """The stored tiles at `places`, without the corrupt ones."""
        planes, _, columns, _ = stored.spans.shape
        tile_width, tile_height = stored.tile_width >> halvings, stored.tile_height >> halvings
        spans = stored.spans[:, *np.transpose(places)].swapaxes(0, 1)
        offsets, lengths = spans[..., 0], spans[..., 1]
        absent = lengths.min(axis=1) == 0
        # No codec doubles its input, so a longer span is a damaged entry that must not be fetched.
        max_bytes = 8 * stored.tile_width * stored.tile_height + (1 << 20)
        whole = (offsets > 0) & (offsets <= self._file.size - lengths)
        present = (whole & (lengths > 0) & (lengths <= max_bytes)).min(axis=1)

        blank = np.broadcast_to(np.uint8(WHITE), (tile_height, tile_width, 3))
        fetched = self._file.read_spans(
            [(at, n) for at, n in spans[present].reshape(-1, 2).tolist()]
        )
        for (row, column), is_absent, is_present in zip(places, absent, present, strict=True):
            if is_absent and not self._was_scanned(stored, row, column):
                yield (row, column), blank
            if not is_present:
                continue
            pieces = list(islice(fetched, planes))
            try:
                parts = [stored.decode(data, row * columns + column, halvings) for data in pieces]
                tile = parts[0] if planes == 1 else np.dstack(parts)
            except MemoryError:
                raise
            except Exception:  # each codec has its own errors
                continue
            height = min(tile_height, (stored.height >> halvings) - row * tile_height)
            width = min(tile_width, (stored.width >> halvings) - column * tile_width)
            if tile.shape[0] >= height and tile.shape[1] >= width and tile.shape[2] == 3:
                yield (row, column), tile

    def _was_scanned(self, stored: StoredLevel, row: int, column: int) -> bool:
        """Whether level 0 has data under an absent tile. Some Aperio files lose reduced tiles."""
        base = self._stored[0]
        down = stored.tile_height * base.height / stored.height / base.tile_height
        across = stored.tile_width * base.width / stored.width / base.tile_width
        rows = slice(round(row * down), round((row + 1) * down))
        columns = slice(round(column * across), round((column + 1) * across))
        return stored is not base and bool(base.spans[0, rows, columns, 1].any())


class _TileCache:
    """Holds the most recently added tiles, up to a number of bytes. Safe on any thread."""

    def __init__(self, *, max_bytes: int) -> None:
        self._free_bytes = max_bytes
        self._tiles: OrderedDict[Hashable, Pixels] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Pixels | None:
        with self._lock:
            return self._tiles.get(key)

    def add(self, key: Hashable, tile: Pixels) -> None:
        with self._lock:
            if key not in self._tiles:
                self._tiles[key] = tile
                self._free_bytes -= tile.nbytes
            while self._free_bytes < 0:
                self._free_bytes += self._tiles.popitem(last=False)[1].nbytes


def needs_openslide(tiff: TiffFile) -> bool:
    """Whether only a vendor's metadata places the tiles, or only libtiff converts their colours."""
    first = tiff.pages.first
    trestle = first.software.startswith("MedScan")
    vendor = tiff.is_ndpi or tiff.is_scn or tiff.is_bif or tiff.is_philips or trestle
    return bool(vendor or (first.is_tiled and not tiff.is_ome and not _is_rgb([first])))


def read_layout(tiff: TiffFile) -> tuple[list[StoredLevel], StatedScale]:
    """The largest image and its reductions, without labels and other side images."""
    pages = [page.aspage() for page in islice(tiff.pages, _MAX_PAGES)]
    base = max(pages, key=lambda page: page.imagewidth * page.imagelength)
    ome = _ome_pixels(tiff, base)
    planes = [base]
    if base.samplesperpixel == 1 and [ome.get(f"Size{axis}") for axis in "CZT"] == ["3", "1", "1"]:
        planes = pages[pages.index(base) :][:3]

    levels = [_stored_level(planes)]
    if base.subifds:
        reductions = [list(level) for level in zip(*map(_subpages, planes), strict=True)]
    else:
        reductions = [] if ome else [[page] for page in pages if page.is_tiled]
    for level in sorted(reductions, key=lambda level: -level[0].imagewidth):
        if level[0].imagewidth < levels[-1].width and _is_reduction(level[0], base):
            levels.append(_stored_level(level))
    return levels, _stated_scale(base, ome)


def _subpages(page: TiffPage) -> list[TiffPage]:
    return [subpage.aspage() for subpage in islice(page.pages or (), _MAX_PAGES)]


def _is_reduction(page: TiffPage, base: TiffPage) -> bool:
    width_error_px = abs(page.imagewidth - base.imagewidth * page.imagelength / base.imagelength)
    rounding_px = 2 + 2 * base.imagewidth / base.imagelength
    side_image = re.search(r"^(label|macro)\b", page.description, re.MULTILINE | re.IGNORECASE)
    same_colours = page.samplesperpixel == base.samplesperpixel
    return width_error_px <= rounding_px and same_colours and not side_image


def _stored_level(planes: list[TiffPage]) -> StoredLevel:
    page = planes[0]
    if not _is_rgb(planes):
        raise ValueError("its pixels are not 8-bit RGB")
    if page.compression not in TIFF.DECOMPRESSORS:
        raise ValueError(f"its compression, {page.compression!r}, is not supported")
    width, height = page.imagewidth, page.imagelength
    if max(width, height) > _MAX_SIDE_PX:
        raise ValueError(f"it claims to be {width:,} × {height:,} px")
    tile_width = page.tilewidth or width
    tile_height = page.tilelength or min(page.rowsperstrip, height)
    spans = np.array([[plane.dataoffsets, plane.databytecounts] for plane in planes], np.int64)
    rows, columns = -(-height // tile_height), -(-width // tile_width)
    spans = spans.transpose(0, 2, 1).reshape(len(planes) * page.shaped[0], rows, columns, 2)[:3]
    if page.compression == COMPRESSION.NONE and not page.is_tiled:
        spans, tile_height = _recut(spans, tile_height, height, row_bytes=width * page.shaped[-1])
    if tile_width * tile_height > MAX_DECODED_PX:
        raise ValueError(f"it is stored in pieces of {tile_width:,} × {tile_height:,} px")
    return StoredLevel(width, height, tile_width, tile_height, spans, _decoder_for(page))


def _is_rgb(planes: list[TiffPage]) -> bool:
    page = planes[0]
    channels = len(planes) * page.samplesperpixel
    jpeg_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and page.compression in (
        COMPRESSION.JPEG,
        COMPRESSION.APERIO_JP2000_YCBC,
    )
    rgb = page.photometric == PHOTOMETRIC.RGB and channels in (3, 4)
    unnamed = page.photometric == PHOTOMETRIC.MINISBLACK and channels == 3
    return page.bitspersample == 8 and page.dtype == np.uint8 and (rgb or jpeg_ycbcr or unnamed)


def _recut(
    spans: NDArray[np.int64], strip_rows: int, height: int, *, row_bytes: int
) -> tuple[NDArray[np.int64], int]:
    """Cut short an uncompressed strip that holds the whole image, so that it's never read whole."""
    if strip_rows < height:
        return spans, strip_rows
    tops = np.arange(0, height, _ROWS_PER_RAW_STRIP)[:, None]
    offsets = spans[..., 0] + tops * row_bytes
    lengths = np.minimum(height - tops, _ROWS_PER_RAW_STRIP) * row_bytes
    return np.stack(np.broadcast_arrays(offsets, lengths), axis=-1), _ROWS_PER_RAW_STRIP


def _ome_pixels(tiff: TiffFile, base: TiffPage) -> dict[str, str]:
    """The attributes of the OME element that describes `base`."""
    if tiff.ome_metadata:
        for pixels in ElementTree.fromstring(tiff.ome_metadata).iterfind(".//{*}Pixels"):
            if pixels.get("SizeX") == str(base.imagewidth):
                return pixels.attrib
    return {}


def _stated_scale(base: TiffPage, ome: dict[str, str]) -> StatedScale:
    aperio = dict(re.findall(r"\|\s*(MPP|AppMag)\s*=\s*([^|;\s]+)", base.description))
    magnification = positive_number(aperio.get("AppMag"))
    if mpp := positive_number(aperio.get("MPP")):
        return StatedScale(mpp, mpp, magnification)
    if mpp := _ome_mpp(ome, "X"):
        return StatedScale(mpp, _ome_mpp(ome, "Y"))
    return StatedScale(_tag_mpp(base, "X"), _tag_mpp(base, "Y"), magnification)


def _ome_mpp(ome: dict[str, str], axis: str) -> float | None:
    size = positive_number(ome.get(f"PhysicalSize{axis}"))
    unit_um = _OME_UNIT_UM.get(ome.get(f"PhysicalSize{axis}Unit", "µm"))
    return size * unit_um if size and unit_um else None


def _tag_mpp(page: TiffPage, axis: str) -> float | None:
    pixels, units = page.tags.valueof(f"{axis}Resolution", (0, 0))
    unit_um = _TAG_UNIT_UM.get(page.resolutionunit)  # type: ignore[call-overload]
    return unit_um * units / pixels if unit_um and pixels and units else None


def _decoder_for(page: TiffPage) -> Decoder:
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
    max_shape: tuple[int, ...],
    data: memoryview,
    _index: int,
    halvings: int,
) -> Pixels:
    """libjpeg-turbo's reduced inverse DCT gives the box average without the full-size pixels."""
    stream = b"".join((_START_OF_IMAGE, tables, data[2:]))
    height, width, _, subsampling = simplejpeg.decode_jpeg_header(stream)
    if height > max_shape[0] or width > max_shape[1]:
        raise ValueError("the JPEG is larger than its tile")
    if tagged_rgb and subsampling == "444":
        stream = b"".join((_START_OF_IMAGE, _ADOBE_RGB_MARKER, tables, data[2:]))
    scaled = min(halvings, _MAX_JPEG_HALVINGS)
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
    return _flatten_and_halve(np.frombuffer(data, np.uint8).reshape(-1, width, samples), halvings)


def _decode_with_tifffile(
    decode: Callable[..., Any], tables: bytes | None, data: memoryview, index: int, halvings: int
) -> Pixels:
    return _flatten_and_halve(decode(bytes(data), index, jpegtables=tables)[0][0], halvings)


def _flatten_and_halve(pixels: Pixels, halvings: int) -> Pixels:
    if pixels.shape[2] == 4:
        pixels = over_white(pixels)
    return np.atleast_3d(halve(pixels, halvings))
