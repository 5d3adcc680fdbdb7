import re
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest

from eigenslide.core.errors import JobError
from eigenslide.pipelines.runtime import ray_compat, watcher

ROOT = Path(__file__).parents[3]


@pytest.mark.usefixtures("ray_session")
def test_a_private_ray_has_no_process_that_asks_the_metadata_address():
    import ray
    from ray._private.node import Node

    assert set(ray._private.worker.global_worker.node.all_processes) <= {
        "gcs_server",
        "raylet",
        "reaper",
    }
    assert ray.nodes()[0]["NodeManagerAddress"] == "127.0.0.1"
    assert Node.start_api_server.__name__ == "start_api_server"


@pytest.mark.usefixtures("ray_session")
def test_the_watcher_knows_both_of_rays_agents():
    commands = [child.cmdline() for child in psutil.Process().children()]
    (watching,) = [words for words in commands if watcher.__file__ in words]
    agents = [psutil.Process(int(word)) for word in watching if word.isdecimal()]
    assert [agent.parent().name() for agent in agents] == ["raylet"] * 2


def test_another_version_of_ray_is_refused_before_it_starts(monkeypatch):
    import ray

    monkeypatch.setattr(ray, "__version__", f"{ray_compat.SUPPORTED_RAY}0.0")
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was started"))
    with pytest.raises(JobError, match="pip install 'ray=="):
        ray_compat.start_private_ray()


def test_the_supported_version_is_the_declared_one():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (declared,) = [each for each in dependencies if each.startswith("ray[")]
    major, minor = ray_compat.SUPPORTED_RAY.split(".")
    assert declared.endswith(f">={major}.{minor},<{major}.{int(minor) + 1}")


def test_no_other_module_uses_rays_private_api():
    layers = ("core", "store", "pipelines", "training", "serving", "cli")
    files = (file for layer in layers for file in (ROOT / layer).rglob("*.py"))
    users = [file.name for file in files if re.search(r"\bray[\w.]*\._", file.read_text())]
    assert users == ["ray_compat.py"]


def test_the_watcher_kills_once_its_pipe_closes_and_not_before():
    with subprocess.Popen(["sleep", "60"]) as watched:
        command = [sys.executable, "-P", watcher.__file__, "999999999", str(watched.pid)]
        watching = subprocess.Popen(command, stdin=subprocess.PIPE)
        with pytest.raises(subprocess.TimeoutExpired):
            watched.wait(0.5)
        watching.communicate()
        assert (watching.returncode, watched.wait(30)) == (0, -9)
