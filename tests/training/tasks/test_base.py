"""A task that is added as the manual says works in every command."""

import re
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from http_servers import local_client
from rich.console import Console
from tuning_cohorts import WIDTH, search_here, tune_here, write_cohort

import eigenslide
from eigenslide.cli.show_models import show_versions
from eigenslide.core.errors import InputError
from eigenslide.training.tasks.registry import TASKS

PAGE = Path(__file__).parents[3] / "docs" / "architecture.md"


@pytest.fixture
def cohort(tmp_path, monkeypatch):
    code = re.search(r"## Adding a task.*?```python\n(.*?)```", PAGE.read_text(), re.S)[1]
    (tmp_path / "counting_task.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(TASKS, "counts", "counting_task:Counts")
    rng = np.random.default_rng(0)
    levels = rng.normal(size=90)
    bags = [rng.normal(size=(6, WIDTH)) + 2 * level * np.eye(WIDTH)[0] for level in levels]
    counts, split = rng.poisson(np.exp(1 + 0.8 * levels)), ["train"] * 60 + ["test"] * 30
    cohort = write_cohort(tmp_path, bags, counts, split=split, hospital=np.arange(90) % 6)
    return cohort | {"split_column": "split"}


@pytest.mark.slow
def test_from_search_to_server(cohort, tmp_path):
    import mlflow.pyfunc

    where, model = {"workspace": tmp_path}, "models:/m@champion"
    found = tune_here(cohort, task="counts", report=True)
    assert (found.task, found.alias) == ("counts", "champion")
    assert min(found.cv.correlation, found.test.correlation) > 0.4
    assert "Correlation" in Path(found.report).read_text()
    again = eigenslide.evaluate(model, **cohort, out=tmp_path / "scores.csv")
    assert again.correlation == found.test.correlation

    tune_here(
        cohort,
        task="counts",
        aggregator="abmil",
        set={"epochs": 1, "hidden": 2, "learning_rate": 1e-6},
    )
    tests = eigenslide.compare("models:/m/1", "models:/m/2", **where).tests
    assert tests[0].first > tests[0].second
    assert 0 < tests[0].p_value < 1
    assert (
        tests[0].first == eigenslide.compare(tmp_path / "scores.csv", model, **where).tests[0].first
    )
    with pytest.raises(InputError, match="version 2 is worse"):
        eigenslide.models_promote("m", **where)

    first = eigenslide.predict(model, features="a", **where).predictions[0].prediction
    with local_client(model, **where) as client:
        served = client.post("/v1/score/patient", json={"patient_id": "a0000"}).json()
    vectors = eigenslide.FeatureStore(tmp_path / "store").open("a").bag("a0000").features
    eigenslide.models_export(model, tmp_path / "out", **where)
    theirs = mlflow.pyfunc.load_model(str(tmp_path / "out")).predict(
        pd.DataFrame({"patient_id": "a0000", "vector": list(vectors.astype(float))})
    )
    assert [served["prediction"], theirs["prediction"][0]] == pytest.approx([first] * 2)
    show_versions(eigenslide.models_list(**where), console := Console(file=StringIO(), width=200))
    assert "expected Correlation" in console.file.getvalue()


def test_a_network_learns_it_and_what_needs_classes_says_so(cohort):
    small = {"hidden": 16, "gate": 8, "learning_rate": 0.01, "epochs": 8}
    found = search_here(cohort, task="counts", aggregator="abmil", set=small, folds=2)[1]
    assert found.test.correlation > 0.3
    with pytest.raises(InputError, match="--threshold is not for counts"):
        search_here(cohort, task="counts", threshold=0.5)
