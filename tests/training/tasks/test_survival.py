"""Against statsmodels and plain definitions, with ties and censoring."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight

from eigenslide.core.errors import InputError
from eigenslide.training.tasks.base import DecisionRule
from eigenslide.training.tasks.linear import fit_linear
from eigenslide.training.tasks.metrics import concordance
from eigenslide.training.tasks.predictions import Patients
from eigenslide.training.tasks.survival import Survival, cox_loss, kaplan_meier

seeds = st.integers(0, 10_000)


def cohort(seed, count=80, *, resolution=4):
    """Times are rounded, so that many tie and some are 0."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(count, 3))
    event, end = rng.exponential(np.exp(-rows @ (0.8, -0.5, 0))), rng.exponential(2, count)
    return rows, np.round(resolution * np.minimum(event, end)), (event <= end).astype(float)


@given(seeds)
def test_cox_coefficients_agree_with_statsmodels(seed):
    rows, times, events = cohort(seed)
    targets, once = np.column_stack([times, events]), np.ones(len(rows))
    fit = fit_linear(lambda outputs: Survival().loss(outputs, targets, once), rows, 1, penalty=0)
    theirs = PHReg(times + 1, rows, events, ties="efron")
    assert fit.slopes[0] == pytest.approx(theirs.fit().params, abs=1e-3)
    assert -cox_loss(rows[:, 0], times, events, once)[0] == pytest.approx(
        theirs.loglike(np.array([1, 0, 0]))
    )


@given(seeds)
def test_kaplan_meier_agrees_with_statsmodels(seed):
    _, times, events = cohort(seed)
    theirs, (moments, shares) = SurvfuncRight(times, events), kaplan_meier(times, events)
    at = np.searchsorted(moments, theirs.surv_times, side="right") - 1
    assert shares[at] == pytest.approx(theirs.surv_prob)


@given(seeds)
def test_the_c_index_is_harrells_on_the_repeated_patients(seed):
    rows, times, events = cohort(seed, 30)
    risks, weights = rows[:, :1].round(), np.random.default_rng(seed).integers(1, 4, 30)
    repeated = list(
        zip(*(each.repeat(weights) for each in (risks[:, 0], times, events)), strict=True)
    )
    outcomes = [
        (np.sign(risk - other_risk) + 1) / 2
        for risk, time, event in repeated
        for other_risk, other_time, other_event in repeated
        if event and (time < other_time or (time == other_time and not other_event))
    ]
    ours = concordance(risks, times, events > 0, weights[None], np.zeros(30, int))
    assert ours == pytest.approx([np.mean(outcomes)])


def test_without_censoring_the_c_index_is_scipys_somers_d():
    from scipy.stats import somersd

    rows, times, _ = cohort(0)
    risks = rows[:, :1].round(1)
    ours = concordance(risks, times, np.ones(80, bool), np.ones((1, 80)), np.zeros(80, int))
    assert ours == pytest.approx([(1 - somersd(times, risks[:, 0]).statistic) / 2])


def test_survival_probabilities_are_calibrated_and_groups_are_thirds():
    rows, times, events = cohort(0, 3000, resolution=1000)
    truth, patients = rows @ (0.8, -0.5, 0), Patients.of(np.column_stack([times, events]))
    scores = (7 + truth / 3)[:, None, None]
    decision = Survival().fit_decision(DecisionRule(), scores, patients, np.ones(3000))
    predictions = decision.apply(scores, patients)
    assert np.bincount(predictions.calls[:, 0]) == pytest.approx([1000] * 3, abs=1)
    for row in range(20):
        given = decision.details(predictions.scores[row, 0], (300, 1000))["survival"]
        expected = np.exp(-np.exp(truth[row]) * np.array([0.3, 1]))
        assert list(given.values()) == pytest.approx(expected, abs=0.04)
    with pytest.raises(InputError, match="followed up to"):
        decision.details(np.zeros(1), (1e9,))
