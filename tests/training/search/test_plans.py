import numpy as np
import pytest
from tuning_cohorts import fit_here, settings_for, shifted_bags, write_cohort

from eigenslide.training.tuning.spec import build_spec

LABELS = np.arange(40) % 2
ODD = {"aggregator": "odd_aggregators:Odd", "search": "optuna", "set": {"twist": list(range(24))}}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("plans"), shifted_bags(LABELS, 6, shift=1), LABELS)


def test_early_stopping_runs_about_a_third_of_the_fits_and_keeps_the_best(cohort, tmp_path):
    problem = build_spec(settings_for(cohort, **ODD))
    ledger = fit_here(problem, tmp_path)
    assert ledger.fitted == problem.plan.total <= 0.36 * 24 * 5
    assert len(ledger.folds_done(0)) == 5


def test_neither_the_order_of_finishing_nor_a_kill_changes_the_fits(cohort, tmp_path):
    settings = settings_for(cohort, **ODD, trials=12)
    straight = fit_here(build_spec(settings), tmp_path / "a")
    fit_here(build_spec(settings), tmp_path / "b", most=14, pick=-1)
    resumed = fit_here(build_spec(settings), tmp_path / "b", pick=-1)
    assert resumed.aurocs == straight.aurocs
    assert resumed.fitted == straight.fitted - 14
    assert len({fit.configuration for fit in straight.aurocs}) == 12


def test_a_fit_is_reused_only_if_whole_and_of_the_same_inputs(cohort, tmp_path):
    def fitted(options=cohort, **more):
        return fit_here(
            build_spec(settings_for(options, **{"set": {"C": 1}} | more)), tmp_path / "f"
        ).fitted

    assert (fitted(), fitted(), fitted(seed=1), fitted(set={"C": "1,2"})) == (5, 0, 5, 5)
    assert fitted(write_cohort(tmp_path, shifted_bags(LABELS, 6, shift=1, seed=1), LABELS)) == 5
    for file in (tmp_path / "f").rglob("*-0.safetensors"):
        file.write_bytes(file.read_bytes()[:-9])
    assert fitted() == 1
