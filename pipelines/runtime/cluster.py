"""Starting a private Ray or joining a cluster, and checking what its nodes offer and can see.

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
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit
from uuid import uuid4

from eigenslide.core.errors import EigenslideError, InputError, JobError, outage, some_of
from eigenslide.core.locations import (
    absolute,
    filesystem,
    is_remote,
    remove_file,
    s3_settings,
    write_file,
)
from eigenslide.pipelines.runtime.ray_compat import (
    actors_of_this_job,
    agents_end_with_us,
    free_resources,
    head_address,
    start_private_ray,
    worker_notices_muted,
)
from eigenslide.store.layout import SIDE_FOLDER

_RAY_SWITCHES = {
    "RAY_BACKEND_LOG_LEVEL": "fatal",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_DATA_LOG_LEVEL": "CRITICAL",
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working directory and build each worker an environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

JOIN_TIMEOUT_S = 5

STORAGE_TIMEOUT_S = 5


_SAMPLE_BYTES = 4096
_FILES_AT_ONCE = 16
_SHARING_ADVICE = "use S3, or a file system that every node mounts at the same path"


@dataclass(frozen=True)
class Node:
    id: str
    cpus: float
    gpus: float


@contextmanager
def connected() -> Iterator[None]:
    """Be connected to Ray for the length of the block. A connection that exists is left alone."""
    address = os.environ.get("RAY_ADDRESS", "local")
    private = address == "local" and not is_connected()
    for name, value in _RAY_SWITCHES.items():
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
    with worker_notices_muted(), _own_connection():
        with _muted_stderr():
            if private:
                start_private_ray()
            else:
                _join(address)
        _on_sigterm(signal.default_int_handler)
        with agents_end_with_us() if private else nullcontext(), _plain_errors():
            yield


@contextmanager
def _own_connection() -> Iterator[None]:
    """Shut Ray down at the end, and leave the process as it was found."""
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    except SystemExit as error:
        # While it starts, Ray answers SIGTERM with this exit.
        if error.code == signal.SIGTERM:
            raise KeyboardInterrupt from None
        raise
    finally:
        ray.shutdown()
        _on_sigterm(handler or signal.SIG_DFL)


def _on_sigterm(handler: signal._HANDLER) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _join(address: str) -> None:
    import ray

    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS={address} names Ray's client or dashboard; run this on a node of the "
            "cluster, or through `ray job submit`, with RAY_ADDRESS=auto or the head's HOST:6379"
        )
    # Workers need to know where things are. Credentials are each node's own.
    names = {"endpoint": "AWS_ENDPOINT_URL_S3", "region": "AWS_REGION"}
    passed_on = {names[name]: value for name, value in s3_settings().items()}
    try:
        # Ray itself would try a dead address for many minutes.
        head = urlsplit(f"//{head_address(address)}")
        socket.create_connection((head.hostname, head.port or 0), JOIN_TIMEOUT_S).close()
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


def nodes() -> list[Node]:
    import ray

    alive = [(node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"]]
    return [Node(node_id, has.get("CPU", 0), has.get("GPU", 0)) for node_id, has in alive]


def require_resources(*, cpus: float = 0, gpus: float = 0) -> None:
    """Refuse work that no node could run, where Ray would wait for ever."""
    if not any(node.cpus >= cpus and node.gpus >= gpus for node in nodes()):
        wanted = _amounts(cpus, gpus)
        found = ", ".join(sorted({f"{n.cpus:g} CPUs and {n.gpus:g} GPUs" for n in nodes()}))
        raise InputError(f"each worker needs {wanted}, but the nodes have {found}; ask for less")


def _amounts(cpus: float, gpus: float) -> str:
    return f"{cpus:g} CPUs" + (f" and {gpus:g} GPUs" if gpus else "")


def silent_storage(uris: Iterable[str]) -> str | None:
    """Names the first of these places that doesn't answer at once."""
    for uri in uris:
        files, path = filesystem(uri)
        asker = ThreadPoolExecutor(1)
        try:
            asker.submit(files.get_file_info, path).result(STORAGE_TIMEOUT_S)
        except OSError:
            return f"the storage at {uri}, which doesn't answer"
        finally:
            asker.shutdown(wait=False)
    return None


def state_of_actors(class_name: str, *, cpus: float, gpus: float, starting: str) -> str:
    """Whether this job's actors of a class are at work, are `starting`, or have no place yet."""
    ours = [
        actor
        for actor in actors_of_this_job()
        if class_name in actor["ActorClassName"] and actor["State"] != "DEAD"
    ]
    if working := sum(actor["State"] == "ALIVE" for actor in ours):
        return f"work in hand on {working} of its workers"
    if any(actor["Address"]["IPAddress"] for actor in ours):
        return starting
    return no_room(cpus=cpus, gpus=gpus) or starting


def no_room(*, cpus: float, gpus: float = 0) -> str | None:
    free = free_resources()
    if any(node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus for node in free):
        return None
    return f"{_amounts(cpus, gpus)}, which no node has free; `ray status` shows what is in use"


def require_shared_store(uri: str) -> None:
    """Refuse a local store unless every node finds a file just written there, and may write."""
    if is_remote(uri) or _one_machine():
        return
    marker = f"{absolute(uri)}/{SIDE_FOLDER}/seen-{uuid4().hex}"
    write_file(marker, b"")
    try:
        seen = _on_every_worker(lambda: Path(marker).exists() and os.access(uri, os.W_OK))
    finally:
        remove_file(marker)
    if not all(seen):
        raise InputError(
            f"{seen.count(False)} of {len(seen)} nodes can't see or write the store at {uri}; "
            f"{_SHARING_ADVICE}"
        )


def require_shared_files(uris: Iterable[str], *, what: str) -> None:
    """Refuse local files that some node lacks or holds in another form. Equal copies will do."""
    if _one_machine():
        return
    paths = [absolute(uri) for uri in dict.fromkeys(uris) if not is_remote(uri)]
    # A file that this process can't read either is one slide's failure, not the cluster's.
    here = {path: mark for path, mark in zip(paths, _fingerprints(paths), strict=True) if mark}
    if not here:
        return
    unseen = _on_every_worker(
        lambda: [
            p for p, mark in zip(here, _fingerprints(list(here)), strict=True) if mark != here[p]
        ]
    )
    if blind := list(filter(None, unseen)):
        raise InputError(
            f"{len(blind)} of {len(unseen)} nodes can't see {what} at "
            f"{some_of(blind[0], most=2)}; {_SHARING_ADVICE}"
        )


def _one_machine() -> bool:
    return os.environ.get("RAY_ADDRESS", "local") == "local" and len(nodes()) == 1


def _on_every_worker[T](look: Callable[[], T]) -> list[T]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0)(look)
    places = [NodeAffinitySchedulingStrategy(node.id, soft=False) for node in nodes() if node.cpus]
    return ray.get([task.options(scheduling_strategy=place).remote() for place in places])


def _fingerprints(paths: Sequence[str]) -> list[tuple[int, int] | None]:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return list(pool.map(_fingerprint, paths))


def _fingerprint(path: str) -> tuple[int, int] | None:
    """A file's size, and a checksum of its middle.

    Inode and device numbers differ between the mounts of one network file system, and can agree
    between two machines' own disks.
    """
    try:
        with Path(path).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(size // 2)
            return size, zlib.crc32(file.read(_SAMPLE_BYTES))
    except OSError:
        return None
