import numpy as np
import pytest
import tifffile
from slide_files import EVERY_TILE, corners, difference, plan_of, tiles_of, worst_difference

from eigenslide.core.errors import SlideError
from eigenslide.store.recipe import Tiling


@pytest.fixture
def slides(real_data):
    return real_data / "slides"


def test_rgb_jpeg_svs_gives_openslides_pixels(slides):
    path = slides / "CMU-1-Small-Region.svs"
    kept = corners(plan_of(path))
    assert 45 <= len(kept) <= 75
    assert len(kept ^ corners(plan_of(path, reader="openslide"))) <= 2
    assert worst_difference(tiles_of(path), tiles_of(path, reader="openslide")) == 0


def test_jpeg_2000_svs_embeds_once_its_pixel_size_is_given(slides):
    path = slides / "tcga-cr-7395-01a-01-ts1.svs"
    with pytest.raises(SlideError, match=r"tcga-cr-7395.*no pixel size"):
        plan_of(path)
    assert 40 <= len(tiles_of(path, Tiling(), mpp=0.25)) <= 55


def test_ome_tiff_has_tifffiles_colours(slides):
    path = slides / "OS-1-detail.ome.tif"
    tiles = tiles_of(path, Tiling())
    assert len(tiles) == 4
    expected = tifffile.imread(path)[:493, :493].mean(axis=(0, 1))
    assert np.allclose(tiles[0, 0].mean(axis=(0, 1)), expected, atol=1)


def test_coarse_dicom_is_refused_at_half_a_micron_and_read_at_its_own_scale(slides):
    path = next(slides.glob("*.dcm"))
    with pytest.raises(SlideError, match="too coarse"):
        plan_of(path)
    assert len(tiles_of(path, Tiling(mpp=29, tissue="all"))) == 5 * 3


def test_fluorescence_has_no_tissue(slides):
    path = slides / "test3-DAPI-2-(387).ndpi"
    assert not len(plan_of(path))
    assert len(tiles_of(path, EVERY_TILE)) == 8 * 9


def test_72_dpi_counts_as_no_pixel_size(slides):
    path = slides / "boxes.tiff"
    with pytest.raises(SlideError, match=r"no pixel size.*352\.8"):
        plan_of(path)
    assert difference(tiles_of(path, mpp=0.5)[0, 0], tifffile.imread(path)[:224, :224]) == 0


def test_plain_regions_are_all_tissue(real_data):
    counts = [len(plan_of(path, mpp=0.5)) for path in real_data.glob("glioma-regions/*.png")]
    assert counts == [16] * 3
