import re

import pytest

import eigenslide
from eigenslide.store.errors import InputError
from eigenslide.store.settings import WorkspaceSettings
from eigenslide.training.study.study_file import read_study

EMBED = "embed: {source: slides, features: f, encoder: resnet18}\n"
TUNE = "tune: {labels: s3://bucket/t.csv, target: msi, model: m, positive: [007, no]}\n"


def read(path, text=None):
    if text is not None:
        path.write_text(text)
    return read_study(str(path), WorkspaceSettings())


def test_the_starters_comments_hold_the_defaults(tmp_path):
    path = tmp_path / "study.yaml"
    eigenslide.init(path)
    starter = read(path)
    uncommented = re.sub(r"(?m)^  # (?=\w+:( |$))", "  ", path.read_text())
    assert "\n  tile_px: 224" in uncommented
    assert read(path, uncommented) == starter
    with pytest.raises(InputError, match="exists already"):
        eigenslide.init(path)


def test_paths_start_at_the_file_and_values_stay_text(tmp_path):
    study = read(tmp_path / "study.yaml", EMBED + TUNE)
    assert study.embed.source == str(tmp_path / "slides")
    assert study.embed.encoder == ("resnet18",)
    assert (study.tune.labels, study.tune.features) == ("s3://bucket/t.csv", "f")
    assert study.tune.positive == ("007", "no")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (EMBED, "needs a section tune"),
        (EMBED + TUNE + "serve: {}", "no 'serve'"),
        (EMBED + EMBED, "'embed' is given twice"),
        (EMBED.replace("features", "feature") + TUNE, "under embed: there is no setting 'feature'"),
        (EMBED + "tune: {labels: t.csv, model: m}", "under tune: target is required"),
        ("embed: [", "not valid YAML"),
    ],
)
def test_a_wrong_file_is_refused_by_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "study.yaml", text)


def test_the_slide_table_of_tune_serves_embed_too(tmp_path):
    study = read(
        tmp_path / "study.yaml", EMBED + TUNE.replace("model", "slide_table: s.csv, model")
    )
    assert study.embed.slide_table == study.tune.slide_table == str(tmp_path / "s.csv")
