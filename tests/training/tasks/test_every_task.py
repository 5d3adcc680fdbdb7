"""What must hold for classes, measurements and survival alike, on synthetic cohorts."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import invoke
from http_servers import local_client
from outcome_cohorts import TASKS, outcome_cohort
from planted_bags import classes
from scipy.optimize import approx_fprime
from tuning_cohorts import WIDTH, search_here, tune_here, write_cohort

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.training.tasks.registry import task_class
from eigenslide.training.tasks.regression import Regression
from eigenslide.training.tasks.survival import Survival

every_task = pytest.mark.parametrize("task", TASKS)
new_tasks = pytest.mark.parametrize("task", ["regression", "survival"])
QUICK = {"set": {"C": 1}, "bootstraps": 50}
SPLIT = ["train"] * 100 + ["test"] * 50


@pytest.mark.parametrize(
    ("task", "targets"),
    [
        (classes(2), np.arange(12) % 2),
        (classes(3), np.arange(12) % 3),
        (Regression(), np.arange(12.0)),
        (Survival(), np.column_stack([np.arange(12) // 3, np.arange(12) % 4 > 0])),
    ],
)
def test_a_loss_and_its_gradient_agree(task, targets):
    rng, goals = np.random.default_rng(0), task.loss_targets(targets, smoothing=0.1)
    outputs, weights = rng.normal(size=(12, task.n_outputs)), rng.random(12)
    slopes = approx_fprime(
        outputs.ravel(), lambda x: task.loss(x.reshape(12, -1), goals, weights)[0]
    )
    assert task.loss(outputs, goals, weights)[1].ravel() == pytest.approx(slopes, abs=1e-4)


@every_task
@pytest.mark.slow
def test_shuffled_outcomes_score_as_chance(tmp_path, task):
    found = [
        search_here(
            outcome_cohort(tmp_path / str(seed), image=0, seed=seed), **TASKS[task], bootstraps=50
        )[1].cv
        for seed in range(4)
    ]
    assert found[0].task == task
    assert np.mean([cv.main for cv in found]) == pytest.approx(task_class(task).chance, abs=0.08)
    assert not any(cv.beats_chance for cv in found)


@new_tasks
def test_a_bag_size_that_follows_the_outcome_is_no_help(tmp_path, task):
    cohort = outcome_cohort(tmp_path, image=0, size=True) | TASKS[task] | QUICK
    guarded = search_here(cohort, aggregator="max")[1].cv
    fooled = search_here(cohort, aggregator="max", bag_size="keep")[1].cv
    assert (guarded.bag_sizes_matched, guarded.beats_chance, fooled.beats_chance) == (
        True,
        False,
        True,
    )
    assert guarded.shortcuts.bag_size > 0.8


@new_tasks
@pytest.mark.parametrize(
    "name",
    [
        "anchored",
        "abmil",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("max", "clam", "dsmil", "transmil", "varmil", "chowder")
        ),
    ],
)
def test_an_aggregator_learns_it(tmp_path, task, name):
    small = {"hidden": 16, "epochs": 6, "learning_rate": 0.01}
    values = {
        "max": {"C": 1},
        "anchored": small | {"eigenvectors": 2, "smoothing": 0},
        "chowder": small | {"epochs": 20, "tolerance": 0},
    }.get(name, small)
    cohort = outcome_cohort(tmp_path, split=["train"] * 100 + ["val"] * 50) | TASKS[task]
    found = search_here(cohort, aggregator=name, set=values, split_column="split", bootstraps=50)[1]
    assert found.cv.main > task_class(task).chance + 0.15


@new_tasks
@pytest.mark.slow
def test_cimil_learns_it_from_the_direction_in_which_tiles_spread(tmp_path, task):
    from outcome_cohorts import outcomes

    rng = np.random.default_rng(0)
    kinds = np.arange(150) % 2
    bags = [rng.normal(size=(20, WIDTH)) * (1 + 3 * np.eye(WIDTH)[kind]) for kind in kinds]
    cohort = write_cohort(tmp_path, bags, **outcomes(3.0 * kinds - 1, rng)) | TASKS[task]
    values = {"hidden": 16, "epochs": 6, "learning_rate": 0.01, "eigenvectors": 1, "smoothing": 0}
    assert search_here(cohort, aggregator="cimil", set=values, folds=2, bootstraps=50)[
        1
    ].cv.beats_chance


@every_task
@pytest.mark.parametrize("image", [0, 1.5])
def test_the_image_gains_over_covariates_only_where_it_tells_more(tmp_path, task, image):
    cohort = outcome_cohort(tmp_path, count=240, image=image, age=1.2) | TASKS[task] | QUICK
    cv = search_here(cohort, covariate=("age", "stage"))[1].cv
    assert cv.covariates_alone.main > task_class(task).chance + 0.1
    assert cv.gain.value == pytest.approx(cv.main - cv.covariates_alone.main)
    assert (cv.image_alone.beats_chance, cv.gain.interval[0] > 0) == (bool(image),) * 2


@new_tasks
def test_it_goes_through_every_command(tmp_path, task):
    import mlflow.pyfunc

    cohort = outcome_cohort(tmp_path, age=1, split=SPLIT, hospital=np.arange(150) % 5)
    cohort |= TASKS[task] | {"split_column": "split"}
    where, model = {"workspace": tmp_path}, "models:/m@champion"
    field, main = {"regression": ("prediction", "spearman"), "survival": ("risk", "c_index")}[task]
    assert eigenslide.cohort(cohort["labels"], **TASKS[task]).task == task
    tune_here(cohort, **QUICK)
    found = tune_here(cohort, **QUICK, covariate=("age", "stage"), report=True)
    assert (found.task, found.cv.method.endswith("by hospital")) == (task, True)
    assert found.test.gain.interval[0] > 0
    assert {"regression": "Predicted against", "survival": "Kaplan"}[task] in Path(
        found.report
    ).read_text()
    first, _ = eigenslide.compare("models:/m/1", "models:/m/2", **where).tests
    assert first.second == pytest.approx(getattr(found.test, main))
    assert eigenslide.models_promote("m", **where).contest.difference == pytest.approx(
        first.second - first.first
    )
    cohort.pop("event_column", None)
    assert eigenslide.evaluate(model, **cohort, bootstraps=50).values() == found.test.values()
    if task == "survival":
        with pytest.raises(InputError, match="--event-column with the events of 'burden'"):
            eigenslide.evaluate(model, **cohort | {"target": "burden", "event_column": None})

    out, table = (
        tmp_path / "out.csv",
        pd.read_csv(cohort["labels"], dtype=str, keep_default_na=False),
    )
    shown = invoke(
        "predict",
        model,
        "--features=a",
        f"--clinical={cohort['labels']}",
        f"--out={out}",
        f"--workspace={tmp_path}",
        cwd=tmp_path,
    )
    assert field in shown.stdout
    row = pd.read_csv(out).set_index("patient_id").loc["a0120"]
    given = {"age": float(table.age[120]), "Stage": table.stage[120].lower()}
    with local_client(model, **where) as client:
        ask = partial(client.post, "/v1/score/patient")
        served = ask(json={"patient_id": "a0120", "covariates": given}).json()
        bare = ask(json={"patient_id": "a0120"}).json()
        assert ask(json={"patient_id": "a0120", "covariates": {"aeg": 1}}).status_code == 422
    assert (bare["clinical_absent"], bare[field] != served[field]) == (True, True)
    assert bare[f"image_{field}"] == served[f"image_{field}"]
    eigenslide.models_export(model, tmp_path / "model", **where)
    vectors = eigenslide.FeatureStore(tmp_path / "store").open("a").bag("a0120").features
    tiles = pd.DataFrame(
        {
            "patient_id": "p",
            "vector": list(vectors.astype(float)),
            "age": given["age"],
            "stage": table.stage[120],
        }
    )
    theirs = mlflow.pyfunc.load_model(str(tmp_path / "model")).predict(tiles).iloc[0]
    assert [served[field], theirs[field]] == pytest.approx([row[field]] * 2)
    assert [theirs[f"survival_{t}"] for t in served["survival"]] == list(
        served["survival"].values()
    )
    assert "Gain from the image" in (tmp_path / "model" / "MODEL_CARD.md").read_text()
    assert eigenslide.heatmap(model, patient="a0120", **where).heatmaps
    with pytest.raises(InputError, match=f"can't take {task}"):
        eigenslide.probe(**cohort | TASKS[task])
