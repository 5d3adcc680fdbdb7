import csv

import numpy as np
import pyarrow.parquet as pq
import pytest
from planted_bags import fit, planted_cohort, small, summarise
from scipy.special import expit
from sklearn.metrics import balanced_accuracy_score, f1_score, roc_auc_score
from sklearn.svm import SVC

from eigenslide.core.errors import InputError


@pytest.mark.parametrize("kernel", ["linear", "rbf", "sigmoid", "poly"])
def test_the_probability_is_the_logistic_of_the_svm_margin(kernel):
    model = small("mag", kernel=kernel, C="2", positive_weight="0.8")
    bags, labels, _ = planted_cohort(model, 20, seed=0)
    rows = np.array(summarise(model, bags), np.float64)
    svm = SVC(kernel=kernel, C=2, class_weight={0: 0.2, 1: 0.8}).fit(rows, labels)
    probabilities = fit(model, bags, labels).predict(rows)[:, 1]
    np.testing.assert_allclose(probabilities, expit(svm.decision_function(rows)), atol=1e-3)


def test_a_positive_weight_needs_two_classes():
    with pytest.raises(InputError, match="needs two classes"):
        small("mag", n_classes=3, positive_weight=0.9)


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize(
    "backbone", ["resnet18", "mobilenet", "efficientnet", "dpn131", "resnext101"]
)
def test_reproduces_the_colorectal_table(real_data, backbone):
    folder = real_data / "crc-scores"
    tiles = pq.read_table(folder / f"{backbone}.parquet").group_by("patient_id")
    tiles = tiles.aggregate([("probability", "list")]).to_pydict()
    bag_of = dict(zip(tiles["patient_id"], tiles["probability_list"], strict=True))

    def split(name):
        patients = [row for row in read_rows(folder / "patients.csv") if row["split"] == name]
        bags = [np.float32(bag_of[row["patient_id"]])[:, None] for row in patients]
        return bags, [int(row["msi"] != "MSS") for row in patients]

    rows = [row for row in read_rows(folder / "expected.csv") if row["backbone"] == backbone]
    assert len(rows) == 3
    bags, labels = split("test")
    for row in rows:
        values = {"kernel": row["kernel"], "C": row["C"], "positive_weight": row["weight_msi"]}
        model = fit(small(row["method"], **(values if row["kernel"] else {})), *split("train"))
        scores = model.predict(summarise(model, bags))[:, 1]
        calls = scores >= 0.5
        found = (
            f1_score(labels, calls),
            balanced_accuracy_score(labels, calls),
            roc_auc_score(labels, scores),
        )
        assert found == pytest.approx(
            [float(row[key]) for key in ("f1", "bacc", "auroc")], abs=1e-6
        )
