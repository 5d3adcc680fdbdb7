"""Finding the pyramid, the stored tiles and the pixel size in an SVS, OME or generic TIFF."""

import re
from dataclasses import dataclass
from itertools import islice
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC, RESUNIT, TIFF, TiffFile, TiffPage

from eigenslide.pipelines.slides.pixel_size import StatedScale, positive_number
from eigenslide.pipelines.slides.reader import MOST_DECODED_PX
from eigenslide.pipelines.slides.tiff_codecs import Decoder, decoder_for

_MOST_PAGES = 256
_MOST_SIDE_PX = 4_000_000
_ROWS_PER_RAW_STRIP = 16
_TAG_UNIT_UM = {RESUNIT.INCH: 25_400, RESUNIT.CENTIMETER: 10_000, RESUNIT.MILLIMETER: 1_000}
_OME_UNIT_UM = {"m": 1e6, "cm": 1e4, "mm": 1e3, "µm": 1.0, "μm": 1.0, "um": 1.0, "nm": 1e-3}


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


def needs_openslide(tiff: TiffFile) -> bool:
    """Whether only a vendor's metadata places the tiles, or only libtiff converts their colours."""
    first = tiff.pages.first
    trestle = first.software.startswith("MedScan")
    vendor = tiff.is_ndpi or tiff.is_scn or tiff.is_bif or tiff.is_philips or trestle
    return bool(vendor or (first.is_tiled and not tiff.is_ome and not _is_rgb([first])))


def read_layout(tiff: TiffFile) -> tuple[list[StoredLevel], StatedScale]:
    """The largest image and its reductions, without labels and other side images."""
    pages = [page.aspage() for page in islice(tiff.pages, _MOST_PAGES)]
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
    return [subpage.aspage() for subpage in islice(page.pages or (), _MOST_PAGES)]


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
    if max(width, height) > _MOST_SIDE_PX:
        raise ValueError(f"it claims to be {width:,} × {height:,} px")
    tile_width = page.tilewidth or width
    tile_height = page.tilelength or min(page.rowsperstrip, height)
    spans = np.array([[plane.dataoffsets, plane.databytecounts] for plane in planes], np.int64)
    rows, columns = -(-height // tile_height), -(-width // tile_width)
    spans = spans.transpose(0, 2, 1).reshape(len(planes) * page.shaped[0], rows, columns, 2)[:3]
    if page.compression == COMPRESSION.NONE and not page.is_tiled:
        spans, tile_height = _recut(spans, tile_height, height, row_bytes=width * page.shaped[-1])
    if tile_width * tile_height > MOST_DECODED_PX:
        raise ValueError(f"it is stored in pieces of {tile_width:,} × {tile_height:,} px")
    return StoredLevel(width, height, tile_width, tile_height, spans, decoder_for(page))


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
