import numpy as np
import pytest
from tuning_cohorts import fit_here, shifted_bags, spec_for, write_cohort

from eigenslide.training.tuning.strategies import strategy_of

LABELS = np.arange(40) % 2
ODD = {"aggregator": "odd_aggregators:Odd", "search": "optuna", "set": {"twist": list(range(24))}}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("plans"), shifted_bags(LABELS, 6, shift=1), LABELS)


def test_early_stopping_runs_about_a_third_of_the_fits_and_keeps_the_best(cohort, tmp_path):
    spec = spec_for(cohort, **ODD)
    cache = fit_here(spec, tmp_path)
    assert cache.fitted == strategy_of(spec).total <= 0.36 * 24 * 5
    assert len(cache.fold_scores(spec.space[0])) == 5


def test_neither_the_order_of_finishing_nor_a_kill_changes_the_fits(cohort, tmp_path):
    spec = spec_for(cohort, **ODD, trials=12)
    straight = fit_here(spec, tmp_path / "a")
    fit_here(spec, tmp_path / "b", most=14, pick=-1)
    resumed = fit_here(spec, tmp_path / "b", pick=-1)
    assert resumed.scores == straight.scores
    assert resumed.fitted == straight.fitted - 14
    assert len({fit.configuration for fit in straight.scores}) == 12
