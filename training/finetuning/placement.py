"""How many workers fine-tune, and what each of them gets."""

from collections.abc import Sequence
from dataclasses import dataclass

from eigenslide.pipelines.cluster import Node
from eigenslide.store.errors import InputError

_MOST_CPUS_PER_GPU = 16
_LEAST_TILES_PER_WORKER = 2


@dataclass(frozen=True)
class Placement:
    workers: int
    cpus: int
    gpu: bool


def place(nodes: Sequence[Node], *, workers: int | None, device: str, batch_size: int) -> Placement:
    """Give each worker the most cores with which all of them fit. Ray would wait for ever."""
    gpu = device == "cuda" or (device == "auto" and any(node.gpus for node in nodes))

    def room(cpus: int) -> int:
        return sum(int(min(n.cpus // cpus, n.gpus) if gpu else n.cpus // cpus) for n in nodes)

    most = batch_size // _LEAST_TILES_PER_WORKER
    workers = workers or (max(1, min(room(1), most)) if gpu else 1)
    if workers > room(1):
        raise InputError(
            f"the cluster has room for {room(1)} workers with a {'GPU' if gpu else 'core'} each, "
            f"not {workers}; lower --workers" + (", or pass --device cpu" if gpu else "")
        )
    if workers > most:
        raise InputError(
            f"{batch_size} tiles are too few for {workers} workers; raise --batch-size"
        )
    limit = _MOST_CPUS_PER_GPU if gpu else int(max(node.cpus for node in nodes))
    return Placement(workers, max(c for c in range(1, limit + 1) if room(c) >= workers), gpu)
