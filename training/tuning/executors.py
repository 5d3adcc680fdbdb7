"""Running a search's trials: on Ray, or in this process if that ends before Ray would help."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Protocol

from joblib import cpu_count
from threadpoolctl import threadpool_limits

from eigenslide.core.errors import JobError, storage_errors
from eigenslide.core.progress import track
from eigenslide.pipelines.runtime.cluster import (
    connected,
    is_connected,
    no_room,
    nodes,
    require_resources,
    require_shared_store,
    silent_storage,
)
from eigenslide.store.feature_set import FeatureSet
from eigenslide.training.aggregators.base import FIRST_NETWORK_FAMILY
from eigenslide.training.aggregators.summaries import Summary, Tiles
from eigenslide.training.data.bags import BagRef, Summaries, read_ahead
from eigenslide.training.tuning.fits import FitCache
from eigenslide.training.tuning.fitter import Fitter, grouped
from eigenslide.training.tuning.spec import SearchInput, SearchSpec
from eigenslide.training.tuning.strategies import TrialQueue, strategy_of

DEFAULT_GPU_SHARE = 0.25
RAY_START_S = 20
"""Until its workers have their imports done."""
_TASKS_PER_CPU = 8
_S_PER_SUMMARISED_VALUE, _S_PER_SUMMARY = 1e-8, 1e-3


class Executor(Protocol):
    def run(self, spec: SearchSpec, queue: TrialQueue) -> None:
        """Compute the summaries, and then fit the queue's trials until it has none left."""


def run_search(spec: SearchSpec, cache: FitCache, executor: Executor | None = None) -> None:
    """Settle every trial that the search needs. Nothing starts if earlier runs have done so."""
    queue = TrialQueue(strategy_of(spec), cache)
    if queue.pending():
        executor = executor or (RayExecutor() if _needs_ray(spec, queue) else LocalExecutor())
        executor.run(spec, queue)


def _needs_ray(spec: SearchSpec, queue: TrialQueue) -> bool:
    """By the whole search, so that one that is resumed goes on with the same kind of device."""
    if os.environ.get("RAY_ADDRESS") or spec.resources.gpus_per_fit:
        return True
    if is_connected() and _has_networks(spec):
        return True
    seconds = 0.0
    for configuration, fits in queue.strategy.planned.items():
        sizes = spec.inputs[configuration.features].train.sizes
        patients = len(sizes) - (spec.folds == 0).sum()
        seconds += fits * spec.aggregator(configuration).fit_seconds(
            patients, sizes.mean(), spec.draws
        )
    for each in spec.inputs.values():
        values = each.train.sizes.mean() * each.features.recipe.fold_width
        bags = len(each.all_bags) * spec.draws
        seconds += bags * (_S_PER_SUMMARY + values * _S_PER_SUMMARISED_VALUE)
    saved_share = 1 - 1 / max(2, cpu_count())
    return seconds * saved_share > RAY_START_S


def _has_networks(spec: SearchSpec) -> bool:
    return spec.aggregator(spec.space[-1]).complexity[0] >= FIRST_NETWORK_FAMILY


class LocalExecutor:
    def run(self, spec: SearchSpec, queue: TrialQueue) -> None:
        for each in spec.inputs.values():
            with track("Summarising", total=len(each.all_bags), unit="patients") as meter:
                for done in _summarise(each.features, each.summaries, each.all_bags):
                    meter.advance(done)
        fitter = Fitter(spec, budget_bytes=spec.resources.memory_gb * 1e9)
        with track("Fitting", total=queue.remaining, unit="fits") as meter:
            while trials := queue.pending():
                for group in grouped(spec, trials, slots=1):
                    for advance in fitter.run(group):
                        queue.record(*advance, meter)


class RayExecutor:
    def run(self, spec: SearchSpec, queue: TrialQueue) -> None:
        with connected():
            from eigenslide.training.tuning.ray_tune import run_trials

            if (gpus := spec.resources.gpus_per_fit) is None:
                usable = _has_networks(spec) and any(node.gpus for node in nodes())
                gpus = DEFAULT_GPU_SHARE if usable else 0
            require_resources(cpus=1, gpus=gpus)
            for each in spec.inputs.values():
                require_shared_store(each.features.store_uri)
                if not all(isinstance(summary, Tiles) for summary in each.summaries):
                    self._summarise(each)
            slots = [int(min(n.cpus, n.gpus / gpus) if gpus else n.cpus) for n in nodes()]
            budget_bytes = spec.resources.memory_gb * 1e9 / max(slots)
            run_trials(spec, queue, gpus=gpus, slots=sum(slots), budget_bytes=budget_bytes)

    def _summarise(self, read: SearchInput) -> None:
        import ray
        from ray.exceptions import RayError, RayTaskError

        from eigenslide.training.tuning.ray_tune import RETRIES_AFTER_A_CRASH, cause_of

        bags, features = read.all_bags, read.features
        tasks = min(len(bags), _TASKS_PER_CPU * int(sum(node.cpus for node in nodes())))
        # Ray's own retries would start a task that runs out of memory again for ever.
        summarise = ray.remote(num_cpus=1, max_retries=0)(_summarise)
        running: dict[Any, tuple[deque[BagRef], int]] = {}

        def start(left: Sequence[BagRef], crashes: int) -> None:
            running[summarise.remote(features, read.summaries, list(left))] = deque(left), crashes

        def waiting_for() -> str:
            return silent_storage([features.uri]) or no_room(cpus=1) or "a large patient's summary"

        try:
            with track(
                "Summarising", total=len(bags), unit="patients", waiting_for=waiting_for
            ) as meter:
                for first in range(tasks):
                    start(bags[first::tasks], 0)
                while running:
                    task: Any = ray.wait(list(running))[0][0]
                    left, crashes = running.pop(task)
                    try:
                        meter.advance(ray.get(next(task)))
                    except RayTaskError:
                        raise
                    except RayError as error:
                        if crashes == RETRIES_AFTER_A_CRASH:
                            raise JobError(
                                f"a worker failed {crashes + 1} times to summarise a patient: "
                                f"{cause_of(error, str(error))}"
                            ) from None
                        start(left, crashes + 1)
                    else:
                        left.popleft()
                        if left:
                            running[task] = left, 0
        finally:
            for task in running:
                ray.cancel(task)


def _summarise(
    features: FeatureSet, wanted: Sequence[Summary], bags: Sequence[BagRef]
) -> Iterator[int]:
    with threadpool_limits(1), storage_errors():
        summaries = Summaries(features)
        wanted = [each for each in wanted if not isinstance(each, Tiles)]
        for _ in read_ahead(partial(summaries.prepare, wanted), bags):
            yield 1
