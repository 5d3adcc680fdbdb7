"""The Ray Data job: sources, to planners, to encoder actors, to receipts.

Actors decode for themselves. A reading stage of its own would ship pixels between processes, and
would starve while the actors hold every CPU.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any
from uuid import uuid4

import pyarrow as pa

from eigenslide.pipelines.cluster import connected, nodes, require_shared
from eigenslide.pipelines.embedding.assembler import Assembler
from eigenslide.pipelines.embedding.attempts import CALLS_PER_PROCESS, Attempts
from eigenslide.pipelines.embedding.placement import Placement, place
from eigenslide.pipelines.embedding.planner import Planner, Todo
from eigenslide.pipelines.embedding.work import Receipt, Target, failed
from eigenslide.pipelines.embedding.worker import Worker
from eigenslide.pipelines.settings import SlideSettings
from eigenslide.store.errors import EigenslideError, JobError
from eigenslide.store.layout import SIDE_FOLDER
from eigenslide.store.locations import remove_folder
from eigenslide.store.progress import track

MOST_GROUP_SLIDES = 64
CPUS_PER_PLANNER = 4


def run_job(todos: Sequence[Todo], targets: Sequence[Target], settings: SlideSettings) -> Assembler:
    """Embed every slide for every target. Whatever ends the job, finished slides are committed."""
    sets = [target.features for target in targets]
    tiling = sets[0].recipe.tiling
    assert tiling is not None
    attempts = Attempts(f"{sets[0].store_uri}/{SIDE_FOLDER}/attempts/{uuid4().hex}")
    assembler = Assembler(sets)
    with track("Embedding", total=None, unit="tiles") as meter, connected():
        placement = place(nodes(), settings)
        require_shared(sets[0].store_uri, what="the store")
        require_shared(todos[0][0].uri, what="the slides")
        unit_tiles = placement.unit_tiles(sum(target.encoder.width for target in targets))
        planner = Planner(tiling, unit_tiles, [each.side_uri for each in sets], attempts)
        start_worker = partial(
            Worker,
            targets,
            attempts,
            device=placement.device,
            precision=settings.precision,
            threads=placement.cpus,
        )
        try:
            for receipt in stream_receipts(todos, planner, start_worker, placement):
                before = assembler.tiles_read
                assembler.receive(receipt)
                meter.advance(
                    assembler.tiles_read - before, total=assembler.expected_tiles(len(todos))
                )
            for _, record in todos:
                assembler.settle(failed(record, "a worker was lost while it held this slide"))
        finally:
            assembler.commit()
            remove_folder(attempts.folder_uri)
    return assembler


def stream_receipts(
    todos: Sequence[Todo],
    planner: Planner,
    start_worker: Callable[[], Worker],
    placement: Placement,
) -> Iterator[Receipt]:
    import ray.data
    from ray.exceptions import RayActorError

    planners = max(1, placement.fitting * placement.cpus // CPUS_PER_PLANNER)
    groups = ray.data.from_arrow([_boxed([group]) for group in _groups(todos, planners)])
    # A block for each unit, so that the pieces of one slide spread over the actors.
    groups.context.target_max_block_size = 1
    receipts = groups.map_batches(
        lambda block: _plan(block, planner),
        batch_format="pyarrow",
        compute=ray.data.TaskPoolStrategy(size=planners),
        num_cpus=0,
    ).map_batches(
        _Actor,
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
    try:
        for block in receipts.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            yield from _unboxed(block)
    except RayActorError as error:
        cause = str(error).strip().splitlines()[-1]
        raise JobError(f"an encoder actor couldn't start: {cause}") from error


def _groups(todos: Sequence[Todo], planners: int) -> Iterator[Sequence[Todo]]:
    """Small groups first, so that encoding starts at once; then ones that pack slides well."""
    start = 0
    while start < len(todos):
        size = min(MOST_GROUP_SLIDES, 1 + start // planners)
        yield todos[start : start + size]
        start += size


def _plan(block: pa.Table, planner: Planner) -> pa.Table:
    return _boxed(unit for group in _unboxed(block) for unit in planner.plan(group))


class _Actor:
    def __init__(self, start_worker: Callable[[], Worker]) -> None:
        self._worker: Worker | EigenslideError
        try:
            self._worker = start_worker()
        except EigenslideError as error:
            # Raised from here, it would reach the driver only as the text of a traceback.
            self._worker = error

    def __call__(self, block: pa.Table) -> pa.Table:
        if isinstance(self._worker, EigenslideError):
            raise self._worker
        return _boxed(map(self._worker.embed, _unboxed(block)))


def _boxed(values: Iterable[object]) -> pa.Table:
    return pa.table({"value": pa.array(map(pickle.dumps, values), pa.large_binary())})


def _unboxed(block: pa.Table) -> Iterator[Any]:
    return map(pickle.loads, block["value"].to_pylist())
