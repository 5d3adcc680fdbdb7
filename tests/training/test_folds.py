import numpy as np
import pytest
from tuning_cohorts import settings_for, shifted_bags, write_cohort

from eigenslide.core.errors import InputError
from eigenslide.training.tuning.spec import build_spec

LABELS = np.arange(40) % 2


def posed(root, labels=LABELS, *, copies=(), columns=None, **options):
    bags = shifted_bags(labels, 3, shift=0)
    for original, copy in copies:
        bags[copy] = bags[original]
    return build_spec(settings_for(write_cohort(root, bags, labels, **columns or {}), **options))


def test_folds_are_stratified(tmp_path):
    folds = posed(tmp_path).job.folds
    assert (
        np.bincount(folds[LABELS == 1]).tolist()
        == np.bincount(folds[LABELS == 0]).tolist()
        == [4] * 5
    )


def test_copies_are_flagged_and_stay_in_one_fold(tmp_path):
    problem = posed(tmp_path, copies=[(i, i + 20) for i in range(10)])
    assert (problem.job.folds[:10] == problem.job.folds[20:30]).all()
    assert any("a0000 = a0020" in note for note in problem.notes)


def whole(hospitals, folds):
    return len(set(zip(hospitals, folds, strict=True))) == len(set(hospitals))


TEN = np.arange(40) // 4


@pytest.mark.parametrize(
    ("column", "options", "by_hospital"),
    [
        ("h", {"hospital_column": "h"}, True),
        ("Hospital", {}, True),
        ("center_id", {}, True),
        ("Tissue BagRef Site", {}, True),
        ("tumor_site", {}, False),
        ("hospital", {"hospital_folds": False}, False),
    ],
)
def test_folds_go_by_hospital_whenever_it_is_known(tmp_path, column, options, by_hospital):
    folds = posed(tmp_path, columns={column: TEN}, **options).job.folds
    assert (whole(TEN, folds), folds.max()) == (by_hospital, 4)


def test_barcodes_give_the_hospitals(tmp_path):
    ids = [f"TCGA-{hospital:02}-{n:04}" for n, hospital in enumerate(TEN)]
    assert whole(TEN, posed(tmp_path, columns={"ids": ids}).job.folds)


def test_the_tables_own_folds_hold(tmp_path):
    own = np.arange(40) // 2 % 4
    columns = {"hospital": TEN, "f": own}
    assert (posed(tmp_path, columns=columns, fold_column="f").job.folds == own).all()
    with pytest.raises(InputError, match="own folds divide hospital '0'"):
        posed(tmp_path, columns=columns, fold_column="f", hospital_folds=True)


def test_few_hospitals_are_left_out_one_at_a_time(tmp_path):
    hospitals = np.arange(40) // 14
    assert (posed(tmp_path, columns={"hospital": hospitals}).job.folds == hospitals).all()


def test_one_hospital_gets_an_estimate_for_itself(tmp_path):
    problem = posed(tmp_path, columns={"hospital": ["Bern"] * 40})
    assert problem.job.n_folds == 5
    assert "'Bern': the estimate is for that hospital alone" in problem.notes[-1]


@pytest.mark.parametrize("count", [4, 6, 8, 20])
def test_hospitals_that_each_send_one_class_fill_folds_of_both(tmp_path, count):
    hospitals = np.arange(40) % count
    folds = posed(tmp_path, columns={"hospital": hospitals}).job.folds
    assert whole(hospitals, folds)
    assert set(folds[LABELS == 0]) == set(folds[LABELS == 1]) == set(range(min(5, count // 2)))


def test_a_class_from_one_of_several_hospitals_is_refused(tmp_path):
    columns = {"hospital": np.where(LABELS, "Bern", TEN.astype(str))}
    with pytest.raises(InputError, match=r"every '1' patient .* 'Bern'.*--no-hospital-folds"):
        posed(tmp_path, columns=columns)
    assert posed(tmp_path, columns=columns, hospital_folds=False).job.n_folds == 5


def test_two_positives_and_five_folds_are_refused_with_counts(tmp_path):
    with pytest.raises(InputError, match=r"5 folds need .* 38 '0', 2 '1'"):
        posed(tmp_path, (np.arange(40) < 2).astype(int))


@pytest.mark.parametrize(
    ("option", "column", "message"),
    [
        ("split_column", ["train"] * 30 + ["test"] * 10, "share a slide.*test split"),
        ("split_column", ["train"] * 30 + ["val"] * 10, "share a slide.*different folds"),
        ("fold_column", np.arange(40) // 10, "share a slide.*different folds"),
        ("fold_column", LABELS, "every class needs patients outside each fold"),
        ("fold_column", np.arange(40) % 38, "folds that also hold another class"),
        ("split_column", ["test"] * 40, "every patient is in the test split"),
    ],
)
def test_a_division_that_leaks_or_starves_is_refused(tmp_path, option, column, message):
    with pytest.raises(InputError, match=message):
        posed(tmp_path, copies=[(0, 38)], columns={"c": column}, **{option: "c"})


def test_both_unmatched_sides_are_listed(tmp_path):
    cohort = write_cohort(tmp_path, shifted_bags(LABELS, 3, shift=0), LABELS)
    cohort["labels"].write_text(cohort["labels"].read_text().replace("a0007", "stranger"))
    assert build_spec(settings_for(cohort)).seen.cohort.excluded == {
        "a0007": "no label",
        "stranger": "no slide",
    }
