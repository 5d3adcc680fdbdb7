"""Which slides a feature set still needs, and committing them, for `embed` and `import` alike."""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pyarrow.fs import FileType

from eigenslide.core.errors import InputError, JobError, SlideError, some_of, storage_errors
from eigenslide.core.identifiers import loose_id, patient_id_of, tcga_barcode
from eigenslide.core.locations import filesystem
from eigenslide.core.progress import track
from eigenslide.store.feature_set import FeatureSet, Staged
from eigenslide.store.layout import IngestReport, SlideRecord, Tiles
from eigenslide.store.recipe import Recipe

log = logging.getLogger(__name__)
# Each commit rewrites the table's manifest, so slides are committed in batches, and the larger
# the manifest, the larger the batch.
COMMIT_EVERY_S = 3
PAUSE_PER_COMMIT_SECOND = 10
_THREADS = 4
FRAGMENT_VALUES = 2**25
"""64 MB in half precision."""
FRAGMENT_ROWS = 2**17
"""With narrow vectors it is the ids that fill memory."""

_TELLING_VALUES = 8


@dataclass(frozen=True)
class SlideDiff[T]:
    todo: list[T]
    moved: dict[str, str]
    """Finished slides whose source now names another patient, with that patient."""


def diff_slides(
    offered: Iterable[SlideRecord],
    known: Mapping[str, SlideRecord],
    *,
    outdated: Callable[[SlideRecord, SlideRecord], bool],
    grouping: Mapping[str, str] | None = None,
    patients_stated: bool = True,
    may_move: bool = False,
) -> SlideDiff[SlideRecord]:
    """Compare a source's slides with the stored ones. A patient corrected in the store stays.

    `outdated(stored, offered)` says whether a finished slide must be done again. Unless the user
    has stated the patients, a slide keeps its stored one: forgetting an option must not split a
    patient across folds. `may_move` is for a set that only mirrors its source, and lets a slide
    pass from one patient to another.
    """
    todo, moved, changes = [], {}, []
    without_patient = _slides_without_patient(known.values())
    for new in offered:
        old = known.get(new.slide_id)
        if old and old.patient_corrected:
            new = new.model_copy(update={"patient_id": old.patient_id, "patient_corrected": True})
        elif (
            old
            and not patients_stated
            and old.slide_id not in without_patient
            and _differ(old, new)
        ):
            new = new.model_copy(update={"patient_id": old.patient_id})
        if old is None or old.state == "failed":
            todo.append(new)
            continue
        if outdated(old, new):
            _refuse_namesake(old, new)
            todo.append(new)
        elif old.patient_id != new.patient_id:
            moved[new.slide_id] = new.patient_id
        if _differ(old, new):
            changes.append((old, new))
    if changes and not may_move:
        _refuse_moves([(old, new) for old, new in changes if old.slide_id not in without_patient])
        refuse_regrouping(grouping or {}, {new.slide_id: new.patient_id for _, new in changes})
        given = some_of(f"{new.slide_id} to {new.patient_id}" for _, new in changes)
        log.info("slides that were each their own patient now go to a patient: %s", given)
    return SlideDiff(todo, moved)


def _slides_without_patient(records: Iterable[SlideRecord]) -> set[str]:
    """The slides that are their own patient only because nobody said whose they are."""
    records = list(records)
    counts = Counter(record.patient_id for record in records)
    return {
        r.slide_id
        for r in records
        if r.patient_id == r.slide_id
        and counts[r.patient_id] == 1
        and not (r.patient_corrected or tcga_barcode(r.patient_id))
    }


def _differ(old: SlideRecord, new: SlideRecord) -> bool:
    return patient_id_of(old.patient_id) != patient_id_of(new.patient_id)


def refuse_regrouping(grouping: Mapping[str, str], stated: Mapping[str, str]) -> None:
    """Refuse to give slides other patients than a search saved for them. Both go by slide id."""
    pairs = (
        [SlideRecord(slide_id=slide_id, patient_id=each[slide_id]) for each in (grouping, stated)]
        for slide_id in sorted(grouping.keys() & stated.keys())
        if loose_id(stated[slide_id]) not in map(loose_id, (grouping[slide_id], slide_id))
    )
    _refuse_moves([(old, new) for old, new in pairs])


def _refuse_moves(moves: list[tuple[SlideRecord, SlideRecord]]) -> None:
    """A shifted row in a table would otherwise put a slide under another patient's label."""
    if moves:
        old, new = moves[0]
        others = f" (and so would {some_of(o.slide_id for o, _ in moves[1:])})" if moves[1:] else ""
        raise InputError(
            f"slide {old.slide_id!r} would move from patient {old.patient_id!r} to "
            f"{new.patient_id!r}{others}. If the store is right, correct the table or the pattern; "
            "if not, run `store reassign --slide SLIDE --patient PATIENT` first"
        )


def _refuse_namesake(old: SlideRecord, new: SlideRecord) -> None:
    """Two batches often number their slides alike, and the second must not replace the first."""
    if not old.source or old.source == new.source:
        return
    files, path = filesystem(old.source)
    if files.get_file_info(path).type != FileType.NotFound:
        raise InputError(
            f"slide {old.slide_id!r} was stored from {old.source!r}, and {new.source!r} would "
            "replace it. If they are two slides, give one another id; if not, move the first file "
            "away or run `store delete --slide`"
        )


class SlideWriter:
    """Commits whole slides to feature sets in batches, and the rest when its block ends."""

    def __init__(self, sets: Sequence[FeatureSet]) -> None:
        self.outcomes: dict[str, SlideRecord] = {}
        self.committed_at = time.time()
        self.committing_s = 0.0
        self.store_failed = False
        self._sets = sets
        self._pause_s: float = COMMIT_EVERY_S
        self._ready: list[list[Staged]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self._commit()
        elif not self.store_failed:
            # The storage may be what failed, and its second failure must not hide the first.
            with suppress(JobError, OSError), storage_errors():
                self._commit()

    def add(self, records: Sequence[SlideRecord], *staged: list[Staged]) -> None:
        """Queue slides with all their rows. Each of `staged` has an entry for every set."""
        # A retried task can answer twice. In a later commit, the second answer replaces the first.
        if any(record.slide_id in self.outcomes for record in records):
            self._commit()
        self.outcomes |= {record.slide_id: record for record in records}
        self._ready.extend(staged)

    def add_without_rows(self, records: list[SlideRecord]) -> None:
        """Queue slides that failed or have no tissue."""
        self.add(records, [Staged(records, [])] * len(self._sets))

    def commit_if_due(self) -> None:
        if time.time() - self.committed_at > self._pause_s:
            self._commit()

    def _commit(self) -> None:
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
        self.committing_s += took_s


class SlideFeatures(NamedTuple):
    record: SlideRecord
    vectors: NDArray[Any]
    coords: NDArray[np.int32]


@dataclass(frozen=True)
class ImportSource:
    """What a source holds. Its vectors are read only if the feature set lacks them."""

    recipe: Recipe
    records: list[SlideRecord]
    """Each with its number of tiles."""
    read: Callable[[SlideRecord], SlideFeatures]
    failed: list[SlideRecord] = field(default_factory=list)


def ingest(
    source: ImportSource,
    features: FeatureSet,
    known: Mapping[str, SlideRecord],
    *,
    may_move: bool = False,
    admits: Callable[[SlideRecord], bool] = lambda _: True,
) -> IngestReport:
    """Bring a feature set up to date with a source. `may_move` is as for `diff_slides`.

    `admits` is asked about a slide before it is read, and again once its content is known.
    """
    offered, failed = (list(filter(admits, each)) for each in (source.records, source.failed))
    diff = diff_slides(
        offered,
        known,
        outdated=lambda old, new: (old.stamp, old.mpp) != (new.stamp, new.mpp),
        grouping=features.grouping.read(),
        may_move=may_move,
    )
    if diff.moved:
        features.reassign(diff.moved, corrected=False)

    def stage(records: list[SlideRecord]) -> Staged:
        read = (_tiles(source, features, record) for record in records)
        return features.stage([tiles for tiles in read if admits(tiles.record)])

    with (
        track("Importing", total=len(diff.todo), unit="slides") as meter,
        SlideWriter([features]) as writer,
        thread_pool() as pool,
    ):
        writer.add_without_rows(failed)
        for staged in pool.map(stage, _packs(diff.todo, source.recipe.width)):
            writer.add(staged.records, [staged])
            meter.advance(len(staged.records))
            writer.commit_if_due()
    features.refresh_indices()
    skipped = len(offered) - len(diff.todo)
    return IngestReport.of(writer.outcomes.values(), features=[features.name], skipped=skipped)


@contextmanager
def thread_pool() -> Iterator[ThreadPoolExecutor]:
    """A pool that drops its queue when the block fails or is interrupted."""
    pool = ThreadPoolExecutor(_THREADS)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _packs(records: Sequence[SlideRecord], width: int) -> Iterator[list[SlideRecord]]:
    """Slides that share a fragment."""
    max_rows = min(FRAGMENT_ROWS, FRAGMENT_VALUES // width)
    pack: list[SlideRecord] = []
    rows = 0
    for record in records:
        if pack and rows + record.tiles > max_rows:
            yield pack
            pack, rows = [], 0
        pack.append(record)
        rows += record.tiles
    if pack:
        yield pack


def _tiles(source: ImportSource, features: FeatureSet, record: SlideRecord) -> Tiles:
    try:
        slide = source.read(record)
        tiles = features.tiles_of(*slide)
    except SlideError as error:
        nothing = np.empty(0, np.int32)
        return Tiles(record.as_failed(error), np.empty((0, 0)), nothing, nothing)
    if slide.record.digest or _is_telling(tiles.vectors):
        return tiles
    digest = hashlib.sha256(f"{tiles.record.digest}{record.slide_id}".encode()).hexdigest()[:32]
    return replace(tiles, record=tiles.record.model_copy(update={"digest": digest}))


def _is_telling(vectors: NDArray[np.floating]) -> bool:
    """Whether an equal bag would be a copy. Two patients may well share a few scores."""
    bits = vectors.ravel()[:4096].view(f"u{vectors.itemsize}")
    return len(np.unique(bits)) >= _TELLING_VALUES
