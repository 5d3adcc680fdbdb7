import csv

import pytest
from labelled_tiles import SIDE_PX, write_tiles
from tuning_cohorts import tune_here

import eigenslide

pytestmark = pytest.mark.usefixtures("ray_session")


def expected(path, **where):
    with path.open() as file:
        (row,) = (row for row in csv.DictReader(file) if where.items() <= row.items())
    return row


@pytest.fixture(scope="module")
def scores(real_data):
    return real_data / "crc-scores"


@pytest.mark.slow
def test_one_networks_row_matches_the_paper(scores, tmp_path):
    for name in ("resnet18.parquet", "patients.csv"):
        (tmp_path / name).symlink_to(scores / name)
    methods, priors = (
        t.rows for t in eigenslide.reproduce_mag(tmp_path, workspace=tmp_path / "w").tables
    )
    for row, method in zip(methods, ("counting", "averaging", "mag"), strict=False):
        theirs = expected(scores / "expected.csv", backbone="resnet18", method=method)
        for ours, column in (("F1", "f1"), ("BACC", "bacc"), ("AUROC", "auroc")):
            assert row[ours] == pytest.approx(float(theirs[column]), abs=5e-5)
        assert row["published F1"] == round(row["F1"], 4)
    assert methods[3]["method"] == "MAg, chosen on validation"

    theirs = expected(scores / "expected-prior.csv", backbone="resnet18")
    ours = [row[name] for name in ("AUROC", "AUPRC") for row in priors[:2]]
    columns = ("auroc", "auroc_prior", "ap", "ap_prior")
    assert ours == pytest.approx([float(theirs[name]) for name in columns], abs=5e-5)
    assert (round(priors[2]["accuracy"], 2), round(priors[2]["kappa"], 2)) == (0.7, 0.4)


@pytest.mark.slow
def test_tune_alone_matches_the_paper_and_compares_models(scores, tmp_path):
    eigenslide.import_features(scores / "dpn131.parquet", features="dpn", workspace=tmp_path)
    cohort = {"features": "dpn", "labels": scores / "patients.csv", "target": "msi"}
    fixed = {**cohort, "split_column": "split", "threshold": 0.5, "workspace": tmp_path}
    svm = {"kernel": "sigmoid", "C": "2.0", "positive_weight": "0.96"}
    mag = eigenslide.tune(**fixed, model="m", aggregator="mag", set=svm, report=False)
    theirs = expected(scores / "expected.csv", backbone="dpn131", method="mag")
    assert (mag.test.f1, mag.test.auroc) == pytest.approx(
        (float(theirs["f1"]), float(theirs["auroc"])), abs=5e-5
    )

    folded = {**cohort, "workspace": tmp_path, "bootstraps": 50}
    image = tune_here(folded, model="image", aggregator="averaging")
    blind = tune_here(folded, model="blind", aggregator="constant")
    tests = eigenslide.compare(image.model_uri, blind.model_uri, workspace=tmp_path).tests
    assert [test.test for test in tests] == ["McNemar", "DeLong", "paired t"]
    assert tests[2].second == 0.5
    assert tests[2].p_value < 0.01

    deleted = eigenslide.store_delete(patient="TCGA-3L-AA1B", workspace=tmp_path)
    assert deleted.models == ["models:/blind/1", "models:/image/1", "models:/m/1"]
    with pytest.raises(eigenslide.EigenslideError, match="learned from"):
        eigenslide.store_tag(
            *eigenslide.store_list(workspace=tmp_path).sets[0].tags, delete=True, workspace=tmp_path
        )


@pytest.mark.slow
def test_tiles_are_fine_tuned_first(tmp_path, tiny_encoder):
    tiles = write_tiles(tmp_path / "tiles", tiles=3)
    table = tiles / "patients.csv"
    table.write_text(table.read_text().replace("side", "site"))
    quick = {"input_px": 2 * SIDE_PX, "epochs": 4, "batch_size": 4, "learning_rate": 3e-3}
    result = eigenslide.reproduce_mag(
        tiles, encoder=tiny_encoder, folds=2, workspace=tmp_path, **quick
    )
    (methods,) = result.tables
    assert [row["method"] for row in methods.rows][:2] == ["counting", "averaging"]
    assert methods.rows[1]["AUROC"] == 1
