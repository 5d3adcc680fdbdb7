"""A Ray for one job on this machine, with nothing in it that the job doesn't need."""

import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from unittest import mock

from eigenslide.core.errors import JobError

# Ray's sockets lie some 70 characters below its temporary folder, and a socket's path ends at 107.
LONGEST_TEMP_PATH = 35


def start() -> None:
    import ray
    from ray._private import ray_constants
    from ray._private.utils import get_num_cpus

    # The program may have imported Ray before the switch for loopback was set.
    ray_constants.ENABLE_RAY_CLUSTER = False
    temp = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    try:
        with _without_observers():
            ray.init(
                address="local",
                # Ray heeds a container's quota, but not the cores that a scheduler has allotted.
                num_cpus=max(1, min(int(get_num_cpus()), _allotted_cpus())),
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
                _temp_dir=f"{temp if len(temp) <= LONGEST_TEMP_PATH else '/tmp'}/ray",
            )
    except (OSError, ValueError) as error:
        raise JobError(f"Ray didn't start: {error}") from error


@contextmanager
def agents_end_with_us() -> Iterator[None]:
    """If this process is killed, Ray's two agents would spend a minute trying to report it."""
    import psutil
    from ray._private.worker import global_worker

    assert global_worker.node is not None
    (raylet,) = global_worker.node.all_processes["raylet"]
    agents = []
    for child in psutil.Process(raylet.process.pid).children():
        with suppress(psutil.Error):
            if re.search(r"Agent\b|/main\.py|/agent\.py", " ".join(child.cmdline()[:3])):
                agents.append(str(child.pid))
    # The pipe closes when this process ends, however it ends.
    watch = ["/bin/sh", "-c", 'read -r line; kill -9 "$@" 2>/dev/null', "sh", *agents]
    with subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True) as watcher:
        try:
            yield
        finally:
            watcher.kill()


def _allotted_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextmanager
def _without_observers() -> Iterator[None]:
    """Leave out three processes and the agent's reporters, for which `ray.init` has no switch.

    Each costs a second of start-up. The API server, even without its dashboard, would also ask
    the cloud's metadata address who hosts it.
    """
    observers = dict.fromkeys(
        ("start_api_server", "start_log_monitor", "start_monitor"), mock.DEFAULT
    )
    with (
        mock.patch.multiple("ray._private.node.Node", **observers),
        mock.patch("ray._private.utils.get_dashboard_dependency_error", ImportError),
    ):
        yield
