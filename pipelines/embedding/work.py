"""What travels between the driver, the planners and the actors, and what a failure means.

Pixels never travel. An error is one slide's, unless every other slide would meet it too.
"""

import errno
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pyarrow import fs

from eigenslide.core.errors import EigenslideError, JobError, SlideError, outage
from eigenslide.core.identifiers import short_hash
from eigenslide.core.locations import filesystem, is_remote, read_file, write_file
from eigenslide.pipelines.encoders import EncoderSpec
from eigenslide.pipelines.slides.slide import open_slide
from eigenslide.pipelines.slides.stain import StainEstimate
from eigenslide.pipelines.slides.tiles import TileBatch, TilePlan, read_tile_files, read_tiles
from eigenslide.store.feature_set import FeatureSet, Staged
from eigenslide.store.layout import SlideRecord, whole_slide

Read = Callable[[int, int], Iterator[TileBatch]]
"""Reads the tiles from a start to a stop within the run. Indices count from that start."""

MAX_LOST_SHARE = 0.05
# One damaged stored tile can touch four of ours, however small the slide is.
ALWAYS_TOLERATED_LOSS = 4

_NODE_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)
# What S3 says of one object: that it is locked or archived, or was replaced during the read.
_ABOUT_ONE_OBJECT = ("ACCESS_DENIED", "INVALID_OBJECT_STATE", "InvalidRange")


CALLS_PER_PROCESS = 2
ATTEMPTS_ALONE = 2
ATTEMPTS_TO_LOAD = 3
CRASHED = "reading it crashed the worker on every attempt; the file is probably damaged"

_turns = threading.Semaphore(CALLS_PER_PROCESS)
_queue_for_turns = threading.Lock()


@dataclass(frozen=True)
class SlideRun:
    """A run of tiles that lie in a slide."""

    uri: str
    mpp: float
    plan: TilePlan
    files: None = None

    def __len__(self) -> int:
        return len(self.coords)

    @property
    def coords(self) -> NDArray[np.int32]:
        return self.plan.coords

    def part(self, start: int, stop: int) -> Self:
        return replace(self, plan=self.plan.part(start, stop))

    @contextmanager
    def opened(self, sizes: Sequence[int]) -> Iterator[Read]:
        with open_slide(self.uri, mpp=self.mpp) as slide:
            yield lambda start, stop: read_tiles(slide, self.plan.part(start, stop), sizes=sizes)


@dataclass(frozen=True)
class FileRun:
    """A run of pre-cut tiles, one to an image file."""

    files: Sequence[str]
    coords: NDArray[np.int32]
    stain: StainEstimate | None

    def __len__(self) -> int:
        return len(self.files)

    def part(self, start: int, stop: int) -> Self:
        return replace(self, files=self.files[start:stop], coords=self.coords[start:stop])

    @contextmanager
    def opened(self, sizes: Sequence[int]) -> Iterator[Read]:
        yield lambda start, stop: read_tile_files(self.files[start:stop], self.stain, sizes=sizes)


TileRun = SlideRun | FileRun


@dataclass(frozen=True)
class Target:
    """An encoder, and the feature set that its vectors go to."""

    encoder: EncoderSpec
    features: FeatureSet


@dataclass(frozen=True)
class SlideChunk:
    """A whole slide, or a run of a large one. Its record counts the whole slide's tiles."""

    record: SlideRecord
    run: TileRun
    first: int = 0

    @property
    def is_whole(self) -> bool:
        return len(self.run) == self.record.tiles

    def part(self, start: int, stop: int) -> Self:
        return replace(self, run=self.run.part(start, stop), first=self.first + start)


@dataclass
class WorkBatch:
    """One call's work for an actor: several small slides, or one chunk of a large one."""

    chunks: list[SlideChunk] = field(default_factory=list)
    without_rows: list[SlideRecord] = field(default_factory=list)
    """Slides that planning found blank or unusable."""
    planning_s: float = 0

    @property
    def tiles(self) -> int:
        return sum(len(chunk.run) for chunk in self.chunks)


@dataclass(frozen=True)
class StagedChunk:
    """The staged rows of one chunk of a large slide, for each target."""

    first: int
    planned: int
    slide_tiles: int
    staged: list[Staged]


@dataclass
class BatchResult:
    """An actor's answer for a batch. Failures are answers too, so that none goes unrecorded."""

    whole: list[list[Staged]] = field(default_factory=list)
    """Groups of whole slides, each staged for every target."""
    parts: list[StagedChunk] = field(default_factory=list)
    without_rows: list[SlideRecord] = field(default_factory=list)
    seconds: Counter[str] = field(default_factory=Counter)
    first_tile_at: float | None = None


def checked_slide(chunks: Sequence[SlideRecord]) -> SlideRecord:
    """A slide's record from those of its chunks, or an error if too many tiles were lost."""
    record = whole_slide(chunks)
    lost, planned = record.tiles_lost, record.tiles + record.tiles_lost
    if lost > max(ALWAYS_TOLERATED_LOSS, MAX_LOST_SHARE * planned) or lost > record.tiles:
        raise SlideError(f"{lost:,} of its {planned:,} tiles are damaged; copy or scan it again")
    return record


def classify_failure(record: SlideRecord, error: Exception) -> SlideRecord:
    """The record of a slide that raised `error`. Errors of other causes are raised again."""
    if isinstance(error, EigenslideError) and not isinstance(error, SlideError):
        raise error
    if cause := _general_cause(error) or _folder_is_gone(record.source):
        raise outage(f"the storage failed while {record.source} was read", cause) from error
    if isinstance(error, SlideError):
        return record.as_failed(str(error))
    return record.as_failed(f"it can't be read ({type(error).__name__}: {error})")


def _general_cause(error: BaseException | None) -> OSError | None:
    while error is not None:
        if isinstance(error, OSError) and (
            error.errno in _NODE_IS_FULL
            or ("AWS Error" in str(error) and not any(s in str(error) for s in _ABOUT_ONE_OBJECT))
        ):
            return error
        error = error.__cause__ or error.__context__
    return None


def _folder_is_gone(uri: str) -> str | None:
    """A mount that dropped, or keys that were revoked, take the slide's neighbours with it."""
    files, path = filesystem(uri)
    folder = Path(path).parent
    try:
        if is_remote(uri):
            present = files.get_file_info(str(folder)).type != fs.FileType.NotFound
        else:
            present = any(folder.iterdir())
    except OSError as error:
        return str(error)
    return None if present else "its folder is now empty"


class Attempts:
    """Finds the slide or encoder that kills its process, which Ray would retry for ever.

    Attempts are counted in the store before they begin, since a crash leaves no time to.
    """

    def __init__(self, folder_uri: str) -> None:
        self.folder_uri = folder_uri

    def run[T](
        self,
        items: dict[str, T],
        work: Callable[[Sequence[T]], None],
        give_up: Callable[[T], None],
    ) -> None:
        """Work on the items together. If that was begun before, work on each one alone."""
        with _taking_turns(1):
            if self._begin(short_hash(*items)) == 1:
                work(list(items.values()))
                return
        with _taking_turns(CALLS_PER_PROCESS):
            for key, item in items.items():
                name = short_hash("alone", key)
                if self._begin(name) > ATTEMPTS_ALONE:
                    give_up(item)
                else:
                    work([item])
                    write_file(f"{self.folder_uri}/{name}", b"0")

    def load[T](self, load: Callable[[], T]) -> T:
        """Load this actor's encoders, unless that has killed the actor several times running."""
        import ray

        name = f"load-{ray.get_runtime_context().get_actor_id()}"
        if self._begin(name) > ATTEMPTS_TO_LOAD:
            raise JobError(
                f"loading the encoder killed its worker {ATTEMPTS_TO_LOAD} times, most likely for "
                "lack of memory; use fewer --actors, larger nodes or a smaller encoder"
            )
        loaded = load()
        write_file(f"{self.folder_uri}/{name}", b"0")
        return loaded

    def _begin(self, name: str) -> int:
        uri = f"{self.folder_uri}/{name}"
        count = int(read_file(uri) or 0) + 1
        write_file(uri, b"%d" % count)
        return count


@contextmanager
def _taking_turns(count: int) -> Iterator[None]:
    """Taking every turn keeps other calls out, so that a crash is charged to the right slide."""
    with ExitStack() as turns:
        with _queue_for_turns:
            for _ in range(count):
                turns.enter_context(_turns)
        yield
