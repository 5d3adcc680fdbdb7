"""The Ray Data pipeline: sources, to planners, to encoder actors, to receipts.

Actors decode for themselves. A reading stage of its own would ship pixels between processes, and
would starve while the actors hold every CPU. An error that ends the job travels as a value, so
that the driver gets it whole and is the one to stop the actors.
"""

import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa

from eigenslide.pipelines.cluster import nodes
from eigenslide.pipelines.embedding.attempts import CALLS_PER_PROCESS
from eigenslide.pipelines.embedding.placement import Placement
from eigenslide.pipelines.embedding.planner import Planner, Todo
from eigenslide.pipelines.embedding.work import Receipt
from eigenslide.pipelines.embedding.worker import Worker
from eigenslide.store.errors import EigenslideError, JobError
from eigenslide.store.outages import outage, storage_errors

if TYPE_CHECKING:
    from ray.data import Dataset

T = TypeVar("T")

MOST_GROUP_SLIDES = 64
CPUS_PER_PLANNER = 4
IDLE_EVERY_S = 0.5


def stream_receipts(
    todos: Sequence[Todo],
    planner: Planner,
    start_worker: Callable[[], Worker],
    placement: Placement,
    *,
    when_idle: Callable[[], object],
) -> Generator[Receipt]:
    """Receipts as they come. Closing the stream kills the actors, even in the middle of a unit."""
    import ray
    from ray.exceptions import RayActorError

    dataset = _pipeline(todos, planner, start_worker, placement)
    # Ray's public iterators can't be stopped while they wait, and leave their actors to finish.
    executor = dataset._create_executor()
    with ThreadPoolExecutor(1) as fetcher:
        try:
            bundles = dataset._build_bundle_iterator(executor)
            blocks = (
                block for bundle in bundles for block in ray.get(list[Any](bundle.block_refs))
            )
            while True:
                coming = fetcher.submit(next, blocks, None)
                while not wait([coming], IDLE_EVERY_S).done:
                    when_idle()
                if (block := coming.result()) is None:
                    return
                yield from _unboxed(block)
        except RayActorError as error:
            cause = str(error).strip().splitlines()[-1]
            raise JobError(f"an encoder actor couldn't start: {cause}") from error
        finally:
            executor.shutdown(force=True)


def _pipeline(
    todos: Sequence[Todo],
    planner: Planner,
    start_worker: Callable[[], Worker],
    placement: Placement,
) -> "Dataset":
    import ray.data

    planners = max(1, placement.fitting * placement.cpus // CPUS_PER_PLANNER)
    groups = ray.data.from_arrow([_boxed([group]) for group in _groups(todos, planners)])
    # A block for each unit, so that the pieces of one slide spread over the actors.
    groups.context.target_max_block_size = 1
    # A large encoder on CPUs, or a queue for a busy cluster, can outlast any limit.
    groups.context.execution_no_progress_timeout_s = -1
    # Planners reserve no CPU, and would otherwise land on a head that is meant to do no work.
    spared = ",".join(node.id for node in nodes() if not node.cpus)
    return groups.map_batches(
        lambda block: _boxed(unit for group in _unboxed(block) for unit in planner.plan(group)),
        batch_format="pyarrow",
        compute=ray.data.TaskPoolStrategy(size=planners),
        num_cpus=0,
        label_selector={"ray.io/node-id": f"!in({spared})"} if spared else None,
    ).map_batches(
        EncoderActor,
        fn_constructor_args=[start_worker],
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            min_size=placement.fitting,
            max_size=placement.most,
            # The second call decodes ahead while the first one's last tiles are encoded.
            max_tasks_in_flight_per_actor=CALLS_PER_PROCESS,
            max_concurrent_calls_per_actor=CALLS_PER_PROCESS,
            enable_true_multi_threading=True,
        ),
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
    )


def _groups(todos: Sequence[Todo], planners: int) -> Iterator[Sequence[Todo]]:
    """Small groups first, so that encoding starts at once; then ones that pack slides well."""
    start = 0
    while start < len(todos):
        size = min(MOST_GROUP_SLIDES, 1 + start // planners)
        yield todos[start : start + size]
        start += size


class EncoderActor:
    def __init__(self, start_worker: Callable[[], Worker]) -> None:
        self._worker = _or_error(start_worker)

    def __call__(self, block: pa.Table) -> pa.Table:
        if isinstance(self._worker, EigenslideError):
            return _boxed([self._worker])
        return _boxed(map(self._worker.embed, _unboxed(block)))


def _or_error(make: Callable[[], T]) -> T | EigenslideError:
    try:
        with storage_errors():
            return make()
    except EigenslideError as error:
        return error
    except OSError as error:
        return outage("a worker can't use its storage", error)


def _boxed(values: Iterable[object]) -> pa.Table:
    """The values as rows, or else the error that making them raised."""
    made = _or_error(lambda: list(values))
    rows = [made] if isinstance(made, EigenslideError) else made
    return pa.table({"value": pa.array(map(pickle.dumps, rows), pa.large_binary())})


def _unboxed(block: pa.Table) -> Iterator[Any]:
    for value in map(pickle.loads, block["value"].to_pylist()):
        if isinstance(value, EigenslideError):
            raise value
        yield value
