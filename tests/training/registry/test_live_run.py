import subprocess
import sys
import time

import numpy as np
import pytest
from servers import wait_until
from tuning_cohorts import fit_here, shifted_bags, spec_for, write_cohort

from eigenslide import tune
from eigenslide.core.errors import InputError
from eigenslide.core.settings import Workspace
from eigenslide.training.registry import live_run as module
from eigenslide.training.registry.client import mlflow_client
from eigenslide.training.registry.live_run import live_run
from eigenslide.training.registry.tracking import SearchProgress

LABELS = np.arange(20) % 2
KILLED = """
import os, sys, eigenslide
from pathlib import Path
from eigenslide.core.settings import Workspace
from eigenslide.training.registry.live_run import live_run
with live_run(Workspace(Path(sys.argv[1]), ""), "victim", {}):
    os.kill(os.getpid(), 9)
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    root = tmp_path_factory.mktemp("live")
    cohort, workspace = (
        write_cohort(root, shifted_bags(LABELS, 4, shift=2), LABELS),
        Workspace(root, ""),
    )

    def run_named(name):
        with mlflow_client(workspace) as client:
            return client.search_runs(["1"], f"attributes.run_name = '{name}'")[0]

    return workspace, cohort, run_named


def test_a_running_search_shows_its_best_score_and_leaderboard(lab, monkeypatch):
    workspace, cohort, run_named = lab
    monkeypatch.setattr(module, "UPDATE_EVERY_S", 0.05)
    cache, began = fit_here(spec_for(cohort), workspace.root, most=3), time.time()
    with live_run(workspace, "live", {"seed": 0}, SearchProgress(cache)) as run:
        board = workspace.root / "artifacts" / run.id / "artifacts" / "leaderboard.csv"
        wait_until(board.exists)
        shown, inside = run_named("live"), time.time()
    assert (shown.info.status, shown.data.params) == ("RUNNING", {"seed": "0"})
    assert shown.data.metrics == {"fits": 3, "best_auroc_so_far": 1}
    assert board.read_text().count(",running,1,,a,1.0") == 3
    ended = run_named("live").info
    assert ended.status == "FINISHED"
    assert began <= ended.start_time / 1000 + 0.001 < inside <= ended.end_time / 1000 + 0.001


def test_a_failed_search_says_so(lab):
    _, cohort, run_named = lab
    with pytest.raises(InputError):
        tune(**cohort, model="bad", aggregator="odd_aggregators:Classical", set={"mode": "raise"})
    run = run_named("bad")
    assert (run.info.status, run.data.tags["outcome"]) == ("FAILED", "failed with InputError")


def test_an_interrupted_run_and_one_that_lost_its_machine_say_so(lab):
    workspace, _, run_named = lab
    with pytest.raises(KeyboardInterrupt), live_run(workspace, "stopped", {}):
        raise KeyboardInterrupt
    with mlflow_client(workspace) as client:
        for name, age_s in (("lost", 700), ("alive", 10)):
            client.create_run("1", None, {"last_seen": str(int(time.time()) - age_s)}, name)
    with live_run(workspace, "next", {}):
        states = [run_named(name).info.status for name in ("stopped", "lost", "alive")]
    assert states == ["KILLED", "KILLED", "RUNNING"]


@pytest.mark.slow
def test_a_killed_run_says_so(lab):
    workspace, _, run_named = lab
    assert subprocess.run([sys.executable, "-c", KILLED, workspace.root]).returncode == -9
    wait_until(lambda: run_named("victim").info.status == "KILLED", every_s=0.5)
    assert run_named("victim").data.tags["outcome"] == "killed"
