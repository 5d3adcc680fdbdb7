"""One pass over the slides, from the checks before it to the last commit."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from uuid import uuid4

from eigenslide.pipelines.cluster import connected, nodes
from eigenslide.pipelines.embedding.assembler import Assembler
from eigenslide.pipelines.embedding.attempts import Attempts
from eigenslide.pipelines.embedding.placement import Placement, most_unit_tiles, place
from eigenslide.pipelines.embedding.planner import Planner, Todo
from eigenslide.pipelines.embedding.receipts import EncoderActor, stream_receipts
from eigenslide.pipelines.embedding.work import Target, failed
from eigenslide.pipelines.embedding.worker import Worker
from eigenslide.pipelines.encoders import hub
from eigenslide.pipelines.settings import SlideSettings
from eigenslide.pipelines.shared_paths import require_shared_files, require_shared_store
from eigenslide.pipelines.sources import SlideSource
from eigenslide.pipelines.stalls import silent_storage, state_of_actors
from eigenslide.store.errors import JobError
from eigenslide.store.layout import SIDE_FOLDER
from eigenslide.store.locations import remove_folder
from eigenslide.store.outages import storage_errors
from eigenslide.store.progress import track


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
    require_shared_files((w for w in weights if not w.startswith(hub.PREFIX)), what="the weights")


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
