"""How many encoder actors a cluster gets, and what each one holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from eigenslide.pipelines.cluster import Node
from eigenslide.pipelines.settings import SlideSettings
from eigenslide.store.errors import InputError

# An actor's streams share one copy of the weights, but also one interpreter.
MOST_CPUS_PER_CPU_ACTOR = 8
MOST_CPUS_PER_GPU_ACTOR = 16

UNIT_TILES_PER_CPU = 128
UNIT_TILES_PER_GPU = 4096
MOST_UNIT_BYTES = 2**28


@dataclass(frozen=True)
class Placement:
    device: Literal["cpu", "cuda"]
    cpus: int
    gpus: float
    fitting: int
    """Actors that the cluster has room for now."""
    most: int

    @property
    def unit_tiles(self) -> int:
        """Some seconds of work: short enough to share out, long enough to hide a call's cost."""
        return UNIT_TILES_PER_GPU if self.gpus else UNIT_TILES_PER_CPU * self.cpus


def most_unit_tiles(width: int) -> int:
    """An actor holds a unit's vectors until it has them all."""
    return max(1, MOST_UNIT_BYTES // (4 * width))


def place(nodes: Sequence[Node], settings: SlideSettings) -> Placement:
    with_cpus = [node for node in nodes if node.cpus >= 1]
    with_gpus = [node for node in with_cpus if node.gpus]
    if not with_cpus:
        raise InputError("no node of the Ray cluster has a CPU to give; add a worker node")
    if settings.device == "cuda" and not with_gpus:
        raise InputError("--device cuda was asked for, but Ray sees no GPU; use --device cpu")
    if settings.device == "cpu" or not with_gpus:
        smallest = int(min(node.cpus for node in with_cpus))
        cpus = smallest // math.ceil(smallest / MOST_CPUS_PER_CPU_ACTOR)
        fitting = sum(int(node.cpus // cpus) for node in with_cpus)
        return Placement("cpu", cpus, 0, *_pool(fitting, settings.actors))
    per_gpu = math.floor(1 / settings.gpus_per_actor + 1e-9)
    slots = {node: min(int(node.gpus) * per_gpu, int(node.cpus)) for node in with_gpus}
    cpus = min(MOST_CPUS_PER_GPU_ACTOR, *(int(node.cpus) // n for node, n in slots.items()))
    pool = _pool(sum(slots.values()), settings.actors)
    return Placement("cuda", cpus, settings.gpus_per_actor, *pool)


def _pool(fitting: int, asked: int | None) -> tuple[int, int]:
    return min(fitting, asked or fitting), asked or fitting
