"""Synthetic slide files in many layouts, ways to damage them, and shortcuts for reading them."""

import io
import struct
from functools import cache
from itertools import product

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from eigenslide.pipelines.slides import open_slide, plan_tiles, read_tiles
from eigenslide.pipelines.slides.synthetic import draw_scene
from eigenslide.store.recipe import Tiling

GLASS = 243
STORED_PX = 128
EVERY_TILE = Tiling(tissue="all")


@cache
def scene(mpp=0.5):
    """A whole synthetic slide: a blob of tissue on glass."""
    pixels, _ = draw_scene(seed=0, planted=True, mpp=mpp)
    pixels.flags.writeable = False
    return pixels


def tissue(height=500, width=700):
    """Tissue from edge to edge, at 0.5 µm/px."""
    return scene()[400 : 400 + height, 500 : 500 + width].copy()


def aperio(mpp, magnification=None):
    stated = "" if mpp is None else f"|MPP = {mpp}"
    return f"Aperio Image Library v1\r\nsynthetic{stated}" + (
        f"|AppMag = {magnification}" if magnification else ""
    )


def write_tiff(path, pixels, *, mpp=0.5, factors=(), **options):
    """A lossless tiled pyramid with an Aperio description, unless `options` say otherwise."""
    options = {
        "tile": (STORED_PX, STORED_PX),
        "photometric": "rgb",
        "description": aperio(mpp),
        "metadata": None,
        **options,
    }
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(pixels, **options)
        for factor in factors:
            tiff.write(np.asarray(Image.fromarray(pixels).reduce(factor)), subfiletype=1, **options)
    return str(path)


def write_encoded(path, pieces, shape, *, compression, mpp=0.5, tile_px=STORED_PX, **options):
    """An SVS of tiles that are already compressed, tagged RGB whatever they hold."""
    tifffile.imwrite(
        path,
        iter(pieces),
        shape=shape,
        dtype="uint8",
        tile=(tile_px, tile_px),
        compression="zlib",
        photometric="rgb",
        description=aperio(mpp),
        metadata=None,
        **options,
    )
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["Compression"].overwrite(compression)
    return str(path)


def stored_tiles(pixels):
    padded = np.pad(pixels, ((0, STORED_PX), (0, STORED_PX), (0, 0)), mode="edge")
    for y, x in product(*(range(0, length, STORED_PX) for length in pixels.shape[:2])):
        yield np.ascontiguousarray(padded[y : y + STORED_PX, x : x + STORED_PX])


def write_rgb_jpeg(path, pixels, *, mpp=0.5):
    """As Aperio's scanners write: RGB, shared tables, and nothing in a tile to name its colours."""
    pieces, tables = [], b""
    for tile in stored_tiles(pixels):
        # Without an Adobe marker or the ids R, G and B, only the TIFF says what the channels are.
        stream = io.BytesIO()
        Image.frombytes("YCbCr", tile.shape[:2], tile.tobytes()).save(
            stream, "JPEG", quality=95, subsampling=0
        )
        data, segments = stream.getvalue()[2:], {}
        while data[1] != 0xDA:
            end = 2 + int.from_bytes(data[2:4])
            segments[data[1]] = segments.get(data[1], b"") + data[:end]
            data = data[end:]
        tables = b"\xff\xd8" + segments[0xDB] + segments[0xC4] + b"\xff\xd9"
        pieces.append(b"\xff\xd8" + segments[0xC0] + data)
    return write_encoded(path, pieces, pixels.shape, compression=7, mpp=mpp, jpegtables=tables)


def write_jpeg2000(path, pixels, *, ycbcr, mpp=0.5):
    coded = np.asarray(Image.fromarray(pixels).convert("YCbCr")) if ycbcr else pixels
    pieces = [
        imagecodecs.jpeg2k_encode(tile, codecformat="J2K", mct=not ycbcr, level=45)
        for tile in stored_tiles(coded)
    ]
    return write_encoded(path, pieces, pixels.shape, compression=33003 if ycbcr else 33005, mpp=mpp)


def write_mrxs(path, pixels, *, offset_tiles, absent=()):
    """A MIRAX slide at 0.5 µm/px whose scanned area starts at a (column, row) of stored tiles."""
    rows, columns = (length // STORED_PX for length in pixels.shape[:2])
    left, top = offset_tiles
    data, entries = b"", []
    for row, column in product(range(rows), range(columns)):
        if (column, row) not in absent:
            tile = pixels[row * STORED_PX :, column * STORED_PX :][:STORED_PX, :STORED_PX]
            png = imagecodecs.png_encode(np.ascontiguousarray(tile), level=1)
            entries += [(top + row) * (left + columns) + left + column, len(data), len(png), 0]
            data += png
    folder = path.with_suffix("")
    folder.mkdir()
    path.write_bytes(b"preview")
    (folder / "Data0000.dat").write_bytes(data)
    # Pointers lead from the root to the level, to an empty page, and to the page of entries.
    pointers = [16, 0, 20, 0, 28, len(entries) // 4, 0]
    index = struct.pack(f"<{len(pointers) + len(entries)}i", *pointers, *entries)
    (folder / "Index.dat").write_bytes(b"01.02abc" + index)
    (folder / "Slidedat.ini").write_text(
        f"[GENERAL]\nSLIDE_VERSION=01.03\nSLIDE_ID=abc\nIMAGENUMBER_X={left + columns}\n"
        f"IMAGENUMBER_Y={top + rows}\nOBJECTIVE_MAGNIFICATION=20\nCameraImageDivisionsPerSide=1\n"
        "[HIERARCHICAL]\nHIER_COUNT=1\nNONHIER_COUNT=0\nINDEXFILE=Index.dat\n"
        "HIER_0_NAME=Slide zoom level\nHIER_0_COUNT=1\nHIER_0_VAL_0_SECTION=LEVEL_0\n"
        "[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n"
        "[LEVEL_0]\nOVERLAP_X=0\nOVERLAP_Y=0\nMICROMETER_PER_PIXEL_X=0.5\n"
        "MICROMETER_PER_PIXEL_Y=0.5\nIMAGE_FORMAT=PNG\nIMAGE_FILL_COLOR_BGR=0\n"
        f"DIGITIZER_WIDTH={STORED_PX}\nDIGITIZER_HEIGHT={STORED_PX}\nIMAGE_CONCAT_FACTOR=0\n"
    )
    return str(path)


def corrupt_tile(path, x, y, *, page=0):
    """Overwrite the second half of the stored tile that holds a pixel. Returns the tile's box."""
    with tifffile.TiffFile(path) as tiff:
        stored = tiff.pages[page]
        side = stored.tilewidth
        index = y // side * stored.chunked[1] + x // side
        offset, length = stored.dataoffsets[index], stored.databytecounts[index]
    with open(path, "r+b") as file:  # noqa: PTH123
        file.seek(offset + length // 2)
        file.write(b"\xff\xd9" * (length // 4))
    return x // side * side, y // side * side, side, side


def drop_tiles(path, indices, *, page=0):
    """Mark stored tiles as absent."""
    with tifffile.TiffFile(path, mode="r+") as tiff:
        counts = np.array(tiff.pages[page].databytecounts)
        counts[indices] = 0
        tiff.pages[page].tags["TileByteCounts"].overwrite(counts.tolist())


def plan_of(path, tiling=None, *, regions_uri=None, **options):
    with open_slide(str(path), **options) as slide:
        return plan_tiles(slide, tiling or Tiling(), regions_uri=regions_uri)


def tiles_of(path, tiling=EVERY_TILE, *, size=None, **options):
    """The pixels of every tile that can be read, by its (x, y)."""
    size = size or tiling.tile_px
    with open_slide(str(path), **options) as slide:
        plan = plan_tiles(slide, tiling)
        return {
            tuple(plan.coords[position].tolist()): tile
            for batch in read_tiles(slide, plan, sizes=[size])
            for position, tile in zip(batch.index, batch.pixels[size], strict=True)
        }


def corners(plan):
    return set(map(tuple, plan.coords.tolist()))


def difference(first, second):
    """Mean absolute difference, in grey levels."""
    return np.abs(np.asarray(first, int) - second).mean()


def worst_difference(first, second):
    assert first
    assert first.keys() == second.keys()
    return max(difference(first[corner], second[corner]) for corner in first)
