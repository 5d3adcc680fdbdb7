"""The commands in this process, with their displays, on a small and quick form of the demo."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from command_line import invoke
from tuning_cohorts import shifted_bags, write_cohort, write_table

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.store import FeatureStore, Recipe, SlideRecord
from eigenslide.training.study import demo as demo_module

MODEL = "models:/demo@champion"
PATIENTS = 18

pytestmark = pytest.mark.usefixtures("ray_session")


@pytest.fixture(scope="module")
def demo(tmp_path_factory, ray_session):
    folder, study_text = tmp_path_factory.mktemp("demo"), demo_module.study_text
    quick = {"aggregator": "mean", "set": {"C": 10}, "folds": 2, "bootstraps": 50}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo_module, "_PATIENTS", PATIENTS)
        patch.setattr(demo_module, "_TEST_PATIENTS", 6)
        patch.setattr(
            demo_module,
            "study_text",
            lambda embed, tune: study_text(embed=embed, tune=tune | quick),
        )
        shown = invoke("demo", cwd=folder).stdout
    workspace = folder / "eigenslide-workspace"
    if eigenslide.models_list(workspace=workspace).versions[0].aliases != ["champion"]:
        eigenslide.models_promote("demo", force=True, workspace=workspace)
    return SimpleNamespace(workspace=workspace, shown=shown)


@pytest.fixture
def shows(demo, tmp_path):
    """What a command prints on a copy of the demo's workspace, with its spacing made even."""
    shutil.copytree(demo.workspace, tmp_path / "w")

    def call(words, status=0):
        result = invoke(*words.split(), "--workspace", "w", cwd=tmp_path, status=status)
        return " ".join(result.stdout.split())

    return call


def test_the_demo_shows_its_model_and_what_to_try_next(demo):
    for text in (f"Stored {PATIENTS} slides", "models:/demo", "AUROC", "Try next"):
        assert text in demo.shown


def test_a_study_is_started_checked_and_run_again(shows, tmp_path):
    assert "new.yaml" in shows("init new.yaml")
    assert "resnet50-trunc" in shows("encoders")
    assert str(PATIENTS) in shows("check w/demo/study.yaml")
    study = tmp_path / "w/demo/study.yaml"
    study.write_text(study.read_text() + "\n  report: false\n")
    assert f"{PATIENTS} were done already" in shows("run w/demo/study.yaml")

    assert "challenger" in shows("models list")
    assert "AUROC" in shows("compare models:/demo/1 models:/demo/2")
    shows("models promote models:/demo/2 --force")
    assert json.loads(shows(f"predict {MODEL} --features demo --json"))["version"] == 2
    shows("models rollback demo")
    assert "exported" in shows(f"models export {MODEL} exported")
    assert json.loads(shows("predict exported --features demo --json"))["version"] == 1


def test_features_go_out_come_back_and_are_scored(shows, tmp_path):
    (tmp_path / "w/demo/slides/empty.svs").touch()
    words = "embed w/demo/slides --features demo --encoder w/demo/encoder"
    assert "Failed (1): empty:" in shows(words, status=1)
    assert f"Wrote {PATIENTS} slides" in shows("export out --features demo --layout trident")
    assert f"Stored {PATIENTS} slides" in shows("import out --features back")
    labels = "w/demo/clinical.csv --target status"
    assert f"Matched {PATIENTS} patients" in shows(f"cohort {labels} --features back")
    assert "synthetic-17" in shows(f"predict {MODEL} --features back")
    shows(f"heatmap {MODEL} --slide synthetic-00 --out drawn")
    assert (tmp_path / "drawn/synthetic-00.png").exists()
    assert "demo-probabilities" in shows(f"probe --features demo --folds 2 --labels {labels}")


def test_a_table_is_screened_tuned_on_and_evaluated(tmp_path):
    labels, split = np.arange(50) % 2, ["train"] * 40 + ["test"] * 10
    write_cohort(tmp_path, shifted_bags(labels, 4, shift=2), labels, split=split)
    table = "--features a --labels a.csv --split-column split --workspace ."

    def shows(words, status=0):
        result = invoke(*f"{words} {table}".split(), cwd=tmp_path, status=status)
        return " ".join(result.output.split())

    assert "predicts 1 of 1 target" in shows("screen --no-report")
    quick = "--target y --bootstraps 50"
    tuned = shows(f"tune --model m --aggregator mean --no-report {quick}")
    assert "models:/m@champion" in tuned
    tested = re.search(r"AUROC 0\.9\d \S+", shows(f"evaluate models:/m@champion {quick}"))[0]
    assert tested.removeprefix("AUROC") in tuned
    unfit = "finetune . --encoder resnet18 --target y --task regression"
    assert "can't take regression" in shows(unfit, status=2)


def test_a_paper_is_reproduced_from_tile_scores(tmp_path):
    labels = np.arange(24) % 2
    ids, split = [f"p{n}" for n in range(24)], ["train"] * 16 + ["test"] * 8
    sides = np.where(labels, "right", "left")
    write_table(tmp_path / "patients.csv", patient_id=ids, msi=labels, split=split, side=sides)
    write_table(tmp_path / "net.csv", patient_id=ids, probability=0.2 + 0.6 * labels)
    shown = invoke("reproduce", "cimil-crc", ".", "--json", cwd=tmp_path).stdout
    assert [row["AUROC"] for row in json.loads(shown)["tables"][0]["rows"]] == [1, 1, 1]


def test_the_store_is_inspected_and_changed(shows):
    assert f"demo {PATIENTS} {PATIENTS}" in shows("store list")
    assert f"demo: {PATIENTS} done, 0 no tissue, 0 failed" in shows("store status")
    assert f"of {PATIENTS} slides: 0 faults" in shows("store verify")
    assert "demo.html" in shows("store report --features demo")
    assert "demo kept" in shows("store tag kept")
    search = "store search --features demo --slide synthetic-00 --x 900 --y 700"
    assert "1.000 synthetic-00" in shows(search)
    assert "'P' now has 'synthetic-01'" in shows("store reassign --slide synthetic-01 --patient P")
    assert "Deleted 1 slide from demo" in shows("store delete --patient P")
    assert "'demo@kept'" in shows("store clean")
    assert "Beyond the reach" in shows("store delete --slide synthetic-02 --purge")


def predict(demo, *source, **settings):
    clinical = demo.workspace / "demo" / "clinical.csv"
    return eigenslide.predict(
        MODEL, *source, clinical=clinical, workspace=demo.workspace, **settings
    )


def test_foreign_features_of_the_same_width_are_refused(demo, tmp_path):
    bag = FeatureStore(demo.workspace / "store").open("demo").bag("synthetic-00")
    recipe = Recipe(width=bag.features.shape[1], imported={"layout": "table"})
    record = SlideRecord(slide_id="s", patient_id="p")
    FeatureStore(tmp_path).create("foreign", recipe).add([(record, bag.features, bag.coords)])
    with pytest.raises(InputError, match="origin is an import, not an encoder"):
        predict(demo, features="foreign", store=tmp_path)


def test_check_counts_what_is_left(demo, tmp_path):
    study = demo.workspace / "demo" / "study.yaml"
    done = eigenslide.check(study, workspace=demo.workspace)
    assert (done.embed.slides_skipped, done.embed.tiles) == (PATIENTS, 0)
    assert done.tune.classes == {"MSS": 12, "MSI": 6}
    fresh = eigenslide.check(study, workspace=tmp_path).embed
    stored = FeatureStore(demo.workspace / "store").open("demo")
    assert fresh.tiles == pytest.approx(stored.table().count_rows(), rel=0.15)
    assert fresh.storage_bytes == fresh.tiles * 2 * stored.recipe.width
    assert fresh.seconds > 0
    assert not any(tmp_path.iterdir())


def test_a_patient_with_a_failed_slide_gets_no_score(demo, tmp_path):
    for patient in "ABC":
        shutil.copy(demo.workspace / "demo/slides/synthetic-00.svs", tmp_path / f"{patient}_1.svs")
    (tmp_path / "B_2.svs").write_bytes(b"II*\0")
    (tmp_path / "C_2.svs").touch()
    kept = {"features": "new", "store": tmp_path / ".store"}
    report = predict(demo, tmp_path, patient_pattern="^[A-C]", **kept)
    assert ([p.patient_id for p in report.predictions], report.incomplete) == (["A"], ["B", "C"])
    assert "B" in predict(demo, **kept).incomplete
