import numpy as np
import pytest
from PIL import Image
from slide_files import difference, tiles_of, tissue, write_tiff

from eigenslide.pipelines.slides import estimate_file_stain, read_tile_files
from eigenslide.store.recipe import Tiling


def saved(path, pixels, mode="RGB"):
    Image.fromarray(pixels).convert(mode).save(path)
    return str(path)


def read(uris, stain=None, size=224):
    (batch,) = read_tile_files(uris, stain, sizes=[size])
    return batch.index.tolist(), batch.pixels[size]


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.jpg", "RGB"), ("a.jpg", "L"), ("a.png", "RGBA"), ("a.png", "P"), ("a.png", "LA"),
     ("a.TIF", "RGB"), ("a.tiff", "CMYK")],
)  # fmt: skip
def test_a_tile_at_the_size_is_unchanged(tmp_path, name, mode):
    path = saved(tmp_path / name, tissue(224, 224), mode)
    assert np.array_equal(read([path])[1][0], Image.open(path).convert("RGB"))


def test_sixteen_bit_grey_is_scaled_not_clipped(tmp_path):
    Image.fromarray(np.full((224, 224), 100 * 257, np.uint16)).save(tmp_path / "a.png")
    assert (read([str(tmp_path / "a.png")])[1] == 100).all()


def test_a_file_gives_what_the_same_tile_of_a_slide_does(tmp_path):
    pixels = tissue(443, 443)
    from_slide = tiles_of(write_tiff(tmp_path / "a.svs", pixels, mpp=0.2527))[0, 0]
    assert np.array_equal(read([saved(tmp_path / "a.png", pixels)])[1][0], from_slide)


def test_unreadable_files_are_absent(tmp_path):
    uris = [saved(tmp_path / f"{number}.jpg", tissue(224, 224)) for number in range(20)]
    (tmp_path / "0.jpg").write_bytes(b"")
    (tmp_path / "2.jpg").write_bytes((tmp_path / "2.jpg").read_bytes()[:2000])
    (tmp_path / "17.jpg").unlink()
    assert read(uris)[0] == sorted(set(range(20)) - {0, 2, 17})
    assert not list(read_tile_files(uris[:1], None, sizes=[224]))


def test_the_stain_is_one_estimate_whatever_the_order(tmp_path):
    uris = [saved(tmp_path / f"{n}.png", tissue(32, 32 + 8 * n)[:, -32:]) for n in range(70)]
    stain = estimate_file_stain(uris, Tiling(stain="macenko"))
    assert stain == estimate_file_stain(uris[::-1], Tiling(stain="macenko"))
    assert difference(read(uris, stain, 32)[1], read(uris, None, 32)[1]) > 5
    assert estimate_file_stain(uris, Tiling()) is None
