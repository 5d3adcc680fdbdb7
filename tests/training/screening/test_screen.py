from pathlib import Path

import numpy as np
import pandas as pd
from command_line import invoke
from outcome_cohorts import outcome_cohort

import eigenslide
from eigenslide.core.settings import Workspace
from eigenslide.store import FeatureSet
from eigenslide.training.registry.client import mlflow_client


def test_every_usable_column_is_screened_from_one_read(tmp_path, monkeypatch):
    extra = {
        "hospital": np.arange(150) % 6,
        "same": [1] * 150,
        "<b>=name": [f"n{n}" for n in range(150)],
    }
    cohort, out = outcome_cohort(tmp_path, **extra), tmp_path / "out.csv"
    reads, read = [], FeatureSet.bag_of_slides
    monkeypatch.setattr(FeatureSet, "bag_of_slides", lambda *a: reads.append(a) or read(*a))
    found = eigenslide.screen(**cohort, out=out)
    assert len(reads) == 150
    table = pd.read_csv(out).set_index("target")
    assert list(table.columns[:7]) == ["task", "patients", "score", "low", "high", "p", "q"]
    assert table.task.to_dict() == {
        "y": "classification",
        "burden": "regression",
        "os_days": "survival",
        "age": "regression",
        "stage": "classification",
    }
    assert {each.target for each in found.discoveries} == {"y", "burden", "os_days"}
    assert ((table.low < table.score) & (table.score < table.high)).all()
    assert set(found.skipped) == {"same", "<b>=name"}
    assert "&lt;b&gt;=name" in Path(found.report).read_text()
    with mlflow_client(Workspace(tmp_path, "")) as client:
        (run,) = client.search_runs([client.get_run(found.run_id).info.experiment_id])
    assert run.data.metrics["discoveries"] == 3
    flags = [f"--{name}={value}" for name, value in cohort.items()]
    assert (
        "predicts 1 of 2 targets"
        in invoke("screen", *flags, "--target=y", "--target=age", cwd=tmp_path).stdout
    )


def test_a_matrix_of_genes_gives_what_its_transpose_does(tmp_path):
    cohort = outcome_cohort(tmp_path, split=["train"] * 120 + ["test"] * 30)
    table = pd.read_csv(cohort["labels"]).set_index("patient_id")
    genes = pd.DataFrame({"TP53": np.log(table.burden), "MARCH1": table.age})
    genes.to_csv(tmp_path / "long.csv")
    genes.T.rename_axis("Hugo_Symbol").assign(Entrez_Gene_Id=[7157, 55016]).to_csv(
        tmp_path / "wide.txt", sep="\t"
    )
    pd.read_csv(tmp_path / "wide.txt", sep="\t").iloc[:, ::-1].to_csv(
        tmp_path / "names last.csv", index=False
    )
    table[["split"]].to_csv(tmp_path / "split.csv")
    long, wide, names_last = (
        eigenslide.screen(
            **cohort | {"labels": (tmp_path / name, tmp_path / "split.csv")},
            split_column="split",
            report=False,
        )
        for name in ("long.csv", "wide.txt", "names last.csv")
    )
    assert long.targets == wide.targets == names_last.targets
    assert [(each.target, each.patients) for each in wide.discoveries] == [("TP53", 120)]
