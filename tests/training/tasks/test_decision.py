import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import f1_score

from eigenslide.training.tasks.base import DecisionRule
from eigenslide.training.tasks.decision import (
    Calibration,
    ClassDecision,
    calibrated_threshold,
    choose_threshold,
)
from eigenslide.training.tasks.predictions import Patients
from eigenslide.training.tasks.priors import Prior


def two_class(positive):
    return np.stack([1 - positive, positive], axis=-1)[:, None]


def test_calibration_recovers_true_probabilities():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=5000)
    truth = expit(2 * logits - 1)
    own = two_class(expit(logits / 2))
    calibration = Calibration.fit(own, (rng.random(5000) < truth).astype(int), np.ones(5000))
    assert np.abs(calibration.apply(own)[:, 0, 1] - truth).max() < 0.04


@pytest.mark.parametrize("direction", [-1, 0, 1], ids=["reversed", "noise", "separable"])
def test_calibration_keeps_the_ranking_whatever_the_labels(direction):
    logits = np.linspace(-12, 12, 100)
    labels = (direction * logits > 0).astype(int) if direction else np.arange(100) % 2
    own = two_class(expit(logits))
    calibrated = Calibration.fit(own, labels, np.ones(100)).apply(own)[:, 0, 1]
    assert (np.diff(calibrated) > 0).all()
    assert np.ptp(calibrated) > 0.05


@given(st.integers(0, 10_000))
def test_thresholds_give_the_best_f1_or_the_wanted_sensitivity(seed):
    scores, positive = np.random.default_rng(seed).integers(0, 9, 40) / 8, np.arange(40) % 3 == 0
    best = choose_threshold(scores[:, None], positive, np.ones(40), sensitivity=None)
    assert f1_score(positive, scores >= best) == pytest.approx(
        max(f1_score(positive, scores >= level) for level in set(scores))
    )
    screening = choose_threshold(scores[:, None], positive, np.ones(40), sensitivity=0.9)
    lowest_called = scores[scores >= screening].min()
    assert (scores[positive] >= screening).mean() >= 0.9 > (scores[positive] > lowest_called).mean()


def test_a_calibrated_threshold_is_steadier_than_the_peak_and_yields_to_a_clear_one():
    rng, once = np.random.default_rng(0), np.ones(100)
    cohorts = [(p, rng.random(100) < p[:, 0]) for p in rng.random((50, 100, 1))]
    peaks = [choose_threshold(*cohort, once, sensitivity=None) for cohort in cohorts]
    assert np.std([calibrated_threshold(*cohort, once) for cohort in cohorts]) < 0.75 * np.std(
        peaks
    )
    low = np.linspace(0, 0.2, 100)
    assert calibrated_threshold(low[:, None], low > 0.1, once) == pytest.approx(0.1)


def test_learned_odds_stay_calibrated_within_each_value():
    rng = np.random.default_rng(0)
    logits, value = rng.normal(size=4000), np.arange(4000) % 2
    labels = (rng.random(4000) < expit(logits + 2 * value - 1.5)).astype(int)
    patients = Patients.of(labels, clinical=["ab"[v] for v in value])
    rule = DecisionRule((None, Prior(kind="odds", column="c", sides=False)))
    own = two_class(expit(logits))
    final = ClassDecision.fit(rule, own, patients, np.ones(4000)).apply(own, patients)
    for group in (value == 0, value == 1):
        assert final.scores[group, 0, 1].mean() == pytest.approx(labels[group].mean(), abs=0.01)


def test_patients_without_weight_have_no_say():
    rng = np.random.default_rng(0)
    own, weights = two_class(rng.random(60)), (np.arange(60) < 40).astype(float)
    rule = DecisionRule((Prior(kind="odds", column="c", sides=False),))
    labels, value = np.arange(60) % 2, rng.integers(2, size=60)
    decisions = [
        ClassDecision.fit(rule, own, Patients.of(y, clinical=["ab"[v] for v in value]), weights)
        for y in (labels, np.where(weights, labels, 1 - labels))
    ]
    assert decisions[0] == decisions[1]
