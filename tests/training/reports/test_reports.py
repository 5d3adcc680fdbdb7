from base64 import b64decode
from pathlib import Path

import numpy as np
import pytest
from browser import DESKTOP, opened
from tuning_cohorts import RECIPE, WIDTH, shifted_bags, tune_here, write_cohort, write_table

import eigenslide
from eigenslide.core.settings import Workspace
from eigenslide.store import FeatureStore, SlideRecord
from eigenslide.training.registry.client import mlflow_client
from eigenslide.training.reports.cohort_report import outliers
from eigenslide.training.reports.page import picture_of
from eigenslide.training.tasks.base import Chart
from eigenslide.training.tasks.metrics import auroc, roc_within

MARKUP = "<b>x</b>"


def test_a_search_report_leads_with_the_estimate_and_shows_markup_as_text(tmp_path):
    labels = np.arange(48) % 2
    ids = [MARKUP, "=1+1", *(f"p{number}" for number in range(46))]
    cohort = write_cohort(tmp_path, shifted_bags(labels, 6, shift=1), labels, ids=ids)
    write_table(
        cohort["labels"],
        patient_id=ids[1:],
        y=np.array(["_no", "<i>$yes$</i>"])[labels[1:]],
        side=(["left", "right", "right"] * 16)[1:],
        hospital=(["<script>h</script>"] * 24 + ["other"] * 24)[1:],
    )
    result = tune_here(
        cohort,
        positive="<i>$yes$</i>",
        side_column="side",
        hospital_column="hospital",
        aggregator="anchored",
        set={"eigenvectors": "1,3", "smoothing": "0,0.1", "epochs": 1, "hidden": 8, "gate": 4},
        folds=3,
        report=True,
    )
    with mlflow_client(Workspace(tmp_path, "")) as client:
        logged = Path(client.download_artifacts(result.run_id, "report.html", str(tmp_path)))
        sheet = Path(client.download_artifacts(result.run_id, "folds.csv", str(tmp_path)))
    assert logged.read_bytes() == Path(result.report).read_bytes()
    assert "\n'=1+1," in sheet.read_text()

    with opened(result.report) as page:
        cards = page.locator(".cards")
        assert result.cv.shown("auroc") in cards.inner_text()
        assert f"{result.cv.shortcuts.hospital:.2f}" in cards.inner_text()
        box = cards.bounding_box()
        assert box["y"] + box["height"] < DESKTOP["height"]
        text = page.inner_text("body")
        for wanted in (
            MARKUP,
            "<script>h</script>",
            "eigenvector count",
            "smoothing",
            "β",
            "t-SNE",
        ):
            assert wanted in text
        assert page.locator("b, i, script").count() == 0
        assert page.locator("td", has_text="anchored").count() == 4
        roc = b64decode(page.get_by_alt_text("ROC").get_attribute("src").partition(",")[2])
        assert b"Out of fold" in roc


@pytest.mark.slow
def test_three_classes_get_a_curve_each(tmp_path):
    labels = np.arange(45) % 3
    split = ["train"] * 33 + ["test"] * 12
    cohort = write_cohort(tmp_path, shifted_bags(labels, 1, shift=3), labels, split=split)
    page = Path(tune_here(cohort, split_column="split", report=True).report).read_text()
    assert "ROC of each class against the rest (test split)" in page
    assert "The most probable class" in page


def test_a_cohort_report_names_outliers_and_failures(tmp_path):
    random = np.random.default_rng(0)
    features = FeatureStore(tmp_path / "store").create("set", RECIPE)
    sizes = {MARKUP: 2, **{f"s{number}": 50 + number for number in range(12)}}
    features.add(
        (
            SlideRecord(slide_id=s, patient_id=s),
            random.normal(size=(n, WIDTH)),
            np.zeros((n, 2), int),
        )
        for s, n in sizes.items()
    )
    features.outcomes.add([SlideRecord(slide_id="f", patient_id="f", state="failed", reason="<u>")])
    result = eigenslide.store_report(features="set", workspace=tmp_path)
    assert result.outliers == {MARKUP: ["2 tiles, where 55 are usual"]}
    with opened(result.report) as page:
        assert page.locator(".masks strong").first.text_content() == MARKUP
        assert page.locator("td").last.inner_text() == "<u>"


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        ({"mpp": 0.5}, "0.5 µm/px, where 0.25 is usual"),
        ({"digest": "1"}, "the same content as 's1'"),
        ({"quality": {"ink_mm2": 3, "tissue_mm2": 20}}, "3 mm² of ink"),
        ({"tiles_lost": 3}, "3 damaged tiles"),
    ],
)
def test_each_kind_of_outlier_is_named(odd, reason):
    slides = [
        SlideRecord(slide_id=f"s{n}", patient_id="p", tiles=100 + 9 * n, mpp=0.25, digest=str(n))
        for n in range(10)
    ]
    assert outliers(slides) == {}
    assert outliers([slides[0].model_copy(update=odd), *slides[1:]])["s0"] == [reason]


def test_the_roc_curves_area_is_the_auroc_within_folds():
    rng, folds = np.random.default_rng(0), np.arange(90) // 30
    truth = rng.random(90) < 0.2 + 0.2 * folds
    scores = np.round(rng.normal(truth) - 2 * folds, 1)
    x, y = roc_within(truth, scores, folds)
    within = auroc(scores[:, None], truth, np.ones((1, 90)), folds)[0]
    assert np.trapezoid(y, x) == pytest.approx(within, abs=1e-6)


def test_a_logarithmic_chart_is_labelled_with_plain_numbers():
    values = np.array([0, 0.3, 20, 400])
    wanted = Chart("Burden", "Observed", "Predicted", {"all": (values, values)}, "points", log=True)
    drawn = b64decode(picture_of(wanted).uri.partition(",")[2]).decode()
    assert drawn.count(">100<") == 2
    assert "$" not in drawn
