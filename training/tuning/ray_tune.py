"""A search as a Ray Tune experiment: a trial for each group of fits, on actors that are reused.

Import this module only while connected to Ray. Results return to the driver, so the workers need
the store but not the workspace.
"""

import gc
import os
import tempfile
import traceback
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle, tune
from ray.exceptions import RayActorError, RayTaskError
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.search import Searcher

from eigenslide.core.errors import EigenslideError, JobError
from eigenslide.core.progress import Meter, track
from eigenslide.pipelines.runtime.cluster import silent_storage, state_of_actors
from eigenslide.training.tuning.fits import Trial
from eigenslide.training.tuning.fitter import Fitter, grouped
from eigenslide.training.tuning.spec import SearchSpec
from eigenslide.training.tuning.strategies import TrialQueue

RETRIES_AFTER_A_CRASH = 2
_KILLED_FOR_MEMORY = "running low on memory"
"""Of such a kill by Ray, Tune keeps only the text."""


def run_trials(
    spec: SearchSpec, queue: TrialQueue, *, gpus: float, slots: int, budget_bytes: float
) -> None:
    """Run the queue's trials, `slots` at once, and record each as it ends."""
    shared = ray.put(spec)

    class FitActor(tune.Trainable):
        def setup(self, config: dict[str, Any]) -> None:
            device = "cuda" if gpus else "cpu"
            self.fitter = Fitter(ray.get(shared), budget_bytes=budget_bytes, device=device)
            self.reset_config(config)

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            self.advances = self.fitter.run(new_config["group"])
            return True

        def step(self) -> dict[str, Any]:
            advance = next(self.advances, None)
            return {"done": advance is None, "advance": advance}

    def waiting_for() -> str:
        return silent_storage(
            [each.features.uri for each in spec.inputs.values()]
        ) or state_of_actors(FitActor.__name__, cpus=1, gpus=gpus, starting="a worker to start")

    switches = {
        # The newer output prints a banner even when it is told to be silent.
        "RAY_AIR_NEW_OUTPUT": "0",
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        # The cache is what a rerun resumes from, so Tune's own snapshots would be wasted.
        "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
        "TUNE_MAX_PENDING_TRIALS_PG": str(slots),
    }
    with (
        _environment(switches),
        _clean_exit(),
        tempfile.TemporaryDirectory(prefix="eigenslide-tune-") as scratch,
        track("Fitting", total=queue.remaining, unit="fits", waiting_for=waiting_for) as meter,
    ):
        tune.run(
            FitActor,
            search_alg=_QueueSearcher(queue, slots),
            num_samples=-1,
            callbacks=[_Recorder(queue, meter)],
            resources_per_trial={"cpu": 1, "gpu": gpus},
            reuse_actors=True,
            max_failures=RETRIES_AFTER_A_CRASH,
            storage_path=scratch,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )


class _QueueSearcher(Searcher):
    def __init__(self, queue: TrialQueue, slots: int) -> None:
        super().__init__()
        self._queue, self._slots, self._settled = queue, slots, -1
        self._ready: deque[list[Trial]] = deque()
        self._started: set[Trial] = set()

    def suggest(self, trial_id: str) -> Any:
        cache = self._queue.cache
        if not self._ready and self._settled != len(cache.scores):
            if not (pending := self._queue.pending()):
                return Searcher.FINISHED
            new = [trial for trial in pending if trial not in self._started]
            self._ready.extend(grouped(cache.spec, new, slots=self._slots))
            self._started.update(new)
            self._settled = len(cache.scores)
        return {"group": self._ready.popleft()} if self._ready else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The strategy reads the cache."""

    def save(self, checkpoint_path: str) -> None:
        """The cache is the only state."""


class _Recorder(tune.Callback):
    def __init__(self, queue: TrialQueue, meter: Meter) -> None:
        self._queue, self._meter = queue, meter

    def on_trial_result(
        self,
        iteration: int,
        trials: list[TuneTrial],
        trial: TuneTrial,
        result: dict[str, Any],
        **info: Any,
    ) -> None:
        # Taken out, or Tune would hold every fit's weights until the end.
        if advance := result.pop("advance"):
            self._queue.record(advance.fits, advance.results, self._meter)

    def on_trial_error(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any
    ) -> None:
        error = _last_error(trial)
        if isinstance(error, RayTaskError) and isinstance(error.cause, EigenslideError | OSError):
            raise error.cause
        name = trial.config["group"][0].configuration.aggregator
        raise JobError(
            f"a worker failed {RETRIES_AFTER_A_CRASH + 1} times to fit {name!r}: "
            f"{cause_of(error, Path(trial.error_file or os.devnull).read_text())}. "
            "Finished fits are kept, so a rerun resumes"
        )


def _last_error(trial: TuneTrial) -> object:
    """`Trial.get_pickled_error` looks in the storage, where the file arrives only later."""
    file = trial.pickled_error_file
    return cloudpickle.loads(Path(file).read_bytes()) if file else None


def cause_of(error: object, error_log: str) -> str:
    if _KILLED_FOR_MEMORY in error_log:
        return "Ray stopped it because its node ran out of memory; lower --memory-gb"
    if isinstance(error, RayTaskError):
        return f"{type(error.cause).__name__}: {error.cause}"
    if isinstance(error, RayActorError) and error.actor_init_failed:
        return f"it couldn't start ({str(error).strip().splitlines()[-1]})"
    return (
        "its process ended without an error, as when code exits or crashes in a native library, "
        "or is killed from outside; Ray's logs or the system's (dmesg) say which"
    )


@contextmanager
def _clean_exit() -> Iterator[None]:
    """Unwrap what the recorder raised, and after Ctrl-C free a cluster that stays connected."""
    try:
        yield
    except tune.TuneError as error:
        if isinstance(error.__context__, EigenslideError | OSError):
            raise error.__context__ from None
        raise
    except KeyboardInterrupt as interrupt:
        # Tune's actors keep their cores until its controller is collected.
        traceback.clear_frames(interrupt.__traceback__)
        gc.collect()
        raise


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    added = [name for name in values if name not in os.environ]
    os.environ.update({name: values[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
