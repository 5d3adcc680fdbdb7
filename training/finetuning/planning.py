"""Finding the tiles of the labelled slides, on Ray."""

from collections.abc import Sequence

from eigenslide.pipelines.embedding.blame import blame
from eigenslide.pipelines.embedding.planner import Todo, plan_slide
from eigenslide.pipelines.embedding.tile_runs import TileRun
from eigenslide.store.errors import JobError, some_of
from eigenslide.store.progress import track
from eigenslide.store.recipe import Tiling
from eigenslide.store.records import SlideRecord

_SLIDES_PER_TASK = 8

Planned = tuple[SlideRecord, TileRun | None]


def plan_slides(todos: Sequence[Todo], tiling: Tiling) -> list[Planned]:
    """Each slide's record, with its content's digest, and its tiles unless it can't be read."""
    import ray

    plan, planned = ray.remote(num_cpus=1)(_plan), []
    groups = [todos[at : at + _SLIDES_PER_TASK] for at in range(0, len(todos), _SLIDES_PER_TASK)]
    with track("Finding tiles", total=len(todos), unit="slides") as meter:
        for group, task in [(group, plan.remote(group, tiling)) for group in groups]:
            try:
                planned += ray.get(task)
            except ray.exceptions.WorkerCrashedError:
                raise JobError(
                    f"one of {some_of([r.slide_id for _, r in group], most=len(group))} crashes "
                    "the reader; `eigenslide embed` names it, so that you can leave it out"
                ) from None
            meter.advance(len(group))
    return planned


def _plan(todos: Sequence[Todo], tiling: Tiling) -> list[Planned]:
    planned: list[Planned] = []
    for source, record in todos:
        try:
            piece, _ = plan_slide(source, record, tiling)
        except Exception as error:
            planned.append((blame(record, error), None))
        else:
            state = "done" if len(piece.run) else "no tissue"
            planned.append((piece.record.model_copy(update={"state": state}), piece.run))
    return planned
