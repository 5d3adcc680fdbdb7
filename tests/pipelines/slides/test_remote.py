from pathlib import Path

import boto3
import pytest
from slide_files import EVERY_TILE, tiles_of, tissue, worst_difference, write_mrxs, write_tiff

from eigenslide.core.errors import SlideError
from eigenslide.pipelines.slides import open_slide, plan_tiles, read_tile_files, read_tiles


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    """Lists the names of the staged files."""
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("EIGENSLIDE_CACHE", str(cache))
    return lambda: sorted(p.name for p in cache.glob("*/*/files/**/*") if p.is_file())


@pytest.fixture
def bucket(s3):
    return boto3.Session().resource("s3").Bucket(s3.removeprefix("s3://"))


def upload(bucket, folder):
    for path in folder.rglob("*.*"):
        bucket.put_object(Key=str(path.relative_to(folder)), Body=path.read_bytes())


def test_a_tiff_is_read_in_place_and_losing_it_raises(tmp_path, s3, bucket, scratch):
    path = write_tiff(tmp_path / "a b.svs", tissue(), compression="jpeg")
    upload(bucket, tmp_path)
    assert worst_difference(tiles_of(f"{s3}/a b.svs"), tiles_of(path)) == 0
    assert not scratch()

    (batch,) = read_tile_files([f"{s3}/missing.png", f"{s3}/a b.svs"], None, sizes=[8])
    assert batch.index.tolist() == [1]

    with open_slide(f"{s3}/a b.svs") as slide:
        plan = plan_tiles(slide, EVERY_TILE)
        bucket.Object("a b.svs").delete()
        with pytest.raises(SlideError, match="check the storage"):
            list(read_tiles(slide, plan, sizes=[224]))


def test_a_slide_of_several_files_is_staged_whole(tmp_path, s3, bucket, scratch):
    path = write_mrxs(tmp_path / "a.mrxs", tissue(256, 512), offset_tiles=(1, 1))
    write_mrxs(tmp_path / "ab.mrxs", tissue(256, 256), offset_tiles=(0, 0))
    upload(bucket, tmp_path)
    assert worst_difference(tiles_of(f"{s3}/a.mrxs"), tiles_of(path)) == 0
    assert scratch() == ["Data0000.dat", "Index.dat", "Slidedat.ini", "a.mrxs"]


def test_scratch_is_bounded_and_copies_in_use_stay(tmp_path, s3, bucket, scratch, monkeypatch):
    size = max(
        Path(write_tiff(tmp_path / f"{n}.svs", tissue(256, 256))).stat().st_size for n in "abc"
    )
    upload(bucket, tmp_path)
    monkeypatch.setenv("EIGENSLIDE_SCRATCH_GB", str(2.5 * size / 1e9))

    def staged(name):
        return open_slide(f"{s3}/{name}.svs", reader="openslide")

    with staged("a"), staged("a"):
        with staged("b"), pytest.raises(SlideError, match="EIGENSLIDE_SCRATCH_GB"):
            staged("c")
        staged("c").close()
        assert scratch() == ["a.svs", "c.svs"]

    bucket.put_object(
        Key="c.svs", Body=Path(write_tiff(tmp_path / "d.svs", tissue(128, 256))).read_bytes()
    )
    with staged("c") as replaced:
        assert replaced.size_level0 == (256, 128)


def test_dicom_is_staged_with_its_own_series_only(real_data, s3, bucket, scratch):
    content = next(real_data.glob("slides/*.dcm")).read_bytes()
    digit = content.rindex(b"\x20\x00\x0e\x00UI") + 8
    bucket.put_object(Key="a.dcm", Body=content)
    bucket.put_object(Key="same-series.dcm", Body=content)
    bucket.put_object(Key="other.dcm", Body=content[:digit] + b"9" + content[digit + 1 :])
    with open_slide(f"{s3}/a.dcm") as slide:
        assert slide.size_level0 == (1152, 700)
    assert scratch() == ["a.dcm", "same-series.dcm"]
