"""The probe, and the rules that hold for every feature set that was learned from labels."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from tuning_cohorts import search_here, shifted_bags, spec_for, write_cohort, write_table

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.store import FeatureStore, Recipe

LABELS = np.arange(40) % 2
IDS = [f"a{index:04}" for index in range(40)]
SPLIT = ["train"] * 30 + ["test"] * 10


@pytest.fixture
def probed(tmp_path):
    options = write_cohort(tmp_path, shifted_bags(LABELS, 6, shift=1.5), LABELS, split=SPLIT)
    eigenslide.probe(**options, split_column="split", folds=3, out="p")
    return options | {"features": "p", "split_column": "split", "aggregator": "averaging"}


def test_a_probe_finds_a_signal_and_mag_is_tuned_in_its_folds(probed):
    model, summary, _ = search_here(probed, aggregator="mag", set={"bins": 5, "C": 1})
    assert model.spec.members == 3
    assert min(summary.cv.auroc, summary.test.auroc) > 0.85


@pytest.mark.slow
def test_a_probe_that_memorises_its_patients_scores_chance(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(120) % 2
    bags = [rng.normal(size=400) + rng.normal(0, 0.1, (3, 400)) for _ in labels]
    options = write_cohort(tmp_path, bags, labels, recipe=Recipe(width=400, imported={}))
    eigenslide.probe(**options, out="p", folds=3, inverse_penalty=1000)
    stored = FeatureStore(tmp_path / "store").open("p")
    assert roc_auc_score(labels, [stored.bag(p).features.mean() for p in stored.patients()]) > 0.95
    for aggregator in ("averaging", "mag", "mean"):
        _, summary, _ = search_here(options, features="p", aggregator=aggregator, folds=4, seed=9)
        assert summary.cv.auroc < 0.68


def test_every_fit_reads_only_scores_from_the_network_that_held_the_patient_out(probed):
    spec = spec_for(probed)
    assert {
        (p, spec.inputs[probed["features"]].bag(p, f).block) for p, f in np.ndindex(30, 3)
    } == set(enumerate(spec.folds))


def test_test_labels_change_nothing(probed, tmp_path):
    write_table(probed["labels"], patient_id=IDS, y=[*LABELS[:30], *1 - LABELS[30:]], split=SPLIT)
    options = {key: probed[key] for key in ("workspace", "labels", "target", "split_column")}
    assert eigenslide.probe(**options, features="a", folds=3, out="p").slides_skipped == 40
    with pytest.raises(InputError, match="holds something else"):
        eigenslide.probe(**options, features="a", folds=4, out="p")
    with pytest.raises(InputError, match="holds probabilities"):
        eigenslide.probe(**options, features="p")


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"split": SPLIT[::-1]}, {}, "trained on 10 patients of the test split"),
        ({"fold": np.arange(40) // 2 % 3}, {"fold_column": "fold"}, "leave out --fold-column"),
        (
            {"site": np.arange(40) // 8},
            {"hospital_column": "site", "hospital_folds": True},
            "every",
        ),
        ({}, {"positive": "0"}, "same --positive"),
    ],
)
def test_another_division_is_refused(probed, columns, options, message):
    write_table(probed["labels"], **{"patient_id": IDS, "y": LABELS, "split": SPLIT} | columns)
    with pytest.raises(InputError, match=message):
        spec_for(probed, **options)


def test_patients_that_no_network_saw_join_the_folds(probed):
    before = spec_for(probed).folds
    after = spec_for(probed, split_column=None).folds
    assert np.array_equal(after[:30], before)
    assert np.ptp(np.bincount(after)) <= 2


def test_new_ids_and_an_export_hide_nobody(probed, tmp_path):
    folds = spec_for(probed).folds
    renamed = [f"new{index:04}" for index in range(40)]
    slides = {f"slide-{old}": new for old, new in zip(IDS, renamed, strict=True)}
    FeatureStore(tmp_path / "store").open("p").reassign(slides)
    eigenslide.export_features(
        features="p", out=tmp_path / "out", layout="trident", workspace=tmp_path
    )
    eigenslide.import_features(tmp_path / "out", features="q", workspace=tmp_path)
    write_table(probed["labels"], patient_id=renamed, y=LABELS, split=SPLIT)
    assert np.array_equal(spec_for(probed, features="q").folds, folds)
    write_table(probed["labels"], patient_id=renamed, y=LABELS, split=SPLIT[::-1])
    with pytest.raises(InputError, match="trained on 10 patients of the test split"):
        spec_for(probed, features="q")


def test_evaluate_refuses_patients_that_only_the_probe_saw(probed, tmp_path):
    write_table(probed["labels"], patient_id=IDS[6:], y=LABELS[6:], split=SPLIT[6:])
    search_here(probed)[0].save(tmp_path / "model")
    options = {key: probed[key] for key in ("workspace", "features", "labels", "target")}
    assert eigenslide.evaluate(tmp_path / "model", split_column="split", **options).auroc > 0.85
    write_table(probed["labels"], patient_id=IDS[:6], y=LABELS[:6])
    with pytest.raises(InputError, match="trained on 6 of these patients"):
        eigenslide.evaluate(tmp_path / "model", **options)


def test_three_classes_and_a_val_split(tmp_path):
    labels = np.arange(45) % 3
    split = ["train"] * 30 + ["val"] * 15
    options = write_cohort(tmp_path, shifted_bags(labels, 5, shift=2), labels, split=split)
    eigenslide.probe(**options, split_column="split", folds=3)
    options |= {"features": "a-probabilities", "split_column": "split"}
    model, summary, _ = search_here(options, aggregator="averaging")
    assert (model.recipe.width, summary.cv.patients) == (9, 45)
    assert summary.cv.auroc > 0.9
