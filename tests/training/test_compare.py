import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from tuning_cohorts import shifted_bags, tune_here, write_cohort

import eigenslide
from eigenslide.core.errors import InputError
from eigenslide.core.tables import write_csv
from eigenslide.training.tasks.metrics import delong, mcnemar, paired_t_test

ONE_FOLD = (np.zeros(30, int),) * 2


@given(st.integers(0, 2**32 - 1))
def test_delong_agrees_with_its_definition_over_all_pairs(seed):
    random = np.random.default_rng(seed)
    positive = np.arange(30) < 11
    a, b = np.round(random.normal(positive, size=(2, 30)), 1)
    wins = [(np.sign(s[positive, None] - s[~positive]) + 1) / 2 for s in (a, b)]
    gain = wins[0] - wins[1]
    error = np.sqrt(gain.mean(1).var(ddof=1) / 11 + gain.mean(0).var(ddof=1) / 19)
    assert delong(positive, (a[:, None], b[:, None]), ONE_FOLD) == pytest.approx(
        2 * stats.norm.sf(abs(gain.mean()) / error)
    )
    assert delong(positive, (a[:, None], np.exp(a)[:, None]), ONE_FOLD) == 1


def test_delong_is_blind_to_the_offsets_of_fold_models():
    folds = np.arange(200) // 50
    positive = np.arange(200) % 50 < 10 * (folds + 1)
    scores = np.random.default_rng(0).normal(positive)[:, None]
    shifted = scores - 3 * folds[:, None]
    assert delong(positive, (scores, shifted), (folds, folds)) == 1
    assert delong(positive, (scores, shifted), (0 * folds, 0 * folds)) < 0.001


def test_registered_models_are_compared_within_their_folds_even_if_two(tmp_path):
    folds = np.arange(80) // 40
    labels = (np.arange(80) % 40 < np.where(folds, 30, 10)).astype(int)
    bags = [
        bag + 2 * fold for bag, fold in zip(shifted_bags(labels, 3, shift=0.5), folds, strict=True)
    ]
    cohort = write_cohort(tmp_path, bags, labels, f=folds) | {"fold_column": "f", "set": {"C": 10}}
    winners = [tune_here(cohort, aggregator=name).winner for name in ("mean", "max")]
    found = eigenslide.compare("models:/m/1", "models:/m/2", workspace=tmp_path)
    _, pairs, over_folds = found.tests
    assert [pairs.first, pairs.second] == pytest.approx([w.selection_auroc for w in winners])
    assert over_folds.p_value == pytest.approx(
        stats.ttest_rel(*(winner.fold_aurocs for winner in winners)).pvalue
    )
    assert not any("t-test" in note for note in found.notes)


def test_mcnemar_counts_only_disagreements():
    a = np.array([True] * 7 + [False] + [True] * 50)
    b = np.array([False] * 7 + [True] + [True] * 50)
    assert mcnemar(a, b) == pytest.approx(2 * 9 / 256)
    assert mcnemar(a, a) == 1


def test_the_t_test_pairs_folds():
    a, b = [0.8, 0.7, 0.9, 0.6], [0.78, 0.69, 0.87, 0.58]
    assert paired_t_test(a, b) == pytest.approx(stats.ttest_rel(a, b).pvalue)
    assert paired_t_test(a, a) is None


def test_files_are_matched_by_patient(tmp_path):
    def write(name, probabilities, order):
        calls = ["yes" if p >= 0.5 else "no" for p in probabilities]
        rows = [(f"{n:03}", "yes" if n < 10 else "no", probabilities[n], calls[n]) for n in order]
        write_csv(str(tmp_path / name), ["patient_id", "label", "probability", "prediction"], rows)
        return tmp_path / name

    good = write("good.csv", np.linspace(0.99, 0, 20).tolist(), range(20))
    guess = write("guess.csv", [0.9, 0.1] * 10, range(19, -1, -1))
    accuracy, auroc = eigenslide.compare(good, guess).tests
    assert (accuracy.first, accuracy.second, auroc.first, auroc.second) == (1, 0.5, 1, 0.5)
    assert accuracy.p_value == pytest.approx(2 / 1024)
    with pytest.raises(InputError, match="only one of the two was scored on '019'"):
        eigenslide.compare(good, write("short.csv", [0.9, 0.1] * 10, range(19)))


SCORES = "patient_id,label,probability,prediction / a,y,.9,y / b,y,.8,y / c,n,.2,n / d,n,.1,n"
HEADER, *ROWS = SCORES.split(" / ")


def compare_with(tmp_path, text, **options):
    for name, content in (("a.csv", SCORES), ("b.csv", text)):
        (tmp_path / name).write_text(content.replace(" / ", "\n"))
    return eigenslide.compare(tmp_path / "a.csv", tmp_path / "b.csv", **options)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (HEADER, {}, "scores no patient"),
        (SCORES.replace(".8", "nan"), {}, "line 3"),
        (SCORES.replace(".2", ".99"), {}, "different classes"),
        (SCORES, {"positive": "n"}, "omit --positive"),
        (f"{HEADER},draw / " + " / ".join(f"{r},{d}" for r in ROWS for d in "01"), {}, "sub-bags"),
    ],
)
def test_scores_that_cannot_be_compared_are_refused(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        compare_with(tmp_path, text, **options)


def test_a_model_of_three_classes_has_no_delong_test_on_a_cohort_of_two(tmp_path):
    header = f"{HEADER},probability_y,probability_n,probability_z"
    found = compare_with(tmp_path, " / ".join([header, *(f"{row},.5,.3,.2" for row in ROWS)]))
    assert [each.test for each in found.tests] == ["McNemar"]
