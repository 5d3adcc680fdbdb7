"""What a search says of a worker that fails, on real Ray."""

import numpy as np
import pytest
from command_line import run_json
from tuning_cohorts import fit_here, search_here, shifted_bags, spec_for, write_cohort

from eigenslide import tune
from eigenslide.core.errors import InputError, JobError

pytestmark = pytest.mark.slow

LABELS = np.arange(20) % 2


@pytest.fixture(scope="module")
def search(tmp_path_factory, ray_session):
    cohort = write_cohort(tmp_path_factory.mktemp("odd"), shifted_bags(LABELS, 5, shift=1), LABELS)
    options = {"model": "m", "aggregator": "odd_aggregators:Odd", "folds": 2, **cohort}
    return lambda mode: tune(**options, set={"mode": mode})


def test_a_worker_that_ray_stops_for_memory_is_called_so(tmp_path):
    cohort = write_cohort(tmp_path, shifted_bags(LABELS, 5, shift=1), LABELS)
    options = cohort | {"model": "m", "aggregator": "odd_aggregators:Odd", "folds": 2}
    flags = [f"--{name}={value}" for name, value in options.items()]
    no_room = {"RAY_memory_usage_threshold": "0.001", "RAY_min_memory_free_bytes": "-1"}
    result = run_json("tune", *flags, cwd=tmp_path, env=no_room, status=3)
    assert "ran out of memory; lower --memory-gb" in result["error"]


def test_a_workers_own_error_reaches_the_user(search):
    with pytest.raises(InputError, match="refused on request"):
        search("refuse")


def test_a_worker_that_exits_is_not_called_out_of_memory(search):
    with pytest.raises(JobError, match="its process ended without an error") as failure:
        search("die")
    assert "memory" not in str(failure.value)


@pytest.mark.usefixtures("ray_session")
def test_networks_give_the_same_result_on_ray_here_and_after_a_kill(tmp_path):
    cohort = write_cohort(tmp_path, shifted_bags(LABELS, 200, shift=0.1), LABELS)
    small = {"epochs": 2, "hidden": 4, "tiles_per_step": 150}
    cohort |= {"aggregator": ("abmil", "anchored"), "set": small, "store": tmp_path / "store"}
    _, here, _ = search_here(cohort, workspace=tmp_path / "here")
    fit_here(spec_for(cohort), tmp_path / "killed", most=5, pick=-1)
    for name, reused in (("ray", 0), ("killed", 5)):
        options = cohort | {"workspace": tmp_path / name}
        found = tune(**options, model="m", bootstraps=100, report=False)
        assert (found.winner, found.cv, found.fits_reused) == (here.winner, here.cv, reused)
        assert found.leaderboard == here.leaderboard
