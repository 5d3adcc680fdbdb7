"""What a job on Ray waits for, when nothing has finished for a while."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from eigenslide.pipelines.cluster import amounts
from eigenslide.store.locations import filesystem

STORAGE_PATIENCE_S = 5


def silent_storage(uris: Iterable[str]) -> str | None:
    """Names the first of these places that doesn't answer at once."""
    for uri in uris:
        files, path = filesystem(uri)
        asker = ThreadPoolExecutor(1)
        try:
            asker.submit(files.get_file_info, path).result(STORAGE_PATIENCE_S)
        except OSError:
            return f"the storage at {uri}, which doesn't answer"
        finally:
            asker.shutdown(wait=False)
    return None


def state_of_actors(class_name: str, *, cpus: float, gpus: float, starting: str) -> str:
    """Whether this job's actors of a class are at work, are `starting`, or have no place yet."""
    import ray
    from ray._private.state import actors

    ours = [
        actor
        for actor in actors(
            job_id=ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
        ).values()
        if class_name in actor["ActorClassName"] and actor["State"] != "DEAD"
    ]
    if working := sum(actor["State"] == "ALIVE" for actor in ours):
        return f"work in hand on {working} of its workers"
    if any(actor["Address"]["IPAddress"] for actor in ours):
        return starting
    return no_room(cpus=cpus, gpus=gpus) or starting


def no_room(*, cpus: float, gpus: float = 0) -> str | None:
    from ray._private.state import available_resources_per_node

    free = available_resources_per_node().values()
    if any(node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus for node in free):
        return None
    return f"{amounts(cpus, gpus)}, which no node has free; `ray status` shows what is in use"
