"""Starting a private Ray, or joining the cluster at RAY_ADDRESS.

Ray reads its switches when it is imported, so this module imports it late, and so must its users.
"""

import logging
import os
import secrets
import site
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from eigenslide.store.errors import EigenslideError, InputError, JobError
from eigenslide.store.locations import absolute, is_remote, write_file
from eigenslide.store.workspace import cache_folder

# Ray's sockets lie some 70 characters below its temporary folder, and a socket's path ends at 107.
LONGEST_TEMP_PATH = 35

_QUIET = {
    "RAY_BACKEND_LOG_LEVEL": "fatal",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_DATA_LOG_LEVEL": "CRITICAL",
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working directory and build each worker an environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

# Where things are, which a cluster's workers need too. Credentials are each node's own.
_PASSED_ON = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")


@dataclass(frozen=True)
class Node:
    id: str
    cpus: float
    gpus: float


@contextmanager
def connected() -> Iterator[None]:
    """Be connected to Ray for the length of the block. A connection that exists is left alone."""
    address = os.environ.get("RAY_ADDRESS", "local")
    private = address == "local" and not _is_connected()
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if private:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # Ray forks only to start another program, which is safe.
    warnings.filterwarnings("ignore", "lance is not fork-safe")
    import ray

    if ray.is_initialized():
        with _plain_errors():
            yield
        return
    try:
        with _muted_stderr():
            if private:
                _start_private()
            else:
                _join(address)
        with _plain_errors():
            yield
    finally:
        ray.shutdown()


def nodes() -> list[Node]:
    import ray

    alive = [(node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"]]
    return [Node(node_id, has.get("CPU", 0), has.get("GPU", 0)) for node_id, has in alive]


def require_resources(*, cpus: float = 0, gpus: float = 0) -> None:
    """Refuse work that no node could run, where Ray would wait for ever."""
    if not any(node.cpus >= cpus and node.gpus >= gpus for node in nodes()):
        wanted = f"{cpus:g} CPUs" + (f" and {gpus:g} GPUs" if gpus else "")
        found = ", ".join(sorted({f"{n.cpus:g} CPUs and {n.gpus:g} GPUs" for n in nodes()}))
        raise InputError(f"each worker needs {wanted}, but the nodes have {found}; ask for less")


def require_shared(uri: str, *, what: str) -> None:
    """Refuse a local path that some node doesn't see as this process does."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if is_remote(uri) or (len(nodes()) == 1 and "RAY_ADDRESS" not in os.environ):
        return
    path = absolute(uri)
    here, workers = _identity(path), [node for node in nodes() if node.cpus]
    look = ray.remote(num_cpus=0)(_identity)
    seen = ray.get(
        [
            look.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)
            ).remote(path)
            for node in workers
        ]
    )
    if blind := sum(there != here for there in seen):
        raise InputError(
            f"{blind} of {len(workers)} nodes can't see {what} at {path}; "
            "put it on S3 or on a file system that every node mounts"
        )


def _identity(path: str) -> tuple[int, int] | None:
    """Tells a shared file from one that merely has the same path on another machine."""
    if not Path(path).exists():
        return None
    found = Path(path).stat()
    return found.st_ino, found.st_size if Path(path).is_file() else 0


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _start_private() -> None:
    import ray
    from ray._private import ray_constants

    # The program may have imported Ray before the switch for loopback was set.
    ray_constants.ENABLE_RAY_CLUSTER = False
    real_home = str(Path.home())
    temp = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    try:
        with _private_home():
            ray.init(
                address="local",
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
                runtime_env={"env_vars": {"HOME": real_home}},
                _temp_dir=f"{temp if len(temp) <= LONGEST_TEMP_PATH else '/tmp'}/ray",
            )
    except (OSError, ValueError) as error:
        raise JobError(f"Ray didn't start: {error}") from error


@contextmanager
def _private_home() -> Iterator[None]:
    """Ray's head asks the cloud's metadata address who hosts it, unless it finds this file."""
    home, real_home = cache_folder("ray-home"), str(Path.home())
    write_file(str(home / "ray_bootstrap_config.yaml"), b"{}")
    os.environ.update(HOME=str(home), PYTHONUSERBASE=site.getuserbase())
    try:
        yield
    finally:
        os.environ["HOME"] = real_home


def _join(address: str) -> None:
    import ray

    try:
        ray.init(
            address=address,
            log_to_driver=False,
            logging_level=logging.CRITICAL,
            runtime_env={"env_vars": {n: os.environ[n] for n in _PASSED_ON if n in os.environ}},
        )
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise JobError(f"can't join the Ray cluster at RAY_ADDRESS={address}: {error}") from error


@contextmanager
def _muted_stderr() -> Iterator[None]:
    """Ray's native code announces its log level there, even when the level asks for silence."""
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Take our own errors out of the remote traceback that Ray wraps them in."""
    from ray.exceptions import RayTaskError

    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, EigenslideError | OSError):
            raise error.cause from None
        raise
