import pytest

from eigenslide.serving.jobs.records import OutsideRootsError, Roots


def test_only_what_lies_under_a_root_is_admitted(tmp_path):
    (root := tmp_path / "slides").mkdir()
    (root / "out.svs").symlink_to(tmp_path / "other.svs")
    (root / "loop.svs").symlink_to(root / "loop.svs")
    roots = Roots([str(root), "s3://lab/slides/"])
    assert roots.admit("a/b.svs") == f"{root}/a/b.svs"
    assert roots.admit("s3://lab/slides/a.svs") == "s3://lab/slides/a.svs"
    for named in (
        "../other.svs",
        "out.svs",
        f"{root}-2/a.svs",
        "a\0.svs",
        "s3://lab/slides-2/a.svs",
        "s3://lab/slides/../a.svs",
        f"file://{root}/a.svs",
    ):
        with pytest.raises(OutsideRootsError):
            roots.admit(named)
