"""One pass over the slides on Ray Data, from the checks before it to the last commit.

Actors decode for themselves. A reading stage of its own would ship pixels between processes, and
would starve while the actors hold every CPU. An error that ends the job travels as a value, so
that the driver gets it whole and is the one to stop the actors.
"""

import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import pyarrow as pa

from eigenslide.core.errors import EigenslideError, JobError, SlideError, outage, storage_errors
from eigenslide.core.locations import remove_folder
from eigenslide.core.progress import track
from eigenslide.pipelines.embedding.planner import (
    Placement,
    Planner,
    Todo,
    max_batch_tiles,
    min_batch_tiles,
    place,
)
from eigenslide.pipelines.embedding.work import (
    CALLS_PER_PROCESS,
    Attempts,
    BatchResult,
    StagedChunk,
    Target,
    checked_slide,
    classify_failure,
)
from eigenslide.pipelines.embedding.worker import Worker
from eigenslide.pipelines.encoders.weights import HUB_PREFIX
from eigenslide.pipelines.runtime.cluster import (
    nodes,
    require_shared_files,
    require_shared_store,
    silent_storage,
    state_of_actors,
)
from eigenslide.pipelines.runtime.ray_compat import stoppable_blocks
from eigenslide.pipelines.settings import SlideSettings
from eigenslide.pipelines.sources import SlideSource
from eigenslide.store.feature_set import FeatureSet
from eigenslide.store.ingest import SlideWriter
from eigenslide.store.layout import SIDE_FOLDER, SlideRecord

if TYPE_CHECKING:
    from ray.data import Dataset


MAX_GROUP_SLIDES = 64
CPUS_PER_PLANNER = 4
IDLE_EVERY_S = 0.5


class Assembler:
    """The driver's side: it collects the actors' results, and commits slides that are whole."""

    def __init__(self, sets: Sequence[FeatureSet]) -> None:
        self.writer = SlideWriter(sets)
        self.seconds: Counter[str] = Counter()
        self.first_tile_at: float | None = None
        self._planned_tiles = 0
        self._planned: dict[str, int] = {}
        self._chunks: defaultdict[str, dict[int, StagedChunk]] = defaultdict(dict)

    def receive(self, result: BatchResult) -> int:
        """Returns the number of tiles that the result accounts for."""
        self.seconds.update(result.seconds)
        self.first_tile_at = self.first_tile_at or result.first_tile_at
        for record in result.without_rows:
            self.add_without_rows(record)
        tiles = sum(part.planned for part in result.parts)
        for staged in result.whole:
            self.writer.add(staged[0].records, staged)
            for record in staged[0].records:
                tiles += record.tiles + record.tiles_lost
                self._expect(record.slide_id, record.tiles + record.tiles_lost)
        for part in result.parts:
            self._add_chunk(part)
        self.writer.commit_if_due()
        return tiles

    def add_without_rows(self, record: SlideRecord) -> None:
        """Record a slide as blank or failed, unless its outcome is known already."""
        if record.slide_id not in self.writer.outcomes:
            self._chunks.pop(record.slide_id, None)
            self._expect(record.slide_id, 0)
            self.writer.add_without_rows([record])

    def expected_tiles(self, slides: int) -> float:
        """The job's tiles, taking the slides not yet heard of to be like the rest."""
        return self._planned_tiles * slides / max(len(self._planned), 1)

    def _expect(self, slide_id: str, tiles: int) -> None:
        self._planned_tiles += tiles - self._planned.get(slide_id, 0)
        self._planned[slide_id] = tiles

    def _add_chunk(self, chunk: StagedChunk) -> None:
        slide_id = chunk.staged[0].records[0].slide_id
        if slide_id in self.writer.outcomes:
            return
        self._expect(slide_id, chunk.slide_tiles)
        self._chunks[slide_id][chunk.first] = chunk
        if sum(each.planned for each in self._chunks[slide_id].values()) < chunk.slide_tiles:
            return
        chunks = self._chunks.pop(slide_id).values()
        records = [each.staged[0].records[0] for each in chunks]
        try:
            record = checked_slide(records)
        except SlideError as error:
            self.add_without_rows(classify_failure(records[0], error))
        else:
            self.writer.add([record], *(each.staged for each in chunks))


def run_job(todos: Sequence[Todo], targets: Sequence[Target], settings: SlideSettings) -> Assembler:
    """Embed the slides on a connected Ray. Whatever ends the job, finished ones are committed."""
    sets = [target.features for target in targets]
    tiling, store_uri = sets[0].recipe.tiling, sets[0].store_uri
    assert tiling is not None
    attempts = Attempts(f"{store_uri}/{SIDE_FOLDER}/attempts/{uuid4().hex}")
    assembler = Assembler(sets)
    placement = place(nodes(), settings)
    _require_shared([source for source, _ in todos], targets)
    planner = Planner(
        tiling,
        min_batch_tiles=min_batch_tiles(placement.device, placement.cpus),
        max_batch_tiles=max_batch_tiles(sum(target.encoder.width for target in targets)),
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
    writer = assembler.writer
    results = stream_results(todos, planner, start, placement, when_idle=writer.commit_if_due)
    waiting_for = partial(_waiting_for, placement, [store_uri, todos[0][0].uri])
    try:
        with (
            track("Embedding", total=None, unit="tiles", waiting_for=waiting_for) as meter,
            writer,
            closing(results),
        ):
            for result in results:
                tiles = assembler.receive(result)
                meter.advance(tiles, total=assembler.expected_tiles(len(todos)))
            for _, record in todos:
                lost = record.as_failed("a worker was lost while it held this slide")
                assembler.add_without_rows(lost)
    finally:
        if not writer.store_failed:
            # `store clean` removes what a failing storage leaves here.
            with suppress(OSError):
                remove_folder(attempts.folder_uri)
    assembler.seconds.update({"writing": writer.committing_s})
    return assembler


def _require_shared(sources: Sequence[SlideSource], targets: Sequence[Target]) -> None:
    require_shared_store(targets[0].features.store_uri)
    slides = (uri for s in sources for uri in s.tile_files[-1:] or (s.uri, *s.companions[-1:]))
    require_shared_files(slides, what="the slides")
    require_shared_files((s.regions_uri for s in sources if s.regions_uri), what="the regions")
    weights = (target.encoder.encoding.source for target in targets)
    require_shared_files((w for w in weights if not w.startswith(HUB_PREFIX)), what="the weights")


def _waiting_for(placement: Placement, uris: Sequence[str]) -> str:
    return silent_storage(uris) or state_of_actors(
        EncoderActor.__name__,
        cpus=placement.cpus,
        gpus=placement.gpus,
        starting="the encoder to load; a node's first use of it downloads and converts it",
    )


def stream_results(
    todos: Sequence[Todo],
    planner: Planner,
    start_worker: Callable[[], Worker],
    placement: Placement,
    *,
    when_idle: Callable[[], object],
) -> Generator[BatchResult]:
    """Results as they come. Closing the stream kills the actors, even in the middle of a batch."""
    from ray.exceptions import RayActorError

    dataset = _pipeline(todos, planner, start_worker, placement)
    with ThreadPoolExecutor(1) as fetcher, stoppable_blocks(dataset) as blocks:
        try:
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


def _pipeline(
    todos: Sequence[Todo],
    planner: Planner,
    start_worker: Callable[[], Worker],
    placement: Placement,
) -> Dataset:
    import ray.data

    planners = max(1, placement.fitting * placement.cpus // CPUS_PER_PLANNER)
    groups = ray.data.from_arrow([_boxed([group]) for group in _groups(todos, planners)])
    # A block for each batch, so that the chunks of one slide spread over the actors.
    groups.context.target_max_block_size = 1
    # A large encoder on CPUs, or a queue for a busy cluster, can outlast any limit.
    groups.context.execution_no_progress_timeout_s = -1
    # Planners reserve no CPU, and would otherwise land on a head that is meant to do no work.
    spared = ",".join(node.id for node in nodes() if not node.cpus)
    return groups.map_batches(
        lambda block: _boxed(batch for group in _unboxed(block) for batch in planner.plan(group)),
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
            max_size=placement.max_actors,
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
        size = min(MAX_GROUP_SLIDES, 1 + start // planners)
        yield todos[start : start + size]
        start += size


class EncoderActor:
    def __init__(self, start_worker: Callable[[], Worker]) -> None:
        self._worker = _or_error(start_worker)

    def __call__(self, block: pa.Table) -> pa.Table:
        if isinstance(self._worker, EigenslideError):
            return _boxed([self._worker])
        return _boxed(map(self._worker.embed, _unboxed(block)))


def _or_error[T](make: Callable[[], T]) -> T | EigenslideError:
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
