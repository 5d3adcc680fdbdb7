import re

import pytest

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.core.settings import WorkspaceSettings
from eigenslide.pipelines.slides import write_synthetic_slide
from eigenslide.training.study.run import read_study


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


EMBED = "embed: {source: slides, features: f, encoder: resnet18}\n"
TUNE = "tune: {labels: s3://bucket/t.csv, target: msi, model: m, positive: [007, no]}\n"
ALIAS_BOMB = "[&a0 [x, x], " + ", ".join(f"&a{n + 1} [*a{n}, *a{n}]" for n in range(60)) + "]"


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
    assert (study.tune.labels, study.tune.features) == (("s3://bucket/t.csv",), ("f",))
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
        ("embed: " + "[" * 50_000, "not valid YAML"),
        ("embed: &a [*a]", "not valid YAML"),
        ("embed: {[a]: b}", "not valid YAML"),
        (EMBED + "tune: {set: {C: 1, C: 2}}", "'C' is given twice; remove it from line 2"),
        ("embed: {tile-px: 1, tile_px: 2}", "tile_px is given twice, as '1' and '2'"),
        (EMBED + TUNE.replace("msi", ALIAS_BOMB), "over the limit"),
        (f"embed: [&a {'x' * 50_000}, *a, *a]", "over the limit"),
        ("embed:\n" + "".join(f" k{n}:\n" for n in range(100_000)), "over the limit"),
    ],
    ids=lambda value: value[:40],
)
def test_a_wrong_file_is_refused_by_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "study.yaml", text)


def test_the_slide_table_of_tune_serves_embed_too(tmp_path):
    study = read(
        tmp_path / "study.yaml", EMBED + TUNE.replace("model", "slide_table: s.csv, model")
    )
    assert study.embed.slide_table == study.tune.slide_table == str(tmp_path / "s.csv")


def test_an_alias_stands_for_its_value(tmp_path):
    text = EMBED.replace("features: f", "features: &name crc") + TUNE.replace("l: m", "l: *name")
    assert read(tmp_path / "study.yaml", text).tune.model == "crc"


def test_a_flood_of_wrong_settings_gives_a_short_message(tmp_path):
    keys = "".join(f", k{n}: 1" for n in range(2000))
    with pytest.raises(InputError, match=r"can't be \['x', ") as refusal:
        read(tmp_path / "study.yaml", EMBED + f"tune: {{target: [{'x,' * 9000}]{keys}}}")
    assert len(str(refusal.value)) < 10_000
