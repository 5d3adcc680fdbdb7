from functools import partial

import cv2
import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image, ImageCms
from slide_files import (
    EVERY_TILE,
    aperio,
    difference,
    drop_tiles,
    plan_of,
    scene,
    tiles_of,
    tissue,
    worst_difference,
    write_encoded,
    write_jpeg2000,
    write_mrxs,
    write_rgb_jpeg,
    write_tiff,
)

from eigenslide.pipelines.slides import open_slide
from eigenslide.store.recipe import Tiling

JPEG = {"compression": "jpeg", "compressionargs": {"level": 95}}
CODECS = {
    "ycbcr jpeg 4:2:0": partial(write_tiff, **JPEG),
    "ycbcr jpeg 4:2:2": partial(write_tiff, **JPEG, subsampling=(2, 1)),
    "ycbcr jpeg 4:4:4": partial(write_tiff, **JPEG, subsampling=(1, 1)),
    "rgb jpeg with shared tables": write_rgb_jpeg,
    "rgb jpeg 2000": partial(write_jpeg2000, ycbcr=False),
    "ycbcr jpeg 2000": partial(write_jpeg2000, ycbcr=True),
    "lzw": partial(write_tiff, compression="lzw", predictor=True),
}


def documented_filter(image, size):
    while image.width // 2 >= 0.9 * size:
        even = image.width // 2 * 2
        image = image.crop((0, 0, even, even)).reduce(2)
    return cv2.resize(np.asarray(image), (size, size), interpolation=cv2.INTER_CUBIC)


def expected_tiles(pixels, corners, side, size=224):
    image = Image.fromarray(pixels)
    return {
        (x, y): documented_filter(image.crop((x, y, x + side, y + side)), size) for x, y in corners
    }


@pytest.mark.parametrize("write", CODECS.values(), ids=CODECS)
def test_every_codec_gives_true_colours_on_both_readers(tmp_path, write):
    pixels = tissue(460, 900)
    path = write(tmp_path / "a.svs", pixels)
    for mpp, side in ((0.5, 224), (0.2527, 443)):
        direct = tiles_of(path, mpp=mpp)
        assert worst_difference(direct, expected_tiles(pixels, direct, side)) < 3
        assert worst_difference(direct, tiles_of(path, mpp=mpp, reader="openslide")) < 1.5


def test_jpeg_2000_with_subsampled_chroma_is_converted_once(tmp_path):
    # 64 px square of Y 120, Cb 150 and Cr 180, in 4:2:2 as Aperio's scanners write it.
    codestream = bytes.fromhex(
        "ff4fff51002f00000000004000000040000000000000000000000040000000400000000000000000000307"
        "0101070201070201ff52000c00000001000204040001ff5c000a4040484850484850ff640005000178ff90"
        "000a0000000000460001ff93c1f207115054aff4c87fc3e71c14005caf2901d7800000000c2425c7d42814"
        "005cadd6543d000000018484bbaf580061212f808080808080ffd9"
    )
    pieces = [codestream] * 16
    path = write_encoded(tmp_path / "a.svs", pieces, (256, 256, 3), compression=33003, tile_px=64)
    for reader in ("auto", "openslide"):
        assert difference(tiles_of(path, reader=reader)[0, 0], (193, 75, 159)) <= 1


@pytest.mark.parametrize("mpp", [0.499, 0.5])
def test_at_the_recipes_scale_tiles_are_openslides_pixels(tmp_path, mpp):
    path = write_tiff(tmp_path / "a.svs", tissue(), mpp=mpp, **JPEG)
    tiles = tiles_of(path)
    with openslide.OpenSlide(path) as slide:
        theirs = {xy: slide.read_region(xy, 0, (224, 224)).convert("RGB") for xy in tiles}
    assert len(tiles) == 6
    assert worst_difference(theirs, tiles) == 0


@pytest.mark.parametrize(
    ("mpp", "tile_px", "size"),
    [(0.2527, 64, 64), (0.2275, 64, 96), (0.27, 64, 64), (0.34, 64, 64), (0.125, 32, 32),
     (0.1, 8, 8), (0.5, 128, 32), (0.92, 64, 64)],
)  # fmt: skip
def test_tiles_follow_the_documented_filter(tmp_path, mpp, tile_px, size):
    pixels = tissue(333, 415)
    path = write_tiff(tmp_path / "a.svs", pixels, mpp=mpp)
    tiles = tiles_of(path, Tiling(tile_px=tile_px, tissue="all"), size=size)
    expected = expected_tiles(pixels, tiles, round(tile_px * 0.5 / mpp), min(size, tile_px))
    if size <= tile_px:
        assert worst_difference(tiles, expected) == 0
    else:
        back = {xy: cv2.resize(tile, (tile_px, tile_px)) for xy, tile in tiles.items()}
        assert worst_difference(back, expected) < 3


@pytest.mark.parametrize(
    "options",
    [
        {"tile": None},
        {"tile": None, "rowsperstrip": 7, "compression": "zlib"},
        {"tile": None, "rowsperstrip": 16, **JPEG},
        {"tile": (48, 80), "compression": "zstd"},
        {"compression": "png"},
        {"planarconfig": "separate", "compression": "zlib"},
        {"planarconfig": "separate", "tile": None},
    ],
    ids=str,
)
def test_other_tiff_layouts(tmp_path, options):
    pixels = tissue(451, 899)
    stored = np.moveaxis(pixels, 2, 0) if "planarconfig" in options else pixels
    tiles = tiles_of(write_tiff(tmp_path / "a.tif", stored, mpp=0.25, **options))
    assert len(tiles) == 2
    lossy = options.get("compression") == "jpeg"
    assert worst_difference(tiles, expected_tiles(pixels, tiles, 448)) <= 3 * lossy


@pytest.mark.parametrize("axes", ["YXS", "CYX"])
def test_ome_tiff_with_a_label_first_and_a_pyramid_in_nanometres(tmp_path, axes):
    pixels, path = tissue(448, 896), tmp_path / "b.ome.tif"
    # The reduced level differs, to show that it is the one read.
    reduced = 255 - pixels[::2, ::2]
    sizes = {
        f"PhysicalSize{axis}{key}": v for axis in "XY" for key, v in (("", 250), ("Unit", "nm"))
    }
    options = {"tile": (64, 64), "photometric": "rgb" if axes == "YXS" else "minisblack"}
    arranged = np.asarray if axes == "YXS" else partial(np.moveaxis, source=2, destination=0)
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(pixels[:50, :50], photometric="rgb", metadata={"PhysicalSizeX": 20})
        tiff.write(arranged(pixels), subifds=1, metadata={"axes": axes, **sizes}, **options)
        tiff.write(arranged(reduced), subfiletype=1, **options)
    assert (
        worst_difference(tiles_of(path), {(0, 0): reduced[:, :224], (448, 0): reduced[:, 224:]})
        == 0
    )


@pytest.mark.parametrize("reader", ["auto", "openslide"])
def test_a_level_that_reports_a_little_over_four_serves_a_factor_of_four(tmp_path, reader):
    path = tmp_path / "a.svs"
    options = {"tile": (128, 128), "description": aperio(0.125), "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(np.full((1001, 1001, 3), 50, np.uint8), **options)
        tiff.write(np.full((250, 250, 3), 200, np.uint8), **options)
    with open_slide(str(path), reader=reader) as slide:
        assert slide.reader.levels[1].downsample > 4
    assert (tiles_of(path, reader=reader)[0, 0] == 200).all()


def test_one_scene_at_two_magnifications_gives_the_same_tiles(tmp_path):
    fine = scene(0.25)
    coarse = np.asarray(Image.fromarray(fine).reduce(2))
    at_40x = tiles_of(
        write_tiff(tmp_path / "a.svs", fine, mpp=0.25, factors=(4, 16), **JPEG), Tiling()
    )
    at_20x = tiles_of(write_tiff(tmp_path / "b.svs", coarse, factors=(2, 4), **JPEG), Tiling())
    assert worst_difference({(x // 2, y // 2): t for (x, y), t in at_40x.items()}, at_20x) < 3


def test_absent_and_transparent_pixels_are_white(tmp_path):
    sparse = write_tiff(tmp_path / "a.tif", tissue(), compression="zlib")
    drop_tiles(sparse, [0])
    rgba = np.dstack([tissue(), np.full((500, 700), 255, np.uint8)])
    rgba[:128, :128] = 0
    Image.fromarray(rgba).save(tmp_path / "b.png", compress_level=1)
    expected = tissue()[:224, :224]
    expected[:128, :128] = 255
    for path in (sparse, write_tiff(tmp_path / "c.tif", rgba), tmp_path / "b.png"):
        assert np.array_equal(tiles_of(path, mpp=0.5)[0, 0], expected)


def test_bounds_offset_the_grid_and_coordinates_stay_level_0(tmp_path):
    pixels = tissue(512, 640)
    path = write_mrxs(tmp_path / "a.mrxs", pixels, offset_tiles=(3, 2), absent=[(1, 1)])
    pixels[128:256, 128:256] = 255
    expected = {
        (384 + x, 256 + y): pixels[y : y + 224, x : x + 224] for x in (0, 224) for y in (0, 224)
    }
    assert worst_difference(tiles_of(path, Tiling()), expected) == 0


def test_an_icc_profile_changes_nothing(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    path = write_tiff(tmp_path / "a.svs", tissue(), iccprofile=profile)
    for reader in ("auto", "openslide"):
        assert np.array_equal(tiles_of(path, reader=reader)[0, 0], tissue(224, 224))


def test_colours_that_only_libtiff_converts_go_to_openslide(tmp_path):
    deep = tissue().astype(np.uint16) * 257
    tiles = tiles_of(write_tiff(tmp_path / "a.tif", deep, description=""), mpp=0.5)
    assert np.array_equal(tiles[0, 0], tissue(224, 224))


def test_all_keeps_every_whole_tile_of_a_plain_image(tmp_path):
    Image.new("RGB", (1024, 700), "white").save(tmp_path / "a.jpg")
    assert len(plan_of(tmp_path / "a.jpg", EVERY_TILE, mpp=0.5)) == 4 * 3
