import numpy as np
import pytest
from tuning_cohorts import shifted_bags, spec_for, write_cohort

from eigenslide.core.errors import InputError
from eigenslide.training.tasks.metrics import in_mixed_folds

LABELS = np.arange(40) % 2


@pytest.fixture
def notes(caplog):
    caplog.set_level("INFO", "eigenslide")
    return caplog


def divided(root, labels=LABELS, *, copies=(), columns=None, **options):
    bags = shifted_bags(labels, 3, shift=0)
    for original, copy in copies:
        bags[copy] = bags[original]
    return spec_for(write_cohort(root, bags, labels, **columns or {}), **options)


def test_folds_are_stratified(tmp_path):
    folds = divided(tmp_path).folds
    assert (
        np.bincount(folds[LABELS == 1]).tolist()
        == np.bincount(folds[LABELS == 0]).tolist()
        == [4] * 5
    )


def test_copies_are_flagged_and_stay_in_one_fold(tmp_path, notes):
    spec = divided(tmp_path, copies=[(i, i + 20) for i in range(10)])
    assert (spec.folds[:10] == spec.folds[20:30]).all()
    assert "a0000 = a0020" in notes.text


def whole(hospitals, folds):
    return len(set(zip(hospitals, folds, strict=True))) == len(set(hospitals))


TEN = np.arange(40) // 4


@pytest.mark.parametrize(
    ("column", "options", "by_hospital"),
    [
        ("h", {"hospital_column": "h"}, True),
        ("Hospital", {}, True),
        ("center_id", {}, True),
        ("Tissue Source Site", {}, True),
        ("tumor_site", {}, False),
        ("hospital", {"hospital_folds": False}, False),
    ],
)
def test_folds_go_by_hospital_whenever_it_is_known(tmp_path, column, options, by_hospital):
    folds = divided(tmp_path, columns={column: TEN}, **options).folds
    assert (whole(TEN, folds), folds.max()) == (by_hospital, 4)


def test_barcodes_give_the_hospitals(tmp_path):
    ids = [f"TCGA-{hospital:02}-{n:04}" for n, hospital in enumerate(TEN)]
    assert whole(TEN, divided(tmp_path, columns={"ids": ids}).folds)


def test_the_tables_own_folds_hold(tmp_path):
    own = np.arange(40) // 2 % 4
    columns = {"hospital": TEN, "f": own}
    assert (divided(tmp_path, columns=columns, fold_column="f").folds == own).all()
    with pytest.raises(InputError, match="own folds divide hospital '0'"):
        divided(tmp_path, columns=columns, fold_column="f", hospital_folds=True)


def test_few_hospitals_are_left_out_one_at_a_time(tmp_path):
    hospitals = np.arange(40) // 14
    assert (divided(tmp_path, columns={"hospital": hospitals}).folds == hospitals).all()


def test_one_hospital_gets_an_estimate_for_itself(tmp_path, notes):
    spec = divided(tmp_path, columns={"hospital": ["Bern"] * 40})
    assert spec.n_folds == 5
    assert "'Bern': the estimate is for that hospital alone" in notes.text


@pytest.mark.parametrize("count", [4, 6, 8, 20])
def test_hospitals_that_each_send_one_class_fill_folds_of_both(tmp_path, count):
    hospitals = np.arange(40) % count
    folds = divided(tmp_path, columns={"hospital": hospitals}).folds
    assert whole(hospitals, folds)
    assert set(folds[LABELS == 0]) == set(folds[LABELS == 1]) == set(range(min(5, count // 2)))


def test_hospitals_of_one_class_are_paired_rather_than_left_unranked(tmp_path):
    hospitals = np.repeat(list("ABCD"), [24, 24, 4, 4])
    labels = np.array([0] * 24 + [1] * 24 + [0, 1] * 4)
    folds = divided(tmp_path, labels, columns={"hospital": hospitals}).folds
    assert whole(hospitals, folds)
    assert in_mixed_folds(labels, folds).mean() > 0.5


@pytest.mark.parametrize("sizes", [(20, 20, 20), (10, 30, 20), (30, 30, 8)])
def test_a_negative_a_positive_and_a_mixed_hospital_can_be_validated(tmp_path, sizes):
    hospitals = np.repeat(list("ABC"), sizes)
    labels = np.concatenate([[0] * sizes[0], [1] * sizes[1], np.arange(sizes[2]) % 2])
    folds = divided(tmp_path, labels, columns={"hospital": hospitals}).folds
    assert whole(hospitals, folds)
    assert all({0, 1} == set(labels[folds != fold]) for fold in set(folds))


def test_record_numbers_and_a_nearly_empty_column_do_not_pass_for_hospitals(tmp_path):
    columns = {"Hospital No": 1000 + np.arange(40), "Centre": TEN}
    assert whole(TEN, divided(tmp_path / "a", columns=columns).folds)
    ids = [f"TCGA-{hospital:02}-{n:04}" for n, hospital in enumerate(TEN)]
    spec = divided(tmp_path / "b", columns={"ids": ids, "hospital": ["Bern"] * 2 + [""] * 38})
    assert len(set(spec.train.hospitals)) == 10


def test_a_class_from_one_of_several_hospitals_is_refused(tmp_path):
    columns = {"hospital": np.where(LABELS, "Bern", TEN.astype(str))}
    with pytest.raises(InputError, match=r"every '1' patient .* 'Bern'.*--no-hospital-folds"):
        divided(tmp_path, columns=columns)
    assert divided(tmp_path, columns=columns, hospital_folds=False).n_folds == 5


def test_two_positives_and_five_folds_are_refused_with_counts(tmp_path):
    with pytest.raises(InputError, match=r"5 folds need .* 38 '0', 2 '1'"):
        divided(tmp_path, (np.arange(40) < 2).astype(int))


@pytest.mark.parametrize(
    ("option", "column", "message"),
    [
        ("split_column", ["train"] * 30 + ["test"] * 10, "share a slide.*test split"),
        ("split_column", ["train"] * 30 + ["val"] * 10, "share a slide.*different folds"),
        ("fold_column", np.arange(40) // 10, "share a slide.*different folds"),
        ("fold_column", LABELS, "every class needs patients outside each fold"),
        ("fold_column", np.arange(40) % 38, "folds that also hold another"),
        ("split_column", ["test"] * 40, "every patient is in the test split"),
    ],
)
def test_a_division_that_leaks_or_starves_is_refused(tmp_path, option, column, message):
    with pytest.raises(InputError, match=message):
        divided(tmp_path, copies=[(0, 38)], columns={"c": column}, **{option: "c"})


def test_both_unmatched_sides_are_listed(tmp_path):
    cohort = write_cohort(tmp_path, shifted_bags(LABELS, 3, shift=0), LABELS)
    cohort["labels"].write_text(cohort["labels"].read_text().replace("a0007", "stranger"))
    assert spec_for(cohort).train.excluded == {
        "a0007": "no label",
        "stranger": "no slide",
    }
