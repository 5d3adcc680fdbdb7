import ctypes

import pytest

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.pipelines.embedding import estimate as forecast
from eigenslide.pipelines.slides import write_synthetic_slide


def test_a_slide_that_crashes_its_reader_is_listed(tmp_path, monkeypatch, capfd):
    for name in "abc":
        write_synthetic_slide(tmp_path / f"{name}.svs", seed=0, planted=False)
    (tmp_path / "d.svs").write_bytes(b"II*\0")

    def fragile(todo, **options):
        from eigenslide.pipelines.embedding.estimate import _inspect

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


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("x,0 y,1", "no labelled patient has tiles"),
        ("a,0 b,1", "5 folds need at least 5 training patients"),
    ],
)
def test_run_refuses_a_table_before_it_embeds(tmp_path, tiny_encoder, rows, message):
    (tmp_path / "slides").mkdir()
    for name in "ab":
        write_synthetic_slide(tmp_path / "slides" / f"{name}.svs", seed=0, planted=False)
    (tmp_path / "y.csv").write_text("\n".join(["id,y", *rows.split()]))
    (tmp_path / "study.yaml").write_text(
        f"embed: {{source: slides, features: a, encoder: {tiny_encoder}}}\n"
        "tune: {labels: y.csv, target: y, model: m}"
    )
    with pytest.raises(InputError, match=message):
        eigenslide.run(tmp_path / "study.yaml", workspace=tmp_path / "w")
    assert not list(tmp_path.rglob("*.lance"))
