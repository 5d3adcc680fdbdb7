"""One pass over the slides on Ray Data, from the checks before it to the last commit.

Actors decode for themselves. A reading stage of its own would ship pixels between processes, and
would starve while the actors hold every CPU. An error that ends the job travels as a value, so
that the driver gets it whole and is the one to stop the actors.
"""

import pickle
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import uuid4

import pyarrow as pa

from eigenslide.core.errors import EigenslideError, JobError, SlideError, outage, storage_errors
from eigenslide.core.locations import remove_folder
from eigenslide.core.progress import track
from eigenslide.pipelines.embedding.planner import Placement, Planner, Todo, most_unit_tiles, place
from eigenslide.pipelines.embedding.work import (
    CALLS_PER_PROCESS,
    Attempts,
    Part,
    Receipt,
    Target,
    blame,
    check_losses,
    failed,
)
from eigenslide.pipelines.embedding.worker import Worker
from eigenslide.pipelines.encoders.weights import PREFIX
from eigenslide.pipelines.runtime.cluster import (
    connected,
    nodes,
    require_shared_files,
    require_shared_store,
    silent_storage,
    state_of_actors,
)
from eigenslide.pipelines.settings import SlideSettings
from eigenslide.pipelines.sources import SlideSource
from eigenslide.store.feature_set import FeatureSet, Staged
from eigenslide.store.layout import SIDE_FOLDER, SlideRecord, whole_slide

if TYPE_CHECKING:
    from ray.data import Dataset

# Each commit rewrites the table's manifest, so slides are committed in batches, and the larger
# the manifest, the larger the batch.
COMMIT_EVERY_S = 3
PAUSE_PER_COMMIT_SECOND = 10

T = TypeVar("T")

MOST_GROUP_SLIDES = 64
CPUS_PER_PLANNER = 4
IDLE_EVERY_S = 0.5


class Assembler:
    def __init__(self, sets: Sequence[FeatureSet]) -> None:
        self.outcomes: dict[str, SlideRecord] = {}
        self.seconds: Counter[str] = Counter()
        self.first_tile_at: float | None = None
        self.tiles_read = 0
        self.store_failed = False
        self._sets = sets
        self._pause_s: float = COMMIT_EVERY_S
        self._planned_tiles = 0
        self._planned: dict[str, int] = {}
        self._parts: defaultdict[str, dict[int, Part]] = defaultdict(dict)
        self._ready: list[list[Staged]] = []
        self.committed_at = time.time()

    def receive(self, receipt: Receipt) -> None:
        self.seconds.update(receipt.seconds)
        self.first_tile_at = self.first_tile_at or receipt.first_tile_at
        for record in receipt.settled:
            self.settle(record)
        for staged in receipt.whole:
            self.tiles_read += sum(r.tiles + r.tiles_lost for r in staged[0].records)
            self._finish(staged[0].records, staged)
        for part in receipt.parts:
            self.tiles_read += part.planned
            self._add_part(part)
        self.commit_if_due()

    def settle(self, record: SlideRecord) -> None:
        """Record a slide that gives no rows."""
        if record.slide_id not in self.outcomes:
            self._parts.pop(record.slide_id, None)
            self._finish([record], [Staged([record], [])] * len(self._sets))

    def commit_if_due(self) -> None:
        if time.time() - self.committed_at > self._pause_s:
            self.commit()

    def commit(self) -> None:
        if not self._ready:
            return
        started = time.time()
        try:
            for number, features in enumerate(self._sets):
                features.commit([staged[number] for staged in self._ready])
        except Exception:
            self.store_failed = True
            raise
        self._ready, self.committed_at = [], time.time()
        took_s = self.committed_at - started
        self._pause_s = max(COMMIT_EVERY_S, PAUSE_PER_COMMIT_SECOND * took_s)
        self.seconds.update({"writing": took_s})

    def expected_tiles(self, slides: int) -> float:
        """The job's tiles, taking the slides not yet heard of to be like the rest."""
        return self._planned_tiles * slides / max(len(self._planned), 1)

    def _expect(self, slide_id: str, tiles: int) -> None:
        self._planned_tiles += tiles - self._planned.get(slide_id, 0)
        self._planned[slide_id] = tiles

    def _add_part(self, part: Part) -> None:
        slide_id = part.staged[0].records[0].slide_id
        if slide_id in self.outcomes:
            return
        self._expect(slide_id, part.slide_tiles)
        self._parts[slide_id][part.first] = part
        if sum(each.planned for each in self._parts[slide_id].values()) < part.slide_tiles:
            return
        parts = self._parts.pop(slide_id).values()
        record = whole_slide([each.staged[0].records[0] for each in parts])
        try:
            check_losses(record)
        except SlideError as error:
            self.settle(blame(record, error))
        else:
            self._finish([record], *(each.staged for each in parts))

    def _finish(self, records: Sequence[SlideRecord], *staged: list[Staged]) -> None:
        # A retried task can answer twice. In a later commit, the second answer replaces the first.
        if any(record.slide_id in self.outcomes for record in records):
            self.commit()
        for record in records:
            self.outcomes[record.slide_id] = record
            self._expect(record.slide_id, record.tiles + record.tiles_lost)
        self._ready.extend(staged)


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


def run_job(todos: Sequence[Todo], targets: Sequence[Target], settings: SlideSettings) -> Assembler:
    """Embed every slide for every target. Whatever ends the job, finished slides are committed."""
    sets = [target.features for target in targets]
    tiling, store_uri = sets[0].recipe.tiling, sets[0].store_uri
    assert tiling is not None
    attempts = Attempts(f"{store_uri}/{SIDE_FOLDER}/attempts/{uuid4().hex}")
    assembler = Assembler(sets)
    with connected():
        placement = place(nodes(), settings)
        _require_shared([source for source, _ in todos], targets)
        planner = Planner(
            tiling,
            least_unit_tiles=placement.unit_tiles,
            most_unit_tiles=most_unit_tiles(sum(target.encoder.width for target in targets)),
            job_slides=len(todos),
            side_uris=[each.side_uri for each in sets],
            attempts=attempts,
        )
        load = partial(
            Worker,
            targets,
            attempts,
            device=placement.device,
            precision=settings.precision,
            threads=placement.cpus,
        )
        start = partial(attempts.load, load)
        receipts = stream_receipts(
            todos, planner, start, placement, when_idle=assembler.commit_if_due
        )
        waiting_for = partial(_waiting_for, placement, [store_uri, todos[0][0].uri])
        with (
            track("Embedding", total=None, unit="tiles", waiting_for=waiting_for) as meter,
            _committing_at_the_end(assembler, attempts),
            closing(receipts),
        ):
            for receipt in receipts:
                before = assembler.tiles_read
                assembler.receive(receipt)
                meter.advance(
                    assembler.tiles_read - before, total=assembler.expected_tiles(len(todos))
                )
            for _, record in todos:
                assembler.settle(failed(record, "a worker was lost while it held this slide"))
    return assembler


def _require_shared(sources: Sequence[SlideSource], targets: Sequence[Target]) -> None:
    require_shared_store(targets[0].features.store_uri)
    slides = (uri for s in sources for uri in s.tile_files[-1:] or (s.uri, *s.companions[-1:]))
    require_shared_files(slides, what="the slides")
    require_shared_files((s.regions_uri for s in sources if s.regions_uri), what="the regions")
    weights = (target.encoder.encoding.source for target in targets)
    require_shared_files((w for w in weights if not w.startswith(PREFIX)), what="the weights")


def _waiting_for(placement: Placement, uris: Sequence[str]) -> str:
    return silent_storage(uris) or state_of_actors(
        EncoderActor.__name__,
        cpus=placement.cpus,
        gpus=placement.gpus,
        starting="the encoder to load; a node's first use of it downloads and converts it",
    )


@contextmanager
def _committing_at_the_end(assembler: Assembler, attempts: Attempts) -> Iterator[None]:
    try:
        yield
    except BaseException:
        # The storage may be what failed, and its second failure must not hide the first.
        if not assembler.store_failed:
            with suppress(JobError, OSError), storage_errors():
                assembler.commit()
                remove_folder(attempts.folder_uri)
        raise
    assembler.commit()
    remove_folder(attempts.folder_uri)
