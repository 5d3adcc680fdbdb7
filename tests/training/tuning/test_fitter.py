import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tuning_cohorts import shifted_bags, spec_for, write_cohort

from eigenslide.store.data_files import LocatedBag
from eigenslide.training.data.bags import sampled_runs
from eigenslide.training.tuning.fits import Trial
from eigenslide.training.tuning.fitter import Fitter, grouped

LABELS = np.arange(12) % 2
SMALL = {"epochs": 2, "hidden": 4, "gate": 4, "tiles_per_step": 150, "learning_rate": 0.01}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    bags = shifted_bags(LABELS, 400, shift=1)
    return write_cohort(tmp_path_factory.mktemp("bags"), bags, LABELS) | {"folds": 2}


def results(spec, groups, budget_bytes):
    fitter = Fitter(spec, budget_bytes=budget_bytes)
    advances = [advance for group in groups for advance in fitter.run(group)]
    assert sum(advance.fits for advance in advances) == pytest.approx(sum(map(len, groups)))
    return {trial: result for advance in advances for trial, result in advance.results.items()}


@pytest.mark.parametrize(("name", "more"), [("clam", {}), ("abmil", {"gradient_tiles": 8})])
def test_neither_its_group_nor_the_budget_changes_a_fit(cohort, name, more):
    spec = spec_for(cohort, aggregator=name, set=SMALL | more)
    trials = [Trial(each, fold) for each in spec.space for fold in range(2)]
    assert grouped(spec, trials, slots=1) == [trials]
    together = results(spec, [trials], 0)
    assert together == results(spec, grouped(spec, trials, slots=4), 1e9)
    assert len({result.content for result in together.values()}) == 4


def test_fits_share_each_read_and_read_only_what_they_sample(cohort, monkeypatch):
    counts, take = [], LocatedBag.take
    monkeypatch.setattr(LocatedBag, "take", lambda *a: counts.append(len(a[1])) or take(*a))
    rates = {"centred": False, "learning_rate": "0.01,0.02,0.03"}
    spec = spec_for(cohort, aggregator="abmil", set=SMALL | rates)
    results(spec, [[Trial(each, fold) for each in spec.space for fold in range(2)]], 0)
    assert counts.count(150) == SMALL["epochs"] * len(LABELS)
    assert counts.count(400) == len(LABELS)


@given(st.integers(1, 20_000), st.floats(0, 1), st.integers(0, 99))
def test_a_sample_has_distinct_tiles_of_the_bag(total, share, seed):
    count = max(1, int(total * share))
    places = sampled_runs(total, count, np.random.default_rng(seed))
    assert len(places) == count
    assert (np.diff([-1, *places, total]) > 0).all()


def test_every_tile_is_sampled_as_often():
    rng = np.random.default_rng(0)
    counts = np.bincount(np.concatenate([sampled_runs(1003, 512, rng) for _ in range(2000)]))
    assert counts / 2000 == pytest.approx(512 / 1003, abs=0.05)
