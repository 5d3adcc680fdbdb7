"""What a search says of a worker that fails, on real Ray."""

import numpy as np
import pytest
from command_line import run_json
from tuning_cohorts import shifted_bags, write_cohort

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
    options = cohort | {"model": "m", "aggregator": "abmil", "folds": 2}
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
