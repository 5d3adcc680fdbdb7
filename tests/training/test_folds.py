import numpy as np
import pytest
from tuning_cohorts import settings_for, shifted_bags, write_cohort

from eigenslide.store.errors import InputError
from eigenslide.training.problem import pose

LABELS = np.arange(40) % 2


def posed(root, labels=LABELS, *, copies=(), columns=None, **options):
    bags = shifted_bags(labels, 3, shift=0)
    for original, copy in copies:
        bags[copy] = bags[original]
    return pose(settings_for(write_cohort(root, bags, labels, **columns or {}), **options))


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


def test_hospitals_can_stay_in_one_fold(tmp_path):
    hospitals = np.arange(40) // 4
    problem = posed(tmp_path, columns={"h": hospitals}, hospital_column="h", hospital_folds=True)
    assert len(set(zip(hospitals, problem.job.folds, strict=True))) == 10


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
    assert pose(settings_for(cohort)).seen.cohort.excluded == {
        "a0007": "no label",
        "stranger": "no slide",
    }
