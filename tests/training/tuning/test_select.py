"""Whether the reported numbers hold, on synthetic cohorts whose truth is known."""

import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score
from tuning_cohorts import WIDTH, answer, search_here, shifted_bags, write_cohort

from eigenslide.core.errors import InputError
from eigenslide.store import Recipe

LABELS = np.arange(100) % 2
TELLING_SIZES = np.random.default_rng(0).integers(3, 9, 100) + 40 * LABELS
SPLIT = ["train"] * 60 + ["test"] * 40
ODD = "odd_aggregators:Odd"
# Max pooling rises with bag size, so it finds the shortcut wherever there is one.
TEMPTED = {"aggregator": ("mean", "max"), "set": {"C": 10}}


def covers_chance(scores):
    low, high = scores.intervals["auroc"]
    return low < 0.5 < high < low + 4 / np.sqrt(scores.patients)


def auroc_on_new_patients(model, *, shift):
    labels = np.arange(200) % 2
    bags = shifted_bags(labels, 30, shift=shift, seed=99)
    return roc_auc_score(labels, [answer(model, bag).probability for bag in bags])


def test_a_bag_size_that_encodes_the_label_is_reported_as_chance(tmp_path):
    bags = shifted_bags(LABELS, TELLING_SIZES, shift=0)
    cohort = write_cohort(tmp_path, bags, LABELS, split=SPLIT)
    _, found, _ = search_here(cohort, **TEMPTED, split_column="split")
    assert covers_chance(found.cv)
    assert covers_chance(found.test)
    assert found.cv.shortcuts.bag_size == found.test.shortcuts.bag_size == 1
    assert found.cv.bag_sizes_matched
    _, fooled, _ = search_here(cohort, **TEMPTED, bag_size="keep")
    assert fooled.cv.auroc > 0.95


def test_a_weak_signal_is_found_behind_a_telling_bag_size(tmp_path):
    cohort = write_cohort(tmp_path, shifted_bags(LABELS, TELLING_SIZES, shift=0.35), LABELS)
    model, _, _ = search_here(cohort, **TEMPTED)
    assert auroc_on_new_patients(model, shift=0.35) > 0.82


def test_telling_sizes_in_the_test_split_alone_cannot_lift_its_score(tmp_path):
    sizes = np.where(np.arange(100) < 60, 5, TELLING_SIZES)
    bags = shifted_bags(LABELS, sizes, shift=0)
    bags[:60] = [bag + label for bag, label in zip(bags[:60], LABELS, strict=False)]
    cohort = write_cohort(tmp_path, bags, LABELS, split=SPLIT)
    _, found, _ = search_here(cohort, aggregator="max", set={"C": 1}, split_column="split")
    assert not found.cv.bag_sizes_matched
    assert found.test.all_tiles.auroc > 0.95
    assert covers_chance(found.test)


def test_a_telling_hospital_is_named_and_its_folds_take_the_clue_away(tmp_path):
    hospitals = np.arange(100) % WIDTH
    labels = LABELS ^ (np.random.default_rng(0).random(100) < 0.1)
    stains = 2 * np.eye(WIDTH)[hospitals]
    bags = np.add(shifted_bags(labels, 4, shift=0), stains[:, None])
    cohort = write_cohort(tmp_path, bags, labels, h=hospitals) | {"hospital_column": "h"}
    _, mixed, _ = search_here(cohort, set={"C": 10}, hospital_folds=False)
    assert not covers_chance(mixed.cv)
    assert "hospital alone predicts the label" in mixed.notes[-1]
    _, found, _ = search_here(cohort, set={"C": 10})
    assert found.cv.auroc < 0.6
    assert found.cv.method.endswith("by hospital")


@pytest.mark.slow
def test_the_luck_of_a_few_hospitals_is_no_evidence(tmp_path):
    """Each hospital has its own stain and sends one class, and the tissue says nothing."""
    hospitals, fooled = np.arange(200) % 10, 0
    for seed in range(12):
        stains = np.random.default_rng(seed).normal(size=(10, 1, WIDTH))[hospitals]
        bags = np.add(shifted_bags(hospitals % 2, 2, shift=0, seed=seed), stains)
        cohort = write_cohort(tmp_path / str(seed), bags, hospitals % 2, hospital=hospitals)
        fooled += search_here(cohort, set={"C": 10}, bootstraps=50)[1].cv.beats_chance
    assert fooled <= 2


@pytest.mark.parametrize(("left_shares", "kept"), [((0.5, 0.5), False), ((0.2, 0.8), True)])
def test_a_prior_must_earn_its_place(tmp_path, left_shares, kept):
    """Where the side matters here, it points against the paper's factors."""
    labels = np.arange(200) % 2
    left = np.arange(200) // 2 < 100 * np.array(left_shares)[labels]
    sides = np.where(left, "left", "right")
    cohort = write_cohort(tmp_path, shifted_bags(labels, 4, shift=0.5), labels, side=sides)
    cohort |= {"side_column": "side", "set": {"C": 1}}
    model, found, _ = search_here(cohort)
    assert (model.prior.kind if model.prior else None) == ("odds" if kept else None)
    assert found.cv.auroc > found.winner.selection_auroc + (0.05 if kept else -0.03)
    forced, harmed, _ = search_here(cohort, prior="factors")
    assert forced.prior.table["left"] == (1, 0.1)
    assert harmed.cv.auroc < found.cv.auroc - 0.05


def test_a_numeric_prior_column_is_a_trend(tmp_path):
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 2
    ages = [f"{age:.1f}" for age in rng.normal(55 + 12 * labels, 8)]
    ages[:3] = ">89", "", "61,5"
    cohort = write_cohort(tmp_path, shifted_bags(labels, 2, shift=0), labels, age=ages)
    model, found, _ = search_here(cohort, prior_column="age", set={"C": 1})
    assert found.cv.auroc > 0.8
    scores = [
        answer(model, np.zeros((1, WIDTH)), age) for age in ("41", "60.77", "79", "500", "NA")
    ]
    assert scores[0].probability < 0.1 < scores[1].probability < 0.9 < scores[2].probability
    assert scores[3].probability == answer(model, np.zeros((1, WIDTH)), "120").probability
    assert [score.clinical_absent for score in scores] == [False] * 4 + [True]
    with pytest.raises(InputError, match="as a number, not 'old'"):
        answer(model, np.zeros((1, WIDTH)), "old")


@pytest.mark.parametrize(("aggregator", "shift"), [("constant", 0), ("mean", 9)])
def test_no_interval_has_zero_width(tmp_path, aggregator, shift):
    labels = np.where(np.arange(100) < 60, LABELS, 1 - LABELS)
    cohort = write_cohort(tmp_path, shifted_bags(LABELS, 4, shift=shift), labels, split=SPLIT)
    _, found, _ = search_here(cohort, aggregator=aggregator, split_column="split")
    for scores in (found.cv, found.test):
        assert len(scores.intervals) >= 8
        for name, (low, high) in scores.intervals.items():
            assert high - low > 0.03, name
            assert low - 1e-9 <= getattr(scores, name) <= high + 1e-9


@pytest.mark.parametrize("search", ["grid", "optuna"])
def test_fifty_trials_on_noise_report_chance(tmp_path, search):
    cohort = write_cohort(tmp_path, shifted_bags(LABELS, 4, shift=0, seed=1), LABELS)
    _, found, _ = search_here(cohort, aggregator=ODD, set={"twist": list(range(50))}, search=search)
    assert len(found.leaderboard) == 50
    assert covers_chance(found.cv)
    assert found.cv.auroc < found.leaderboard[0].selection_auroc - 0.03
    assert found.cv.patients == 100
    assert all((t.selection_auroc is None) == (len(t.fold_aurocs) < 5) for t in found.leaderboard)


def test_test_patients_change_nothing_but_the_test_scores(tmp_path):
    outcomes = []
    for name, flipped in (("a", False), ("b", True)):
        labels = np.where(flipped & (np.arange(100) >= 60), 1 - LABELS, LABELS)
        sizes = np.where(flipped & (np.arange(100) >= 60), TELLING_SIZES, 5)
        bags = shifted_bags(LABELS, sizes, shift=0.8)
        cohort = write_cohort(
            tmp_path / name, bags, labels, split=SPLIT, side=["left", "right", ""] * 33 + [""]
        )
        outcomes.append(
            search_here(cohort, split_column="split", side_column="side", prior="factors")
        )
    (first, before, _), (second, after, _) = outcomes
    assert first.spec == second.spec
    assert (before.winner, before.cv) == (after.winner, after.cv)
    assert before.test.without_prior.auroc > 0.7 > 0.3 > after.test.without_prior.auroc


def test_broken_trials_do_not_rank_and_ties_go_to_the_first(tmp_path):
    cohort = write_cohort(tmp_path, shifted_bags(LABELS, 4, shift=1), LABELS)
    _, found, _ = search_here(cohort, aggregator=ODD, set={"mode": "nan,raise,fine,same"})
    assert found.winner.settings["mode"] == "fine"
    assert [trial.state for trial in found.leaderboard] == ["complete"] * 2 + ["failed"] * 2
    with pytest.raises(InputError, match="ZeroDivisionError: on request"):
        search_here(cohort, aggregator=ODD, set={"mode": "raise"})


def test_a_fixed_threshold_meets_the_aggregators_own_score_times_the_prior(tmp_path):
    rng = np.random.default_rng(0)
    bags = [rng.beta(2 + label, 3, (4, 1)) for label in LABELS]
    left = rng.random(100) < 0.5
    cohort = write_cohort(
        tmp_path,
        bags,
        LABELS,
        recipe=Recipe(width=1, imported={}, holds="probabilities"),
        split=["train"] * 40 + ["val"] * 20 + ["test"] * 40,
        side=np.where(left, "Sigmoid colon", "caecum"),
    )
    options = {"split_column": "split", "side_column": "side", "threshold": 0.5, "beta": 1}
    options["prior"] = "factors"
    model, found, _ = search_here(cohort, aggregator="averaging", **options)
    expected = (np.mean(bags, axis=(1, 2)) * np.where(left, 0.1, 1))[60:]
    assert found.test.auroc == pytest.approx(roc_auc_score(LABELS[60:], expected))
    assert found.test.f1 == pytest.approx(f1_score(LABELS[60:], expected >= 0.5))
    assert (model.spec.members, found.cv.patients) == (1, 20)


def test_three_classes_with_learned_odds(tmp_path):
    labels = np.arange(60) % 3
    stage = np.where(np.arange(60) % 4, labels, 0)
    cohort = write_cohort(tmp_path, shifted_bags(labels, 4, shift=0.6), labels, stage=stage)
    model, found, _ = search_here(cohort, prior_column="stage", set={"C": 1})
    assert found.cv.auroc > found.cv.without_prior.auroc > 0.6
    score = answer(model, np.zeros((1, WIDTH)), "2.0")
    assert (score.prediction, score.clinical_absent, model.threshold) == ("2", False, None)
    assert sum(score.probabilities.values()) == pytest.approx(1)
    assert answer(model, np.zeros((1, WIDTH)), "9").clinical_absent


def test_bags_of_any_size_and_order(tmp_path):
    labels, sizes = LABELS[:20], [1, 1, 2, 2, 400_000, *[3] * 15]
    bags = shifted_bags(labels, sizes, shift=1)
    cohort = write_cohort(tmp_path, bags, labels)
    small = {"epochs": 1, "hidden": 4, "eigenvectors": 2, "smoothing": 0}
    model, found, _ = search_here(cohort, aggregator="anchored", set=small, folds=2)
    assert found.cv.patients == 20
    for bag in bags[:5]:
        assert answer(model, bag[::-1]).probability == pytest.approx(
            answer(model, bag).probability, abs=1e-5
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 0.5, "sensitivity": 0.9}, "pass one"),
        ({"prior": "odds"}, "needs a column"),
        ({"prior_column": "c", "prior": "factors"}, "needs --factor"),
        ({"prior_column": "c", "factor": {"z": 0.5}}, "--factor names 'z'"),
        ({"hospital_folds": True}, "--hospital-column"),
        ({"model": "a/b"}, "can't name a model"),
    ],
)
def test_contradictory_options_are_refused(tmp_path, options, message):
    cohort = write_cohort(tmp_path, shifted_bags(LABELS[:10], 1, shift=0), LABELS[:10], c="ab" * 5)
    with pytest.raises(InputError, match=message):
        search_here(cohort, **options)


def test_the_feature_set_is_searched_on_the_same_patients_and_folds(tmp_path):
    ids = [f"p{n:03}" for n in range(100)]
    write_cohort(
        tmp_path, shifted_bags(LABELS[1:], 4, shift=1.5), LABELS[1:], name="good", ids=ids[1:]
    )
    cohort = write_cohort(
        tmp_path, shifted_bags(LABELS, 6, shift=0), LABELS, name="noise", ids=ids, split=SPLIT
    )
    options = {"features": ("noise", "good"), "split_column": "split", "set": {"C": 1}}
    model, found, _ = search_here(cohort, **options)
    assert [row.label for row in found.leaderboard] == ["mean features=good", "mean features=noise"]
    assert model.spec.lineage.features == found.winner.features == "good"
    assert (found.cv.patients, found.excluded) == (59, {"p000": "no slide in 'good'"})
    assert min(found.cv.auroc, found.test.auroc) > 0.9


def test_a_hospital_penalty_sets_aside_stains_that_go_with_the_label_by_chance(tmp_path):
    hospitals = np.arange(400) % 20
    rng, seen = np.random.default_rng(0), hospitals < 10
    stains = rng.normal(size=(20, 1, WIDTH))[hospitals] * (np.arange(WIDTH) != 1)
    labels = (rng.random(400) < np.where(seen, 0.1 + 0.8 * (hospitals % 2), 0.5)).astype(int)
    bags = np.add(shifted_bags(labels, 4, shift=0.7), stains)
    cohort = write_cohort(
        tmp_path, bags, labels, hospital=hospitals, split=np.where(seen, "train", "test")
    )
    plain = search_here(cohort, split_column="split", set={"hospital_penalty": 0})[1]
    default = search_here(cohort, split_column="split")[1]
    assert default.winner.settings["hospital_penalty"] > 0
    assert default.test.auroc > plain.test.auroc + 0.02


@pytest.mark.parametrize("option", ["covariate", "prior_column"])
def test_a_clinical_column_cannot_give_a_held_out_hospital_away(tmp_path, option):
    hospitals = np.arange(200) % 20
    labels = hospitals % 2 ^ (np.random.default_rng(0).random(200) < 0.1)
    scanners = [f"scanner {number}" for number in hospitals]
    bags = shifted_bags(labels, 2, shift=0)
    cohort = write_cohort(tmp_path, bags, labels, hospital=hospitals, scanner=scanners)
    assert search_here(cohort, **{option: "scanner"}, set={"C": 1})[1].cv.auroc < 0.62
