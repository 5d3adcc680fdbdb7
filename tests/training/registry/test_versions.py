import json
import shutil
from io import StringIO

import numpy as np
import pytest
from rich.console import Console
from sklearn.metrics import roc_auc_score
from tuning_cohorts import shifted_bags, tune_here, write_cohort, write_table

import eigenslide
from eigenslide.cli.show_models import show_versions
from eigenslide.core.errors import InputError
from eigenslide.core.settings import Workspace
from eigenslide.training.registry.client import mlflow_client
from eigenslide.training.registry.models import load_model

LABELS = np.arange(80) % 2
SPLIT = ["train"] * 50 + ["test"] * 30
IDS = [f"p{number:02}" for number in range(80)]


@pytest.fixture(scope="module")
def registered(tmp_path_factory):
    """Versions 1 to 3 have a middling, no and a strong signal, and version 4 has no test split."""
    root, reports = tmp_path_factory.mktemp("versions"), []
    for name, shift in {"middling": 0.6, "none": 0, "strong": 3}.items():
        bags = shifted_bags(LABELS, 5, shift=shift)
        cohort = write_cohort(root, bags, LABELS, name=name, ids=IDS, split=SPLIT)
        reports.append(tune_here(cohort, split_column="split", set={"C": 1}, bootstraps=50))
    reports.append(tune_here(cohort, set={"C": 1}, bootstraps=50))
    return root, reports


@pytest.fixture
def root(registered, tmp_path):
    return shutil.copytree(registered[0], tmp_path / "workspace")


def aliases(root):
    versions = eigenslide.models_list("m", workspace=root).versions
    return {alias: each.version for each in versions for alias in each.aliases}


def test_the_list_has_each_versions_metrics_and_lineage(registered):
    root, reports = registered
    listed = eigenslide.models_list(workspace=root)
    first, second, _, fourth = listed.versions
    assert aliases(root) == {"champion": 1, "challenger": 4}
    assert first.test["auroc"].value == reports[0].test.auroc
    assert first.cv["f1"].interval == reports[0].cv.intervals["f1"]
    assert fourth.test == {}
    for key in ("labels_sha256", "folds_sha256"):
        assert first.lineage[key] == second.lineage[key] != fourth.lineage[key]
    assert first.lineage["code_version"].startswith("0.")
    console = Console(file=StringIO(), width=160)
    show_versions(listed, console)
    assert reports[0].test.shown("auroc").split()[1] in console.file.getvalue()


def test_only_a_version_that_is_no_worse_is_promoted_and_rollback_undoes_it(registered, root):
    with pytest.raises(InputError, match="version 2 is worse than the champion"):
        eigenslide.models_promote("models:/m/2", workspace=root)
    with pytest.raises(InputError, match="models:/m/4 was tuned without a test split"):
        eigenslide.models_promote("m", workspace=root)
    assert aliases(root) == {"champion": 1, "challenger": 4}

    contest = eigenslide.models_promote("models:/m/3", workspace=root).contest
    tested = [registered[1][place].test.auroc for place in (0, 2)]
    assert [contest.champion, contest.challenger] == pytest.approx(tested)
    assert contest.interval[0] < contest.difference < contest.interval[1]
    assert contest.difference == pytest.approx(tested[1] - tested[0])
    assert eigenslide.models_promote("m", force=True, workspace=root).previous == 3
    assert aliases(root) == {"champion": 4}

    assert [eigenslide.models_rollback("m", workspace=root).champion for _ in range(2)] == [3, 1]
    assert aliases(root) == {"champion": 1, "challenger": 4}
    with pytest.raises(InputError, match="no earlier champion"):
        eigenslide.models_rollback("m", workspace=root)


def test_a_cohort_that_either_version_learned_from_decides_nothing(root):
    with pytest.raises(InputError, match="was trained on 30 of these patients"):
        eigenslide.models_promote(
            "m", labels=root / "strong.csv", split_column="split", workspace=root
        )
    new = write_cohort(root, shifted_bags(LABELS, 5, shift=3, seed=9), LABELS, name="new")
    result = eigenslide.models_promote("m", **new, metric="auprc", bootstraps=50)
    assert (result.champion, result.contest.patients) == (4, 80)


def test_versions_are_compared_on_the_test_patients_that_they_share(root):
    write_table(root / "few.csv", patient_id=IDS, y=LABELS, split=["train"] * 70 + ["test"] * 10)
    write_table(root / "most.csv", patient_id=IDS, y=LABELS, split=["train"] * 60 + ["test"] * 20)
    options = {"workspace": root, "features": "strong", "target": "y", "split_column": "split"}
    tune_here(options, labels=root / "few.csv", set={"C": 1}, bootstraps=50)
    with pytest.raises(InputError, match="only 10 of the champion's 30 test patients"):
        eigenslide.models_promote("m", workspace=root)
    tune_here(options, labels=root / "most.csv", set={"C": 1}, bootstraps=50)
    scores = eigenslide.predict("models:/m/1", features="middling", workspace=root).predictions
    contest = eigenslide.models_promote("m", workspace=root).contest
    assert contest.patients == 20
    assert contest.champion == pytest.approx(
        roc_auc_score(LABELS[60:], [each.probability for each in scores[60:]])
    )


def test_a_model_of_another_column_is_no_challenger(root):
    write_table(root / "other.csv", patient_id=IDS, z=LABELS, split=SPLIT)
    options = {"workspace": root, "features": "strong", "split_column": "split", "set": {"C": 1}}
    tune_here(options, labels=root / "other.csv", target="z", bootstraps=50)
    with pytest.raises(InputError, match="predicts 'y', and the challenger 'z'"):
        eigenslide.models_promote("m", workspace=root)


def test_bag_size_wins_no_promotion(tmp_path):
    sizes = np.where(LABELS, 60, 3) + np.arange(80) % 5
    cohort = write_cohort(tmp_path, shifted_bags(LABELS, sizes, shift=1.5), LABELS, split=SPLIT)
    options = {"split_column": "split", "set": {"C": 1}, "bootstraps": 50}
    first = tune_here(cohort, **options)
    tune_here(cohort, **options, aggregator="max", bag_size="keep")
    with pytest.raises(InputError, match="size-matched sub-bags and the other on whole bags"):
        eigenslide.models_promote("m", workspace=tmp_path)
    tune_here(cohort, **options)
    contest = eigenslide.models_promote("m", workspace=tmp_path).contest
    assert contest.champion == pytest.approx(first.test.auroc) != first.test.all_tiles.auroc
    assert contest.interval[0] < contest.difference == 0 < contest.interval[1]


def test_a_version_that_may_be_chance_is_no_champion_unless_forced(tmp_path):
    noise = write_cohort(tmp_path, shifted_bags(LABELS, 5, shift=0), LABELS)
    assert tune_here(noise, set={"C": 1}).alias == "challenger"
    ways = r"not shown to beat chance.* models:/m/1 .*`models promote --force"
    with pytest.raises(InputError, match=f"has no champion.*{ways}"):
        eigenslide.predict("models:/m@champion", features="a", workspace=tmp_path)
    with pytest.raises(InputError, match=ways):
        eigenslide.models_promote("m", workspace=tmp_path)
    assert (
        len(eigenslide.predict("models:/m/1", features="a", workspace=tmp_path).predictions) == 80
    )
    assert eigenslide.models_promote("m", force=True, workspace=tmp_path).champion == 1


def test_an_export_stands_alone_with_its_card_signature_and_example(registered, tmp_path):
    root, reports = registered
    folder = tmp_path / "out"
    eigenslide.models_export("models:/m/3", folder, workspace=root)
    model = load_model(str(folder), Workspace(tmp_path, ""))
    assert (model.name, model.version) == ("m", 3)
    card = (folder / "MODEL_CARD.md").read_text()
    assert reports[2].cv.shown("auroc") in card
    assert not [patient for patient in IDS if patient in card]
    with mlflow_client(Workspace(root, "")) as client:
        assert client.get_model_version("m", "3").description == card

    import mlflow

    loaded = mlflow.pyfunc.load_model(str(folder))
    assert loaded.metadata.signature.inputs.input_names() == ["patient_id", "vector"]
    assert 0 < loaded.predict(loaded.input_example).probability[0] < 1
    assert json.loads((folder / "artifacts/model.json").read_text())["format"] == 1
    with pytest.raises(InputError, match="is in use"):
        eigenslide.models_export("models:/m/1", folder, workspace=root)
    with pytest.raises(InputError, match="no encoder"):
        eigenslide.models_export("models:/m/1", tmp_path / "b", with_encoder=True, workspace=root)
    assert list(tmp_path.iterdir()) == [folder]
