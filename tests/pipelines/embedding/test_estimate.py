import ctypes

import pytest

import eigenslide
from eigenslide.pipelines.embedding import estimate
from eigenslide.pipelines.slides import write_synthetic_slide


@pytest.mark.slow
def test_a_slide_that_crashes_its_reader_is_listed(tmp_path, monkeypatch, capfd):
    for name in "abc":
        write_synthetic_slide(tmp_path / f"{name}.svs", seed=0, planted=False)
    (tmp_path / "d.svs").write_bytes(b"II*\0")

    def fragile(todo, **options):
        from eigenslide.pipelines.embedding.estimate import _inspect

        return ctypes.string_at(0) if todo[0].slide_id == "b" else _inspect(todo, **options)

    monkeypatch.setattr(estimate, "_inspect", fragile)
    report = eigenslide.check(tmp_path, workspace=tmp_path / "eigenslide-workspace")
    failures = [(failure.slide_id, "crashed" in failure.reason) for failure in report.failures]
    assert failures == [("b", True), ("d", False)]
    assert report.embed.tiles > 0
    assert "Fatal" not in capfd.readouterr().err
