"""Where fits run."""

from collections.abc import Iterator, Sequence
from typing import Any

from threadpoolctl import threadpool_limits

from eigenslide.core.errors import storage_errors
from eigenslide.core.progress import track
from eigenslide.pipelines.runtime.cluster import (
    connected,
    no_room,
    nodes,
    require_resources,
    require_shared_store,
    silent_storage,
)
from eigenslide.store.feature_set import FeatureSet
from eigenslide.training.aggregators.summaries import Summary, Tiles
from eigenslide.training.data.bags import Source, Summaries
from eigenslide.training.tuning.fits import Job, Ledger
from eigenslide.training.tuning.strategies import Plan, outstanding

DEFAULT_GPU_SHARE = 0.25
_FIRST_NETWORK_FAMILY = 2
_TASKS_PER_CPU = 8


def run_search(plan: Plan, ledger: Ledger, *, gpus_per_fit: float | None, memory_gb: float) -> None:
    """Settle every fit of the plan. Ray isn't started if earlier runs have finished them all."""
    if not outstanding(plan, ledger):
        return
    job = ledger.job
    with connected():
        from eigenslide.training.tuning.ray_tune import run_trials

        gpus = _default_gpus(job) if gpus_per_fit is None else gpus_per_fit
        require_resources(cpus=1, gpus=gpus)
        require_shared_store(job.features.store_uri)
        _prepare_summaries(job)
        slots = [int(min(node.cpus, node.gpus / gpus) if gpus else node.cpus) for node in nodes()]
        budget_bytes = memory_gb * 1e9 / max(slots)
        run_trials(plan, ledger, gpus=gpus, slots=sum(slots), budget_bytes=budget_bytes)


def _default_gpus(job: Job) -> float:
    most_complex = job.aggregator(len(job.configurations) - 1)
    wanted = most_complex.complexity[0] >= _FIRST_NETWORK_FAMILY
    return DEFAULT_GPU_SHARE if wanted and any(node.gpus for node in nodes()) else 0


def _prepare_summaries(job: Job) -> None:
    import ray

    summaries = [each for each in dict.fromkeys(job.summaries) if not isinstance(each, Tiles)]
    if not summaries:
        return
    sources = job.all_sources
    tasks = min(len(sources), _TASKS_PER_CPU * int(sum(node.cpus for node in nodes())))
    prepare = ray.remote(num_cpus=1)(_prepare)
    running: list[Any] = [
        prepare.remote(job.features, summaries, sources[i::tasks]) for i in range(tasks)
    ]

    def waiting_for() -> str:
        return silent_storage([job.features.uri]) or no_room(cpus=1) or "a large patient's summary"

    total = len(sources)
    try:
        with track("Summarising", total=total, unit="patients", waiting_for=waiting_for) as meter:
            while running:
                task: Any = ray.wait(running)[0][0]
                if (patient := next(task, None)) is None:
                    running.remove(task)
                else:
                    meter.advance(ray.get(patient))
    finally:
        for task in running:
            ray.cancel(task)


def _prepare(
    features: FeatureSet, wanted: Sequence[Summary], sources: Sequence[Source]
) -> Iterator[int]:
    with threadpool_limits(1), storage_errors():
        summaries = Summaries(features)
        for source in sources:
            summaries.prepare(wanted, source)
            yield 1
