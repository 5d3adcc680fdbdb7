"""Starting a private Ray, or joining the cluster at RAY_ADDRESS.

Ray reads its switches when it is imported, so this module imports it late, and so must its users.
"""

import logging
import os
import secrets
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from eigenslide.pipelines import private_ray
from eigenslide.store import s3_settings
from eigenslide.store.errors import EigenslideError, InputError, JobError
from eigenslide.store.outages import outage

_QUIET = {
    "RAY_BACKEND_LOG_LEVEL": "fatal",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_DATA_LOG_LEVEL": "CRITICAL",
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working directory and build each worker an environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

JOIN_PATIENCE_S = 5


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
    with _own_connection():
        with _muted_stderr():
            if private:
                private_ray.start()
            else:
                _join(address)
        _on_sigterm(signal.default_int_handler)
        with private_ray.agents_end_with_us() if private else nullcontext(), _plain_errors():
            yield


def nodes() -> list[Node]:
    import ray

    alive = [(node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"]]
    return [Node(node_id, has.get("CPU", 0), has.get("GPU", 0)) for node_id, has in alive]


def require_resources(*, cpus: float = 0, gpus: float = 0) -> None:
    """Refuse work that no node could run, where Ray would wait for ever."""
    if not any(node.cpus >= cpus and node.gpus >= gpus for node in nodes()):
        wanted = amounts(cpus, gpus)
        found = ", ".join(sorted({f"{n.cpus:g} CPUs and {n.gpus:g} GPUs" for n in nodes()}))
        raise InputError(f"each worker needs {wanted}, but the nodes have {found}; ask for less")


def amounts(cpus: float, gpus: float) -> str:
    return f"{cpus:g} CPUs" + (f" and {gpus:g} GPUs" if gpus else "")


@contextmanager
def _own_connection() -> Iterator[None]:
    """Keep Ray's notices off the terminal, and leave the process as it was found."""
    import ray
    from ray._private import worker

    handler = signal.getsignal(signal.SIGTERM)
    # Notices of dead workers ignore `log_to_driver`.
    worker._worker_logs_enabled = False
    try:
        yield
    except SystemExit as error:
        # While it starts, Ray answers SIGTERM with this exit.
        if error.code == signal.SIGTERM:
            raise KeyboardInterrupt from None
        raise
    finally:
        ray.shutdown()
        worker._worker_logs_enabled = True
        _on_sigterm(handler or signal.SIG_DFL)


def _on_sigterm(handler: "signal._HANDLER") -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _join(address: str) -> None:
    import ray
    from ray._private.services import canonicalize_bootstrap_address

    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS={address} names Ray's client or dashboard; run this on a node of the "
            "cluster, or through `ray job submit`, with RAY_ADDRESS=auto or the head's HOST:6379"
        )
    # Workers need to know where things are. Credentials are each node's own.
    names = {"endpoint": "AWS_ENDPOINT_URL_S3", "region": "AWS_REGION"}
    passed_on = {names[name]: value for name, value in s3_settings.stated().items()}
    try:
        # Ray itself would try a dead address for many minutes.
        head = urlsplit(f"//{canonicalize_bootstrap_address(address)}")
        socket.create_connection((head.hostname, head.port or 0), JOIN_PATIENCE_S).close()
        ray.init(
            address=address,
            log_to_driver=False,
            logging_level=logging.CRITICAL,
            runtime_env={"env_vars": passed_on},
        )
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise JobError(
            f"can't join the Ray cluster at RAY_ADDRESS={address} ({error}); check the address, "
            "or unset it to work on this machine alone"
        ) from error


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
    from ray.exceptions import RayError, RayTaskError

    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, EigenslideError | OSError):
            raise error.cause from None
        raise
    except RayError as error:
        raise outage("the Ray cluster failed", error) from error
