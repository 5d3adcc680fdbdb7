import numpy as np
import pytest

from eigenslide.training.evaluation.scores import Bootstrap
from eigenslide.training.evaluation.selection import choose_and_estimate, select
from eigenslide.training.tasks.base import Decision
from eigenslide.training.tasks.predictions import Patients
from eigenslide.training.tasks.regression import Regression


@pytest.mark.parametrize(
    ("aurocs", "winner"),
    [
        ((0.70, 0.70, 0.70), 0),
        ((0.70, 0.71, 0.60), 0),
        ((0.70, 0.73, 0.60), 1),
        ((0.70, 0.60, 0.73), 0),
        ((0.70, 0.60, 0.75), 2),
    ],
)
def test_a_rival_needs_one_error_within_an_aggregator_and_two_across(aurocs, winner):
    assert select(np.array(aurocs), 0.02 * (1 - np.eye(3)), ["mean", "mean", "cimil"]) == winner


def test_surviving_the_first_folds_by_luck_does_not_lift_the_estimate():
    """Of 40 configurations of noise, the best on two folds alone goes on to the other three."""
    task, folds, estimates, naive = Regression(), np.arange(150) % 5, [], []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        patients = Patients.of(rng.normal(size=150), folds=folds)
        scores, first = rng.normal(size=(40, 150, 1, 1)), (folds < 2)[None] * 1.0
        best = np.argmax([task.main_score(own, patients, first) for own in scores])
        scores[np.ix_(np.arange(40) != best, folds >= 2)] = np.nan
        choice = choose_and_estimate(
            task,
            list(scores),
            [("a", "set")] * 40,
            patients,
            lambda *_: Decision(),
            bootstrap=Bootstrap(50, seed),
        )
        estimates.append(choice.estimates[0].main)
        naive.append(choice.selection_scores[best])
    assert np.mean(naive) > 0.08
    assert abs(np.mean(estimates)) < 0.04
