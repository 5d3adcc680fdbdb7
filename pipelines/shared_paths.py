"""Refusing local paths that a cluster's workers don't see as this process does.

Inode and device numbers differ between the mounts of one network file system, and can agree
between two machines' own disks, so files are compared by content.
"""

import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

from eigenslide.pipelines.cluster import nodes
from eigenslide.store.errors import InputError, some_of
from eigenslide.store.layout import SIDE_FOLDER
from eigenslide.store.locations import absolute, is_remote, remove_file, write_file

T = TypeVar("T")

_SAMPLE_BYTES = 4096
_FILES_AT_ONCE = 16
_ADVICE = "use S3, or a file system that every node mounts at the same path"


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
            f"{_ADVICE}"
        )


def require_shared_files(uris: Iterable[str], *, what: str) -> None:
    """Refuse local files that some node lacks or holds in another form. Equal copies will do."""
    if _one_machine():
        return
    paths = [absolute(uri) for uri in dict.fromkeys(uris) if not is_remote(uri)]
    # A file that this process can't read either is one slide's failure, not the cluster's.
    here = {path: mark for path, mark in zip(paths, _marks(paths), strict=True) if mark}
    if not here:
        return
    unseen = _on_every_worker(
        lambda: [p for p, mark in zip(here, _marks(list(here)), strict=True) if mark != here[p]]
    )
    if blind := list(filter(None, unseen)):
        raise InputError(
            f"{len(blind)} of {len(unseen)} nodes can't see {what} at "
            f"{some_of(blind[0], most=2)}; {_ADVICE}"
        )


def _one_machine() -> bool:
    return os.environ.get("RAY_ADDRESS", "local") == "local" and len(nodes()) == 1


def _on_every_worker(look: Callable[[], T]) -> list[T]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0)(look)
    places = [NodeAffinitySchedulingStrategy(node.id, soft=False) for node in nodes() if node.cpus]
    return ray.get([task.options(scheduling_strategy=place).remote() for place in places])


def _marks(paths: Sequence[str]) -> list[tuple[int, int] | None]:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return list(pool.map(_mark, paths))


def _mark(path: str) -> tuple[int, int] | None:
    try:
        with Path(path).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(size // 2)
            return size, zlib.crc32(file.read(_SAMPLE_BYTES))
    except OSError:
        return None
