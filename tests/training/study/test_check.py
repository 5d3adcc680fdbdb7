import ctypes

import pytest

import eigenslide
from eigenslide.pipelines import forecast
from eigenslide.pipelines.slides.synthetic import write_synthetic_slide
from eigenslide.store.errors import InputError


def test_a_slide_that_crashes_its_reader_is_listed(tmp_path, monkeypatch, capfd):
    for name in "abc":
        write_synthetic_slide(tmp_path / f"{name}.svs", seed=0, planted=False)
    (tmp_path / "d.svs").write_bytes(b"II*\0")

    def fragile(todo, **options):
        from eigenslide.pipelines.forecast import _inspect

        return ctypes.string_at(0) if todo[0].slide_id == "b" else _inspect(todo, **options)

    monkeypatch.setattr(forecast, "_inspect", fragile)
    report = eigenslide.check(tmp_path, workspace=tmp_path / "eigenslide-workspace")
    failures = [(failure.slide_id, "crashed" in failure.reason) for failure in report.failures]
    assert failures == [("b", True), ("d", False)]
    assert report.embed.tiles > 0
    assert "Fatal" not in capfd.readouterr().err


def test_flags_beside_a_study_file_are_refused(tmp_path):
    with pytest.raises(InputError, match="set slide_mpp under embed"):
        eigenslide.check(tmp_path / "study.yaml", slide_mpp=0.5)
