"""Every use of Ray's private API, so that a new version of Ray has one file to be checked against.

Ray reads its switches when it is imported, so each function imports it late.
"""

import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import psutil

from eigenslide.core.errors import JobError
from eigenslide.pipelines.runtime import watcher

if TYPE_CHECKING:
    from ray.data import Dataset

SUPPORTED_RAY = "2.61"
# Ray's sockets lie some 70 characters below its temporary folder, and a socket's path ends at 107.
_MAX_TEMP_PATH_LENGTH = 35


def start_private_ray() -> None:
    """A Ray for one job on this machine, with nothing in it that the job doesn't need."""
    import ray

    if not ray.__version__.startswith(f"{SUPPORTED_RAY}."):
        raise JobError(
            f"eigenslide can't keep Ray {ray.__version__} off the network; "
            f"run `pip install 'ray=={SUPPORTED_RAY}.*'`"
        )
    from ray._private import ray_constants
    from ray._private.utils import get_num_cpus

    # The program may have imported Ray before the switch for loopback was set.
    ray_constants.ENABLE_RAY_CLUSTER = False
    temp = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    # Ray heeds a container's quota, but not the cores that a scheduler has allotted.
    allotted = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    try:
        with _without_observers():
            ray.init(
                address="local",
                num_cpus=max(1, min(int(get_num_cpus()), allotted)),
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
                _temp_dir=f"{temp if len(temp) <= _MAX_TEMP_PATH_LENGTH else '/tmp'}/ray",
            )
    except (OSError, ValueError) as error:
        raise JobError(f"Ray didn't start: {error}") from error


@contextmanager
def _without_observers() -> Iterator[None]:
    """Leave out three processes and the agent's reporters, for which `ray.init` has no switch.

    Each costs a second of start-up. The API server, even without its dashboard, would also ask
    the cloud's metadata address who hosts it.
    """
    from ray._private import utils
    from ray._private.node import Node

    with ExitStack() as overrides:
        for name in ("start_api_server", "start_log_monitor", "start_monitor"):
            overrides.enter_context(_overridden(Node, name, lambda *_, **__: None))
        # An agent that seems to lack the dashboard's dependencies starts without its reporters.
        overrides.enter_context(_overridden(utils, "get_dashboard_dependency_error", ImportError))
        yield


@contextmanager
def worker_notices_muted() -> Iterator[None]:
    """Notices of dead workers ignore `log_to_driver`."""
    from ray._private import worker

    with _overridden(worker, "_worker_logs_enabled", False):
        yield


@contextmanager
def _overridden(owner: object, name: str, value: object) -> Iterator[None]:
    """Raises if Ray no longer has the attribute, where setting it would silently do nothing."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def agents_end_with_us() -> Iterator[None]:
    """If this process is killed, Ray's two agents would spend a minute trying to report it."""
    from ray._private.worker import global_worker

    assert global_worker.node is not None
    (raylet,) = global_worker.node.all_processes["raylet"]
    agents = []
    for child in psutil.Process(raylet.process.pid).children():
        with suppress(psutil.Error):
            if re.search(r"Agent\b|/main\.py|/agent\.py", " ".join(child.cmdline()[:3])):
                agents.append(str(child.pid))
    watch = [sys.executable, "-P", watcher.__file__, *agents]
    with subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield
        finally:
            process.kill()


def head_address(address: str) -> str:
    """The HOST:PORT that a value of RAY_ADDRESS, such as `auto`, stands for."""
    from ray._private.services import canonicalize_bootstrap_address

    return str(canonicalize_bootstrap_address(address))


def actors_of_this_job() -> list[dict[str, Any]]:
    """Ray's public state API needs the API server."""
    import ray
    from ray._private.state import actors

    job_id = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
    return list(actors(job_id=job_id).values())


def free_resources() -> list[dict[str, float]]:
    """What each node has free."""
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())


@contextmanager
def stoppable_blocks(dataset: Dataset) -> Iterator[Iterator[Any]]:
    """A dataset's blocks as they come. Leaving the context kills its actors, even at work.

    Ray's public iterators can't be stopped while they wait, and leave their actors to finish.
    """
    import ray

    executor = dataset._create_executor()
    try:
        bundles = dataset._build_bundle_iterator(executor)
        yield (block for bundle in bundles for block in ray.get(list[Any](bundle.block_refs)))
    finally:
        executor.shutdown(force=True)
