from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from tuning_cohorts import fit_here, shifted_bags, spec_for, write_cohort

from eigenslide.core.errors import InputError
from eigenslide.training.tuning.strategies import strategy_of

LABELS = np.arange(40) % 2
ODD = {"aggregator": "odd_aggregators:Odd", "search": "optuna", "set": {"twist": list(range(24))}}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("plans"), shifted_bags(LABELS, 6, shift=1), LABELS)


def test_early_stopping_runs_about_a_third_of_the_fits_and_keeps_the_best(cohort, tmp_path):
    spec = spec_for(cohort, **ODD)
    cache = fit_here(spec, tmp_path)
    assert cache.fitted == strategy_of(spec).total(cache.scores) <= 0.36 * 24 * 5
    assert len(cache.fold_scores(spec.space[0])) == 5


def test_neither_the_order_of_finishing_nor_a_kill_changes_the_fits(cohort, tmp_path):
    spec = spec_for(cohort, **ODD, trials=12)
    straight = fit_here(spec, tmp_path / "a")
    fit_here(spec, tmp_path / "b", most=14, pick=-1)
    resumed = fit_here(spec, tmp_path / "b", pick=-1)
    assert resumed.scores == straight.scores
    assert resumed.fitted == straight.fitted - 14
    assert len({fit.configuration for fit in straight.scores}) == 12


def test_optuna_samples_a_range_whatever_the_order_of_finishing(cohort, tmp_path):
    spec = spec_for(cohort, set={"C": "1e-3..1e3"}, trials=10)
    straight = fit_here(spec, tmp_path / "a")
    values = [each.settings["C"] for each in straight.tried()]
    assert len(values) == 10
    assert 1e-3 <= min(values) < 1 < max(values) <= 1e3
    assert straight.fitted < 30
    fit_here(spec, tmp_path / "b", most=7, pick=-1)
    assert fit_here(spec, tmp_path / "b", pick=-1).scores == straight.scores


def test_a_range_of_whole_numbers_gives_whole_numbers(cohort, tmp_path):
    spec = spec_for(cohort, **ODD | {"set": {"twist": "1..500", "mode": "fine,same"}}, trials=8)
    tried = [each.settings for each in fit_here(spec, tmp_path).tried()]
    assert {type(each["twist"]) for each in tried} == {int}
    assert {each["mode"] for each in tried} == {"fine", "same"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": {"C": "1..1"}}, "two different numbers"),
        ({"set": {"C": "0..1"}}, "greater than 0"),
        ({"set": {"C": "1.."}}, "valid number"),
        ({"set": {"C": "1..2"}, "search": "grid"}, "can't hold a range"),
    ],
)
def test_a_wrong_range_is_refused(cohort, options, message):
    with pytest.raises(InputError, match=message):
        spec_for(cohort, **options)


def test_the_default_drops_networks_that_trail_and_a_grid_or_a_list_drops_none(cohort, tmp_path):
    spec = spec_for(cohort, aggregator=(), set={"epochs": 1})
    cache = fit_here(spec, tmp_path)
    folds = Counter((c.aggregator, len(cache.fold_scores(c))) for c in cache.tried())
    assert folds == {("mean", 5): 3, ("anchored", 2): 2, ("cimil", 1): 2, ("cimil", 2): 2}
    assert cache.fitted == strategy_of(spec).total(cache.scores)
    assert cache.scores == fit_here(spec, tmp_path / "b", pick=-1).scores
    for options in ({"search": "grid"}, {"set": {"eigenvectors": "2,3"}}):
        whole = spec_for(cohort, aggregator=(), **options)
        assert strategy_of(whole).total({}) == 5 * len(whole.space)


def test_a_finalist_that_fails_late_is_replaced(cohort, tmp_path):
    options = {"aggregator": "odd_aggregators:Odd", "set": {"mode": "late,fine,same"}}
    spec = replace(spec_for(cohort, **options), strategy="halving")
    cache = fit_here(spec, tmp_path)
    assert [len(cache.fold_scores(each)) for each in spec.space] == [4, 5, 1]
    assert fit_here(spec, tmp_path / "b", pick=-1).scores == cache.scores


def test_the_folds_that_decide_are_those_that_can(tmp_path):
    hospitals = np.repeat(range(5), (6, 6, 4, 30, 34))
    labels = np.where(hospitals < 2, hospitals, np.arange(80) % 2)
    cohort = write_cohort(tmp_path, shifted_bags(labels, 2, shift=1), labels, hospital=hospitals)
    spec = spec_for(cohort)
    assert [(spec.folds == fold).sum() for fold in spec.fold_order] == [34, 30, 4, 6, 6]
