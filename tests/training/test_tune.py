"""The verbs, on real Ray and MLflow."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import chdir, closing
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from sklearn.metrics import f1_score, roc_auc_score
from tuning_cohorts import (
    WIDTH,
    answer,
    fit_here,
    search_here,
    shifted_bags,
    spec_for,
    tune_here,
    write_cohort,
)

from eigenslide import evaluate, tune
from eigenslide.cli.show_models import show_evaluation, show_tune
from eigenslide.core.errors import InputError
from eigenslide.core.settings import Workspace
from eigenslide.store import FeatureStore, Recipe
from eigenslide.training.registry.client import mlflow_client, tracking_uri
from eigenslide.training.registry.models import load_model

LABELS = np.arange(60) % 2
NAMES = np.array(["MSS", "MSI"])
BAGS = shifted_bags(LABELS, 5, shift=0.8)
SIDES = np.where(np.random.default_rng(0).random(60) < 0.7 - 0.4 * LABELS, "Rectum", "Cecum")
CHAMPION = "models:/m@champion"


def workspace_at(root):
    return Workspace(root, str(root / "store"))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A search that was stopped after three fits, and then run through `tune`."""
    root, elsewhere = tmp_path_factory.mktemp("study") / "a study", tmp_path_factory.mktemp("cwd")
    split = ["train"] * 40 + ["test"] * 20
    cohort = write_cohort(root, BAGS, NAMES[LABELS], side=SIDES, split=split)
    options = {"side_column": "side", "split_column": "split", "set": {"C": "1,10"}, **cohort}
    options |= {"model": "m", "aggregator": "mean", "bootstraps": 100, "prior": "factors"}
    fit_here(spec_for(options), root, most=3)
    with chdir(elsewhere):
        report = tune(**options)
    assert not list(elsewhere.iterdir())
    return SimpleNamespace(root=root, cohort=cohort, options=options, report=report)


def test_a_resumed_search_finds_what_a_plain_one_does(study, tmp_path):
    assert (study.report.fits_reused, study.report.fits_run) == (3, 7)
    _, plain, _ = search_here(study.options, workspace=tmp_path, store=study.root / "store")
    assert (plain.winner, plain.cv) == (study.report.winner, study.report.cv)


def test_the_registered_weights_give_the_reported_scores(study):
    model = load_model(study.report.model_uri, workspace_at(study.root))
    scores = [answer(model, bag, side) for bag, side in zip(BAGS[40:], SIDES[40:], strict=True)]
    test = study.report.test
    assert test.auroc == pytest.approx(roc_auc_score(LABELS[40:], [s.probability for s in scores]))
    assert test.f1 == pytest.approx(f1_score(LABELS[40:], [s.prediction == "MSI" for s in scores]))
    left, unknown = answer(model, BAGS[0], "left"), answer(model, BAGS[0])
    assert left.probability == pytest.approx(0.1 * left.image_probability)
    assert (left.clinical_absent, unknown.clinical_absent) == (False, True)
    assert model.explain(BAGS[0])[1].shape == (5,)


def test_mlflow_holds_a_child_for_each_configuration_and_no_pickle(study):
    with mlflow_client(workspace_at(study.root)) as client:
        parent = client.get_run(study.report.run_id)
        children = client.search_runs(
            [parent.info.experiment_id], f"tags.mlflow.parentRunId = '{study.report.run_id}'"
        )
        files = {file.path for file in client.list_artifacts(study.report.run_id)}
    assert {child.data.params["C"] for child in children} == {"1.0", "10.0"}
    assert parent.data.metrics["cv_auroc"] == study.report.cv.auroc
    assert {"folds.csv", "leaderboard.csv", "out_of_fold.csv", "test.csv", "model"} <= files
    assert not list(study.root.rglob("*.pkl"))


@pytest.mark.slow
def test_mlflow_in_a_new_process_scores_the_stores_own_table(study, tmp_path):
    code = (
        "import sys, lance, mlflow; mlflow.set_tracking_uri(sys.argv[1]);"
        "tiles = lance.dataset(sys.argv[2]).to_table(['patient_id', 'vector']).to_pandas();"
        "tiles['side'] = tiles.patient_id.map({'a0000': 'rectum'});"
        f"mlflow.pyfunc.load_model('{CHAMPION}').predict(tiles).to_csv('out.csv')"
    )
    workspace = workspace_at(study.root)
    table = shutil.copytree(study.root / "store/a.lance", tmp_path / "a.lance")
    subprocess.run(
        [sys.executable, "-c", code, tracking_uri(workspace), table], cwd=tmp_path, check=True
    )
    theirs, model = pd.read_csv(tmp_path / "out.csv"), load_model(CHAMPION, workspace)
    ours = [answer(model, bag, None if index else "left") for index, bag in enumerate(BAGS)]
    assert theirs.probability.tolist() == pytest.approx([score.probability for score in ours])
    assert theirs.prediction.tolist() == [score.prediction for score in ours]


@pytest.mark.slow
def test_a_moved_workspace_loads_its_champion_and_takes_a_challenger(study, tmp_path):
    moved = Path(shutil.copytree(study.root, tmp_path / "moved"))
    again = tune(**study.options | {"workspace": moved})
    assert (again.version, again.alias, again.fits_run) == (2, "challenger", 0)
    assert load_model(CHAMPION, workspace_at(moved)).version == 1
    assert load_model("models:/m/latest", workspace_at(moved)).version == 2
    with closing(sqlite3.connect(moved / "mlflow.db")) as database:
        sources = database.execute("SELECT source FROM model_versions").fetchall()
    assert [source.startswith(moved.as_uri()) for (source,) in sources] == [True, True]


def test_a_folder_loads_without_mlflow_and_a_wrong_one_is_refused(study, tmp_path, monkeypatch):
    folder = shutil.copytree(next(study.root.rglob("MLmodel")).parent, tmp_path / "model")
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert load_model(str(folder), workspace_at(tmp_path)).task.classes == ("MSS", "MSI")
    spec = folder / "artifacts/model.json"
    (folder / "artifacts/weights.safetensors").write_bytes(b"junk")
    with pytest.raises(InputError, match="damaged"):
        load_model(str(folder), workspace_at(tmp_path))
    spec.write_text(json.dumps(json.loads(spec.read_text()) | {"format": 2}))
    with pytest.raises(InputError, match="upgrade eigenslide"):
        load_model(str(folder), workspace_at(tmp_path))


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("models:/other@champion", "the registry has 'm'"),
        ("models:/m@best", "it has 'champion'"),
        ("models:/m/7", "no version 7"),
        ("models:/m", "names no version"),
        ("m", "holds no eigenslide model"),
    ],
)
def test_a_model_that_is_not_there_is_named(study, uri, message):
    with pytest.raises(InputError, match=message):
        load_model(uri, workspace_at(study.root))


def test_evaluate_repeats_the_test_split_and_both_show(study, tmp_path):
    out = tmp_path / "scores.csv"
    again = evaluate(CHAMPION, **study.cohort, split_column="split", bootstraps=100, out=out)
    assert (again.values(), again.intervals) == (
        study.report.test.values(),
        study.report.test.intervals,
    )
    assert len(pd.read_csv(out)) == 20
    console = Console(file=StringIO(), width=100)
    show_tune(study.report, console)
    show_evaluation(again, console)
    assert console.file.getvalue().count(f"AUROC               {again.auroc:.2f} (") >= 2


def test_evaluate_reads_other_names_and_reports_each_hospital(study):
    bags = shifted_bags(LABELS, 5, shift=0.8, seed=5)
    cohort = write_cohort(study.root, bags, np.array(["b", "a"])[LABELS], name="new", h="xxy" * 20)
    with pytest.raises(InputError, match="say which is which"):
        evaluate(CHAMPION, **cohort)
    found = evaluate(CHAMPION, **cohort, positive="a", hospital_column="h", bootstraps=50)
    assert found.auroc > 0.75
    assert {name: metrics.patients for name, metrics in found.hospitals.items()} == {
        "x": 40,
        "y": 20,
    }


def test_evaluate_refuses_known_patients_known_slides_and_foreign_features(study):
    foreign = Recipe(width=WIDTH, imported={"from": "elsewhere"})
    refused = {
        "trained on 40 of these patients": study.cohort,
        "under other ids": write_cohort(study.root, BAGS[:4], NAMES[LABELS[:4]], name="renamed"),
        "wasn't made as": write_cohort(study.root, BAGS[:2], NAMES, name="foreign", recipe=foreign),
    }
    for message, cohort in refused.items():
        with pytest.raises(InputError, match=message):
            evaluate(CHAMPION, **cohort)


@pytest.mark.usefixtures("ray_session")
def test_an_absent_gpu_is_refused(study):
    import ray

    if ray.cluster_resources().get("GPU"):
        pytest.skip("this machine has a GPU")
    with pytest.raises(InputError, match=r"0\.5 GPUs"):
        tune(**study.options, gpus_per_fit=0.5, seed=1)


@pytest.mark.usefixtures("ray_session")
def test_a_refused_search_leaves_no_tag(tmp_path):
    labels = np.arange(20) % 2
    cohort = write_cohort(tmp_path, shifted_bags(labels, 3, shift=1), labels) | {"model": "m"}
    for wrong in ({"folds": 11}, {"set": {"nothing": 1}}, {"gpus_per_fit": 1}):
        with pytest.raises(InputError):
            tune(**cohort, aggregator="mean", **wrong)
        assert not FeatureStore(tmp_path / "store").open("a").table().tags.list()
    tune_here(cohort)
    assert len(FeatureStore(tmp_path / "store").open("a").table().tags.list()) == 1
