import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image
from slide_files import aperio, plan_of, tissue, write_tiff

from eigenslide.core.errors import SlideError
from eigenslide.pipelines.slides import open_slide
from eigenslide.pipelines.slides.grid import lay_grid
from eigenslide.store.recipe import Tiling


def tags(per_unit, unit, down=None):
    return {"description": "", "resolution": (per_unit, down or per_unit), "resolutionunit": unit}


@pytest.mark.parametrize("reader", ["auto", "openslide"])
@pytest.mark.parametrize(
    ("options", "mpp"),
    [
        ({"description": aperio("0,2527", 40)}, 0.2527),
        (tags(40_000, "CENTIMETER"), 0.25),
        (tags(50_800, "INCH"), 0.5),
    ],
)
def test_a_plausible_pixel_size_is_used(tmp_path, options, mpp, reader):
    with open_slide(write_tiff(tmp_path / "a.tif", tissue(), **options), reader=reader) as slide:
        assert slide.mpp == pytest.approx(mpp)
        assert slide.size_level0 == (700, 500)


@pytest.mark.parametrize(
    "options",
    [
        {"description": aperio(None, 40)},
        {"description": aperio("nan")},
        {"description": aperio(0)},
        {"description": aperio(2.5, 40)},
        {"description": aperio(0.05, 20)},
        tags(72, "INCH"),
        tags(600, "INCH"),
        tags(20_000, "NONE"),
        tags(20_000, "CENTIMETER", down=40_000),
    ],
    ids=str,
)
def test_a_doubtful_pixel_size_is_refused_until_overridden(tmp_path, options):
    path = write_tiff(tmp_path / "doubtful.tif", tissue(), **options)
    with pytest.raises(SlideError, match=r"doubtful\.tif.*no pixel size.*--slide-mpp"):
        open_slide(path)
    with open_slide(path, mpp=0.3) as slide:
        assert slide.mpp == 0.3


def test_a_plain_images_resolution_is_not_a_pixel_size(tmp_path):
    Image.fromarray(tissue()).save(tmp_path / "a.jpg", dpi=(50_800, 50_800))
    with pytest.raises(SlideError, match="no pixel size"):
        open_slide(str(tmp_path / "a.jpg"))


@pytest.mark.parametrize(
    ("mpp", "tiling", "reason"),
    [
        (0.0, Tiling(), "over 0"),
        (float("nan"), Tiling(), "over 0"),
        (2.5, Tiling(), "too coarse"),
        (0.025, Tiling(), "smaller than one tile"),
        (1e-300, Tiling(), "smaller than one tile"),
        (400, Tiling(mpp=400), "mm long"),
    ],
)
def test_a_scale_that_cant_work_is_refused(tmp_path, mpp, tiling, reason):
    path = write_tiff(tmp_path / "a.svs", tissue())
    with pytest.raises(SlideError, match=reason), open_slide(path, mpp=mpp) as slide:
        lay_grid(slide, tiling)


@pytest.mark.parametrize("name", ["A.SVS", "a.1.svs", "b.ome.tif", "50% (O'Neil) é.tiff"])
def test_odd_names_open(tmp_path, name):
    assert len(plan_of(write_tiff(tmp_path / name, tissue()))) == 6


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("empty.svs", b"", "empty"),
        ("._x.svs", b"\x00\x05\x16\x07" + bytes(4092), "can't open"),
        ("header.svs", b"II*\0\x08\0\0\0\xff\xff", "can't open"),
        ("pointer.svs", b"II*\0\0\0\1\0", "can't open"),
        ("text.png", b"not an image", "not an image"),
        ("alone.mrxs", b"preview", "can't open"),
        ("missing.svs", None, "doesn't exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_slide_is_refused_by_name(tmp_path, name, content, reason):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SlideError, match=reason) as refusal:
        open_slide(str(tmp_path / name), mpp=0.5)
    assert name in str(refusal.value)


def test_an_absurd_size_in_the_header_is_refused(tmp_path):
    path = write_tiff(tmp_path / "a.tif", tissue(), tile=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in ("ImageLength", "RowsPerStrip"):
            tiff.pages.first.tags[name].overwrite(50_000_000)
    with pytest.raises(SlideError, match="claims to be"):
        open_slide(path)


def test_multichannel_fluorescence_is_refused(tmp_path):
    path = tmp_path / "a.ome.tif"
    tifffile.imwrite(path, np.zeros((5, 256, 256), np.uint16), tile=(128, 128))
    with pytest.raises(SlideError, match="not 8-bit RGB"):
        open_slide(str(path), mpp=0.5)


def test_a_tiff_is_read_without_heavy_imports(tmp_path):
    program = (
        "import sys; from eigenslide.pipelines.slides import open_slide, plan_tiles, read_tiles;"
        "open_slide(sys.argv[1]); print({'openslide', 'torch', 'ray', 'lance'} & set(sys.modules))"
    )
    path = write_tiff(tmp_path / "a.svs", tissue())
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True) == "set()\n"
